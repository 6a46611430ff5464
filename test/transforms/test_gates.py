"""Copies wait for their turn, whatever TensorFlow makes of the graph afterwards."""

import tensorflow as tf
from support import check, loss_of

import memory_saving_gradients as msg
from memory_saving_gradients._transforms.gates import Gate


def test_a_gate_after_a_call_waits_for_its_result():
    slow = tf.function(lambda x: x @ x @ x @ x, autograph=False)

    @tf.function(autograph=False)
    def times(x):
        y = slow(x)
        with tf.control_dependencies([tf.identity(y)]):
            done = tf.timestamp()
        gated = Gate([y.op], by_data=False).passed(x)
        return y, done, tf.numpy_function(lambda _: tf.timestamp(), [gated], tf.float64, False)

    start = tf.timestamp()
    _, done, passed = times(tf.ones((1024, 1024)))
    assert passed - start > (done - start) / 2


def test_a_normalisations_two_factors_are_not_multiplied_out_ahead_of_their_gate():
    scales = [tf.Variable(tf.linspace(0.5, 1.5, 4096)) for _ in range(36)]

    def step(gradients, x):
        h = x
        for scale in scales:
            h = tf.sin(h * tf.math.rsqrt(tf.reduce_mean(h * h, -1, True) + 1) * scale)
        return gradients(loss_of(h), x)

    _, peak = check(step, tf.random.stateless_normal((64, 4096), (1, 2)), saves=3)
    assert peak < 1.25 * msg.last_plan().peak_bytes
