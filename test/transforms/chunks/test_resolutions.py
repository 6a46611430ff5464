"""Tiles pass through the ways in which Keras spells a dilation and an upsampling."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import assert_same, check, forced_chunks

import memory_saving_gradients as msg

RNG = np.random.default_rng(0)


def check_model(model, shape, **options):
    def step(gradients, x):
        return gradients(tf.reduce_mean(model(x) ** 2), model.trainable_variables)

    x = RNG.normal(size=shape)
    model(x[:1])
    check(step, x, **options)


@pytest.mark.slow
def test_convolutions_of_many_dilations_are_one_resolution():
    keras.utils.set_random_seed(0)
    convolution = partial(
        keras.layers.Conv2D, 16, 3, padding="same", activation="tanh", dtype="float64"
    )
    layers = [convolution(dilation_rate=rate) for rate in (2, 4, 6, 3)]
    model = keras.Sequential(
        [
            keras.Input((1024, 128, 1), dtype="float64"),
            *layers,
            keras.layers.Conv2D(1, 1, dtype="float64"),
        ]
    )
    check_model(model, (1, 1024, 128, 1), memory_budget=0.25, saves=4)


@pytest.mark.slow
def test_a_causal_networks_padded_input_is_tiled_too():
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((50_000, 32), dtype="float64")
    for rate in (1, 4, 16):
        convolution = keras.layers.Conv1D(32, 3, 1, "causal", dilation_rate=rate, dtype="float64")
        x += keras.ops.tanh(convolution(x))
    check_model(keras.Model(inputs, x), (1, 50_000, 32), memory_budget=0.1, saves=10)


@pytest.mark.slow
def test_an_upsampling_that_is_spelled_row_by_row_is_tiled():
    tf_keras.utils.set_random_seed(0)
    convolution = partial(
        tf_keras.layers.Conv3D, 16, 3, padding="same", activation="tanh", dtype="float64"
    )
    layers = [convolution(), tf_keras.layers.UpSampling3D(dtype="float64"), convolution()]
    model = tf_keras.Sequential([*layers, tf_keras.layers.Conv3D(1, 1, dtype="float64")])
    check_model(model, (1, 96, 24, 16, 1), memory_budget=0.15, saves=6)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("order", "is_folded"),
    [
        (lambda rows: [row for row in rows for _ in range(3)], True),
        (lambda rows: [*rows, *rows], False),
        (lambda rows: [row for row in rows[::-1] for _ in range(2)], False),
        (lambda rows: [row for row in rows[1:] for _ in range(2)], False),
    ],
    ids=["each in turn", "all twice", "backwards", "without the first"],
)
@pytest.mark.parametrize("batch", [2, None])
def test_only_a_true_repeat_of_rows_is_folded(order, is_folded, batch):
    w = tf.Variable(RNG.normal(size=(3, 2, 2)).astype("f4"))

    def traced(gradients):
        def step(x):
            h = tf.concat(order(tf.split(tf.nn.conv1d(x, w, 1, "SAME"), 9, 1)), 1)
            loss = tf.reduce_sum(tf.sin(tf.nn.conv1d(h, w, 1, "SAME")))
            return loss, gradients(loss, [w, x])

        spec = tf.TensorSpec((batch, 9, 2))
        return tf.function(step, autograph=False).get_concrete_function(spec)

    with forced_chunks(2, 1, tiles=4):
        ours = traced(partial(msg.gradients, memory_budget="1GiB", shape_hints={"x": (2, 9, 2)}))
    chunked = map(ours.graph.get_operation_by_name, msg.last_plan().chunked)
    assert any(op.type == "Tile" and op.name.startswith("concat") for op in chunked) == is_folded
    x = tf.constant(RNG.normal(size=(batch or 3, 9, 2)), tf.float32)
    assert_same(ours(x), traced(tf.gradients)(x))
