"""The exact sizes in a loop, what it needs of them, and what it does where they are otherwise.

The axes were chosen at planned sizes, which prove nothing. So each need is proved from the exact
shapes, or tested at run time. Where one fails, the axis is taken to fill each of its dimensions,
and the loop takes one turn, which runs the ops as they stood.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import traits
from ..._ops.common.readings import Dims
from ..._ops.common.spans import Span, is_open, times
from ..._ops.common.symbols import Dim, Fact
from ..._ops.common.windows import Stencil
from .axes import Place, Rules, Split, operands, tensor_at
from .grouping import Loop
from .whole_shapes import WholeShapes

# The two factors that share a dimension with the axis, in the order of `Rules.factors`.
_OUTER, _INNER = 0, 1


class Extent(NamedTuple):
    """How the axis lies in one tensor. Each entry is a number, or a scalar of int32.

    A reshape may have merged the axis with its neighbours, so its dimension is `outer` x `length`
    x `inner`. Take (batch, time, width) as (batch * time, width), with time as the axis: `outer` is
    the batch, and `inner` is 1. The flat tensor is `before` x `length` x `after`.
    """

    outer: Any
    length: Any
    inner: Any
    per_row: Any
    """`outer` times `inner`."""
    before: Any
    after: Any


class Extents(NamedTuple):
    """Every size that a loop reads, built in the graph that calls it."""

    holds: Any
    """Whether the sizes fed allow more than one turn."""
    length: Any
    """The length of the axis that the turns divide."""
    dims: dict[Key, list[Any]]
    places: dict[Place, Extent]
    numbers: dict[Split, list[Any]]
    """The values of each window's `entries`."""

    @property
    def lengths(self) -> dict[Place, Any]:
        return {place: extent.length for place, extent in self.places.items()}

    def chunk_dims(self, place: Place, span: Span) -> list[Any]:
        """The sizes of the tensor's rows in `span`."""
        dims = list(self.dims[place[0]])
        dims[place[1].dim] = times(self.places[place].per_row, span.size)
        return dims

    def chunk_shape(self, place: Place, span: Span) -> tf.TensorShape:
        """What is known of `chunk_dims` before the step runs."""
        shape, per_row = tensor_at(place).shape, self.places[place].per_row
        if shape.rank is None:
            return shape
        dims = shape.as_list()
        dims[place[1].dim] = None if is_open(per_row) or is_open(span.size) else per_row * span.size
        return tf.TensorShape(dims)


class Guard:
    """Works out a loop's sizes and needs as symbols, and so adds no op until `build` is called."""

    def __init__(self, loop: Loop, rules: Rules, shapes: WholeShapes) -> None:
        self._loop, self._rules, self._shapes = loop, rules, shapes
        self._symbols = symbols = shapes.symbols
        self._dims = {key(tensor): shapes.of(tensor) for tensor, axis in loop.entries if axis}
        self._dims |= {key(t): shapes.made(t) for s in loop.splits for t in s.op.outputs}
        self._readers = defaultdict[Place, list[Split]](list)
        for split in loop.splits:
            for place in split.places().values():
                self._readers[place].append(split)
        outer, inner = map(self._factor, (_OUTER, _INNER))
        self._factors = {place: (outer[place], inner[place]) for place in self._readers}
        self._lengths = {
            place: symbols.quotient(self._size(place), symbols.product(factors))
            for place, factors in self._factors.items()
        }
        lengths = [n for (_, axis), n in self._lengths.items() if axis.length[0] == loop.length]
        # Any of the open ones may be fed as 1, and broadcast.
        fixed = [length for length in lengths if isinstance(length, int)]
        self._length = max(fixed) if fixed else symbols.largest(lengths)
        self._holds = symbols.every(self._needs())

    def build(self) -> Extents:
        """Adds the sizes to the current graph."""
        build, integers = self._symbols.build, self._shapes.integers
        return Extents(
            build(self._holds),
            build(self._length),
            {tensor: [*map(build, dims)] for tensor, dims in self._dims.items()},
            {place: Extent(*map(build, self._extent(place))) for place in self._factors},
            {
                split: [build(integers(split.op.inputs[at])[n]) for at, n in split.window.entries]
                for split in self._loop.splits
                if split.window
            },
        )

    def _extent(self, place: Place) -> Extent:
        symbols = self._symbols
        outer, inner = (symbols.choice(self._holds, n, 1) for n in self._factors[place])
        length = symbols.choice(self._holds, self._lengths[place], self._size(place))
        before, after = self._side(place, _OUTER, outer), self._side(place, _INNER, inner)
        return Extent(outer, length, inner, symbols.product([outer, inner]), before, after)

    def _size(self, place: Place) -> Dim:
        return self._dims[place[0]][place[1].dim]

    def _side(self, place: Place, side: int, factor: Dim) -> Dim:
        """The product of `factor` and the dimensions on one side of the axis."""
        dims, dim = self._dims[place[0]], place[1].dim
        return self._symbols.product([factor, *(dims[:dim] if side == _OUTER else dims[dim + 1 :])])

    def _factor(self, side: int) -> dict[Place, Dim]:
        """One factor of each place. An open one is taken from a neighbour.

        Only a reshape changes a factor, and it keeps the product of all that lies on that side.
        Any number would do, since the needs are tested.
        """
        planned = {p: self._rules.factors(p)[side] for p in self._readers}
        found: dict[Place, Dim] = {place: factor for place, factor in planned.items() if factor}
        for known in (pending := list(found)):
            for split in self._readers[known]:
                for place in (p for p in split.places().values() if p not in found):
                    found[place] = found[known]
                    if split.op.type in traits.RESHAPES:
                        whole = self._side(known, side, found[known])
                        found[place] = self._symbols.quotient(whole, self._side(place, side, 1))
                    pending.append(place)
        return {place: found.get(place, 1) for place in planned}

    def _needs(self) -> Iterator[Fact]:
        loop, symbols = self._loop, self._symbols
        for place, length in self._lengths.items():
            yield symbols.positive(length)
            yield symbols.equal(self._size(place), symbols.product([length, *self._factors[place]]))
        for split in loop.splits:
            yield from self._needs_of(split)
        for split, _ in () if loop.has_windows else loop.exits:
            # A result with one row, that every turn makes, would be written or added in each.
            *_, last = split.places().values()
            yield symbols.equal(self._lengths[last], self._length)

    def _needs_of(self, split: Split) -> Iterator[Fact]:
        op, window, places, symbols = split.op, split.window, split.places(), self._symbols
        lengths = {at: self._lengths[place] for at, place in places.items()}
        factors = [self._factors[place] for place in places.values()]
        yield from self._shapes.checks(split)
        for at, dim in split.ones:
            yield symbols.equal(self._dims_of((*operands(op), *op.outputs)[at])[dim], 1)
        if op.type in traits.RESHAPES:
            runs = (self._side(p, _OUTER, self._factors[p][_OUTER]) for p in places.values())
            yield symbols.equal(*runs)
        elif not window:
            yield from (fact for own in factors for fact in map(symbols.equal, own, factors[0]))
        if isinstance(window, Stencil) and window.is_exact:
            fine, coarse = window.sides(lengths)
            stride = window.stride or symbols.quotient(fine, coarse)
            yield symbols.equal(fine, symbols.product([coarse, stride]))
        if not window:
            *given, made = lengths.values()
            is_plain = all(own == (1, 1) for own in factors)
            may_spread = is_plain and all(split.outputs) and op.type in traits.BROADCASTING
            for length in given:
                is_spread = may_spread and symbols.equal(length, 1)
                yield symbols.either(symbols.equal(length, made), is_spread)

    def _dims_of(self, tensor: tf.Tensor) -> Dims:
        return self._dims[key(tensor)] if key(tensor) in self._dims else self._shapes.of(tensor)
