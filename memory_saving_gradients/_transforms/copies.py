"""Copies of ops, and tensors that only hold a place."""

from collections.abc import Sequence

import tensorflow as tf

from .._graph import functions, private


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], graph: tf.Graph, name: str
) -> tf.Operation:
    """A twin of `op` in `graph`, with the functions that it calls and without control inputs."""
    if graph is not op.graph:
        for callee in functions.callees(op):
            private.share_function(op.graph, graph, callee)
    copy = private.copy_op(op, inputs, graph, name)
    for original, output in zip(op.outputs, copy.outputs, strict=True):
        private.copy_handle_data(original, output)
    return copy


def dummy(like: tf.Tensor, name: str = "unused") -> tf.Tensor:
    """A tensor of the same type and static shape that takes no memory, and is never used."""
    if like.dtype == tf.variant:
        # XLA has no FakeParam of this type.
        return tf.raw_ops.TensorListReserve(
            element_shape=[1], num_elements=0, element_dtype=tf.float32, name=name
        )
    if like.dtype == tf.resource:
        scalar = tf.raw_ops.FakeParam(dtype=like.dtype, shape=[])
    else:
        scalar = tf.zeros([], like.dtype)
    result = tf.raw_ops.PlaceholderWithDefault(input=scalar, shape=None, name=name)
    result.set_shape(like.shape)
    return result
