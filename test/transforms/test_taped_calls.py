"""A nested function that our own tape records, or a stock one under `patch`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROWS, WIDTH, assert_same, chain, compare, data, every, loss_of, weights

import memory_saving_gradients as msg


def steps(body, **function):
    """Stock's and ours. `body` gets a tape's class."""
    made = (
        tf.function(lambda *args, tape=tape: body(tape, *args), autograph=False, **function)
        for tape in (tf.GradientTape, msg.GradientTape)
    )
    return tuple(made)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_residual_with_second_derivatives_in_a_function_runs_in_chunks_of_its_points(is_patched):
    ws, x = weights(4), tf.constant(data(50_000))

    def program(tape_class):
        @tf.function
        def losses(x):
            y = tf.reduce_sum(chain(x, ws), 1, keepdims=True)
            curvature = tf.gradients(tf.gradients(y, x)[0][:, :1], x)[0][:, :1]
            return y, loss_of(curvature[100:]) + loss_of(y[:100])

        @tf.function
        def step(x):
            with tape_class() as tape:
                loss = losses(x)[1]
            return tape.gradient(loss, ws)

        return step.get_concrete_function(x)

    stock = program(tf.GradientTape)
    if is_patched:
        with msg.patch():
            ours = program(tf.GradientTape)
    else:
        ours = program(msg.GradientTape)
    assert msg.last_plan().chunked
    compare(lambda: stock(x), lambda: ours(x), saves=2.3)


def test_a_compiled_call_in_a_compiled_step_saves():
    ws, x = weights(), tf.constant(data())
    model = tf.function(lambda x: chain(x, ws), jit_compile=True)

    def body(tape_class, x):
        with tape_class() as tape:
            loss = loss_of(model(x))
        return tape.gradient(loss, ws)

    stock, ours = steps(body, jit_compile=True)
    compare(lambda: stock(x), lambda: ours(x), saves=2)


def test_effects_lookups_custom_gradients_and_calls_within_calls():
    ws, table, counter = weights(), tf.Variable(data(100)), tf.Variable(0.0)
    dropout, norm = keras.layers.Dropout(0.1, seed=1), keras.layers.BatchNormalization()
    norm.build((ROWS, WIDTH))
    doubled = tf.custom_gradient(lambda x: (tf.identity(x), lambda slope: 2 * slope + 0 * x))
    effects = tf.function(
        lambda x: (
            doubled(norm(dropout(x, training=True), training=True)) + 0 * counter.assign_add(1)
        )
    )
    model = tf.function(lambda ids: chain(tf.gather(table, ids), ws, every(12, effects)))

    def body(tape_class, ids):
        with tape_class() as tape:
            loss = loss_of(model(ids) - 1)
        slopes = tape.gradient(loss, [table, *ws])
        assert isinstance(slopes[0], tf.IndexedSlices)
        return slopes, counter + 0, norm.moving_mean + 0

    stock, ours = steps(body)
    ids, state = np.arange(ROWS) % 100, [counter, *dropout.variables, *norm.variables]
    compare(lambda: stock(ids), lambda: ours(ids), state=state, saves=2, cancels=True)


def test_arguments_that_repeat_or_follow_from_each_other_and_unused_results_are_as_in_stock():
    used, aside, idle = (tf.Variable(2.0) for _ in range(3))
    inner = tf.function(lambda a, b, c, _: (a * b * c * used, aside * a, a, tf.argmax([a, b])))

    def body(tape_class, x):
        with tape_class() as tape:
            tape.watch(x)
            y = x * used
            product, _, same, _ = inner(x, y, x, idle * 1)
            loss = inner(product, same, y, y)[0] * same
        return tape.gradient(loss, [x, y, used, aside, idle, product])

    stock, ours = (step(tf.constant(0.7)) for step in steps(body))
    assert [slope is None for slope in ours] == [slope is None for slope in stock]
    assert_same(*([slope for slope in side if slope is not None] for side in (ours, stock)))
