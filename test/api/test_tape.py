import warnings

import numpy as np
import pytest
import tensorflow as tf
from support import ROWS, assert_same, chain, compare, data, loss_of, weights

import memory_saving_gradients as msg


def check_tape(step, saves=2.0, **function):
    """Compares `step(tape_class, x)` under the stock tape and ours."""
    x = tf.constant(data())
    stock, ours = (tf.function(step, **function) for _ in range(2))
    compare(lambda: stock(tf.GradientTape, x), lambda: ours(msg.GradientTape, x), saves)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_nested_sources_and_output_gradients(jit_compile):
    ws, unused = weights(), tf.Variable(1.0)

    def step(tape_class, x):
        with tape_class() as tape:
            tape.watch(x)
            y = chain(x, ws)
            targets = {"a": y, "b": loss_of(y)}
        sources = {"weights": ws, "rest": (x, unused)}
        return tape.gradient(targets, sources, output_gradients={"a": x, "b": 2.0})

    check_tape(step, jit_compile=jit_compile)


def test_a_persistent_tape_saves_on_each_call():
    ws = weights()

    def step(tape_class, x):
        with tape_class(persistent=True) as tape:
            y = chain(x, ws)
            first, second = loss_of(y), loss_of(y - 1)
        return tape.gradient(first, ws), tape.gradient(second, ws)

    check_tape(step, saves=1.5)


def test_nested_tapes_give_second_derivatives():
    ws = weights()

    def step(tape_class, x):
        with tape_class() as outer:
            with tape_class() as inner:
                inner.watch(x)
                energy = tf.reduce_sum(chain(x, ws) ** 2)
            penalty = loss_of(inner.gradient(energy, x))
        return outer.gradient(penalty, ws)

    check_tape(step, saves=1.25)


def test_stop_recording_and_sparse_gradients():
    ws, table = weights(), tf.Variable(data(100))

    def step(tape_class, x):
        with tape_class() as tape:
            y = chain(x + tf.gather(table, np.arange(ROWS) % 100), ws[:18])
            with tape.stop_recording():
                side = tf.sin(y)
            loss = loss_of(chain(y * side, ws[18:]))
        return tape.gradient(loss, [table, *ws], unconnected_gradients="zero")

    check_tape(step)


def test_a_list_may_be_filled_while_recording():
    ws = weights()

    def step(tape_class, x):
        kept = []
        options = {} if tape_class is tf.GradientTape else {"checkpoints": kept}
        with tape_class(**options) as tape:
            for start in range(0, 36, 6):
                x = chain(x, ws[start : start + 6])
                kept.append(x)
            loss = loss_of(x)
        return tape.gradient(loss, ws)

    check_tape(step)
    assert len(msg.last_plan().checkpoints) == 6


@pytest.mark.filterwarnings("ignore:These gradients are right")
@pytest.mark.parametrize("is_eager", [False, True])
def test_a_jacobian_is_the_same_and_eagerly_says_that_it_saves_nothing(is_eager, caplog):
    ws, x = weights(8), tf.constant(data(256))

    def jacobian(tape_class):
        with tape_class() as tape:
            y = tf.reduce_mean(chain(x, ws), 0)
        return tape.jacobian(y, ws[0])

    run = jacobian if is_eager else tf.function(jacobian)
    assert_same(run(msg.GradientTape), run(tf.GradientTape))
    assert ("as under an eager jacobian" in caplog.text) == is_eager


def test_a_gradient_taken_in_a_branch_is_the_same_and_says_that_it_saves_nothing(caplog):
    ws, x = weights(3), tf.constant(data(2))

    @tf.function
    def step(tape_class):
        with tape_class() as tape:
            loss = loss_of(chain(x, ws))
        return tf.cond(loss > 0, lambda: tape.gradient(loss, ws[0]), lambda: ws[0] * 0)

    assert_same(step(msg.GradientTape), step(tf.GradientTape))
    assert "no memory is saved" in caplog.text


def test_a_ragged_target_saves():
    ws = weights()

    def step(tape_class, x):
        with tape_class() as tape:
            y = tf.RaggedTensor.from_row_lengths(chain(x, ws) ** 2, [1, ROWS - 1])
        return tape.gradient(y, ws)

    check_tape(step)


def test_eagerly_the_gradients_are_right_with_one_warning():
    ws, x = weights(3), tf.constant(data(8))

    def step(tape):
        with tape:
            loss = loss_of(chain(x, ws))
        return tape.gradient(loss, ws)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(step(msg.GradientTape()), step(tf.GradientTape()), tolerance=0)
    (warning,) = caught
    assert "tf.function" in str(warning.message) and warning.filename == __file__


def test_options_are_checked_before_recording():
    with pytest.raises(ValueError, match="not a budget"):
        msg.GradientTape(memory_budget=50)
