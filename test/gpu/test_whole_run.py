"""Training, validation, prediction and the data all keep to the card."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import needs_numpy_2

import memory_saving_gradients as msg
from benchmarks.measure import MIB


def highest():
    return tf.config.experimental.get_memory_info("GPU:0")["peak"]


@pytest.mark.slow
@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_arrays_and_predictions_stay_on_the_host(k):
    model = k.Sequential([k.Input((256,)), k.layers.Dense(256)])
    model.compile("sgd", "mse", jit_compile=False)
    x, how = np.zeros((65536, 256)), {"batch_size": 2048, "verbose": 0}
    msg.enable(model, device_memory="32MiB").fit(x, x, validation_split=0.5, **how)
    model.evaluate(x, x, **how)
    assert model.predict(x, **how).shape == x.shape and highest() <= 32 * MIB
    msg.disable(model).predict(x, **how)
    assert highest() > 64 * MIB


@pytest.mark.slow
@needs_numpy_2
@pytest.mark.parametrize("is_compiled", [False, True], ids=["graph", "xla"])
def test_a_whole_run_fits_a_fifth_of_its_plain_evaluation(is_compiled, tmp_path):
    card = tf.config.list_physical_devices("GPU")[0]
    tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(400)])
    layers = [keras.layers.Dense(16384, "tanh"), keras.layers.Dense(16)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", "mse", jit_compile=is_compiled)
    x, how = np.zeros((65536, 16), "f4"), {"batch_size": 32768, "verbose": 0}
    msg.enable(model, device_memory="auto").fit(x, x, epochs=2, validation_data=(x, x), **how)
    model.evaluate(x, x, **how)
    assert msg.last_plan().plain_peak_bytes >= 2000 * MIB
    model.save(tmp_path / "model.keras")
    loaded = msg.enable(keras.saving.load_model(tmp_path / "model.keras"), device_memory="auto")
    assert loaded.predict(x, **how).shape == model.predict(x, **how).shape == x.shape


@pytest.mark.slow
@pytest.mark.mock(TF_DISABLE_RZ_CHECK=0)
def test_what_cudnn_takes_to_tune_a_new_size_is_not_taken_for_the_steps_peak():
    def plan_after(sides):
        layers = [keras.layers.Conv2D(32, 3, padding="same", activation="tanh") for _ in range(12)]
        model = keras.Sequential([keras.Input((None, None, 32)), *layers])
        model.compile("sgd", lambda y, z: tf.nn.l2_loss(y - z), jit_compile=False)
        spec = tf.TensorSpec((1, None, None, 32))
        batches = tf.data.Dataset.from_generator(
            lambda: ((np.ones((1, side, side, 32), "f"),) * 2 for side in sides),
            output_signature=(spec, spec),
        )
        msg.enable(model, memory_budget="1000MiB")
        model.fit(batches, steps_per_epoch=len(sides), verbose=0, shuffle=False)
        return msg.last_plan().peak_bytes, len(msg.last_plan().recomputed)

    # The open trace's second step is measured, and its size is new.
    assert plan_after([1024, 1020]) == plan_after([1024, 1020, 1022, 1021])


@pytest.mark.slow
@pytest.mark.mock
def test_a_share_never_compiles_a_plain_step_that_xlas_autotuner_could_not_hold(monkeypatch):
    tuned = os.environ["XLA_FLAGS"].replace("autotune_level=0", "autotune_level=4")
    monkeypatch.setenv("XLA_FLAGS", tuned)
    card = tf.config.list_physical_devices("GPU")[0]
    tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(2048)])
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(2**15)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, jit_compile=True)
    msg.enable(model, memory_budget=0.1)
    model.train_on_batch(np.ones((2**15, 64), "f"), np.zeros(2**15, "i"))
    assert highest() <= 0.1 * msg.last_plan().plain_peak_bytes
