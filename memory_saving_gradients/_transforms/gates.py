"""Gates: what keeps a copy from running at once, or from being merged with its original.

Outside XLA a gate is an `Identity` with a control edge, which copies nothing and leaves the op free
to be fused. XLA ignores control edges, so there the input passes through a `where` on one element
of the gradient. `XlaOptimizationBarrier` does worse: with only the gated tensor read from it, the
GPU's compiler runs copies in the forward pass.
"""

from collections.abc import Sequence
from functools import cached_property

import tensorflow as tf

from .._analysis import effects
from .._ops import traits
from .._target import may_mix_kernels
from .._tensorflow import graphs
from .._tensorflow.copies import copy_op
from .edits import Edits

SCOPE = "recompute"


def loose_ends(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """The ops in a stretch of gradient ops that lead to no other in it: mostly weights' gradients.

    Nothing later needs them, so they can fall far behind, and hold all that they read meanwhile.
    """
    read = set()
    for tensor in (tensor for op in ops for tensor in op.inputs):
        read.add(tensor.op)
        while tensor.op.type in traits.VIEWS:
            tensor = tensor.op.inputs[0]
            read.add(tensor.op)
    return [op for op in ops if op not in read and any(map(effects.is_differentiable, op.outputs))]


def end_of(op: tf.Operation | tf.Tensor) -> tf.Operation | tf.Tensor:
    """What to wait for. A control edge from a call waits for its effects, not for its results."""
    is_call = isinstance(op, tf.Operation) and op.type in traits.CALLS
    read = [t for t in op.outputs if effects.is_data(t.dtype) and t.consumers()] if is_call else []
    if not read:
        return op
    with op.graph.as_default(), tf.device(op.device):
        return graphs.identity_n(read[:1], "done")[0].op


def hold_in_place(copy: tf.Operation, edits: Edits) -> None:
    """Grappler moves a cast to the narrow side of the views round it, and a gate is such a view.

    Under mixed precision, every segment's first cast would then run in the forward pass.
    """
    if copy.type in traits.CASTS:
        edits.shield(copy)


def hold_wide(kept: tf.Tensor, edits: Edits) -> None:
    """Grappler would move the cast that widened a kept tensor behind a gate or a view.

    The narrow tensor would then be kept as well, and be cast a second time.
    """
    op = kept.op
    while op.type in traits.CROSSED_BY_CASTS:
        op = op.inputs[0].op
    # A Session may have run the cast already, and then it cannot be changed.
    is_open = op.type in traits.CASTS and op.graph.building_function
    if is_open and op.inputs[0].dtype.size < op.outputs[0].dtype.size:
        edits.shield(op)


def awaited_by(op: tf.Operation) -> list[tf.Operation] | None:
    """What a gate by data waits for, or None for any other op. It passes on its second input."""
    readers = _by_data(op.graph).get(op)
    return None if readers is None else [reader.inputs[0].op for reader in readers]


def _by_data(graph: tf.Graph) -> dict[tf.Operation, list[tf.Operation]]:
    """Each gate, with the ops that read what it waits for. A later edit may rewire those."""
    return graphs.attached(graph, "gates", dict)


class Gate:
    """Opens when the given ops have run, or the given tensors exist."""

    def __init__(self, after: Sequence[tf.Operation | tf.Tensor], by_data: bool) -> None:
        self._after, self.by_data = after if by_data else list(map(end_of, after)), by_data
        self._passed: dict[tuple[tf.Operation, int], tf.Tensor] = {}
        self._open: tf.Tensor | None = None
        self._readers: list[tf.Operation] = []

    @cached_property
    def _may_be_clustered(self) -> bool:
        return not self.by_data and may_mix_kernels(tf.compat.v1.get_default_graph())

    def copy(
        self, op: tf.Operation, inputs: Sequence[tf.Tensor], activations: Sequence[int], name: str
    ) -> tf.Operation:
        """A copy of `op` that waits here. `activations` are the positions of its large inputs."""
        graph = tf.compat.v1.get_default_graph()
        # Control edges stop Grappler from fusing an op, so an input waits in its place if it can.
        positions = (activations or _gateable(op)) if self.by_data else activations[:1]
        gated = [self.passed(t) if index in positions else t for index, t in enumerate(inputs)]
        with graph.control_dependencies([] if positions else self._after):
            copy = copy_op(op, gated, graph, name)
        if self._may_be_clustered:
            # A Session may cluster unseen, and XLA would then merge the copy with its original.
            graphs.set_attribute(copy, "_XlaCompile", False)
        return copy

    def hold(self, op: tf.Operation, edits: Edits) -> None:
        """Makes `op` itself wait here, through one of its inputs."""
        for index in _gateable(op):
            edits.redirect(op, index, self.passed(op.inputs[index]))

    def passed(self, tensor: tf.Tensor) -> tf.Tensor:
        key = tensor.op, tensor.value_index
        if key not in self._passed:
            with tf.device(tensor.device):
                if not self.by_data:
                    with tf.control_dependencies(self._after):
                        self._passed[key] = tf.raw_ops.Identity(input=tensor, name="gate")
                else:
                    zero = tf.zeros([], tensor.dtype)
                    self._passed[key] = tf.where(self._always_true(), tensor, zero, name="gate")
                    _by_data(zero.graph)[self._passed[key].op] = self._readers
        return self._passed[key]

    def zeros(self, shape: Sequence[int | tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        """Zeros that XLA cannot make before the gate opens."""
        return tf.fill(
            tf.cast(shape, tf.int32), tf.cast(tf.logical_not(self._always_true()), dtype)
        )

    def _always_true(self) -> tf.Tensor:
        """XLA ignores control edges, but cannot see that a number is itself or else NaN."""
        if self._open is None:
            firsts = [x.outputs[:1] if isinstance(x, tf.Operation) else [x] for x in self._after]
            tensors = [tensor for first in firsts for tensor in first]
            flat = [tf.reshape(tensor, [-1]) for tensor in tensors if effects.is_data(tensor.dtype)]
            self._readers, samples = [tensor.op for tensor in flat], list(map(_sample, flat))
            # XLA copies cheap ops into their readers, which would then hold the sampled tensors.
            total = tf.tanh(tf.add_n(samples or [tf.zeros([])]))
            self._open = tf.logical_or(tf.equal(total, total), tf.math.is_nan(total))
        return self._open


def _sample(flat: tf.Tensor) -> tf.Tensor:
    """A float32 scalar that depends on a vector, even an empty or a complex one."""
    first = flat[:1]
    return tf.reduce_sum(
        tf.cast(tf.math.real(first) if first.dtype.is_complex else first, tf.float32)
    )


def _gateable(op: tf.Operation) -> list[int]:
    """One input that is not a shape or an axis. XLA needs those to be constants."""
    for index, tensor in enumerate(op.inputs):
        is_size = tensor.dtype in (tf.int32, tf.int64) and tensor.shape.rank in (0, 1, None)
        if not is_size and not (tensor.dtype.is_integer and tensor.op.type in traits.CONSTANTS):
            return [index]
    return []
