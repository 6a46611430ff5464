"""Keeps the two sides of a max pooling's gradient from one run."""

import tensorflow as tf

from .. import _op_types
from .._graph import private


def pool_again(gradient: tf.Operation) -> tf.Tensor | None:
    """The pooled form of the input that this op now reads, if it reads another.

    cuDNN finds each window's maximum by comparing the two, and finds none in a copy that is off in
    the last bit. Keeping the input would give up a convolutional network's largest tensors.
    """
    kind = _op_types.POOLING_GRADIENTS.get(gradient.type)
    if kind is None:
        return None
    image, pooled, _, *window = gradient.inputs
    if pooled.op.type == kind and pooled.op.inputs[0] is image:
        return None
    names = {attribute.name for attribute in private.op_definition(kind).attr}
    attributes = {name: value for name, value in gradient.node_def.attr.items() if name in names}
    with tf.device(gradient.device):
        again = private.create_op(kind, [image, *window], [image.dtype], attributes).outputs[0]
    again.set_shape(pooled.shape)
    return again
