"""Kinds of steps that an estimate could miss. No step here is measured before it is held to its limit."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from allocator import fill_holes, peaks, untouched, working_memory
from support import ROWS, WIDTH, assert_same, chain, check, data, loss_of, needs_numpy_2, weights

import memory_saving_gradients as msg
from benchmarks.measure import MIB, peak_of
from memory_saving_gradients._keras import gauge

SIZED_BY_DATA = {
    "mask": lambda x: tf.boolean_mask(x, x[:, 0] > -9),
    "slice": lambda x: x[: ROWS - tf.cast(x[0, 0] > 9, tf.int32)],
    "partition": lambda x: tf.concat(tf.dynamic_partition(x, tf.cast(x[:, 0] > 0, "int32"), 2), 0),
    "unique": lambda x: tf.gather(x, tf.unique(tf.argsort(x[:, 0])).y),
    "cond": lambda x: tf.cond(x[0, 0] > 9, lambda: x[:5], lambda: x),
}


@pytest.mark.parametrize("name", SIZED_BY_DATA)
def test_a_budget_holds_where_a_size_depends_on_the_data(name):
    ws = weights(24)
    step = lambda gradients, x: gradients(loss_of(chain(SIZED_BY_DATA[name](x), ws)), ws)  # noqa: E731
    plain, peak = check(step, memory_budget=9 * MIB, saves=1.3)
    assert peak <= 9 * MIB and msg.last_plan().plain_peak_bytes == pytest.approx(plain, rel=0.2)


def test_a_budget_holds_where_a_large_tensor_is_handed_a_gap_of_twice_its_size():
    x, ws = tf.ones((1024, 4)), [tf.fill((4, 2048), 0.1), tf.fill((2048, 4), 0.01)]

    @tf.function(autograph=False)
    def step(gradients, x, *ws):
        return gradients(loss_of(tf.tanh(x @ ws[0]) @ ws[1]), ws)

    ours = partial(msg.gradients, memory_budget=21 * MIB)
    assert_same(step(ours, x, *ws), step(tf.gradients, x, *ws))
    _fillers, gap, _wall = fill_holes(), untouched(15 * MIB), untouched(16 * MIB)
    del gap
    plain, peak = (peak_of(partial(step, way, x, *ws)) for way in (tf.gradients, ours))
    assert peak <= 21 * MIB and peak < plain


def traced(loss, spec=None, **options):
    ws = weights(1)
    return tf.function(
        lambda x: msg.gradients(loss(x, *ws), ws, **options), spec and [spec], autograph=False
    )


def warns_once(step, fitting, larger, match):
    step(fitting)
    with pytest.warns(UserWarning, match=match) as said:
        step(larger), step(larger)
    assert len(said) == 1


def test_a_longer_input_warns_even_if_it_has_no_more_entries():
    step = traced(
        lambda x, w: loss_of(tf.nn.softmax(tf.matmul(x @ w, x, transpose_b=True))),
        tf.TensorSpec((None, None, WIDTH)),
        memory_budget="16MiB",
        shape_hints={"x": (16, 128, WIDTH)},
    )
    warns_once(step, tf.ones((8, 128, WIDTH)), tf.ones((1, 2048, WIDTH)), "inputs are larger")


def test_a_loop_that_runs_longer_than_was_guessed_warns():
    def loss(x, w):
        body = lambda i, h: (i + 1, tf.tanh(h @ w))  # noqa: E731
        return loss_of(tf.while_loop(lambda i, _: i < x[0, 0], body, (0.0, x))[1])

    step = traced(loss, memory_budget="1MiB")
    warns_once(step, tf.fill((64, WIDTH), 9.0), tf.fill((64, WIDTH), 2000.0), "loops of 128")


def test_ragged_rows_that_are_longer_than_was_guessed_warn():
    def loss(x, w):
        rows = tf.RaggedTensor.from_value_rowids(x, tf.cast(x[:, 0], tf.int64), 64)
        return loss_of(tf.tanh(rows.to_tensor() @ w))

    even = np.repeat(np.arange(64, dtype="f4"), 64 * WIDTH).reshape(-1, WIDTH)
    step = traced(loss, memory_budget="8MiB")
    warns_once(step, tf.constant(even), tf.zeros_like(even), "depend on the data")


def test_open_sizes_without_hints_never_show_that_the_plain_step_fits():
    ws = weights()
    step = tf.function(lambda x: msg.gradients(loss_of(chain(x, ws)), ws, memory_budget="1GiB"))
    step.get_concrete_function(tf.TensorSpec((None, WIDTH)))
    assert msg.last_plan().peak_bytes < msg.last_plan().plain_peak_bytes / 2


def wide(optimizer, mode=None):
    layers = [keras.layers.Dense(512, "tanh") for _ in range(12)]
    model = keras.Sequential([keras.Input((512,)), *layers])
    if mode:
        model.quantize(mode)
        for layer in layers:
            layer.enable_lora(2)
    model.compile(optimizer, "mse")
    return model, tf.constant(data(16 * 32).reshape(-1, 512))


def recurrent():
    model = keras.Sequential([keras.Input((40, 4)), keras.layers.LSTM(64, activation="relu")])
    model.compile("sgd", lambda _, z: loss_of(z))
    return model, tf.constant(data(5 * 512).reshape(512, 40, 4))


MODELS = {
    "weight decay": (lambda: wide(keras.optimizers.AdamW()), 7),
    "momentum": (lambda: wide(keras.optimizers.SGD(momentum=0.9, weight_decay=0.1)), 7),
    "averaging": (lambda: wide(keras.optimizers.RMSprop(use_ema=True, clipnorm=1.0)), 8),
    "int8": (lambda: wide("sgd", "int8"), 7),
    "iterations side by side": (recurrent, 12),
}


@pytest.mark.slow
@needs_numpy_2
@pytest.mark.parametrize("name", MODELS)
def test_a_budget_holds_from_the_first_step(name, monkeypatch):
    monkeypatch.setattr(gauge.Gauge, "is_due", lambda *_: False)
    (build, mebibytes), peaks, trained = MODELS[name], [], []
    for is_ours in (False, True):
        keras.utils.set_random_seed(0)
        model, x = build()
        if is_ours:
            msg.enable(model, memory_budget=mebibytes * MIB)
        peaks.append(working_memory(lambda m=model, x=x: m.train_on_batch(x, x), 5))
        trained.append([w.numpy() for w in model.trainable_weights if w.ndim > 1])
    assert_same(trained[1], trained[0], 1e-4)
    assert peaks[1] <= mebibytes * MIB < peaks[0]


@pytest.mark.parametrize("room", [1.1, 1.2])
def test_the_floor_is_no_higher_than_the_defaults_plan(room):
    """The filter's gradient has the largest block, and nothing is recomputed.

    Loops that filled the room below it would leave a gap of 1.2 times its size, which it would get.
    """
    x, kernel = tf.random.stateless_normal((2, 32, 32, 3), [0, 0]), tf.fill((3, 3, 3, 16), 0.1)

    @tf.function(autograph=False)
    def step(gradients, x, kernel):
        rows = tf.reshape(tf.nn.conv2d(x, kernel, 1, "SAME"), (8, 1024, 4))
        return gradients(
            loss_of(tf.nn.softmax(rows @ tf.transpose(rows, (0, 2, 1))) @ rows), kernel
        )

    step(msg.gradients, x, kernel)
    budget = int(room * msg.last_plan().peak_bytes)
    ours = partial(step, partial(msg.gradients, memory_budget=budget), x, kernel)
    assert_same(ours(), step(tf.gradients, x, kernel), 1e-4)
    assert working_memory(ours, 5) <= budget


MADE_EARLY = {
    "sine": lambda _, x: (tf.sin(x) + tf.cos(x) + x) / 2,
    "abs": lambda _, x: tf.abs(x) - 0.3,
    "gelu": lambda _, x: 2 * tf.nn.gelu(x, approximate=True),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", MADE_EARLY)
def test_a_share_holds_in_a_loop_whose_gradient_formulas_could_start_early(name):
    ws = weights(16)
    step = lambda gradients, x: gradients(loss_of(chain(x, ws, MADE_EARLY[name])), ws)  # noqa: E731
    _, peak = check(step, data(16 * ROWS), memory_budget=0.1, saves=8)
    assert msg.last_plan().chunked and peak <= 0.1 * msg.last_plan().plain_peak_bytes


def test_a_prediction_with_no_chunks_is_left_in_stocks_order():
    given = keras.Input((128, 128, 4))
    branches = [keras.layers.Conv2D(16, 3, padding="same")(given) for _ in range(6)]
    total = branches[0]
    for branch in branches[1:]:
        total = keras.layers.Conv2D(16, 3, padding="same", activation="relu")(total) + branch
    stock, model = keras.Model(given, total), msg.enable(keras.Model(given, total))
    x = np.ones((1, 128, 128, 4), "f")
    # A first step leaves small buffers in the heap's gaps, so both are counted after both of those.
    model.predict_on_batch(x)
    plain = working_memory(lambda: stock.predict_on_batch(x), 10)
    # TensorFlow runs the branches in any order, so the peaks of one graph vary by a tensor or two.
    assert min(peaks(lambda: model.predict_on_batch(x), 10)) <= plain
    assert msg.last_plan().peak_bytes == msg.last_plan().plain_peak_bytes
