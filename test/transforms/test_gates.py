"""Copies wait for their turn, whatever TensorFlow makes of the graph afterwards."""

import functools

import pytest
import tensorflow as tf
from support import check, compare, data, loss_of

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


@pytest.mark.parametrize("is_by_hand", [False, True], ids=["planned", "regions"])
def test_a_cast_to_half_precision_is_not_moved_ahead_of_its_gate(is_by_hand):
    def block(h):
        half = tf.cast(h, tf.bfloat16)
        return h * tf.cast(tf.cos(tf.sin(tf.sin(half))), tf.float32)

    def step(x, gradients=tf.gradients, block=block):
        h = x
        for _ in range(24):
            h = block(h)
        return gradients(loss_of(h), x)

    x = tf.constant(data(2**14))
    every_block = functools.partial(msg.gradients, checkpoints="collection")
    way = (
        {"block": msg.checkpoint(block)}
        if is_by_hand
        else {"gradients": every_block, "block": lambda h: msg.mark(block(h))}
    )
    stock, ours = (tf.function(functools.partial(step, x, **w), autograph=False) for w in ({}, way))
    _, peak = compare(stock, ours, saves=1.25)
    # Each block's input is kept, and would be there in half precision besides.
    assert peak < 1.3 * 24 * x.numpy().nbytes


@pytest.mark.parametrize("is_by_hand", [False, True], ids=["planned", "regions"])
@pytest.mark.parametrize("arrange", [tf.identity, tf.transpose], ids=["as it is", "transposed"])
def test_a_widened_checkpoint_is_not_kept_narrow_as_well(is_by_hand, arrange):
    def step(x, gradients=tf.gradients, wrap=lambda block: block):
        h = x
        for _ in range(24):
            wide = arrange(tf.cast(tf.cast(h, tf.float32), tf.float64))
            h = wide * wrap(lambda h: tf.cos(tf.sin(tf.sin(h))))(wide)
        return gradients(loss_of(h), x)

    x = tf.constant(data(2**13), tf.float64)
    marked = {
        "gradients": functools.partial(msg.gradients, checkpoints="collection"),
        "wrap": lambda block: lambda h: block(msg.mark(h)),
    }
    way = {"wrap": msg.checkpoint} if is_by_hand else marked
    stock, ours = (tf.function(functools.partial(step, x, **w), autograph=False) for w in ({}, way))
    _, peak = compare(stock, ours, saves=1.25)
    # The product's gradient reads the block's result, which is outside a region.
    # The narrow tensors would add a half.
    assert peak < (1.35 + is_by_hand) * 24 * x.numpy().nbytes
