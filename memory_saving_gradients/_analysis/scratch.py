"""The memory that an op holds only while it runs. The CPU's figures were measured, op by op."""

import tensorflow as tf

from .._ops import record_of, traits
from .._ops.common.record import Scratch
from .._target import Target
from .._tensorflow import cards, graphs
from .._tensorflow.loops import written_handles
from .bodies import running_bytes
from .contents import bodies_of, is_invariant
from .shapes import Shapes

# Updates that run side by side in a conditional, each with temporaries of its weight's size.
_UPDATES_AT_ONCE = 4


def scratch_bytes(
    op: tf.Operation, shapes: Shapes, target: Target, is_turned: bool = False
) -> Scratch:
    """`is_turned` says whether Grappler has the op run with channels first."""
    target, record = target.on(op), record_of(op)
    if op.type in traits.LOOPS or op.type in traits.BRANCHES:
        size = _running(op, shapes, target)
        return Scratch(size, size)
    if target.is_compiled:
        # XLA has kernels of its own, and picks one layout for the whole step.
        workspace = target.cublas_bytes if target.is_gpu and op.type in traits.MATMULS else 0
        return Scratch(workspace, workspace)
    if target.is_gpu and record.gpu_scratch:
        size = record.gpu_scratch(op, shapes, target, is_turned)
        if op.type in traits.ALL_CONVOLUTIONS:
            workspace = cards.cudnn_workspace_limit() or 0
            return Scratch(size + workspace, workspace)
        if size:
            return Scratch(size)
    return record.scratch(op, shapes, target) if record.scratch else Scratch()


def _running(op: tf.Operation, shapes: Shapes, target: Target) -> int:
    """A body's own tensors, and the scratch space of its hungriest kernel."""
    inner = [(body, shapes.inside(op, body)) for body in bodies_of(op)]
    plain = target._replace(is_compiled=False)
    ops = ((o, sizes) for body, sizes in inner for o in body.get_operations())
    size = running_bytes(op, shapes) + max((scratch_bytes(*o, plain).size for o in ops), default=0)
    if op.type in traits.BRANCHES:
        written = map(graphs.bytes_behind, written_handles(op))
        return max(_UPDATES_AT_ONCE * max(written, default=0), size)
    # A gradient writes zeros over the list that it is given, which is then there twice.
    return size + sum(
        shapes.bytes(tensor.op.inputs[0])
        for index, tensor in enumerate(op.inputs)
        if tensor.op.type == "TensorListFromTensor" and not is_invariant(inner[0][0], index)
    )
