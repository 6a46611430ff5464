"""How much memory and time a loop takes, for each size of its chunks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from ..._tensorflow import cards, control_flow, op_types
from .. import costs
from ..buffers import Key, key
from ..scratch import scratch_bytes
from ..shapes import Shapes
from .axes import operands
from .regions import Loop

# A CPU runs the body's ops side by side, which may add this many of its largest tensors.
_LAGGING = 2
# A product packs its whole operand anew for each chunk. On a CPU that took this many plain reads.
_PACKING = 4
# A draw's chunk is a run of numbers for each head and example, and each run needs its own counter.
_LAUNCHES_OF_A_RUN = 15


@dataclass(frozen=True)
class Measure:
    length: int
    largest: int
    """The bytes of the largest tensor that has the axis, were it whole."""
    growing: int
    """The most bytes in use that shrink with the chunk, were it whole."""
    fixed: int
    work: float
    """The seconds that its ops take whole."""
    turn: float
    """What each chunk adds to that: launches, reading the weights again, and adding up."""

    def scratch(self, rows: int) -> int:
        return self.fixed + self.growing * rows // self.length

    def seconds(self, rows: int) -> float:
        return self.work + math.ceil(self.length / rows) * self.turn

    def rows_within(self, room: float) -> int:
        return int((room - self.fixed) * self.length / max(self.growing, 1))


def measure(
    loop: Loop, shapes: Shapes, price: Callable[[tf.Operation], float], is_compiled: bool
) -> Measure:
    device = loop.splits[-1].op.device
    owner: dict[Key, Key] = {}
    last: dict[Key, int] = {}
    for at, split in enumerate(loop.splits):
        inputs = [owner.get(key(tensor), key(tensor)) for tensor in operands(split.op)]
        last.update(dict.fromkeys(inputs, at))
        if is_view(split.op, shapes):
            owner[key(split.op.outputs[0])] = inputs[0]

    alive = {key(t): shapes.bytes(t) for t, axis in loop.entries if axis}
    used = growing = sum(alive.values())
    largest, kernel, sums, work, launches = 0, 0, [0], 0.0, 0
    for at, (op, _, axes, _) in enumerate(loop.splits):
        launches += bool(price(op)) or not is_compiled
        if op.type in op_types.DRAWS and axes[0] and not is_compiled:
            runs = math.prod(shapes.of(op.outputs[0])[: axes[0].dim])
            launches += _LAUNCHES_OF_A_RUN * (1 if is_drawn_at_once(op) else runs)
        made = {} if key(op.outputs[0]) in owner else {key(t): shapes.bytes(t) for t in op.outputs}
        if not all(axes):
            sums.append(sum(made.values()))
            made = {}
        read = {owner.get(key(tensor), key(tensor)) for tensor in operands(op)}
        dead = [alive.pop(k) for k in (*read, *made) if k in alive and last.get(k, at) == at]
        is_reused = op.type in op_types.IN_PLACE and made.get(key(op.outputs[0])) in dead
        scratch, workspace = scratch_bytes(op, shapes, is_compiled)
        if costs.is_gpu(device) and (is_compiled or op.type in op_types.ALL_CONVOLUTIONS):
            kernel, scratch = max(kernel, workspace), scratch - workspace
        # A CPU's convolution unfolds a fixed number of bytes, whatever the batch.
        if op.type in op_types.BATCHED and not costs.is_gpu(device):
            kernel, scratch = max(kernel, scratch), 0
        size = sum(made.values())
        growing = max(
            growing, used + scratch + size - (made[key(op.outputs[0])] if is_reused else 0)
        )
        alive |= {k: bytes_ for k, bytes_ in made.items() if k in last}
        used, largest = sum(alive.values()), max(largest, size)
        work += price(op) if made or not all(axes) else 0

    joined = sum(
        shapes.bytes(split.op.outputs[at]) for split, at in loop.exits if split.outputs[at]
    )
    weights = sum(shapes.bytes(tensor) for tensor, axis in loop.entries if not axis)
    # Chunks are joined through a list and a transpose. A sum's next term is there beside it.
    fixed = (
        (1 if costs.is_gpu(device) else 2) * kernel
        + 2 * joined
        + min(sum(sums), _LAGGING * max(sums))
    )
    read_again = weights * (1 if costs.is_gpu(device) else _PACKING)
    turn = costs.overhead(device, launches + len(loop.exits), read_again + 4 * sum(sums))
    work += costs.overhead(device, 0, 6 * joined)
    lagging = 0 if is_compiled or costs.is_gpu(device) else _LAGGING * largest
    return Measure(loop.length, largest, growing + lagging, fixed, work, turn)


def is_drawn_at_once(draw: tf.Operation) -> bool:
    """Whether one compiled kernel makes all the runs of a chunk, in a step that is not compiled."""
    is_compiled = control_flow.compiled_by_xla(draw.graph)
    return not is_compiled and cards.can_compile(costs.device_name(draw.device))


def is_view(op: tf.Operation, shapes: Shapes) -> bool:
    is_same = bool(op.inputs) and shapes.elements(op.inputs[0]) == shapes.elements(op.outputs[0])
    return op.type in op_types.VIEWS or (op.type in op_types.MAYBE_VIEWS and is_same)
