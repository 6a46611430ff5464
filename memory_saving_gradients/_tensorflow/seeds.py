"""Where TensorFlow and tf-keras keep the state of seeded draws."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from . import keras_classes
from .host import HOST


def host_variable(value: Sequence[int]) -> tf.Variable:
    """A plain one, which no strategy mirrors and the function being traced takes no note of."""
    with tf.init_scope(), tf.device(HOST):
        return resource_variable_ops.ResourceVariable(value, trainable=False, dtype=tf.int64)


def restore_layers(undo: contextlib.ExitStack, model: Any) -> None:
    """Has `undo` put back the seeds that tf-keras's layers count up at each trace."""
    for layer in keras_classes.sublayers(model):
        if keras_classes.is_keras(layer, "BaseRandomLayer") and layer._random_generator._built:
            generator = layer._random_generator
            undo.callback(setattr, generator, "_seed", generator._seed)


class Restarts:
    """Tells when TensorFlow has dropped its kernels, as `tf.random.set_seed` has it do.

    A seeded kernel of our own then draws its first number again.
    """

    def __init__(self) -> None:
        @tf.function(autograph=False)
        def draw() -> tf.Tensor:
            least, most = tf.unstack(tf.constant([0, tf.int64.max]))
            return tf.raw_ops.RandomUniformInt(shape=[1], minval=least, maxval=most, seed=1)[0]

        with tf.device(HOST):
            self._draw = draw.get_concrete_function()
        self._first = self._next()

    def _next(self) -> int:
        with tf.device(HOST):
            return int(self._draw())

    def has_happened(self) -> bool:
        """Whether the seed was set again since this was last asked."""
        return self._next() == self._first
