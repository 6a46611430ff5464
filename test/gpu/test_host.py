"""The card's memory, under a real cap, while the host holds what does not fit."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import fill_holes, untouched
from support import IS_2_16

import memory_saving_gradients as msg
from benchmarks.measure import MIB, cap_card
from memory_saving_gradients._report.plan import details_of
from memory_saving_gradients._tensorflow import places

CARD, WIDTH = 256, 1024
HOW = {"batch_size": 256, "verbose": 0}
X = np.zeros((768, WIDTH), "f4")


def cap(mebibytes=CARD):
    cap_card(mebibytes)


def deep(k, depth, optimizer="adam", width=WIDTH):
    """Each layer has 4 MiB of weights."""
    layers = (k.layers.Dense(width, "tanh") for _ in range(depth))
    model = k.Sequential([k.Input((width,)), *layers])
    model.compile(optimizer, "mse", jit_compile=True)
    return model


def highest():
    return tf.config.experimental.get_memory_info("GPU:0")["peak"]


def on_host():
    return details_of(msg.last_plan()).host


@pytest.mark.parametrize(
    "k", [keras, pytest.param(tf_keras, marks=pytest.mark.slow)], ids=["keras", "tf_keras"]
)
def test_an_optimizer_whose_state_does_not_fit_trains(k):
    cap()
    msg.enable(deep(k, 24), device_memory="auto").fit(X, X, **HOW)
    # TensorFlow 2.16 gives cuBLAS no workspace of 32 MiB, and so has room for more of the state.
    assert on_host().state >= (64 if IS_2_16 else 128) * MIB
    assert "On the host" in str(msg.last_plan())


@pytest.mark.slow
def test_a_model_that_is_larger_than_the_card_trains_evaluates_and_predicts():
    cap()
    with tf.device("CPU"):
        model = deep(keras, 80)
    msg.enable(model, device_memory="auto")
    assert model.predict(X, **HOW).shape == X.shape
    model.fit(X, X, epochs=2, validation_data=(X, X), **HOW)
    assert on_host().weights >= 128 * MIB and on_host().state == 640 * MIB
    moves = places.moves
    model.fit(X, X, validation_data=(X, X), **HOW)
    assert places.moves == moves
    # They do not fit, so they stay, and a function that XLA compiles says what to do.
    msg.disable(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Call the model eagerly"):
        model.predict(X, **HOW)
    assert model(X[:8]).shape == (8, WIDTH)


@pytest.mark.slow
def test_gradients_wait_on_the_host_for_loss_scaling_and_global_clipping():
    cap()
    inner = keras.optimizers.AdamW(global_clipnorm=1.0)
    with tf.device("CPU"):
        model = deep(keras, 64, keras.optimizers.LossScaleOptimizer(inner))
    msg.enable(model, device_memory="auto").fit(X, X, **HOW)
    assert on_host().tensors >= 128 * MIB


@pytest.mark.slow
def test_a_named_card_holds_from_the_first_step_on_where_nothing_caps_it():
    msg.enable(deep(keras, 24), device_memory=f"{CARD}MiB").fit(X, X, epochs=2, **HOW)
    assert highest() <= CARD * MIB


@pytest.mark.slow
def test_kept_tensors_wait_on_the_host_below_the_floor_and_no_variable_moves():
    """Examples that are mixed cannot be chunked, and draws that hold state cannot be repeated."""

    class Noisy(keras.layers.Layer):
        def call(self, x):
            return tf.tanh(x - tf.reduce_mean(x, 0)) * tf.random.uniform(tf.shape(x))

    cap(512)
    layers = [one for _ in range(40) for one in (keras.layers.Dense(512), Noisy())]
    model, x = keras.Sequential([keras.Input((512,)), *layers]), np.zeros((8192, 512), "f4")
    model.compile("sgd", "mse", jit_compile=True)
    msg.enable(model, device_memory="auto")
    for _ in range(3):
        model.train_on_batch(x, x)
    assert on_host().tensors >= 256 * MIB and not places.moves


@pytest.mark.slow
def test_disable_brings_variables_back_and_an_older_compiled_trace_then_runs():
    model = deep(keras, 48)
    older = tf.function(model, jit_compile=True, autograph=False)
    older(X)
    msg.enable(model, device_memory="200MiB").train_on_batch(X, X)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"disable\(model\) brings them back"):
        older(X)
    msg.disable(model).train_on_batch(X, X)
    assert older(X).shape == X.shape and all("GPU" in v.value.device for v in model.weights)


@pytest.mark.slow
def test_weights_that_are_only_read_are_pinned_again_after_they_are_set(calls_of):
    cap()
    with tf.device("CPU"):
        model = deep(keras, 80)
    msg.enable(model, device_memory="auto").predict(X, **HOW)
    lodging, pinned = model.train_step.enabled._runners["predict"].lodging, []
    assigns = calls_of(places, "_adopting")
    for is_set in (False, True):
        if is_set:
            model.set_weights(model.get_weights())
        lodging._next_pin = 0
        model.predict(X, **HOW)
        pinned.append(len(assigns))
    assert pinned == [0, on_host().weights // (4 * MIB)]


@pytest.mark.slow
def test_a_table_that_takes_half_of_the_card_trains_with_adam():
    cap(768)
    with tf.device("CPU"):
        layers = [keras.layers.Embedding(3 * 2**18, 128), keras.layers.Flatten()]
        model = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
    model.compile("adam", "mse", jit_compile=True)
    msg.enable(model, device_memory="auto").fit(np.zeros((768, 8), "i4"), X, **HOW)
    assert on_host().state == 768 * MIB


@pytest.mark.slow
def test_variables_that_part_the_free_memory_are_moved_out_of_its_way():
    cap(1024)
    model, x = deep(keras, 8, width=256), tf.zeros((65536, 256))
    temporary, holes = untouched(480 * MIB), fill_holes()
    model.optimizer.build(model.trainable_variables)
    del temporary, holes
    with pytest.raises(tf.errors.ResourceExhaustedError):
        untouched(800 * MIB)
    msg.enable(model, device_memory="auto").train_on_batch(x, x)
    assert untouched(800 * MIB) is not None
