"""The benchmarks' count of a compiled program's work, against sums that can be done by hand."""

import pytest
import tensorflow as tf

from benchmarks.compiled import work_of


def counted(function, *shapes):
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return work_of(compiled, *map(tf.ones, shapes))


@pytest.mark.slow
def test_products_loops_and_convolutions_are_counted():
    assert counted(lambda x: tf.sin(x) + 1, (1024, 256)) == (2 * 4 * 1024 * 256, 0)

    def repeated(x, w):
        return tf.while_loop(lambda i, _: i < 7, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]

    assert counted(repeated, (1024, 256), (256, 256)).flops == 7 * 2 * 1024 * 256 * 256

    def with_gradients(x, kernel):
        return tf.gradients(tf.sin(tf.nn.conv2d(x, kernel, 1, "SAME")), [x, kernel])

    one = 2 * (8 * 32 * 32 * 64) * (3 * 3 * 16)
    assert counted(with_gradients, (8, 32, 32, 16), (3, 3, 16, 64)).flops == 3 * one
