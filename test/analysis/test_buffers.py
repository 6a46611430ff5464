"""Which tensors share a buffer."""

import numpy as np
import tensorflow as tf
from support import DEPTH, WIDTH, check, loss_of, weights

import memory_saving_gradients as msg


def test_a_transpose_that_moves_no_axis_is_not_counted_as_a_copy():
    ws, x = weights(), np.random.default_rng(0).normal(size=(64, 64, WIDTH)).astype("f4")

    def step(gradients, x):
        for w in ws:
            x = tf.tanh(tf.tensordot(x, w, 1))
        return gradients(loss_of(x), ws)

    function = {"input_signature": [tf.TensorSpec((None, None, WIDTH))]}
    plain, _ = check(step, x, function=function, shape_hints={"xs_0": x.shape})
    assert DEPTH * x.nbytes <= msg.last_plan().plain_peak_bytes < 1.2 * plain
