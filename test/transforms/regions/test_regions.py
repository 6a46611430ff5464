"""`checkpoint`, under TensorFlow's own tape."""

import copy
import inspect
from functools import partial, reduce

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
    every,
    loss_of,
    needs_numpy_2,
    session_step,
    v1_weights,
    weights,
)

import memory_saving_gradients as msg
from memory_saving_gradients import policies
from memory_saving_gradients._analysis.step import ancestry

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


@pytest.mark.slow
def test_late_weight_gradients_never_pile_up():
    ws, x = weights(6), tf.constant(data())
    plain_peak, _ = check_region("function", looped(ws), ws)
    step = tf.function(taped(lambda x: looped(ws)(msg.checkpoint, x), ws))
    assert working_memory(lambda: step(x), runs=100) < plain_peak / 2


@pytest.mark.parametrize("wanted", [0, 3, 6])
def test_a_region_waits_for_the_weight_gradients_that_are_asked_for_and_no_others(wanted):
    ws = weights(12)
    step = tf.function(taped(lambda x: in_sixes(ws)(msg.checkpoint, x), ws[6:][:wanted]))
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


def in_function(block):
    return tf.function(block, autograph=False)


def compiled(block):
    return tf.function(block, autograph=False, jit_compile=True)


def in_cond(block):
    return lambda x: tf.cond(x[0, 0] < 1e9, lambda: block(x), lambda: x)


@pytest.mark.sampled
@modes
@pytest.mark.parametrize("enclose", [in_function, in_cond, compiled])
def test_a_region_round_a_call_or_a_cond_gives_every_gradient_and_saves(mode, enclose):
    ws, generator = weights(), tf.random.Generator.from_seed(0)
    noisy = every(6, lambda x: x * generator.normal([WIDTH], 1, 0.1))
    blocks = [enclose(partial(chain, ws=ws[i : i + 6], after=noisy)) for i in range(0, 36, 6)]

    def forward(wrap, x):
        for block in blocks:
            x = wrap(block)(x)
        return x

    check_region(mode, forward, ws, state=[generator.state])


@modes
def test_a_region_round_a_saved_model_gives_every_gradient_and_saves(mode, tmp_path):
    module = tf.Module()
    module.ws = weights(6)
    module.run = tf.function(lambda x: chain(x, module.ws), [tf.TensorSpec((None, WIDTH))])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    def forward(wrap, x):
        for _ in range(6):
            x = wrap(loaded.run)(x)
        return x

    check_region(mode, forward, list(loaded.ws))


def test_regions_save_inside_a_function_that_an_eager_tape_differentiates():
    ws, x = weights(), tf.constant(data())
    stock, ours = (
        taped(in_function(partial(in_sixes(ws), wrap)), ws) for wrap in (unwrapped, msg.checkpoint)
    )
    compare(lambda: stock(x), lambda: ours(x))


@modes
def test_the_tape_is_stock_in_sources_pauses_and_ops_without_a_gradient(mode):
    ws = weights()

    def step(wrap, x):
        hidden = []

        def block(x, ws):
            hidden.append(chain(x, ws[:3]))
            with tape.stop_recording():
                # No gradient is registered for this op.
                side = tf.math.nextafter(x, 9.0) * tf.raw_ops.Zeta(x=2.0, q=tf.reduce_max(ws[0]))
            return chain(hidden[-1] + tf.sin(side) / 8, ws[3:])

        with tf.GradientTape() as tape:
            for start in range(0, 36, 6):
                x = wrap(block)(x, ws[start : start + 6])
            loss = loss_of(x)
        source, count = hidden[2], len(tape.watched_variables())
        hidden.clear()
        return tape.gradient(loss, [source, *ws]), tf.constant(count)

    step, x = MODES[mode](step), tf.constant(data())
    compare(lambda: step(unwrapped, x), lambda: step(msg.checkpoint, x), saves=1.4)


@modes
def test_losses_added_inside_regions_get_their_gradients_and_save(mode):
    def block():
        penalty = keras.regularizers.L2(1e-3)
        layers = [keras.layers.Dense(WIDTH, "silu") for _ in range(5)]
        layers.insert(2, keras.layers.Dense(WIDTH, "tanh", activity_regularizer=penalty))
        return keras.Sequential([keras.Input((WIDTH,)), *layers])

    blocks = [block() for _ in range(6)]

    def forward(wrap, x):
        for block in blocks:
            x = wrap(block)(x)
        return x + sum(loss for block in blocks for loss in block.losses)

    check_region(mode, forward, [v for block in blocks for v in block.trainable_variables])


@modes
def test_a_persistent_tape_saves_on_each_call(mode):
    ws, x = weights(), tf.constant(data())
    unused_branch = every(2, lambda x: x + tf.stop_gradient(tf.tanh(tf.sin(x))) / 8)

    @MODES[mode]
    def step(wrap, x):
        with tf.GradientTape(persistent=True) as tape:
            y = in_sixes(ws, unused_branch)(wrap, x)
            losses = loss_of(y), loss_of(y - 1)
        return [tape.gradient(loss, ws) for loss in losses]

    compare(lambda: step(unwrapped, x), lambda: step(msg.checkpoint, x), saves=1.5)


class Scale(tf.Module):
    def __init__(self):
        self.w = tf.Variable(1.0)

    def __call__(self, x):
        return chain(x * self.w, [tf.eye(WIDTH)] * 6)


@pytest.mark.parametrize("kind", ["module", pytest.param("layer", marks=needs_numpy_2)])
def test_a_deep_copy_has_its_own_weights_and_still_saves(kind):
    original = Scale()
    if kind == "layer":
        original = keras.Sequential([keras.layers.Dense(WIDTH, "tanh") for _ in range(6)])
        original.build((None, WIDTH))
    copies = {wrap: copy.deepcopy(wrap(original)) for wrap in (unwrapped, msg.checkpoint)}
    for variable in original.trainable_variables:
        variable.assign(variable * 0)

    def step(wrap):
        run = taped(lambda x: reduce(lambda y, _: copies[wrap](y), range(6), x), [])
        return partial(run, tf.constant(data()))

    assert np.any(step(msg.checkpoint)())
    compare(step(unwrapped), step(msg.checkpoint))


@pytest.mark.slow
@needs_numpy_2
def test_a_layer_that_is_quantised_after_wrapping_saves():
    layers = [keras.layers.Dense(WIDTH, "gelu") for _ in range(12)]
    wrapped = {unwrapped: layers, msg.checkpoint: [*map(msg.checkpoint, layers)]}
    for layer in layers:
        layer.build((ROWS, WIDTH))
        layer.enable_lora(4)
        layer.quantize("int8")
    sources = [variable for layer in layers for variable in layer.trainable_variables]
    forward = lambda wrap, x: reduce(lambda y, layer: layer(y), wrapped[wrap], x)  # noqa: E731
    check_region("function", forward, sources, saves=1.4)


def test_a_layer_that_is_rebuilt_from_its_config_says_that_it_is_plain(caplog):
    cell = msg.checkpoint(keras.layers.LSTMCell(4, name="wrapped"))
    keras.layers.RNN(cell)(tf.ones((2, 3, 4)))
    assert not caplog.text
    keras.layers.Bidirectional(keras.layers.RNN(cell))
    assert "checkpoint is not stored with 'wrapped'" in caplog.text


@pytest.mark.slow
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
    assert region.__wrapped__ is chain and inspect.signature(region) == inspect.signature(chain)
    compare(lambda: step(chain, x), lambda: step(region, x), saves=1.8)


def test_wrong_input_is_refused():
    with pytest.raises(TypeError, match="function or a layer"):
        msg.checkpoint(tf.ones([1]))
    with pytest.raises(TypeError, match="not callable"):
        msg.checkpoint(chain, policy="all")
