"""`mark`: a checkpoint placed by hand."""

from typing import TypeVar

import tensorflow as tf

from .._analysis.contents import COLLECTION
from .._tensorflow import autograph
from .._tensorflow.keras_classes import is_keras

T = TypeVar("T")


@autograph.unconverted
def mark(tensor: T) -> T:
    """Adds `tensor` to the "checkpoints" collection and returns it. Does nothing eagerly.

    >>> @tf.function
    ... def step(x):
    ...     kept = msg.mark(tf.sin(model(x), name="kept"))
    ...     return msg.gradients(tf.reduce_sum(model(kept)), model.trainable_variables)
    >>> grads = step(x)
    >>> "kept:0" in msg.last_plan().checkpoints
    True
    """
    for part in tf.nest.flatten(tensor, expand_composites=True):
        if is_keras(part, "KerasTensor"):
            raise TypeError(
                f"mark got the symbolic Keras tensor {part.name!r}, which is in no graph. Call "
                "mark inside a layer's call, or wrap it in a Lambda layer."
            )
        if tf.is_symbolic_tensor(part):
            part.graph.add_to_collection(COLLECTION, part)
    return tensor
