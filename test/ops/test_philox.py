"""The compiled generator gives the numbers of TensorFlow's own kernel, bit for bit."""

import numpy as np
import pytest
import tensorflow as tf

from memory_saving_gradients._ops import philox

KEY = tf.constant([2**63 + 12345678901], tf.uint64)
# Its low word overflows within the draw.
COUNTER = tf.constant([2**64 - 20, 2**40 + 7], tf.uint64)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
@pytest.mark.parametrize("is_open", [False, True])
def test_runs_are_those_of_the_whole_draw(dtype, is_open):
    whole = tf.raw_ops.StatelessRandomUniformV2(
        shape=[11, 7, 9], key=KEY, counter=COUNTER, alg=1, dtype=dtype
    )
    runs = tf.function(lambda *sizes: philox.runs(KEY, COUNTER, dtype, *sizes), autograph=False)
    for start, rows in (2, 3), (6, 1):
        drawn = runs(*map(tf.constant if is_open else int, (11, 7, 9, start, rows)))
        assert np.array_equal(np.reshape(drawn, (11, rows, 9)), whole[:, start : start + rows])
