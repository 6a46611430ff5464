"""How much memory and time a loop takes, for each size of its chunks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.scratch import scratch_bytes
from ..._analysis.shapes import Shapes
from ..._ops import record_of, traits
from ..._ops.common.spans import MOST_ENTRIES
from ..._ops.draws import is_drawn_at_once
from ..._planner.problem import Chunks
from ..._target import Target
from .axes import Rules, Split, operands, tensor_at
from .halos import Halos
from .regions import Loop

# A CPU runs the body's ops side by side, which may add this many of its largest tensors.
# A GPU runs them in turn. There one is added, for Grappler's copy in another layout, or for the
# hole that the largest needs: without it, tiles of 2 GiB found none on a 12 GiB card.
_LAGGING = 2
# A product packs its whole operand anew for each chunk. On a CPU that took this many plain reads.
_PACKING = 4
# Chunks are efficient while their launches and sums add at most this share to a loop's time.
_OVERHEAD = 0.15
# The allocator rounds each item of a list up to a multiple of this.
_BLOCK = 256
# A draw's chunk is a run of numbers for each head and example. This works out their counters.
_LAUNCHES_OF_A_DRAW = 15


def measure(
    loop: Loop, rules: Rules, price: Callable[[tf.Operation], float]
) -> tuple[Chunks, float]:
    """With the fewest rows that keep the device busy. Also its seconds, without the turns."""
    shapes, target = rules.sizes.planned, rules.target.on(loop.splits[-1].op)
    halos = Halos(loop, rules) if loop.has_windows else None
    # Tiles' ops wait for each other, and XLA has an order of its own.
    is_queued = target.is_gpu and not (halos or target.is_compiled)
    in_order = _breadth_first(loop) if is_queued else loop
    own = _Tally(in_order, shapes, price, target, halos, lambda *_: 1)
    joins = [split.op.outputs[at] for split, at in loop.exits if split.outputs[at]]
    joined, sums = sum(map(shapes.bytes, joins)), own.sums
    weights = sum(shapes.bytes(tensor) for tensor, axis in loop.entries if not axis)
    # A sum's next term is there beside it.
    fixed = (1 if target.is_gpu else 2) * own.kernel + min(sum(sums), _LAGGING * max(sums))
    read_again = (weights + own.copied) * (1 if target.is_gpu else _PACKING)
    turn = target.rates.seconds(own.launches + len(loop.exits), read_again + 4 * sum(sums))
    work = own.work + target.rates.seconds(0, 6 * joined)
    if halos:
        overlap = _Tally(loop, shapes, price, target, halos, halos.share)
        fixed, turn = fixed + overlap.peak, turn + overlap.work
    listed = [] if halos else [t for t in joins if not is_written_in_place(t, rules)]
    fixed += 2 * sum(map(shapes.bytes, listed))
    turns = min(_OVERHEAD * work / turn, own.largest / target.rates.least_chunk)
    entries = max(shapes.elements(tensor_at(place)) for place in loop.places)
    least_turns = max(math.ceil(entries / MOST_ENTRIES), Chunks.least_turns)
    rows = math.ceil(loop.length / max(int(turns), least_turns))
    lists = 0 if target.is_compiled else len(listed)
    chunks = Chunks(loop.length, rows, own.largest, own.peak, fixed, turn, lists * _BLOCK)
    return replace(chunks, overlap=halos.rows if halos else 0, least_turns=least_turns), work


def _breadth_first(loop: Loop) -> Loop:
    """A GPU's ops are launched from one queue, which each joins as soon as its inputs are there.

    So a broadcast that reads nothing large runs when the turn starts, however late it is needed.
    A draw keeps its place, since it is counted for the whole turn already.
    """
    depths: dict[tf.Operation, int] = {}
    for split in loop.splits:
        op = split.op
        before = depths if op.type in traits.DRAWS else [t.op for t in operands(op)]
        depths[op] = 1 + max((depths.get(other, 0) for other in before), default=0)
    return replace(loop, splits=sorted(loop.splits, key=lambda split: depths[split.op]))


class _Tally:
    """One turn of a loop in which each op has a `share` of the rows at each of its places."""

    def __init__(
        self,
        loop: Loop,
        shapes: Shapes,
        price: Callable[[tf.Operation], float],
        target: Target,
        halos: Halos | None,
        share: Callable[[Split, int], float],
    ) -> None:
        self._shapes, self._target, self._is_tiled = shapes, target, bool(halos)
        is_compiled = target.is_compiled
        self.largest = self.kernel = self.copied = self.launches = 0
        self.sums, self.work = [0], 0.0
        owner: dict[Key, Key] = {}
        last: dict[Key, int] = {}
        sliced, alive = {key(t) for t, axis in loop.entries if axis}, dict[Key, int]()
        for at, split in enumerate(loop.splits):
            inputs = [owner.get(key(tensor), key(tensor)) for tensor in operands(split.op)]
            last.update(dict.fromkeys(inputs, at))
            if is_view(split.op, shapes):
                owner[key(split.op.outputs[0])] = inputs[0]
            for place, tensor in enumerate(operands(split.op)):
                if key(tensor) in sliced and split.inputs[place]:
                    size = int(shapes.bytes(tensor) * share(split, place))
                    alive[key(tensor)] = max(size, alive.get(key(tensor), 0))

        used = peak = sum(alive.values())
        drawn = unfolded = 0
        for at, split in enumerate(loop.splits):
            op, axes = split.op, split.outputs
            part = share(split, max(n for n, axis in enumerate((*split.inputs, *axes)) if axis))
            self.launches += bool(price(op)) or not is_compiled
            drawn += int(self._drawn(split) * part)
            is_owner = key(op.outputs[0]) not in owner
            made = {key(t): shapes.bytes(t) for t in op.outputs if is_owner}
            if not all(axes):
                self.sums.append(sum(made.values()))
            self.work += price(op) * part if made else 0
            made = {k: int(size * part) for k, size in made.items() if all(axes)}
            read = {owner.get(key(tensor), key(tensor)) for tensor in operands(op)}
            dead = [k for k in read if k in alive and last[k] == at]
            may_reuse = op.type in (traits.ELEMENTWISE if is_compiled else traits.IN_PLACE)
            is_reused = (
                may_reuse
                and made
                and any(
                    shapes.bytes(other.outputs[n]) == shapes.bytes(op.outputs[0])
                    for other, n in dead
                )
            )
            scratch = int(self._scratch(op) * part)
            unfolded = max(unfolded, scratch if record_of(op).batched else 0)
            if halos:
                copies = halos.copies(split)
                copied = sum(int(size * share(split, place)) for place, size in copies)
                scratch, self.launches = scratch + copied, self.launches + 2 * len(copies)
                self.work += target.rates.seconds(0, 2 * copied)
            size = sum(made.values())
            is_entropy = op.type == "SparseSoftmaxCrossEntropyWithLogits" and not is_compiled
            if is_entropy and owner.get(logits := key(operands(op)[0]), logits) in dead:
                scratch -= made[key(op.outputs[1])]  # It writes its gradient over the logits.
            peak = max(peak, used + scratch + size - (made[key(op.outputs[0])] if is_reused else 0))
            alive = {k: n for k, n in (alive | made).items() if last.get(k, at) > at}
            used, self.largest = sum(alive.values()), max(self.largest, size)
        if not is_compiled:
            # On a CPU, a convolution's two gradients also unfold their images side by side.
            lagging = self.largest * (1 if target.is_gpu else _LAGGING)
            peak += min(lagging, _side_by_side(loop, shapes, share)) + unfolded * (
                not target.is_gpu
            )
        self.peak = peak + drawn

    def _drawn(self, split: Split) -> int:
        """A draw's kernel rounds the size up, and the chunk is a copy.

        It reads nothing, so it may run at any time in the turn.
        """
        op, axis = split.op, split.outputs[0]
        if op.type not in traits.DRAWS or not axis or self._target.is_compiled:
            return 0
        runs = math.prod(self._shapes.of(op.outputs[0])[: axis.dim])
        self.launches += _LAUNCHES_OF_A_DRAW + (0 if is_drawn_at_once(self._target) else runs)
        return is_drawn_at_once(self._target) * self._shapes.bytes(op.outputs[0]) * 5 // 4

    def _scratch(self, op: tf.Operation) -> int:
        """What shrinks with the chunk. The rest goes to `kernel`."""
        target, in_a_loop = self._target, record_of(op).loop_scratch
        (scratch, workspace), fixed = scratch_bytes(op, self._shapes, target), 0
        if target.is_gpu and (target.is_compiled or op.type in traits.ALL_CONVOLUTIONS):
            fixed, scratch = workspace, scratch - workspace
        elif target.has_native_cpu_kernels and in_a_loop:
            fixed, scratch, copied = in_a_loop(op, self._shapes, target, self._is_tiled)
            self.copied += copied
        self.kernel = max(self.kernel, fixed)
        return scratch


def _side_by_side(loop: Loop, shapes: Shapes, share: Callable[[Split, int], float]) -> int:
    """The bytes of the ops that may run in either order. In a plain chain, no op can lag."""
    sizes, reach = [], dict[tf.Operation, int]()
    for at, split in enumerate(loop.splits):
        tensors, axes = (*operands(split.op), *split.op.outputs), (*split.inputs, *split.outputs)
        own = (shapes.bytes(t) * share(split, n) for n, t in enumerate(tensors) if axes[n])
        sizes.append(0 if is_view(split.op, shapes) else int(max(own)))
        before = (reach.get(tensor.op, 0) for tensor in operands(split.op))
        reach[split.op] = reduce(or_, before, 1 << at)
    # Of two ops that do not wait for each other, the smaller is what the other order may add.
    return sum(
        max(
            (min(size, sizes[other]) for other in range(at) if not reach[split.op] >> other & 1),
            default=0,
        )
        for at, (split, size) in enumerate(zip(loop.splits, sizes, strict=True))
    )


def is_written_in_place(result: tf.Tensor, rules: Rules) -> bool:
    """A small one is joined through a list and a transpose: quicker, but two more copies."""
    return rules.sizes.planned.bytes(result) >= 2 * rules.target.on(result.op).rates.least_chunk


def is_view(op: tf.Operation, shapes: Shapes) -> bool:
    is_same = bool(op.inputs) and shapes.elements(op.inputs[0]) == shapes.elements(op.outputs[0])
    return op.type in traits.VIEWS or (op.type in traits.MAYBE_VIEWS and is_same)
