"""Zeros and masks must not stay allocated, one for each layer."""

from functools import partial

import pytest
import tensorflow as tf
from allocator import held_by
from support import (
    ACTIVATION,
    MIB,
    ROWS,
    assert_same,
    chain,
    compare,
    data,
    loss_of,
    session_step,
    v1_weights,
    weights,
)

import memory_saving_gradients as msg

# Beyond the 10 MiB up to which such tensors are left to be one constant.
LARGE = 22


def masked(_, x):
    ones = tf.ones(x.shape)
    return x * (tf.linalg.band_part(ones, -1, 0) + ones) / 2


LAYERS = {
    "clip": lambda _, x: tf.clip_by_value(x, -0.9, 0.9),
    "zeros": lambda _, x: tf.where(x > -0.9, x, tf.zeros_like(x)),
    "unused half": lambda _, x: tf.tile(tf.split(x, 2, 1)[0], [1, 2]),
    "mask": masked,
}


@pytest.mark.parametrize(
    ("name", "chunking"), [*((name, False) for name in LAYERS), ("unused half", True)]
)
def test_they_are_made_in_every_step(name, chunking):
    ws, x = weights(8), tf.constant(data(LARGE * ROWS))
    step = tf.function(
        lambda gradients, x: gradients(loss_of(chain(x, ws, LAYERS[name])), ws), autograph=False
    )
    ours = partial(msg.gradients, chunking=chunking)
    assert held_by(lambda: step(ours, x)) < LARGE * ACTIVATION / 2
    compare(lambda: step(tf.gradients, x), lambda: step(ours, x), saves=1.5)


@pytest.mark.parametrize("name", ["clip", "unused half"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_regions_make_them_in_every_step_too(name, is_nested):
    ws, x = weights(16), tf.constant(data())

    def forward(wrap, x):
        for at in range(0, 16, 2):
            x = wrap(partial(chain, ws=ws[at : at + 2], after=LAYERS[name]))(x)
        return loss_of(x)

    @tf.function(autograph=False)
    def step(wrap, x):
        with tf.GradientTape() as tape:
            loss = (tf.function(forward, autograph=False) if is_nested else forward)(wrap, x)
        return tape.gradient(loss, ws)

    stock = partial(step, lambda block: block, x)
    assert held_by(lambda: step(msg.checkpoint, x)) < 3 * ACTIVATION
    compare(stock, lambda: step(msg.checkpoint, x))


def test_also_where_the_plain_step_fits():
    ws, x = weights(8), tf.constant(data(LARGE * ROWS))
    step = tf.function(
        lambda gradients, x: gradients(loss_of(chain(x, ws, LAYERS["clip"])), ws), autograph=False
    )
    ours = partial(msg.gradients, memory_budget="1GiB")
    assert held_by(lambda: step(ours, x)) < 2.5 * LARGE * ACTIVATION
    assert_same(step(ours, x), step(tf.gradients, x))


def test_in_a_session():
    def build(gradients, x):
        ws = v1_weights()
        return gradients(loss_of(chain(x, ws, LAYERS["unused half"])), ws)

    stock, ours = (session_step(partial(build, g)) for g in (tf.gradients, msg.gradients))
    assert held_by(ours) < 2 * ACTIVATION
    compare(stock, ours)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "unused half"])
def test_in_tiles(name):
    x = tf.random.stateless_normal((1, 512, 512, 16), [0, 0])
    kernels = [tf.random.stateless_normal((3, 3, 16, 16), [1, n], 0, 0.08) for n in range(6)]
    layers = {**LAYERS, "unused half": lambda _, x: tf.concat(tf.split(x, 2, 3)[:1] * 2, 3)}

    @tf.function(autograph=False)
    def step(gradients, x, *kernels):
        for kernel in kernels:
            x = tf.tanh(layers[name](0, tf.nn.conv2d(x, kernel, 1, "SAME") / 3)) * 3
        return gradients(loss_of(x), kernels)

    ours = partial(msg.gradients, memory_budget=60 * MIB)
    assert held_by(lambda: step(ours, x, *kernels)) < 2 * MIB
    assert "tile" in str(msg.last_plan())
    _, peak = compare(
        lambda: step(tf.gradients, x, *kernels), lambda: step(ours, x, *kernels), is_budget=True
    )
    assert peak <= 60 * MIB
