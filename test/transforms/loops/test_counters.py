"""A GPU's way to keep a loop's counters, run here on any device so that its values are checked."""

import pytest
import tensorflow as tf
from support import check, loss_of, weights

from memory_saving_gradients._transforms.loops import forward


@pytest.mark.parametrize("bound", [None, 41])
def test_a_counter_that_is_kept_as_a_shape_comes_back_whatever_its_sign(monkeypatch, bound):
    is_counter = lambda _, tensor: tensor.dtype == tf.int32 and tensor.shape.rank == 0  # noqa: E731
    monkeypatch.setattr(forward, "_goes_as_shape", is_counter)
    (w,) = weights(1)

    def body(i, h):
        return i + 1, tf.tanh(tf.tanh(h @ w) + tf.cast(i, h.dtype) / 40)

    def step(gradients, x):
        _, y = tf.while_loop(lambda i, _: i != 21, body, (-20, x), maximum_iterations=bound)
        return gradients(loss_of(y), w)

    check(step, saves=1.5)
