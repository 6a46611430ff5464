"""An inlined function does what its call would, and one that is not known to stays a call."""

from functools import partial

import keras
import numpy as np
import old_programs
import pytest
import tensorflow as tf
from outcomes import assert_alike, outcome_of
from support import assert_same, chain, compare, data, loss_of, weights
from tensorflow.python.ops import gradients_util

import memory_saving_gradients as msg

WIDE = tf.constant(np.random.default_rng(0).normal(size=(old_programs.WIDTH, 2048)), tf.float32)
X = np.random.default_rng(1).normal(size=(4096, old_programs.WIDTH)).astype("f4") * 3


@pytest.fixture(autouse=True)
def a_wide_layer(monkeypatch):
    def wide(h, w, state):
        own = tf.constant(WIDE.numpy())
        return tf.matmul(tf.tanh(h @ own), own, transpose_b=True) / 2048

    monkeypatch.setitem(old_programs.KINDS, "wide", wide)


def keras_model(old, is_ours):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(old_programs.WIDTH), keras.layers.Lambda(old, X.shape[1:])]
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return msg.enable(model) if is_ours else model


@pytest.mark.parametrize(
    ("form", "kind", "method"),
    [
        (old_programs.loaded, "scale", "predict"),
        (old_programs.loaded, "cond", "train"),
        (old_programs.loaded, "assert", "train"),
        (old_programs.wrapped, "unfetched update", "predict"),
    ],
)
def test_v1_code_saves_and_does_what_its_call_would(form, kind, method):
    def step(is_ours):
        old, variables = form([kind, "wide"])
        model = keras_model(old, is_ours)
        run = partial(model.train_on_batch, y=X) if method == "train" else model.predict_on_batch
        return run, [*variables, *model.weights]

    (stock, its), (ours, own) = step(False), step(True)
    for x in X, X / 9, X * 999:
        assert_alike(outcome_of(partial(ours, x), own), outcome_of(partial(stock, x), its))
    compare(partial(stock, X), partial(ours, X), saves=4, tolerance=1e-4)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("loop", "it has a v1 while_loop"),
        ("cond that reads", "it uses a variable or a table in a v1 cond"),
        ("cond within another", "it has a v1 cond within another"),
    ],
)
def test_the_plan_says_why_a_call_stays_whole(kind, reason):
    old, _ = old_programs.loaded([kind, "wide"])
    stock, ours = (keras_model(old, is_ours).predict_on_batch(X) for is_ours in (False, True))
    assert_same(ours, stock)
    assert reason in " ".join(str(msg.last_plan()).split())


def taped(block, ws, **options):
    """A step under stock's tape, and one under ours."""

    def step(tape_class, x):
        with tape_class() as tape:
            loss = loss_of(block(x))
        return loss, tape.gradient(loss, ws)

    kinds, x = (tf.GradientTape, partial(msg.GradientTape, **options)), tf.constant(data())
    return [partial(tf.function(partial(step, kind), autograph=False), x) for kind in kinds]


def test_a_function_with_an_attribute_that_is_not_known_stays_a_call():
    ws, attributes = weights(), {"_noinline": True}
    block = tf.function(lambda x: chain(x, ws), experimental_attributes=attributes)
    stock, ours = taped(block, ws)
    assert_same(ours(), stock())
    assert "its attribute _noinline" in " ".join(str(msg.last_plan()).split())


def test_a_compiled_function_in_a_plain_step_draws_xlas_numbers_or_saves():
    ws = weights()
    block = tf.function(lambda x: chain(x, ws), jit_compile=True)
    compare(*taped(block, ws))
    noisy = tf.function(
        lambda x: block(x) + tf.random.stateless_normal(x.shape, (1, 2)), jit_compile=True
    )
    stock, ours = taped(noisy, ws)
    assert_same(ours(), stock())
    assert "XLA compiles it by itself" in " ".join(str(msg.last_plan()).split())


def test_a_custom_gradient_may_close_over_what_no_result_needs():
    @tf.custom_gradient
    def wave(x):
        slope = tf.cos(x) / 2
        return tf.sin(x), lambda seed: seed * slope

    ws = weights()
    compare(*taped(tf.function(lambda x: wave(chain(x, ws))), ws))


def test_a_failed_assert_in_a_nested_function_lets_no_update_through():
    @tf.function
    def checked(x):
        tf.debugging.assert_less(tf.reduce_max(x @ tf.transpose(x)), 0.0)
        return x

    def step(x):
        with msg.GradientTape() as tape:
            loss = tf.reduce_sum(checked(x)[0] * w)
        w.assign_sub(tape.gradient(loss, w))

    w = tf.Variable(tf.ones(32))
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(step)(data())
    assert_same(w.read_value(), tf.ones(32))


def test_the_gradient_of_each_call_looks_at_that_call_alone(monkeypatch):
    """Its time then grows with the calls, and not with their square."""
    looked, reached = [], gradients_util._PendingCount
    monkeypatch.setattr(
        gradients_util, "_PendingCount", lambda *a: looked.append(reached(*a)) or looked[-1]
    )
    ws = weights(1)
    block = tf.function(lambda x: x + tf.tanh(x @ ws[0]) / 9)

    def blocks(x):
        for _ in range(36):
            x = block(x)
        return x

    stock, ours = taped(blocks, ws)
    ours.func.get_concrete_function(*ours.args)
    assert len(looked) >= 36 and max(len(counts) for _, counts, _ in looked) < 20
    compare(stock, ours)
