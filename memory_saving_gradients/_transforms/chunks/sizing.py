"""How much memory and time a loop takes, for each size of its chunks."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from ..._analysis.buffers import Key, is_view, key
from ..._analysis.constants import firsts
from ..._analysis.scratch import scratch_bytes, widened_bytes
from ..._analysis.shapes import Shapes
from ..._ops import record_of, traits
from ..._ops.common.spans import MOST_ENTRIES
from ..._ops.draws import is_drawn_at_once
from ..._planner.body import Body
from ..._planner.ordering import NEAR
from ..._planner.problem import Chunks
from ..._target import Target
from .axes import Rules, Split, operands, tensor_at
from .compiling import target_of
from .grouping import Loop
from .halos import Halos

# A product packs its whole operand anew for each chunk. On a CPU that took this many plain reads.
_PACKING = 4
# Chunks are efficient while their launches and sums add at most this share to a loop's time.
_OVERHEAD = 0.15
# The allocator rounds each item of a list up to a multiple of this.
_BLOCK = 256
# A draw's chunk is a run of numbers for each head and example. This works out their counters.
_LAUNCHES_OF_A_DRAW = 15
# Where no one kernel makes them, each run is a turn of an inner loop. Its other ops cost no launch.
_OPS_OF_A_RUN = 40


def measure(
    loop: Loop, rules: Rules, price: Callable[[tf.Operation], float]
) -> tuple[Chunks, float]:
    """A loop's sizes at the fewest rows that keep the device busy, and its seconds less turns."""
    shapes, target = rules.sizes.planned, target_of(loop, rules).on(loop.splits[-1].op)
    halos = Halos(loop, rules) if loop.has_windows else None
    own = _TurnCost(loop, shapes, price, target, halos, lambda *_: 1)
    joins = [split.op.outputs[at] for split, at in loop.exits if split.outputs[at]]
    joined, fixed = sum(map(shapes.bytes, joins)), own.fixed()
    weights = sum(shapes.bytes(tensor) for tensor, axis in loop.entries if not axis)
    read_again = (weights + own.copied) * (1 if target.is_gpu else _PACKING)
    turn = target.rates.seconds(own.launches + len(loop.exits), read_again + 4 * own.summed)
    turn += target.rates.turn
    work = own.work + target.rates.seconds(0, 6 * joined)
    if halos:
        overlap = _TurnCost(loop, shapes, price, target, halos, halos.share)
        fixed, turn = fixed + overlap.growing(), turn + overlap.work
    listed = [] if halos else [t for t in joins if not is_written_in_place(t, rules)]
    fixed += 2 * sum(map(shapes.bytes, listed))
    turns = min(_OVERHEAD * work / turn, own.largest / target.rates.least_chunk)
    if queueing := (own.launches + len(loop.exits)) * target.rates.queueing:
        turns = min(turns, (1 + _OVERHEAD) * work / queueing)
    entries = max(shapes.elements(tensor_at(place)) for place in loop.places)
    least_turns = max(math.ceil(entries / MOST_ENTRIES), Chunks.least_turns)
    rows = math.ceil(loop.length / max(int(turns), least_turns))
    lists = 0 if target.is_compiled else len(listed)
    chunks = Chunks(loop.length, rows, own.largest, own.growing(), fixed, turn, lists * _BLOCK)
    shared, launches = halos.rows if halos else 0, own.launches + own.runs * _OPS_OF_A_RUN
    chunks = replace(chunks, overlap=shared, block=own.block, launches=launches)
    return replace(chunks, queueing=queueing, work=work, least_turns=least_turns), work


class _TurnCost:
    """One turn of a loop in which each op has a `share` of the rows at each of its places.

    It is simulated twice: with the bytes that shrink with the chunk, and with those that do not.
    """

    def __init__(
        self,
        loop: Loop,
        shapes: Shapes,
        price: Callable[[tf.Operation], float],
        target: Target,
        halos: Halos | None,
        share: Callable[[Split, int], float],
    ) -> None:
        self._shapes, self._target, self._halos, self._share = shapes, target, halos, share
        self._growing, self._fixed = (Body(target.is_compiled, target.is_gpu) for _ in range(2))
        plain = traits.IN_PLACE | traits.OVER_LOGITS
        self._in_place = traits.ELEMENTWISE if target.is_compiled else plain
        self.largest = self.block = self.copied = self.launches = self.runs = self.summed = 0
        self.work = 0.0
        for entry, size in self._slices(loop).items():
            self._growing.add((), {entry: size})
        awaited: Key | None = None
        # XLA makes one of like ops, such as a cosine and the one in a sine's gradient.
        first = firsts([split.op for split in loop.splits if target.is_island], has_waits=False)
        for split in loop.splits:
            op = split.op
            if first.get(op, op) is not op and op.type in traits.DEAR:
                for own, kept in zip(op.outputs, first[op].outputs, strict=True):
                    self._growing.view(key(own), key(kept))
                continue
            self.launches += bool(price(op)) or not target.is_compiled
            if is_view(op, shapes) and all(split.outputs):
                for body in (self._growing, self._fixed):
                    body.view(key(op.outputs[0]), key(operands(op)[0]))
                continue
            self.work += price(op) * share(split, max(split.places()))
            self._add(split, awaited)
            awaited = key(op.outputs[0]) if halos and is_awaited(split, target) else awaited

    def growing(self) -> int:
        """The peak of what shrinks with the chunk, at these shares."""
        # Of a loop's many turns, one is likely to meet a worse order than a step does. On a GPU,
        # that room also serves as the hole that the largest block needs in a full heap.
        return self._growing.peak(more_lagging=1)

    def fixed(self) -> int:
        """The peak of kernels' own space and of the sums' next terms, however few the rows."""
        return self._fixed.peak()

    def _slices(self, loop: Loop) -> Counter[Key]:
        """The bytes that a turn takes out of each entry."""
        entries, sizes = {key(tensor) for tensor, axis in loop.entries if axis}, Counter[Key]()
        for split in loop.splits:
            for at, place in split.places().items():
                if place[0] in entries and at < len(split.inputs):
                    size = self._shapes.bytes(tensor_at(place)) * self._share(split, at)
                    sizes |= {place[0]: int(size)}
        return sizes

    def _add(self, split: Split, awaited: Key | None) -> None:
        op = split.op
        part, reads = self._share(split, max(split.places())), [*map(key, operands(op))]
        # A cross-entropy writes its second result, the gradient, over the logits.
        pairs = ((key(tensor), self._shapes.bytes(tensor)) for tensor in op.outputs)
        sizes = dict(sorted(pairs, key=lambda pair: -pair[1]))
        sums = {key(t) for t, axis in zip(op.outputs, split.outputs, strict=True) if not axis}
        made = {name: 0 if name in sums else int(size * part) for name, size in sizes.items()}
        summed = {name: size if name in sums else 0 for name, size in sizes.items()}
        fixed, growing = self._scratch(split)
        scratch = int((growing + self._drawn(split)) * part) + self._copies(split)
        self._growing.add(reads, made, scratch, op.type in self._in_place, awaited)
        self._fixed.add(reads, summed, fixed, after=awaited)
        self.largest = max(self.largest, sum(made.values()))
        self.block = max(self.block, fixed, *summed.values())
        if sums:
            self._fixed.add(sizes, {})
            self.summed += sum(summed.values())

    def _copies(self, split: Split) -> int:
        """The bytes of the crops and masks that a tile's op needs. Counts their time too."""
        copies = self._halos.copies(split) if self._halos else []
        copied = sum(int(size * self._share(split, at)) for at, size in copies)
        self.launches += 2 * len(copies)
        self.work += self._target.rates.seconds(0, 2 * copied)
        return copied

    def _drawn(self, split: Split) -> int:
        """A draw's kernel rounds the size up, and the chunk is a copy."""
        op, axis = split.op, split.outputs[0]
        if op.type not in traits.DRAWS or not axis or self._target.is_compiled:
            return 0
        self.launches += _LAUNCHES_OF_A_DRAW
        if is_drawn_at_once(self._target):
            return self._shapes.bytes(op.outputs[0]) * 5 // 4
        runs = math.prod(self._shapes.of(op.outputs[0])[: axis.dim])
        self.launches, self.runs = self.launches + runs, self.runs + runs
        return 0

    def _scratch(self, split: Split) -> tuple[int, int]:
        """An op's scratch space: what it takes however few the rows are, and the rest."""
        op, target, in_a_loop = split.op, self._target, record_of(split.op).loop_scratch
        scratch, workspace = scratch_bytes(op, self._shapes, target)
        has_workspace = target.is_compiled or op.type in traits.ALL_CONVOLUTIONS
        if (target.is_gpu and has_workspace) or op.type in traits.PROXIES:
            return workspace, scratch - workspace
        if target.has_native_cpu_kernels and in_a_loop:
            fixed, growing, copied = in_a_loop(op, self._shapes, target, bool(self._halos))
            self.copied += copied
            return fixed, growing
        copies = zip(
            widened_bytes(op, self._shapes, target), (*split.inputs, *split.outputs), strict=False
        )
        whole = sum(size for size, axis in copies if not axis)
        self.copied += whole
        return whole, scratch - whole


def is_awaited(split: Split, target: Target) -> bool:
    """Whether a tile's later ops wait for this one.

    A CPU's cores work on a convolution's two gradients side by side.
    """
    return target.is_gpu or (any(split.outputs) and split.op.type not in traits.PRODUCTS)


def held_back(loop: Loop, target: Target) -> set[Split]:
    """The ops that must wait for the one before them, or they would run long before their place.

    Such is the `cos(x)` in a sine's gradient, which each layer would hold from its forward pass on.
    A CPU's turn is counted in the loop's order. A GPU's is counted in the order that it takes by
    itself, and all of a tile's ops wait in any case.
    """
    if target.is_compiled or target.on(loop.splits[-1].op).is_gpu or loop.has_windows:
        return set()
    places = {split.op: at for at, split in enumerate(loop.splits)}
    return {
        split
        for at, split in enumerate(loop.splits)
        if makes_rows(split)
        and at - max((places.get(t.op, -1) for t in operands(split.op)), default=-1) > NEAR
    }


def makes_rows(split: Split) -> bool:
    return any(split.outputs) and split.op.type not in traits.VIEWS


def is_written_in_place(result: tf.Tensor, rules: Rules) -> bool:
    """A small one is joined through a list and a transpose: quicker, but two more copies."""
    return rules.sizes.planned.bytes(result) >= 2 * rules.target.on(result.op).rates.least_chunk
