"""`scan`, against `tf.scan` and Python loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import WIDTH, assert_same, compare, data, loss_of, weights

import memory_saving_gradients as msg

MODES = {"eager": lambda step: step, "function": tf.function, "xla": tf.function(jit_compile=True)}


def sequence(length, rows=4):
    return tf.constant(np.random.default_rng(2).normal(size=(length, rows, WIDTH)), tf.float32)


def unrolled(fn, carry, xs):
    ys = []
    for at in range(tf.nest.flatten(xs)[0].shape[0]):
        carry, y = fn(carry, tf.nest.map_structure(lambda x, at=at: x[at], xs))
        ys.append(y)
    return carry, tf.nest.map_structure(lambda *parts: tf.stack(parts), *ys)


@pytest.mark.parametrize(
    ("mode", "persistent"),
    [("eager", True), ("function", False), ("function", True), ("xla", False)],
)
def test_a_long_loop_saves(mode, persistent):
    (w,), xs, init = weights(1), sequence(400, 1), tf.constant(data(512))

    def cell(h, x):
        return tf.tanh(h @ w * 0.8 + x) * 0.5 + 0.5 * tf.sin(h)

    def step_of(fold):
        def step(init, xs):
            with tf.GradientTape(persistent) as tape:
                loss = loss_of(fold(init, xs))
            return tape.gradient(loss, w)

        return lambda run=MODES[mode](step): run(init, xs)  # noqa: B008

    def stock(init, xs):
        step = lambda at, h: (at + 1, cell(h, xs[at]))  # noqa: E731
        return tf.while_loop(lambda at, _: at < 400, step, (0, init), maximum_iterations=400)[1]

    ours = step_of(lambda init, xs: msg.scan(lambda h, x: (cell(h, x), None), init, xs)[0])
    compare(step_of(stock), ours, saves=6)


def nested_problem(loop):
    (w, unused), table = weights(2), tf.Variable(data(5))
    dense = keras.layers.Dense(WIDTH, "swish", kernel_initializer="identity")
    dense.build((4, WIDTH))
    inner = tf.function(lambda h: h @ w)

    def step(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            captured = tf.sin(w[0])

            def cell(carry, x):
                h = tf.tanh(inner(carry["h"]) + dense(x[0]) + captured + tf.gather(table, x[1]))
                return {"h": h, "count": carry["count"] + 1}, (h * 2, tf.argmax(h, 1), tf.cos(h))

            init = {"h": tf.ones((4, WIDTH)) * w[1], "count": tf.constant(0)}
            ids = tf.range(tf.shape(xs)[0]) % 5
            ids.set_shape(xs.shape[:1])
            carry, ys = loop(cell, init, (xs, ids))
            loss = tf.reduce_sum(carry["h"] ** 2) + tf.reduce_sum(ys[0] ** 2)
        slopes = tape.gradient(loss, [xs, w, table, unused, *dense.trainable_variables])
        assert tf.executing_eagerly() or isinstance(slopes[2], tf.Tensor)
        return loss, ys[2], [None if g is None else tf.convert_to_tensor(g) for g in slopes]

    return step


@pytest.mark.parametrize("mode", MODES)
def test_nested_carries_stacked_outputs_and_captures_match_a_python_loop(mode):
    xs = sequence(11)
    assert_same(MODES[mode](nested_problem(msg.scan))(xs), nested_problem(unrolled)(xs))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_trace_serves_every_length(jit_compile):
    step = tf.function(
        nested_problem(msg.scan), [tf.TensorSpec((None, 4, WIDTH))], jit_compile=jit_compile
    )
    for length in (1, 7):
        assert_same(step(sequence(length)), nested_problem(unrolled)(sequence(length)))
    if not jit_compile:
        _, ys, slopes = step(sequence(0))
        assert ys.shape == slopes[0].shape == (0, 4, WIDTH) and np.any(slopes[1])


@pytest.mark.parametrize("mode", MODES)
def test_no_steps_return_the_initial_carry(mode):
    @MODES[mode]
    def step(init, xs):
        with tf.GradientTape() as tape:
            tape.watch(init)
            carry, ys = msg.scan(lambda h, x: (h * x, h), init, xs)
        return carry, ys, tape.gradient(carry, init)

    carry, ys, slope = step(tf.constant([3.0]), tf.zeros((0, 1)))
    assert (carry.numpy(), ys.shape, slope.numpy()) == (3, (0, 1), 1)


def test_the_graph_does_not_grow_with_the_length():
    def size(length):
        traced = tf.function(nested_problem(msg.scan)).get_concrete_function(sequence(length))
        return sum(
            len(function.node_def) for function in traced.graph.as_graph_def().library.function
        )

    assert size(10) == size(1000)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["tensorflow", "keras"])
def test_dropout_is_replayed_and_effects_happen_once_a_step(mode, kind):
    counter, layer = tf.Variable(0.0), keras.layers.Dropout(0.5, seed=1)

    def cell(total, x):
        counter.assign_add(1)
        y = tf.nn.dropout(x, 0.5) if kind == "tensorflow" else layer(x, training=True)
        return total + y * x, y

    @MODES[mode]
    def step(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            total, ys = msg.scan(cell, tf.zeros((4, WIDTH)), xs)
        return ys, tape.gradient(total, xs)

    ys, slope = step(sequence(10))
    np.testing.assert_allclose(slope, 2 * ys, rtol=1e-5)
    assert counter.numpy() == 10 and len({mask.tobytes() for mask in ys.numpy() == 0}) == 10


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_nested_tapes_give_second_derivatives(mode):
    (w,), xs = weights(1), sequence(7)

    def step(loop):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = loss_of(loop(lambda h, x: (tf.tanh(h @ w + x), h), xs[0], xs)[0])
            penalty = loss_of(inner.gradient(loss, w))
        return outer.gradient(penalty, w)

    assert_same(MODES[mode](step)(msg.scan), step(unrolled))


@pytest.mark.parametrize(
    ("fn", "xs", "message"),
    [
        (lambda h, x: h, tf.ones((3, 2)), r"must return \(carry, y\)"),
        (lambda h, x: (tf.tile(h, [2]), x), tf.ones((3, 2)), r"float32\(2,\), not float32\(4,\)"),
        (lambda h, x: (h, x), (tf.ones(3), tf.ones(4)), "one length"),
        (lambda h, x: (h, x), 1.0, "first axis"),
    ],
)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_wrong_input_is_refused(mode, fn, xs, message):
    with pytest.raises(ValueError, match=message):
        MODES[mode](lambda: msg.scan(fn, tf.ones(2), xs))()


def test_in_a_graph_a_gradient_through_an_effect_is_refused():
    def cell(h, x):
        return tf.py_function(tf.sin, [h], tf.float32), x

    with pytest.raises(ValueError, match="stateful op"):
        tf.function(lambda: msg.scan(cell, tf.ones(2), tf.ones(3)))()


class Recurrent(keras.layers.Layer):
    def __init__(self, loop, cell):
        super().__init__()
        self.loop, self.cell = loop, cell

    def call(self, xs):
        return self.loop(lambda h, x: (self.cell(h + x), h), xs[0], xs)[0]


def body_problem(kind, loop):
    (w,), xs = weights(1), sequence(7)
    dense = keras.layers.Dense(WIDTH, "tanh", False, "identity", activity_regularizer="l2")
    dense.build((4, WIDTH))
    outer, recomputed = Recurrent(loop, dense), tf.recompute_grad(lambda h: tf.tanh(h @ w))
    cells = {
        "scan": lambda h, x: loop(lambda h, row: (tf.tanh(h @ w + row), h), h, x)[0],
        "recompute_grad": lambda h, x: recomputed(h + x),
        "gather_nd": lambda h, x: tf.tanh(h + x + tf.gather_nd(w, [[1]])),
        "region": lambda h, x: msg.checkpoint(lambda h: tf.nn.silu(tf.sin(h @ w + x)))(h),
        "argmax": lambda h, x: tf.tanh(x + h * tf.gather(w, tf.argmax(h, 1))),
        "regulariser": lambda h, x: dense(h + x),
    }

    def step():
        with tf.GradientTape() as tape:
            if kind == "regulariser in a layer":
                loss = loss_of(outer(xs))
            else:
                loss = loss_of(loop(lambda h, x: (cells[kind](h, x), h), xs[0], xs)[0])
            loss += sum(dense.losses)
        slopes = tape.gradient(loss, [w, dense.kernel])
        return loss, [None if g is None else tf.convert_to_tensor(g) for g in slopes]

    return step


@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    "kind",
    "scan,recompute_grad,gather_nd,region,argmax,regulariser,regulariser in a layer".split(","),
)
def test_whatever_the_body_holds_it_matches_a_python_loop(mode, kind):
    assert_same(MODES[mode](body_problem(kind, msg.scan))(), body_problem(kind, unrolled)())


def test_eagerly_the_python_runs_at_every_step_of_every_call():
    draws = iter(range(1, 100))
    for expected in ([1, 2, 3, 4], [5, 6, 7, 8]):
        with tf.GradientTape() as tape:
            tape.watch(xs := tf.ones((4, 32)))
            _, ys = msg.scan(lambda h, x: (h, x * next(draws)), 0.0, xs)
        assert ys.numpy()[:, 0].tolist() == tape.gradient(ys, xs).numpy()[:, 0].tolist() == expected
