"""A tape differentiates `gradients` of calls, loops and branches as it does those of plain ops."""

from functools import cache, partial

import numpy as np
import pytest
import tensorflow as tf
from random_graphs import traced
from support import assert_same

import memory_saving_gradients as msg

RNG = np.random.default_rng(0)
A, B = (tf.Variable(RNG.normal(size=(8, 8)) / 2) for _ in range(2))
X = tf.constant(RNG.normal(size=(32, 8)))


def layer(h):
    return tf.sin(tf.sigmoid(h @ A) @ B) + h


def looped(h):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, layer(h)), (0, h))[1]


def twice(function):
    return lambda h: function(function(h))


# Each runs the layer twice.
BLOCKS = {
    "call": lambda: twice(traced(layer)),
    "nested": lambda: traced(lambda h: traced(layer)(layer(h))),
    "compiled": lambda: tf.function(twice(layer), jit_compile=True, autograph=False),
    "cond": lambda: lambda h: layer(tf.cond(tf.reduce_sum(h) < 1e9, lambda: layer(h), lambda: -h)),
    "loop": lambda: looped,
    "loop in a call": lambda: traced(looped),
    "scan": lambda: lambda h: msg.scan(lambda h, _: (layer(h), None), h, tf.zeros(2))[0],
    "region": lambda: msg.checkpoint(lambda h: traced(layer)(layer(h))),
}
WAYS = {
    "both ours": (msg.GradientTape, msg.gradients),
    "our tape": (msg.GradientTape, tf.gradients),
    "our gradients": (tf.GradientTape, msg.gradients),
    "persistent": (partial(tf.GradientTape, persistent=True), msg.gradients),
}


def penalised(tape_class, gradients, block, orders):
    def step(x):
        with tape_class() as tape:
            tape.watch(x)
            middle = tf.sin(x @ A)
            slope = y = tf.sin(block(middle))
            for _ in range(orders):
                (slope,) = gradients(tf.sin(slope), x)
            loss = tf.reduce_mean(slope**2) + tf.reduce_mean(y)
        return tape.gradient(loss, [A, B, middle, x])

    return traced(step)(X)


@cache
def of_plain_ops(orders):
    return penalised(tf.GradientTape, tf.gradients, twice(layer), orders)


QUICK = [
    ("call", "both ours"),
    ("call", "our gradients"),
    ("cond", "our tape"),
    ("loop", "both ours"),
]


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=() if (name, way) in QUICK else pytest.mark.slow)
        for name in BLOCKS
        for way in WAYS
    ],
)
def test_a_gradient_penalty_is_that_of_the_plain_ops(name, way):
    assert_same(penalised(*WAYS[way], BLOCKS[name](), 1), of_plain_ops(1), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["call", "loop"])
def test_so_is_a_penalty_on_a_second_derivative(name):
    assert_same(penalised(*WAYS["our gradients"], BLOCKS[name](), 2), of_plain_ops(2), 1e-9)


def test_our_tape_differentiates_an_accumulators_product():
    """That calls a function on each op's result, before any tape has seen the op."""

    def step(tape_class, x):
        with tape_class() as tape:
            with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
                y = layer(x)
            product = accumulator.jvp(y)
        return tape.gradient(product, [A, B])

    ours, stock = (traced(partial(step, kind))(X) for kind in (msg.GradientTape, tf.GradientTape))
    assert_same(ours, stock, 1e-9)


@pytest.mark.parametrize("name", ["call", "region"])
def test_an_accumulator_differentiates_our_gradients_of_a_call(name):
    def step(gradients, block, x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            (slope,) = gradients(tf.sin(block(tf.sin(x @ A))), x)
        return accumulator.jvp(slope)

    ours = traced(partial(step, msg.gradients, BLOCKS[name]()))(X)
    assert_same(ours, traced(partial(step, tf.gradients, twice(layer)))(X), 1e-9)


def test_under_patch_and_round_a_region_stocks_own_names_are_right_too():
    assert_same(
        penalised(tf.GradientTape, tf.gradients, BLOCKS["region"](), 1), of_plain_ops(1), 1e-9
    )
    with msg.patch():
        patched = penalised(tf.GradientTape, tf.gradients, BLOCKS["call"](), 1)
    assert_same(patched, of_plain_ops(1), 1e-9)
