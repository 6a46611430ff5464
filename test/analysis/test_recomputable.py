"""Draws that TensorFlow calls stateless, wherever they hide. A copy would draw other numbers."""

import numpy as np
import pytest
import tensorflow as tf
from support import ROWS, chain, compare, data, loss_of, weights

import memory_saving_gradients as msg

BLOCKS, LAYERS = 6, 5


def on_one_row(draw, h):
    function = tf.function(draw, autograph=False).get_concrete_function(h)
    return tf.raw_ops.MapDefun(
        arguments=[tf.stop_gradient(h)[None]],
        captured_inputs=[],
        output_types=[h.dtype],
        output_shapes=[(ROWS, 1)],
        f=function,
    )[0][0]


PLACES = {
    "call": lambda draw, h: tf.function(draw, autograph=False)(h),
    "call in a call": lambda draw, h: tf.function(
        lambda h: tf.function(draw, autograph=False)(h), autograph=False
    )(h),
    "branch in a call": lambda draw, h: tf.function(
        lambda h: tf.cond(h[0, 0] < 99, lambda: draw(h), lambda: h[:, :1]), autograph=False
    )(h),
    "MapDefun": on_one_row,
}


def in_turn(block, h, ws):
    for first in range(0, len(ws), LAYERS):
        h = block(h, ws[first : first + LAYERS])
    return h


def scanned(scan):
    return lambda block, h, ws: scan(lambda h, _: (block(h, ws[:LAYERS]), ()), h, tf.range(12))[0]


def unrolled(fn, h, xs):
    for _ in range(xs.shape[0]):
        h, _ = fn(h, None)
    return h, ()


WAYS = {
    "plan": (in_turn, in_turn, msg.GradientTape),
    "checkpoint": (in_turn, lambda block, *a: in_turn(msg.checkpoint(block), *a), tf.GradientTape),
    "scan": (scanned(unrolled), scanned(msg.scan), tf.GradientTape),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("place", PLACES)
def test_a_hidden_draw_runs_once(place, way):
    ws, x, drawn = weights(BLOCKS * LAYERS), tf.constant(data()), []

    def numbers(_):
        drawn.append(None)
        return np.random.default_rng(len(drawn)).uniform(0.5, 1.5, (ROWS, 1)).astype("f4")

    def draw(h):
        found = tf.numpy_function(numbers, [tf.stop_gradient(h[0])], h.dtype, stateful=False)
        return tf.stop_gradient(tf.ensure_shape(found, (ROWS, 1)))

    def block(h, ws):
        return chain(h * tf.stop_gradient(PLACES[place](draw, h)), ws)

    def run(forward, kind):
        @tf.function(autograph=False)
        def step(x):
            with kind() as tape:
                loss = loss_of(forward(block, x, ws))
            return tape.gradient(loss, ws[:LAYERS])

        return lambda: drawn.clear() or step(x)

    stock, ours, tape = WAYS[way]
    compare(run(stock, tf.GradientTape), run(ours, tape), saves=1.5)
    assert len(drawn) == (12 if way == "scan" else BLOCKS)


def test_a_region_saves_inside_a_call_that_pools_at_random():
    """The loss is a square in `x`, so its gradient must give it back, whatever was drawn."""
    x = tf.random.stateless_normal((4, 128, 128, 8), [0, 0])
    kernel = tf.random.stateless_normal((3, 3, 8, 8), [0, 1]) / 6

    @tf.function(autograph=False)
    def block(h):
        h = tf.nn.fractional_avg_pool(h, [1, 1.01, 1.01, 1])[0]
        for _ in range(6):
            h = tf.nn.leaky_relu(tf.nn.conv2d(h, kernel, 1, "SAME"))
        return h

    def run(block):
        @tf.function(autograph=False)
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = loss_of(block(block(block(block(x)))))
            return tf.reduce_sum(tape.gradient(loss, x) * x) / loss

        return lambda: step(x)

    compare(run(block), run(msg.checkpoint(block)), saves=1.5, tolerance=1e-4)
