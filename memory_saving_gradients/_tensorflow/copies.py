"""Copies of ops, and tensors that only hold a place."""

from collections.abc import Sequence

import tensorflow as tf

from . import formulas, functions, graphs


def copy_op(
    op: tf.Operation,
    inputs: Sequence[tf.Tensor],
    graph: tf.Graph,
    name: str,
    like: Sequence[tf.TensorSpec] = (),
) -> tf.Operation:
    """A twin of `op` in `graph`, on its device and with its functions, but no control inputs.

    `like` gives its outputs other shapes.
    """
    if graph is not op.graph:
        for callee in functions.functions_used(op):
            functions.share_function(op.graph, graph, callee)
    attributes = graphs.attributes_of(op, graph)
    if like:
        attributes.pop("_output_shapes", None)
    copy = graphs.create_op(graph, op.type, inputs, like or op.outputs, attributes, name)
    if copy.device != op.device and (op.device or graph is op.graph):
        graphs.set_device(copy, op.device)
    formulas.copy_gradient(op, copy)
    for original, output in zip(op.outputs, copy.outputs, strict=True):
        graphs.copy_handle_data(original, output)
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
