"""Where the library runs the step, a limit is held against the allocator's count."""

import gc
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from allocator import untouched, working_memory
from support import WIDTH, assert_same, data

import memory_saving_gradients as msg
from benchmarks.measure import MIB, device, in_use
from memory_saving_gradients._analysis import extract
from memory_saving_gradients._keras import gauge
from memory_saving_gradients._profiler import peaks
from memory_saving_gradients._report.plan import details_of

X = tf.constant(data())


def stack(*first):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(WIDTH, "tanh", False, "orthogonal") for _ in range(30)]
    model = keras.Sequential([keras.Input((WIDTH,)), *first, *layers])
    model.compile(keras.optimizers.SGD(0.1), lambda _, z: tf.reduce_mean(z * z))
    return model


def settled(model):
    """The worst peak after the first steps."""
    for _ in range(7):
        model.train_on_batch(X, X)
    return working_memory(lambda: model.train_on_batch(X, X), is_warm=True)


def misjudging(factor):
    size = extract.Shapes.bytes
    return mock.patch.object(extract.Shapes, "bytes", lambda *args: int(size(*args) * factor))


@pytest.mark.slow
def test_an_estimate_that_is_too_low_is_corrected_and_no_step_is_lost():
    stock, model = stack(), msg.enable(stack(), memory_budget=10 * MIB)
    with misjudging(1 / 4):
        assert settled(model) <= 10 * MIB < settled(stock)
    assert_same(model.get_weights(), stock.get_weights(), 1e-4)


@pytest.mark.slow
def test_an_estimate_that_is_too_high_gives_back_some_of_the_time():
    model = msg.enable(stack(), memory_budget=24 * MIB)
    # An earlier test's peak, if it is within the plan, would be taken as this step's bound.
    tf.config.experimental.reset_memory_stats(device())
    with misjudging(3):
        model.train_on_batch(X, X)
        first = msg.last_plan()
        assert settled(model) <= 24 * MIB
        assert len(msg.last_plan().recomputed) < len(first.recomputed)
        # Other sizes have shown no room to spare.
        model.train_on_batch(*[tf.concat([X, X[:64]], 0)] * 2)
        assert msg.last_plan().peak_bytes <= 24 * MIB


def test_a_limit_that_no_plan_meets_in_fact_warns_once():
    model = msg.enable(stack(), memory_budget=2 * MIB)
    with misjudging(1 / 4), pytest.warns(UserWarning, match="was passed: a step") as said:
        for _ in range(12):
            model.train_on_batch(X, X)
    assert len(said) == 1


@pytest.mark.alone
def test_the_users_peak_counter_stays_and_steady_steps_are_not_measured(monkeypatch):
    measured, step_peaks = [], gauge.step_peaks
    monkeypatch.setattr(gauge, "step_peaks", lambda *a: measured.append(a) or step_peaks(*a))
    model = msg.enable(stack(), memory_budget=10 * MIB)
    tf.zeros((64 * MIB,), tf.uint8)
    before = tf.config.experimental.get_memory_info(device())["peak"]
    for _ in range(6):
        model.train_on_batch(X, X)
    assert tf.config.experimental.get_memory_info(device())["peak"] == before
    assert len(measured) == 1


@pytest.mark.alone
def test_a_step_runs_unmeasured_while_the_user_profiles_it():
    model = msg.enable(stack(), memory_budget=10 * MIB)
    assert 0 < msg.profile(model.train_on_batch, X, X).peak_bytes <= 10 * MIB


def test_a_guess_starts_lean_and_relaxes_where_a_step_shows_wide_room():
    halves = lambda x: tf.dynamic_partition(x, tf.cast(x[:, 0] > 0, tf.int32), 2)[0]  # noqa: E731
    model = stack(keras.layers.Lambda(halves, output_shape=(WIDTH,)))
    msg.enable(model, memory_budget="256MiB").train_on_batch(X, X)
    assert msg.last_plan().recomputed and "is a guess" in " ".join(str(msg.last_plan()).split())
    assert np.isfinite([model.train_on_batch(X, X) for _ in range(2)]).all()
    assert not msg.last_plan().recomputed


@pytest.mark.parametrize("inner", ["draws", "a loop"])
def test_a_step_of_very_many_ops_is_not_put_through_the_profiler(inner):
    layers = {
        "draws": lambda x: keras.layers.Dropout(0.3)(keras.layers.Dense(2048)(x), training=True),
        "a loop": keras.layers.GRU(4),
    }
    given = keras.Input((None, 16))
    model = keras.Model(given, keras.layers.Dense(4)(layers[inner](given)))
    x = tf.ones((8, 256, 16) if inner == "draws" else (1, 8000, 16))
    msg.enable(model, memory_budget=8 * MIB)
    untouched(64 * MIB)  # The allocator's own peak then says nothing.
    with mock.patch.object(peaks, "recording", side_effect=AssertionError):
        assert working_memory(lambda: model.predict_on_batch(x), 1) <= 8 * MIB
    assert details_of(msg.last_plan()).launches > gauge._MOST_TRACED


def test_a_model_that_is_garbage_does_not_count_as_held():
    def others():
        msg.enable(stack(), device_memory=in_use() + 64 * MIB).train_on_batch(X[:8], X[:8])
        return details_of(msg.last_plan()).other_bytes

    clean, cycle = others(), [untouched(32 * MIB)]
    cycle.append(cycle)
    gc.disable()
    try:
        del cycle
        assert others() < clean + 8 * MIB
    finally:
        gc.enable()
