"""The gradient of rows that a loop only reads."""

from functools import partial

import keras
import pytest
import tensorflow as tf
from support import WIDTH, assert_same, compare, loss_of, weights

import memory_saving_gradients as msg
from benchmarks.measure import MIB

BATCH = 8


def sequence():
    return tf.random.stateless_normal((4, BATCH, WIDTH), (0, 0))


def recur(x, w, visit=lambda at: at, count=None):
    """As Keras writes it, with a state that is narrower than the rows."""
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x)
    count = tf.shape(x)[0] if count is None else count

    def step(at, h):
        return at + 1, tf.tanh(h + tf.tanh(rows.read(visit(at))) @ w[:, :2])

    start = 0, tf.zeros((BATCH, 2))
    return tf.while_loop(lambda at, _: at < count, step, start, parallel_iterations=1)[1]


def by_tape(loss, sources, **options):
    with msg.GradientTape(**options) as tape:
        tape.watch(sources)
        value = loss()
    return tape.gradient(value, sources)


def by_gradients(loss, sources, **options):
    return msg.gradients(loss(), sources, **options)


def by_stock(loss, sources):
    return tf.gradients(loss(), sources)


def traced(way, loss, wants_rows, w, spec=None):
    def step(x):
        return way(lambda: loss(x, w), tf.nest.flatten([w, x] if wants_rows else w))

    return tf.function(step, spec and [spec], autograph=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("way", "wants_rows", "budget"), [(by_gradients, False, 12 * MIB), (by_tape, True, 14 * MIB)]
)
def test_a_bidirectional_layer_keeps_a_budget_near_its_floor(way, wants_rows, budget):
    layer = keras.layers.Bidirectional(keras.layers.GRU(96, dropout=0.1, recurrent_dropout=0.1))
    x = tf.random.stateless_normal((32, 500, 32), (0, 0))
    layer.build(x.shape)
    ws = [w.value for w in layer.trainable_weights]

    def loss(x, _):
        return loss_of(layer(x, mask=x[..., 0] < 2, training=True))

    ours = traced(partial(way, memory_budget=budget), loss, wants_rows, ws)
    stock = traced(by_stock, loss, wants_rows, ws)
    _, worst = compare(lambda: stock(x), lambda: ours(x), 10, layer.variables, is_budget=True)
    assert worst <= budget


@pytest.mark.parametrize("way", [by_tape, by_gradients])
@pytest.mark.parametrize("count", [0, 3])
def test_rows_that_are_never_read_get_zeros_and_those_read_twice_a_sum(way, count):
    def loss(x, w):
        return loss_of(recur(x, w, lambda at: at // 2, count))

    x, (w,) = sequence(), weights(1)
    spec = tf.TensorSpec((None, BATCH, None))
    ours, stock = (traced(each, loss, True, w, spec) for each in (way, by_stock))
    assert_same(ours(x), stock(x))


def test_rows_can_be_wanted_by_a_later_derivative_alone():
    x, (w,) = sequence(), weights(1)

    def step(gradients, x):
        (slope,) = gradients(loss_of(recur(x, w)), [w])
        return gradients(loss_of(slope), [w, x])

    assert_same(*(tf.function(step, autograph=False)(g, x) for g in (msg.gradients, tf.gradients)))
