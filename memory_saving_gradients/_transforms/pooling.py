"""Keeps the two sides of a max pooling's gradient from one run."""

import tensorflow as tf

from .._tensorflow import graphs, op_types


def pool_again(gradient: tf.Operation) -> tf.Tensor | None:
    """The pooled form of the input that this op now reads, if it reads another.

    cuDNN finds each window's maximum by comparing the two, and finds none in a copy that is off in
    the last bit. Keeping the input would give up a convolutional network's largest tensors.
    """
    kind = op_types.POOLING_GRADIENTS.get(gradient.type)
    if kind is None:
        return None
    image, pooled, _, *window = gradient.inputs
    if pooled.op.type == kind and pooled.op.inputs[0] is image:
        return None
    names = {attribute.name for attribute in graphs.op_definition(kind).attr}
    attributes = {name: value for name, value in gradient.node_def.attr.items() if name in names}
    with tf.device(gradient.device):
        return graphs.create_op(image.graph, kind, [image, *window], [pooled], attributes).outputs[
            0
        ]
