"""The lengths in a loop whose ops have windows, and the rows that each op is given in each tile."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import checks_entries, traits
from ..._ops.common.readings import Dims
from ..._ops.common.spans import Span, evened, hull, is_same, maximum, minimum, shares, where
from ..._ops.common.symbols import Dim, Fact
from ..._ops.common.windows import Frames, Lengths, Placed, Stencil
from .axes import Axis, Rules, Split, operands
from .regions import Loop
from .whole_shapes import WholeShapes

Place = tuple[Key, Axis]


def places_of(split: Split) -> dict[int, Place]:
    tensors, axes = (*operands(split.op), *split.op.outputs), (*split.inputs, *split.outputs)
    return {at: (key(tensors[at]), axis) for at, axis in enumerate(axes) if axis}


def tensor_at(place: Place) -> tf.Tensor:
    (op, index), _ = place
    return op.outputs[index]


@dataclass(frozen=True)
class Cover:
    frames: dict[Split, Frames]
    owned: dict[Split, Span]
    """The rows that each tile adds to an op's sum."""
    written: dict[Place, Span]
    """The rows that each tile writes of a whole result. Neighbours may both write one."""


def cover(
    loop: Loop,
    lengths: Mapping[Place, Any],
    numbers: Mapping[Split, Sequence[Any]],
    tiles: Any,
    holds: Any = True,
) -> Cover:
    """Works back from the exits. Where `holds` is false there is one tile, which has every row."""
    result, needs = Cover({}, {}, {}), defaultdict[Place, list[Span]](list)
    for split, at in loop.exits:
        if axis := split.outputs[at]:
            length = lengths[place := (key(split.op.outputs[at]), axis)]
            result.written[place] = evened(shares(length, tiles), length)
            needs[place].append(result.written[place])
    for split in reversed(loop.splits):
        places = places_of(split)
        own = {at: lengths[place] for at, place in places.items()}
        made = {at: p for at, p in places.items() if at >= len(split.inputs) and needs[p]}
        wanted = {at: hull(needs[place]) for at, place in made.items()}
        if not any(split.outputs):
            result.owned[split] = wanted[max(own)] = shares(own[max(own)], tiles)
        elif checks_entries(split.op) and not split.window:
            # A bad index raises its error even in a row that nothing reads.
            wanted = {at: hull([span, shares(own[at], tiles)]) for at, span in wanted.items()}
        window = split.window
        frames = window.frames(wanted, own, numbers[split]) if window else _in_step(wanted, own)
        result.frames[split] = frames
        for at in (at for at in frames if at < len(split.inputs)):
            span = frames[at]
            if isinstance(window, Placed) and holds is not True:
                span = Span.sized(where(holds, span.start, 0), where(holds, span.size, own[at]))
            needs[places[at]].append(span)
    _crop_late(loop, result)
    return result


def _crop_late(loop: Loop, found: Cover) -> None:
    """A bias and an activation take the spoiled rows too, and so fuse with their convolution."""
    made: dict[Place, Span] = {}
    for split in loop.splits:
        places, kind = places_of(split), split.op.type
        if kind in traits.AFTER_A_CONVOLUTION and places.get(0) in made and len(places) == 2:
            found.frames[split] = dict.fromkeys(places, made[places[0]])
        elif kind not in traits.CONVOLUTIONS:
            continue
        made[places[max(places)]] = found.frames[split][max(places)]


def _in_step(needs: Frames, lengths: Lengths) -> Frames:
    """An operand that is broadcast has one row, which every tile reads."""
    length = lengths[max(needs)]
    span = evened(hull(list(needs.values())), length)

    def fitted(own: Any) -> Span:
        size = maximum(own - length + span.size, minimum(own, 1))
        return Span.sized(minimum(span.start, own - size), size)

    return {at: span if is_same(own, length) else fitted(own) for at, own in lengths.items()}


def planned_cover(loop: Loop, rules: Rules, tiles: int) -> Cover:
    lengths = {p: p[1].length[0] for split in loop.splits for p in places_of(split).values()}
    numbers = {
        split: [int(rules.sizes.value(split.op.inputs[at])[n]) for at, n in split.window.entries]
        for split in loop.splits
        if split.window
    }
    return cover(loop, lengths, numbers, tiles)


class Extents:
    """What `Guard` is to other loops: the exact lengths, and what must hold of them.

    A dimension is `outer` runs of the axis. It has several where a reshape has merged it with the
    batch. Where a need fails, each dimension is taken as one run, and the loop takes one turn.
    """

    def __init__(self, loop: Loop, rules: Rules, shapes: WholeShapes) -> None:
        self._rules, self._shapes, symbols = rules, shapes, shapes.symbols
        self.dims: dict[Key, Dims] = {key(t): shapes.of(t) for t, axis in loop.entries if axis}
        self.dims |= {key(t): shapes.made(t) for s in loop.splits for t in s.op.outputs}
        self._outer = self._runs(loop)
        self._lengths = {p: symbols.quotient(self._size(p), n) for p, n in self._outer.items()}
        needs = [symbols.positive(length) for length in self._lengths.values()]
        needs += [
            symbols.equal(self._size(place), symbols.product([outer, self._lengths[place]]))
            for place, outer in self._outer.items()
        ]
        self.holds = symbols.every([*needs, *(n for s in loop.splits for n in self._needs(s))])
        self.outer = {p: symbols.choice(self.holds, n, 1) for p, n in self._outer.items()}
        self.lengths = {
            p: symbols.choice(self.holds, n, self._size(p)) for p, n in self._lengths.items()
        }
        self.numbers = {
            s: [shapes.integers(s.op.inputs[at])[n] for at, n in s.window.entries]
            for s in loop.splits
            if s.window
        }

    def around(self, place: Place) -> tuple[Dim, Dim]:
        """So many runs of the axis, each of whose rows has so many entries."""
        after = self._shapes.symbols.product(self.dims[place[0]][place[1].dim + 1 :])
        return self._before(place, self.outer[place]), after

    def _size(self, place: Place) -> Dim:
        return self.dims[place[0]][place[1].dim]

    def _before(self, place: Place, outer: Dim) -> Dim:
        return self._shapes.symbols.product([*self.dims[place[0]][: place[1].dim], outer])

    def _runs(self, loop: Loop) -> dict[Place, Dim]:
        """An open number of runs is taken from a neighbour, since no op here changes it."""
        groups = [(split, list(places_of(split).values())) for split in loop.splits]
        fixed = {p: self._rules.factors(tensor_at(p), p[1])[0] for _, own in groups for p in own}
        found: dict[Place, Dim] = {place: outer for place, outer in fixed.items() if outer}
        for split, own in [*groups, *groups[::-1]] * 2:
            known = next((place for place in own if place in found), None)
            for place in (place for place in own if known and place not in found):
                assert known
                found[place] = found[known]
                if split.op.type in traits.RESHAPES:
                    runs, leading = self._before(known, found[known]), self._before(place, 1)
                    found[place] = self._shapes.symbols.quotient(runs, leading)
        # Any number will do for the rest, since the needs are tested.
        return {place: found.get(place, 1) for place in fixed}

    def _needs(self, split: Split) -> Iterator[Fact]:
        op, window, places, symbols = split.op, split.window, places_of(split), self._shapes.symbols
        lengths = {at: self._lengths[place] for at, place in places.items()}
        yield from self._shapes.checks(split)
        for at, dim in split.ones:
            tensor = (*operands(op), *op.outputs)[at]
            yield symbols.equal((self.dims.get(key(tensor)) or self._shapes.of(tensor))[dim], 1)
        if op.type in traits.RESHAPES:
            yield symbols.equal(*(self._before(p, self._outer[p]) for p in places.values()))
        if isinstance(window, Stencil) and window.is_exact:
            fine, coarse = window.sides(lengths)
            stride = window.stride or symbols.quotient(fine, coarse)
            yield symbols.equal(fine, symbols.product([coarse, stride]))
        is_plain = all(self._outer[place] == 1 for place in places.values())
        if not window and not (is_plain and op.type in traits.BROADCASTING):
            first = next(iter(places.values()))
            for place in places.values():
                yield symbols.equal(self._lengths[place], self._lengths[first])
                if op.type not in traits.RESHAPES:
                    yield symbols.equal(self._outer[place], self._outer[first])
