"""Control flow inside nested functions and regions. The property tests nest more deeply."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from nested_programs import WIDTH, Program, step_of
from support import assert_same, compare, counting_copies, loss_of

import memory_saving_gradients as msg

X = np.random.default_rng(0).normal(size=(2048, WIDTH)).astype("f4")


def both_sides(wrappers, leaf, way, **options):
    parts = wrappers.split(", ")
    steps = [step_of(parts, leaf, way, is_ours, turns=25, **options) for is_ours in (False, True)]
    return [lambda step=step, x=tf.constant(X): step(x) for step in steps]  # noqa: B008


@pytest.mark.parametrize(
    ("wrappers", "leaf", "way"),
    [
        ("call, long loop, cond", "read", "gradients"),
        ("call, long loop", "defun with gradient", "gradients"),
        ("region, call, long loop", "silu", "eager"),
        ("else, region, call, stepping, long loop", "write", "eager"),
        ("region, call, case, long loop", "custom", "stock tape"),
        ("region, call, long loop", "defun with gradient", "stock tape"),
    ],
)
def test_a_nested_program_saves_and_gives_the_same(wrappers, leaf, way):
    compare(*both_sides(wrappers, leaf, way), saves=1.5)


@pytest.mark.parametrize(
    ("wrappers", "leaf", "way"),
    [
        ("twice, else, long loop", "custom", "tape"),
        ("call, case, cond, long loop", "read", "gradients"),
        ("call, loop, long loop", "silu", "tape"),
        ("else, scan", "read", "stock tape"),
        ("loop, scan", "custom", "stock tape"),
    ],
)
def test_a_replayed_loop_in_a_branch_or_a_loop_lets_its_iterations_go(wrappers, leaf, way):
    compare(*both_sides(wrappers, leaf, way), saves=3)


@pytest.mark.parametrize("wrappers", ["call, long loop", "twice, else, long loop"])
def test_both_peaks_of_a_loop_in_a_nested_function_are_estimated(wrappers):
    sides = both_sides(wrappers, "read", "gradients", shape_hints={"x": X.shape})
    plain, peak = compare(*sides, saves=3)
    plan = msg.last_plan()
    assert 0.9 * plain < plan.plain_peak_bytes < 1.5 * plain
    assert 0.9 * peak < plan.peak_bytes < 2 * peak


@pytest.mark.parametrize("wrappers", ["scan", "else, scan"])
def test_a_scan_is_planned_with_one_segment_at_a_time(wrappers):
    _, peak = compare(*both_sides(wrappers, "read", "tape", shape_hints={"x": X.shape}), saves=3)
    assert 0.9 * peak < msg.last_plan().peak_bytes < 2 * peak


def test_a_hinted_length_reaches_a_loop_in_a_nested_function():
    x = tf.constant(np.random.default_rng(0).normal(size=(32, 600, 16)).astype("f4"))
    model = keras.Sequential([keras.Input((None, 16)), keras.layers.LSTM(32)])

    def traced(gradients, **options):
        nested = tf.function(lambda x: model(x), autograph=False)
        step = tf.function(
            lambda x: gradients(loss_of(nested(x)), model.trainable_weights, **options),
            [tf.TensorSpec((None, None, 16))],
            autograph=False,
        )
        return lambda: step(x)

    ours = traced(msg.gradients, shape_hints={"x": x.shape})
    plain, peak = compare(traced(tf.gradients), ours, saves=2)
    plan = msg.last_plan()
    assert 0.9 * plain < plan.plain_peak_bytes < 2 * plain and 0.9 * peak < plan.peak_bytes
    assert "128 times" not in str(plan)


def test_loops_in_a_function_keep_the_values_that_they_write_and_still_save():
    compare(*both_sides("call, long loop, loop", "write", "tape"), saves=2)


@pytest.mark.parametrize("branching", ["cond", "else", "case"])
def test_a_branch_in_a_nested_function_keeps_the_variables_that_its_gradient_reads(branching):
    stock, ours = both_sides(f"call, {branching}", "read", "gradients")
    assert_same(ours(), stock())
    assert msg.last_plan().recomputed


@pytest.mark.slow
@pytest.mark.parametrize("wrappers", ["call, cond", "twice, long loop"])
def test_a_second_derivative_passes_through_the_control_flow_of_a_nested_function(wrappers):
    def second(gradients):
        program = Program(lambda block: block, turns=25)
        block = program.block(wrappers.split(", "), "read")

        @tf.function(autograph=False)
        def step(x):
            (slope,) = gradients(tf.reduce_sum(block(x) ** 2), [x])
            return gradients(tf.reduce_sum(slope**2), [x, program.w])

        return step(tf.constant(X[:33]))

    with counting_copies() as counts:
        assert_same(second(msg.gradients), second(tf.gradients))
    assert counts


@pytest.mark.parametrize("options", [{}, {"device_memory": "16GiB"}], ids=str)
def test_a_model_trains_with_the_ctc_loss(options):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(16, 50, 8)).astype("f4"), rng.integers(1, 5, (16, 6))
    steps = []
    for is_ours in (False, True):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(256, "tanh") for _ in range(16)]
        model = keras.Sequential([keras.Input((50, 8)), *hidden, keras.layers.Dense(5)])
        model.compile(keras.optimizers.SGD(1e-3), keras.losses.CTC())
        model = msg.enable(model, **options) if is_ours else model
        steps.append(lambda m=model: (np.float32(m.train_on_batch(x, labels)), m.get_weights()))
    if options:
        assert_same(steps[1](), steps[0]())
    else:
        compare(*steps, saves=1.3)
