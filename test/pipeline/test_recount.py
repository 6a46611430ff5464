"""A compiled function of the user's own is held against the compiler's count."""

import warnings
from functools import partial

import keras
import pytest
import tensorflow as tf
from allocator import working_memory
from support import assert_same, chain, data, loss_of, weights

import memory_saving_gradients as msg
from benchmarks.measure import MIB


def compiled(loss, variables, gradients, spec=None):
    step = lambda x: gradients(loss(x), variables)  # noqa: E731
    return tf.function(step, spec and [spec], autograph=False, jit_compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [0.4, 20 * MIB])
def test_a_limit_holds_or_one_warning_gives_the_count(budget):
    kernels = [
        tf.Variable(tf.random.stateless_normal((3, 3, 16, 16), [0, n]) / 10) for n in range(8)
    ]
    x = tf.random.stateless_normal((4, 64, 64, 16), [1, 0])

    def loss(x):
        for kernel in kernels:
            x = tf.nn.max_pool2d(tf.nn.conv2d(x, kernel, 1, "SAME"), 3, 1, "SAME")
        return loss_of(x)

    stock = compiled(loss, kernels, tf.gradients)
    ours = compiled(loss, kernels, partial(msg.gradients, memory_budget=budget))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_same(ours(x), stock(x), 1e-4)
    plain, peak = (working_memory(partial(step, x), 1) for step in (stock, ours))
    passed = [warning for warning in said if "is passed under XLA" in str(warning.message)]
    assert len(passed) == (peak > (budget if budget > 1 else budget * plain))


def test_a_limit_in_bytes_is_counted_once_at_the_hinted_sizes(counts):
    ws, x = weights(), tf.constant(data())
    spec = tf.TensorSpec([None, x.shape[1]])
    gradients = partial(msg.gradients, memory_budget=12 * MIB, shape_hints={"x": x.shape})
    stock, ours = (
        compiled(lambda x: loss_of(chain(x, ws)), ws, way, spec)
        for way in (tf.gradients, gradients)
    )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_same(ours(x), stock(x))
    assert counts == [pytest.approx(working_memory(partial(ours, x), 1), rel=0.05)]
    assert 1.2 * counts[0] < working_memory(partial(stock, x), 1)
    # TensorFlow 2.16's compiler takes a little more than the budget.
    assert any("is passed" in str(warning.message) for warning in said) == (counts[0] > 12 * MIB)
    assert "compiler gives" in str(msg.last_plan())


@pytest.mark.parametrize(("budget", "rows"), [(None, 64), ("1GiB", 64), (0.5, None)])
def test_nothing_is_compiled_with_no_limit_with_wide_room_or_at_unknown_sizes(budget, rows, counts):
    ws, spec = weights(4), tf.TensorSpec([rows, data().shape[1]])
    gradients = partial(msg.gradients, memory_budget=budget)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled(lambda x: loss_of(chain(x, ws)), ws, gradients, spec).get_concrete_function()
    assert not counts and "only a guide" in " ".join(str(msg.last_plan()).split())


@pytest.mark.parametrize("way", ["a function", "keras"])
def test_a_count_takes_no_number_from_the_users_random_stream(way):
    x, ws = tf.constant(data()), weights(8)
    model = keras.Sequential([keras.Input(x.shape[1:]), *(keras.layers.Dense(32) for _ in ws)])
    model.compile("sgd", "mse", jit_compile=True)
    tf.random.set_seed(1)
    expected = tf.random.normal([])
    tf.random.set_seed(1)
    if way == "keras":
        msg.enable(model, memory_budget=0.99).train_on_batch(x, x)
    else:
        gradients = partial(msg.gradients, memory_budget=0.99)
        compiled(lambda x: loss_of(chain(x, ws)), ws, gradients)(x)
    assert "compiler gives" in str(msg.last_plan()) and tf.random.normal([]) == expected


def test_a_guessed_size_that_nothing_can_check_is_a_warning():
    ws, spec = weights(4), tf.TensorSpec([None, data().shape[1]])
    gradients = partial(msg.gradients, memory_budget="64MiB")
    with pytest.warns(UserWarning, match="may not hold, since the size of x:0 is a guess"):
        compiled(lambda x: loss_of(chain(x, ws)), ws, gradients, spec).get_concrete_function()
    with tf.Graph().as_default():
        ws, x = weights(4), tf.compat.v1.placeholder(tf.float32, spec.shape, "x")
        with pytest.warns(UserWarning, match="which a Session cannot check.*shape_hints"):
            gradients(loss_of(chain(x, ws)), ws)
        gradients(loss_of(chain(x, ws)), ws, shape_hints={"x": data().shape})


def test_a_compiled_function_inside_another_says_that_it_was_not_counted():
    ws = weights(8)
    inner = compiled(lambda x: loss_of(chain(x, ws)), ws, partial(msg.gradients, memory_budget=0.8))
    with pytest.warns(UserWarning, match="could not count this step"):
        tf.function(lambda x: inner(x))(data())


def test_a_loop_of_unknown_length_inside_a_branch_is_a_warning():
    (w,) = weights(1)

    def looped(x, n):
        return tf.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]

    @tf.function(autograph=False)
    def step(x, n):
        y = tf.cond(n > 0, lambda: looped(x, n), lambda: x)
        return msg.gradients(loss_of(y), w, memory_budget="1GiB")

    with pytest.warns(UserWarning, match="a loop inside cond is a guess"):
        step.get_concrete_function(tf.constant(data()), tf.constant(3))
