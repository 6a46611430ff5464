"""Random TensorFlow 1 code, as a loaded SavedModel or a wrapped function, and ways to call it."""

import tempfile

import keras
import numpy as np
import tensorflow as tf
from hypothesis import strategies as st
from support import v1_control_flow

import memory_saving_gradients as msg

v1 = tf.compat.v1
WIDTH = 8
MATRIX = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("f4") / 3


def _is_large(h):
    return tf.reduce_max(tf.abs(h)) > 5


def _after(op, h):
    with tf.control_dependencies([op]):
        return tf.identity(h)


def _unfetched(h, w, state):
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, state.assign_add(tf.reduce_mean(h) + 1))
    return h - state


def _unfetched_check(h, w, state):
    v1.assert_less(tf.reduce_max(h), -99.0)
    return h


def _within_another(h, w, state):
    def inner():
        return tf.cond(tf.reduce_sum(h) > 0, lambda: h / 3, lambda: tf.sin(h))

    return tf.cond(_is_large(h), inner, lambda: h * 2)


KINDS = {
    "dense": lambda h, w, state: h + tf.tanh(h @ w),
    "scale": lambda h, w, state: h * tf.cond(_is_large(h), lambda: 1 / 9, lambda: 1.0),
    "cond": lambda h, w, state: tf.cond(_is_large(h), lambda: h / 2, lambda: tf.sin(h)),
    "cond that reads": lambda h, w, state: tf.cond(_is_large(h), lambda: h @ w, lambda: h + state),
    "cond within another": _within_another,
    "loop": lambda h, w, state: tf.while_loop(
        lambda i, _: i < 2, lambda i, h: (i + 1, h + tf.sin(h) / 2), (0, h)
    )[1],
    "assert": lambda h, w, state: _after(v1.assert_less(h, 500.0), h),
    "check": lambda h, w, state: _after(tf.debugging.check_numerics(h, "bad"), h),
    "update": lambda h, w, state: _after(state.assign_add(0.25), h),
    "unfetched update": _unfetched,
    "unfetched assert": _unfetched_check,
}


def _code(kinds, h, w, state):
    for kind in kinds:
        # In v1 code, reads and writes with no edge between them would race.
        with tf.control_dependencies([h] if "update" in kinds else []):
            h = KINDS[kind](h, w, state)
    return h + tf.tanh(h @ w)


def loaded(kinds):
    """A function of one tensor, and its variables."""
    with tempfile.TemporaryDirectory() as folder:
        with v1_control_flow(), tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, (None, WIDTH))
            y = _code(kinds, x, v1.Variable(MATRIX), v1.Variable(0.5))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, f"{folder}/old", {"x": x}, {"y": y})
        model = tf.saved_model.load(f"{folder}/old")
    return lambda x: model.signatures["serving_default"](x=x)["y"], list(model.variables)


def wrapped(kinds):
    variables = [tf.Variable(MATRIX), tf.Variable(0.5)]
    old = v1.wrap_function(lambda x: _code(kinds, x, *variables), [tf.TensorSpec((None, WIDTH))])
    return lambda x: old(x), variables


def _under_keras(method):
    def way(old, is_ours):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(WIDTH), keras.layers.Lambda(old, output_shape=(WIDTH,))]
        model = keras.Sequential([keras.Input((WIDTH,)), *layers])
        model.compile(keras.optimizers.SGD(1e-3), "mae")
        model = msg.enable(model, memory_budget=0) if is_ours else model
        run = getattr(model, method)
        return lambda x: run(x) if method.startswith("predict") else run(x, 0 * x), model.weights

    return way


def _by_hand(kind):
    def way(old, is_ours):
        w, options = tf.Variable(MATRIX), {"memory_budget": 0} if is_ours else {}
        call = msg.checkpoint(old) if is_ours and kind == "region" else old

        def step(x):
            if kind == "gradients":
                loss = tf.reduce_mean(tf.sin(call(x @ w)))
                (slope,) = (msg.gradients if is_ours else tf.gradients)(loss, w, **options)
            else:
                is_planned, lasts = is_ours and kind != "region", kind == "persistent tape"
                with (
                    msg.GradientTape(lasts, **options)
                    if is_planned
                    else tf.GradientTape(lasts) as tape
                ):
                    loss = tf.reduce_mean(tf.sin(call(x @ w)))
                slope = tape.gradient(loss, w)
            w.assign_sub(slope / 100)
            return loss, slope

        return tf.function(step, autograph=False), [w]

    return way


# Each gives a function of a batch, and its own variables.
WAYS = {
    **{name: _under_keras(f"{name}_on_batch") for name in ("predict", "test", "train")},
    **{name: _by_hand(name) for name in ("gradients", "tape", "persistent tape", "region")},
}
_BATCH = np.random.default_rng(1).normal(size=(512, WIDTH)).astype("f4") / 2
# They take either branch, fail the assert, and go on after that.
FEEDS = [_BATCH, _BATCH * 20, np.full_like(_BATCH, np.nan), _BATCH * 2]
programs = st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4)
