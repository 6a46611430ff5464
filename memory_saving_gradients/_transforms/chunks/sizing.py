"""How much memory and time a loop takes, for each size of its chunks."""

import math
from collections.abc import Callable

import tensorflow as tf

from ..._analysis import costs
from ..._analysis.buffers import Key, key
from ..._analysis.scratch import scratch_bytes
from ..._analysis.shapes import Shapes
from ..._planner.problem import Chunks
from ..._tensorflow import cards, control_flow, op_types
from .axes import operands
from .regions import Loop

# A CPU runs the body's ops side by side, which may add this many of its largest tensors.
# A GPU runs them in turn but breadth first, which adds one.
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
    loop: Loop, shapes: Shapes, price: Callable[[tf.Operation], float], is_compiled: bool
) -> tuple[Chunks, float]:
    """With the fewest rows that keep the device busy. Also its seconds, without the turns."""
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
    drawn = 0
    for at, (op, _, axes, _) in enumerate(loop.splits):
        launches += bool(price(op)) or not is_compiled
        if op.type in op_types.DRAWS and axes[0] and not is_compiled:
            runs = math.prod(shapes.of(op.outputs[0])[: axes[0].dim])
            launches += _LAUNCHES_OF_A_DRAW + (0 if is_drawn_at_once(op) else runs)
            # Its kernel rounds the size up, and the chunk is a copy. It reads nothing, so it may
            # run at any time in the turn.
            drawn += is_drawn_at_once(op) * shapes.bytes(op.outputs[0]) * 5 // 4
        made = {} if key(op.outputs[0]) in owner else {key(t): shapes.bytes(t) for t in op.outputs}
        if not all(axes):
            sums.append(sum(made.values()))
            made = {}
        read = {owner.get(key(tensor), key(tensor)) for tensor in operands(op)}
        dead = [alive.pop(k) for k in (*read, *made) if k in alive and last.get(k, at) == at]
        may_reuse = op.type in (op_types.ELEMENTWISE if is_compiled else op_types.IN_PLACE)
        is_reused = may_reuse and made.get(key(op.outputs[0])) in dead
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
    lagging = 0 if is_compiled else largest * (1 if costs.is_gpu(device) else _LAGGING)
    turns = min(_OVERHEAD * work / turn, largest / costs.least_chunk_bytes(device))
    rows = math.ceil(loop.length / max(int(turns), 2))
    lists = 0 if is_compiled else sum(bool(split.outputs[at]) for split, at in loop.exits)
    growing += drawn + lagging
    return Chunks(loop.length, rows, largest, growing, fixed, turn, lists * _BLOCK), work


def is_drawn_at_once(draw: tf.Operation) -> bool:
    """Whether one compiled kernel makes all the runs of a chunk, in a step that is not compiled."""
    is_compiled = control_flow.compiled_by_xla(draw.graph)
    return not is_compiled and cards.can_compile(costs.device_name(draw.device))


def is_view(op: tf.Operation, shapes: Shapes) -> bool:
    is_same = bool(op.inputs) and shapes.elements(op.inputs[0]) == shapes.elements(op.outputs[0])
    return op.type in op_types.VIEWS or (op.type in op_types.MAYBE_VIEWS and is_same)
