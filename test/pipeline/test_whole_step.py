"""A limit holds for all that a function runs: metrics, updates and every gradient call."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from allocator import least_memory, working_memory
from support import (
    ROWS,
    WIDTH,
    assert_same,
    chain,
    compare,
    data,
    loss_of,
    plan_of,
    script,
    weights,
)

import memory_saving_gradients as msg
from benchmarks.measure import MIB


def slopes(make_tape, forward, x, ws):
    with make_tape() as tape:
        loss = loss_of(forward(x))
    return tape.gradient(loss, ws)


def check_budget(step, mebibytes, state=()):
    """`step(make_tape, x)` is the same as under the stock tape, and keeps to the budget."""
    x, step = tf.constant(data()), tf.function(step, autograph=False)

    def tape(**options):
        return msg.GradientTape(memory_budget=mebibytes * MIB, **options)

    _, peak = compare(
        lambda: step(tf.GradientTape, x), lambda: step(tape, x), 1.5, state, is_budget=True
    )
    assert peak <= mebibytes * MIB


def test_two_tapes_share_one_budget():
    towers = weights(), weights()

    def step(make_tape, x):
        return [slopes(make_tape, lambda x, ws=ws: chain(x, ws), x, ws) for ws in towers]

    check_budget(step, 11)


def test_two_calls_on_one_forward_pass_share_one_plan():
    ws = weights()

    def step(make_tape, x):
        with make_tape(persistent=True) as tape:
            y = chain(x, ws)
            first, second = loss_of(y), loss_of(y - 1)
        return tape.gradient(first, ws), tape.gradient(second, ws)

    check_budget(step, 11)


def test_a_second_call_after_an_update_sees_the_new_weights():
    ws = weights()

    def step(make_tape, x):
        for _ in range(2):
            for w, slope in zip(ws, slopes(make_tape, lambda x: chain(x, ws), x, ws), strict=True):
                w.assign_sub(slope)
        return [w + 0 for w in ws]

    check_budget(step, 11, state=ws)


def test_the_tightest_budget_of_a_step_binds():
    towers = weights(), weights()

    def step(x):
        return [
            msg.gradients(loss_of(chain(x, ws)), ws, memory_budget=budget)
            for ws, budget in zip(towers, ("9MiB", "100MiB"), strict=True)
        ]

    assert plan_of(step).peak_bytes <= 9 * MIB


def test_calls_that_cannot_be_planned_together_warn_of_their_sum():
    first, second = weights(), weights()

    def step(x):
        shared = chain(x, first)
        critic = msg.gradients(loss_of(chain(shared, second[:4])), first, memory_budget="12MiB")
        second[0].assign_sub(critic[0])
        return msg.gradients(loss_of(chain(shared, second[:4])), first, memory_budget="12MiB")

    with pytest.warns(UserWarning, match="cannot be planned as a whole.*add up to"):
        plan_of(step)


def test_a_step_that_only_the_rest_of_the_function_takes_over_its_budget_warns():
    ws = weights()

    def step(x):
        y = chain(x, ws)
        return msg.gradients(loss_of(y), ws, memory_budget="12MiB"), tf.tile(y, [32, 1])

    with pytest.warns(UserWarning, match="below this step's floor"):
        plan_of(step)


@pytest.mark.parametrize("runs", [False, True], ids=["a draft", "a first step"])
def test_a_trace_that_makes_variables_counts_only_if_it_runs(runs, recwarn):
    ws, state = weights(), []

    def step(make_tape, x):
        gradients = slopes(make_tape, lambda x: chain(x, ws), x, ws)
        if not state:
            state.append(tf.Variable(tf.tile(x if runs else tf.zeros(x.shape), [32, 1])))
        return gradients

    x = tf.constant(data())
    tf.function(step, autograph=False)(lambda: msg.GradientTape(memory_budget="11MiB"), x)
    assert ["floor" in str(warning.message) for warning in recwarn] == [True] * runs
    check_budget(step, 11)


def check_optimizer(optimizer, depth, x, saves):
    results, width = [], x.shape[1]
    for switch in (msg.disable, msg.enable):
        keras.utils.set_random_seed(0)
        # These keep the activations' size through GELU.
        start = keras.initializers.VarianceScaling(2.0, distribution="uniform")
        layers = [keras.layers.Dense(width, "gelu", False, start) for _ in range(depth)]
        model = switch(keras.Sequential([keras.Input((width,)), *layers]))
        model.compile(optimizer(), "mse")
        peak = least_memory(lambda model=model: model.train_on_batch(x, x))
        results.append((peak, model.get_weights()))
    assert_same(results[1][1], results[0][1])
    assert results[0][0] >= saves * results[1][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Adam(epsilon=1e-3),
        lambda: keras.optimizers.SGD(momentum=0.9, clipvalue=0.01),
    ],
    ids=["adam", "momentum"],
)
def test_a_weights_gradient_is_freed_by_its_update(optimizer):
    check_optimizer(optimizer, 24, tf.tile(data(128), [1, 16]), saves=2.5)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(global_clipnorm=0.1),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        lambda: keras.optimizers.SGD(gradient_accumulation_steps=2),
    ],
    ids=["clipping", "loss scaling", "accumulation"],
)
def test_an_optimizer_that_needs_every_gradient_first_still_saves_activations(optimizer):
    check_optimizer(optimizer, 12, tf.tile(data(), [1, 2]), saves=2)


def test_a_metric_is_inside_the_budget_and_is_named():
    tokens = tf.constant(np.random.default_rng(0).integers(4096, size=(1, 1024)))
    model = keras.Sequential([keras.layers.Embedding(4096, 16), keras.layers.Dense(4096)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["sparse_categorical_accuracy"])
    plain = working_memory(lambda: model.train_on_batch(tokens, tokens))
    # So near the floor that the chunks' lists count, and the rounding of one sum.
    msg.enable(model, memory_budget="2MiB")
    peak = working_memory(lambda: model.train_on_batch(tokens, tokens), runs=5)
    plan = msg.last_plan()
    assert max(peak, plan.peak_bytes) <= 2 * MIB < 0.1 * plain
    profile = msg.profile(model.train_on_batch, tokens, tokens)
    assert "metric_sparse_categorical_accuracy" in str(plan) + str(profile)


def test_a_function_with_an_outgrown_byte_budget_warns_once(recwarn):
    ws = weights()

    @tf.function(input_signature=[{"rows": tf.TensorSpec((None, WIDTH))}])
    def step(batch):
        loss, hints = loss_of(chain(batch["rows"], ws)), {"rows": (ROWS, WIDTH)}
        return msg.gradients(loss, ws, memory_budget="10MiB", shape_hints=hints)

    assert working_memory(lambda: step({"rows": data()})) <= 10.5 * MIB and not recwarn
    for _ in range(2):
        step({"rows": data(2 * ROWS)})
    (warning,) = recwarn
    assert f"[{ROWS}, {WIDTH}]" in str(warning.message) and "shape_hints" in str(warning.message)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_device")
def test_device_memory_takes_off_weights_state_and_inputs():
    x = tf.constant(np.tile(data(2048), [1, 8]))
    model = keras.Sequential([keras.layers.Dense(256, "tanh", False) for _ in range(24)])
    model.compile("adam", "mse")
    msg.enable(model, device_memory="52MiB")
    peak = working_memory(lambda: model.train_on_batch(x, x), runs=5)
    plan = msg.last_plan()
    assert plan.resident_bytes == pytest.approx((3 * 6 + 4) * MIB, rel=0.01)
    assert plan.resident_bytes + peak <= 52 * MIB and plan.plain_peak_bytes > 1.5 * peak
    assert "weights 6.0 MiB + optimizer state 12.0 MiB + inputs 4.0 MiB" in str(plan)
    with pytest.warns(UserWarning, match=r"device_memory=20.0 MiB leaves 0 B .* floor"):
        msg.enable(model, device_memory="20MiB").train_on_batch(x, x)
    msg.enable(model, device_memory="auto").train_on_batch(x, x)
    assert not msg.last_plan().recomputed


@pytest.mark.slow
def test_under_a_real_cap_growing_batches_train_where_plain_fit_runs_out():
    output = script(
        """
        from benchmarks.measure import device
        import keras, numpy as np, tensorflow as tf, memory_saving_gradients as msg
        device()
        layers = [keras.layers.Dense(64, "gelu", False) for _ in range(16)]
        model = keras.Sequential([keras.layers.Embedding(100, 64), *layers, keras.layers.Dense(100)])
        loss = keras.losses.SparseCategoricalCrossentropy(True)
        model.compile("sgd", loss)
        ids = tf.data.Dataset.from_tensor_slices([8, 16, 512]).map(lambda n: (tf.ones((16, n), tf.int32),) * 2)
        msg.enable(model, device_memory="auto").fit(ids, verbose=0, shuffle=False)
        largest = msg.largest_batch(model, (np.ones((1, 512), "i4"),) * 2, device_memory="auto")
        msg.enable(model).fit(*[np.ones((3 * largest, 512), "i4")] * 2, largest, verbose=0)
        print("trained", largest)
        try:
            msg.disable(model).fit(ids, verbose=0, shuffle=False)
        except tf.errors.ResourceExhaustedError:
            print("exhausted")
        """,
        TF_CPU_BFC_MEM_LIMIT_IN_MB="72",
    )
    trained, largest, exhausted = output.split()
    assert (trained, exhausted) == ("trained", "exhausted") and int(largest) >= 16
