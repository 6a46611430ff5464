"""`checkpoint`, under TensorFlow's own tape."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from support import (
    ROWS,
    WIDTH,
    assert_same,
    chain,
    compare,
    data,
    loss_of,
    session_step,
    v1_weights,
    weights,
)

import memory_saving_gradients as msg
from memory_saving_gradients import policies
from memory_saving_gradients._graph.step import ancestry

MODES = {
    "eager": lambda step: step,
    "function": tf.function,
    "xla": tf.function(jit_compile=True),
}
modes = pytest.mark.parametrize("mode", ["eager", "function"])


def unwrapped(fn, policy=None):
    return fn


def taped(forward, sources):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = loss_of(forward(x))
        return tape.gradient(loss, [x, *sources])

    return step


def check_region(mode, forward, sources, saves=1.8, state=()):
    """Compares `forward(wrap, x)` when `wrap` does nothing and when it is `checkpoint`."""
    x = tf.constant(data())
    stock, ours = (
        MODES[mode](taped(lambda x, wrap=wrap: forward(wrap, x), sources))
        for wrap in (unwrapped, msg.checkpoint)
    )
    return compare(lambda: stock(x), lambda: ours(x), saves, state)


def in_sixes(ws, after=lambda index, x: x, policy=None):
    def forward(wrap, x):
        for start in range(0, len(ws), 6):
            x = wrap(chain, policy=policy)(x, ws[start : start + 6], after)
        return x

    return forward


@pytest.mark.parametrize("mode", MODES)
def test_regions_save(mode):
    ws = weights()
    check_region(mode, in_sixes(ws), ws)


@modes
def test_a_region_that_reads_a_calls_result_and_its_argument_counts_each_once(mode):
    ws = weights()
    call = tf.function(lambda x: tf.sin(x))

    def forward(wrap, x):
        for start in range(0, len(ws), 12):
            x = wrap(lambda a, b, ws: chain(a * b, ws))(call(x), x, ws[start : start + 12])
        return x

    check_region(mode, forward, ws, saves=1.3)


def test_regions_save_in_a_session():
    def build(wrap):
        def gradients(x):
            ws = v1_weights()
            return tf.gradients(loss_of(in_sixes(ws)(wrap, x)), ws)

        return session_step(gradients)

    compare(build(unwrapped), build(msg.checkpoint))


@modes
def test_arguments_and_results_of_every_kind_pass_through(mode):
    ws, table = weights(), tf.Variable(data(100))

    def forward(wrap, x):
        captured = tf.sin(x[:1])

        def block(pair, same, nothing, *, start, label):
            assert nothing is None and label == "text"
            y = pair["x"] * tf.cos(same) + captured + tf.gather(table, pair["ids"])
            y = chain(y, ws[start : start + 9])
            return {"y": y, "twice": y, "top": tf.argmax(y[0]), "start": start, "none": None}

        for start in range(0, 36, 9):
            pair = {"x": x, "ids": tf.range(ROWS) % 100}
            result = wrap(block)(pair, x, None, start=start, label="text")
            assert result["start"] == start and result["none"] is None
            x = result["y"] + result["twice"] / 2
        return x

    check_region(mode, forward, [*ws, table], saves=1.3)


@modes
def test_nested_regions_save(mode):
    ws = weights()

    def forward(wrap, x):
        for half in (ws[:18], ws[18:]):
            x = wrap(lambda x, half=half: in_sixes(half)(wrap, x))(x)
        return x

    check_region(mode, forward, ws)


def looped(ws):
    def forward(wrap, x):
        _, y = tf.while_loop(lambda i, _: i < 8, lambda i, y: (i + 1, wrap(chain)(y, ws)), (0, x))
        return y

    return forward


@modes
def test_a_region_inside_a_while_loop_saves(mode):
    ws = weights(6)
    check_region(mode, looped(ws), ws)


def test_late_weight_gradients_never_pile_up():
    ws, x = weights(6), tf.constant(data())
    plain_peak, _ = check_region("function", looped(ws), ws)
    step = tf.function(taped(lambda x: looped(ws)(msg.checkpoint, x), ws))
    assert working_memory(lambda: step(x), runs=100) < plain_peak / 2


@pytest.mark.parametrize("wanted", [0, 6, 12])
def test_a_region_waits_for_the_weight_gradients_that_are_read_and_no_others(wanted):
    ws = weights(12)
    step = tf.function(taped(lambda x: in_sixes(ws)(msg.checkpoint, x), ws[:wanted]))
    slope, *_ = step.get_concrete_function(tf.constant(data())).outputs
    products = [op for op in ancestry([slope]) if op.type == "MatMul"]
    assert sum(op.get_attr("transpose_a") for op in products) == wanted


def test_fences_and_a_plan_do_not_wait_for_each_other():
    ws = weights()

    def step(make_tape, wrap, x):
        with make_tape() as tape:
            loss = loss_of(chain(in_sixes(ws[12:24])(wrap, chain(x, ws[:12])), ws[24:]))
        return tape.gradient(loss, ws)

    step, x = tf.function(step), tf.constant(data())
    compare(
        lambda: step(tf.GradientTape, unwrapped, x),
        lambda: step(msg.GradientTape, msg.checkpoint, x),
    )


@modes
def test_generators_keras_seeds_and_statistics_advance_once(mode):
    ws, generator, counter = weights(), tf.random.Generator.from_seed(1), tf.Variable(0)
    dropout, norm = keras.layers.Dropout(0.2, seed=3), keras.layers.BatchNormalization()
    norm.build((ROWS, WIDTH))

    def noisy(index, x):
        if index != 2:
            return x
        counter.assign_add(1)
        return norm(dropout(x, training=True) + generator.normal([WIDTH]), training=True)

    state = [generator.state, counter, *dropout.variables, *norm.variables]
    start, ends = [v.numpy() for v in state], []
    for wrap in (unwrapped, msg.checkpoint):
        for variable, value in zip(state, start, strict=True):
            variable.assign(value)
        MODES[mode](taped(lambda x, wrap=wrap: in_sixes(ws, noisy)(wrap, x), ws))(
            tf.constant(data())
        )
        ends.append([v.numpy() for v in state])
    for ours, stock in zip(*ends, strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-6)
    check_region(mode, in_sixes(ws, noisy), ws, state=state)


@modes
def test_the_backward_pass_sees_the_forward_draw_of_a_stateful_op(mode):
    @MODES[mode]
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = msg.checkpoint(lambda x: tf.nn.dropout(x, 0.5) * x * tf.random.normal(x.shape))(x)
        return y, tape.gradient(y, x)

    x = tf.constant(data(64))
    (y, slope), (again, _) = step(x), step(x)
    np.testing.assert_allclose(slope * x, 2 * y, rtol=1e-5)
    assert not np.array_equal(y, again)


@modes
def test_second_derivatives_and_custom_gradients(mode):
    ws = weights(12)
    swish = lambda index, x: tf.nn.silu(x)  # noqa: E731

    def penalty(wrap):
        first = taped(lambda x: in_sixes(ws, swish)(wrap, x), [])
        return MODES[mode](taped(lambda x: first(x)[0] * 1e4, ws))(tf.constant(data(64)))

    assert_same(penalty(msg.checkpoint), penalty(unwrapped), tolerance=1e-4)


@modes
def test_a_policy_makes_a_region_selective(mode):
    ws, wavy = weights(), lambda index, x: x * tf.sigmoid(x) + tf.sin(x)
    _, selective = check_region(mode, in_sixes(ws, wavy, policies.save_products), ws, saves=1.2)
    _, full = check_region(mode, in_sixes(ws, wavy), ws)
    assert selective > 1.3 * full


def test_variables_may_be_made_on_the_first_call():
    made = []

    @msg.checkpoint()
    def scale(x):
        if not made:
            made.append(tf.Variable(3.0))
        return tf.sin(x) * made[0]

    x = tf.constant(data(4))
    for _ in range(2):
        with tf.GradientTape() as tape:
            y = scale(x)
        assert tape.gradient(y, made[0]).numpy() == pytest.approx(np.sin(x).sum(), rel=1e-5)


def test_eagerly_a_changed_closure_or_attribute_takes_effect():
    class Scaler(tf.Module):
        def __call__(self, x):
            return x * self.factor * offset

    scaler, x = Scaler(), tf.constant(1.0)
    region = msg.checkpoint(scaler)
    for scaler.factor, offset in [(2.0, tf.constant(1.0)), (3.0, tf.constant(1.0)), (3.0, 5.0)]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = region(x)
        assert tape.gradient(y, x) == scaler.factor * offset


def test_eagerly_a_region_written_out_at_each_step_is_traced_once_and_dies_with_its_layer():
    from memory_saving_gradients._frontends.eager_regions import _traces

    def step(layer):
        with tf.GradientTape():
            msg.checkpoint(layer)(tf.ones((2, 3)))
            msg.checkpoint(lambda x: layer(x) + 1)(tf.ones((2, 3)))
        return [id(trace.function) for trace in list(_traces.values())[-2:]]

    layer = keras.layers.Dense(3)
    step(layer)
    assert step(layer) == step(layer)
    alive = weakref.ref(layer.kernel.value)
    del layer
    gc.collect()
    gc.collect()
    assert alive() is None


def test_eagerly_a_region_follows_the_outer_layers_training_flag_and_mask():
    class Outer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.drop = (
                keras.layers.Embedding(5, 64, mask_zero=True),
                keras.layers.Dropout(0.5),
            )

        def call(self, ids, training=None):
            return msg.checkpoint(lambda x: self.drop(x))(self.embed(ids))

    outer, ids = Outer(), tf.constant([[1, 2, 0]])
    with tf.GradientTape():
        results = [outer(ids, training=training) for training in (True, False, True)]
    assert [bool(tf.reduce_any(y == 0)) for y in results] == [True, False, True]
    assert results[0]._keras_mask.numpy().tolist() == [[True, True, False]]


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_layers_save_under_a_plain_fit(k):
    x, results = data(), []
    for wrap in (unwrapped, msg.checkpoint):
        k.utils.set_random_seed(0)
        blocks = [
            k.Sequential(
                [*(k.layers.Dense(WIDTH, "tanh") for _ in range(5)), k.layers.Dropout(0.1, seed=1)]
            )
            for _ in range(6)
        ]
        model = k.Sequential([k.Input((WIDTH,)), *map(wrap, blocks)])
        model.compile("sgd", "mse")
        peak = working_memory(
            lambda model=model: model.fit(x, x, ROWS, shuffle=False, verbose=0), runs=1
        )
        results.append((peak, model.get_weights()))
    assert_same(results[1][1], results[0][1])
    assert results[0][0] > 1.8 * results[1][0]


def test_a_region_survives_being_an_argument_of_a_function():
    ws, x = weights(), tf.constant(data())
    step = tf.function(
        lambda block, x: taped(lambda x: in_sixes(ws)(lambda *_, **__: block, x), ws)(x)
    )
    region = msg.checkpoint(chain)
    compare(lambda: step(chain, x), lambda: step(region, x), saves=1.8)


def test_wrong_input_is_refused():
    with pytest.raises(TypeError, match="function or a layer"):
        msg.checkpoint(tf.ones([1]))
    with pytest.raises(TypeError, match="not callable"):
        msg.checkpoint(chain, policy="all")
