"""Grappler takes a CPU to have 256 MiB, so it treats these steps as it does one that fills a card."""

from functools import partial

import pytest
import tensorflow as tf
from allocator import held_by
from support import ACTIVATION, ROWS, assert_same, chain, compare, data, loss_of, weights

import memory_saving_gradients as msg
from memory_saving_gradients._transforms import additions

LARGE = 32

LAYERS = {
    "run of additions": lambda _, x: (tf.sin(x) + tf.cos(x) + x) / 2,
    "add_n": lambda _, x: tf.add_n([tf.sin(x), tf.cos(x), x]) / 2,
    "a term twice": lambda _, x: tf.add_n([tf.sin(x), x, tf.cos(x), x]) / 3,
}


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(additions, "_is_on_a_card", lambda *_: True)


@pytest.mark.sampled
@pytest.mark.parametrize("name", LAYERS)
def test_a_large_sum_leaves_nothing_allocated(name):
    ws, x = weights(10), tf.constant(data(LARGE * ROWS))
    step = tf.function(
        lambda gradients, x: gradients(loss_of(chain(x, ws, LAYERS[name])), ws), autograph=False
    )
    ours = partial(step, partial(msg.gradients, memory_budget=0.7, chunking=False), x)
    assert held_by(ours) < LARGE * ACTIVATION / 2
    compare(partial(step, tf.gradients, x), ours, saves=1.2)


def test_a_function_with_such_sums_can_be_differentiated_and_keeps_its_order():
    ws, x, count = weights(4), tf.constant(data(8 * ROWS)), tf.Variable(0.0)

    @tf.function(autograph=False)
    def step(gradients, x):
        with tf.control_dependencies([count.assign_add(1)]):
            x = tf.add_n([x, x * count, tf.sin(x)]) / 3
        return gradients(loss_of(chain(x, ws, LAYERS["add_n"])), ws)

    def second(gradients):
        count.assign(0)
        with tf.GradientTape() as tape:
            size = tf.linalg.global_norm(step(gradients, x))
        return [*tape.gradient(size, ws), count + 0]

    assert_same(second(msg.gradients), second(tf.gradients), 1e-4)


def test_a_term_of_another_shape_is_still_an_error():
    ws, x = weights(2), tf.constant(data(8 * ROWS))

    @tf.function(input_signature=[tf.TensorSpec(None)], autograph=False)
    def step(term):
        return msg.gradients(loss_of(chain(tf.add_n([x, tf.sin(x), term]), ws)), ws)

    step(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same size and shape"):
        step(x[:1])
