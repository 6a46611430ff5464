"""Tiles that the planner chooses, in whole models at a batch of one."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import held_by, working_memory
from support import assert_same, check, forced_chunks, in_float64

import memory_saving_gradients as msg
from benchmarks import models
from benchmarks.gpu import gradient_step
from benchmarks.measure import gradient_error

SIDE, WIDTH = 384, 16
IMAGE = SIDE * SIDE * WIDTH * 4


def network(k=keras, side=SIDE, norm=None):
    """Two resolutions and a skip between them."""
    k.utils.set_random_seed(0)

    def block(x):
        for _ in range(2):
            x = k.layers.DepthwiseConv2D(3, padding="same", use_bias=not norm)(x)
            x = k.layers.Activation("tanh")(norm()(x) if norm else x)
        return x

    inputs = k.Input((side, side, 1))
    skip = block(k.layers.Dense(WIDTH)(inputs))
    below = k.layers.UpSampling2D()(block(k.layers.AveragePooling2D(2)(skip)))
    return k.Model(inputs, k.layers.Dense(2)(block(skip + below)))


def batch(rows=SIDE, columns=SIDE):
    x = np.random.default_rng(0).normal(size=(1, rows, columns, 1)).astype("f4")
    return x, (x[..., 0] > 0).astype("i4")


def is_tiled():
    return "in tiles that overlap by" in str(msg.last_plan())


def assert_as_exact(ours, stock, model, x, y, tolerance=1e-5):
    """A sum over 150,000 pixels in float32 is itself not exact to 1e-5, so float64 is the judge."""
    if gradient_error(ours, stock) <= tolerance:
        return
    exact = in_float64(models.Workload(model, x, y))
    for own, plain, right in zip(ours, stock, exact, strict=True):
        assert_same(own, right, max(tolerance, gradient_error(plain, right)))


@pytest.mark.slow
def test_a_budget_below_a_few_whole_images_is_met():
    work = models.Workload(network(), *map(tf.constant, batch()))
    stock = gradient_step(work, work.loss, tf.gradients)
    ours = gradient_step(work, work.loss, partial(msg.gradients, memory_budget=3 * IMAGE))
    # As in stock, the gradient of the loss's mean is folded. It has one channel.
    assert held_by(ours) < 2 * IMAGE / WIDTH, "Some tile has become a constant."
    assert_as_exact(ours(), stock(), work.model, *batch())
    assert is_tiled() and working_memory(ours, 5) <= min(3 * IMAGE, working_memory(stock, 1) / 3)


@pytest.mark.slow
def test_a_volume_of_odd_sizes_trains_in_tiles():
    layers, rng = keras.layers, np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    body = [layers.Conv3D(24, 3, padding=p, activation="tanh") for p in ("same", "valid")]
    body += [layers.Conv3D(8, (3, 2, 1), 2, "same"), layers.Conv3DTranspose(2, 3, 2)]
    model = keras.Sequential([keras.Input((301, 19, 18, 1)), *body])
    x = rng.normal(size=(1, *model.input_shape[1:])).astype("f4")
    y = np.zeros((1, *model.output_shape[1:-1]), "i4")
    work = models.Workload(model, tf.constant(x), tf.constant(y))
    stock = gradient_step(work, work.loss, tf.gradients)
    ours = gradient_step(work, work.loss, partial(msg.gradients, memory_budget=0.3))
    assert_as_exact(ours(), stock(), model, x, y)
    assert is_tiled() and working_memory(ours, 3) < 0.3 * working_memory(stock, 1)


@pytest.mark.slow
def test_in_mixed_precision_tiles_are_no_further_from_float64_than_stock():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        work = models.Workload(network(), *map(tf.constant, batch()))
    finally:
        keras.config.set_dtype_policy("float32")
    stock = gradient_step(work, work.loss, tf.gradients)
    ours = gradient_step(work, work.loss, partial(msg.gradients, memory_budget=2 * IMAGE))
    assert_as_exact(ours(), stock(), work.model, *batch(), tolerance=2**-6)
    assert is_tiled() and working_memory(ours) <= 2 * IMAGE < working_memory(stock, 1) / 2


@pytest.mark.slow
def test_a_step_with_open_sizes_is_right_at_sizes_that_were_not_planned():
    model = network(side=None)
    spec = [tf.TensorSpec((None, None, None, 1)), tf.TensorSpec([None] * 3, tf.int32)]

    def traced(gradients, **options):
        def step(x, y):
            return gradients(models.cross_entropy(y, model(x)), model.trainable_weights, **options)

        return tf.function(step, autograph=False, input_signature=spec)

    hints = {"x": (1, SIDE, SIDE, 1), "y": (1, SIDE, SIDE)}
    stock, ours = traced(tf.gradients), traced(msg.gradients, memory_budget=0.3, shape_hints=hints)
    for x, y in batch(), batch(202, 54), batch(2, 6), [np.repeat(t, 3, 0) for t in batch(50, 8)]:
        assert_as_exact(ours(x, y), stock(x, y), model, x, y)
    fed = [*map(tf.constant, batch())]
    assert is_tiled() and 3 * working_memory(lambda: ours(*fed), 2) < working_memory(
        lambda: stock(*fed), 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [keras, tf_keras], ids=["spelt out", "fused"])
def test_normalisation_trains_in_tiles_and_its_averages_advance_once(k):
    x, y = map(tf.constant, batch())
    stock, model = (network(k, norm=k.layers.BatchNormalization) for _ in range(2))
    for own in stock, msg.enable(model, memory_budget=4 * IMAGE):
        own.compile(k.optimizers.SGD(0.1), models.cross_entropy)
        own.train_on_batch(x, y)
    # A sum over 150,000 pixels in float32 is itself only so exact, and a fused kernel's least.
    assert_same(model.get_weights(), stock.get_weights(), 1e-3)
    plain, peak = (working_memory(lambda m=m: m.train_on_batch(x, y), 2) for m in (stock, model))
    assert is_tiled() and peak <= 4 * IMAGE < plain / 3


@pytest.mark.slow
def test_evaluation_and_prediction_run_in_tiles():
    x, y = map(tf.constant, batch(2 * SIDE))
    stock, model = (network(side=None) for _ in range(2))
    for own in stock, msg.enable(model, memory_budget=2 * IMAGE):
        own.compile("sgd", models.cross_entropy)
    for run in lambda m: m.test_on_batch(x, y), lambda m: m.predict_on_batch(x):
        assert_same(np.asarray(run(model)), np.asarray(run(stock)))
        plain, peak = (working_memory(lambda m=m, run=run: run(m), 2) for m in (stock, model))
        assert is_tiled() and peak <= 2 * IMAGE < plain / 2


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_variance_over_tiles_keeps_its_accuracy_at_a_large_mean(is_fused):
    x = np.random.default_rng(0).normal(1000, size=(1, 41, 16, 4)).astype("f4")
    scale = tf.Variable(tf.ones(4))

    def variance(gradients):
        def step(x):
            image = tf.nn.max_pool2d(x * scale, 1, 1, "SAME")
            if is_fused:
                result, _, spread = tf.compat.v1.nn.fused_batch_norm(image, scale, scale)
            else:
                result, spread = image, tf.nn.moments(image, [0, 1, 2])[1]
            return spread, gradients(tf.reduce_sum(tf.sin(result)) + spread, scale)

        return tf.function(step, autograph=False)(tf.constant(x))[0].numpy()

    exact = x.astype("f8").var((0, 1, 2), ddof=int(is_fused))
    with forced_chunks(3, 1, tiles=2):
        ours = variance(lambda *args: msg.gradients(*args, memory_budget="1GiB"))
    assert any("mean" in name.lower() for name in msg.last_plan().chunked)
    assert abs(ours - exact).max() <= max(abs(variance(tf.gradients) - exact).max(), 1e-6)


PICKS = {
    "shifted": lambda z, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y[:, 1:], z[:, :-1]),
    "gathered": lambda z, y: tf.gather(tf.nn.log_softmax(z), y, batch_dims=2),
    "the last ones": lambda z, y: keras.ops.take_along_axis(
        tf.nn.log_softmax(z[:, -400:-1]), y[:, -399:, None], -1
    ),
}


@pytest.mark.parametrize("name", PICKS)
def test_logits_are_chunked_through_a_shift_or_a_gather(name):
    rng = np.random.default_rng(0)
    w = tf.Variable(rng.normal(size=(16, 8000)) / 4, dtype=tf.float32)
    x, y = rng.normal(size=(2, 512, 16)).astype("f4"), rng.integers(8000, size=(2, 512), dtype="i4")

    def step(gradients, x, y):
        return gradients(tf.reduce_sum(PICKS[name](x @ w, y)), [w])

    check(step, x, y, saves=3, memory_budget=0.25)
