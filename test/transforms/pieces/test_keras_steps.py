"""Keras's compiled steps in pieces, against stock Keras's one program."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from keras_runs import sequential
from support import ROWS, WIDTH, assert_same, data, pieces_of, small_pieces

import memory_saving_gradients as msg
from benchmarks.measure import MIB

X = tf.constant(data())
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


def deep(k, optimizer=None, depth=12, between=lambda: [], kind=None, **options):
    k.utils.set_random_seed(0)
    dense = (k.layers.Dense(WIDTH, "tanh", False, "orthogonal") for _ in range(depth))
    layers = [layer for one in dense for layer in (one, *between())]
    model = (kind or k.Sequential)([k.Input((WIDTH,)), *layers])
    optimizer = optimizer() if optimizer else k.optimizers.SGD(0.1)
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=True, **options)
    return model


def values_of(model):
    optimizer = model.optimizer.variables
    variables = [*model.variables, *(optimizer() if callable(optimizer) else optimizer)]
    return [v.numpy() for v in variables if tf.as_dtype(v.dtype).is_floating]


def check_training(make, saves=1.5, tolerance=1e-4, **options):
    stock, ours = make(), msg.enable(make(), **options)
    for _ in range(3):
        assert_same(*(np.array(own.train_on_batch(X, -X)) for own in (ours, stock)), tolerance)
    assert_same(values_of(ours), values_of(stock), tolerance)
    assert pieces_of(msg.last_plan())[0] > 2
    plain, peak = (working_memory(lambda m=m: m.train_on_batch(X, -X)) for m in (stock, ours))
    assert plain >= saves * peak, (plain / MIB, peak / MIB)


@both
def test_moving_averages_metrics_and_the_optimizers_state_are_stocks(k):
    def between():
        return [k.layers.BatchNormalization(center=False)]

    check_training(lambda: deep(k, lambda: k.optimizers.SGD(0.1, 0.9), between=between))


def test_dropout_draws_stocks_numbers():
    check_training(lambda: deep(keras, between=lambda: [keras.layers.Dropout(0.1)]))


OPTIMIZERS = {
    "decay": lambda o: o.AdamW(epsilon=1e-3, weight_decay=0.5),
    "clipping": lambda o: o.SGD(0.1, global_clipnorm=0.01),
    "averaging": lambda o: o.SGD(0.1, use_ema=True, ema_overwrite_frequency=2),
    "accumulation": lambda o: o.Adam(epsilon=1e-3, gradient_accumulation_steps=2),
    "loss scaling": lambda o: o.LossScaleOptimizer(o.SGD(0.1), 2.0**15, dynamic_growth_steps=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_that_wait_for_other_gradients_or_lie_in_a_branch(name):
    check_training(lambda: deep(keras, lambda: OPTIMIZERS[name](keras.optimizers), 16))


@pytest.mark.slow
@both
def test_mixed_precision(k):
    k.mixed_precision.set_global_policy("mixed_float16")
    try:
        check_training(lambda: deep(k, depth=16), tolerance=2e-2)
    finally:
        k.mixed_precision.set_global_policy("float32")


@pytest.mark.slow
@both
def test_a_train_step_that_is_a_function_of_its_own_is_cut_too(k):
    check_training(lambda: deep(k, depth=16, kind=sequential(k, is_decorated=True)))


@pytest.mark.slow
@both
@pytest.mark.parametrize("steps", [1, 2])
def test_a_whole_run_with_a_short_last_batch_and_callbacks(k, steps):
    x, outcomes = data(2 * ROWS + 100), []
    for is_ours in (False, True):
        model, seen, plans = deep(k, depth=16, steps_per_execution=steps), [], []
        if is_ours:
            msg.enable(model, memory_budget="5MiB")

        def note(batch, logs=None, model=model, seen=seen, plans=plans):
            seen.append(model.weights[0].numpy())
            plans.append(msg.last_plan())

        how = {"batch_size": ROWS, "verbose": 0}
        callbacks = [k.callbacks.LambdaCallback(on_train_batch_end=note)]
        history = model.fit(x, -x, epochs=2, shuffle=False, callbacks=callbacks, **how).history
        # After a measured step's correction, the last plan may be the short batch's own.
        plan = plans[0]
        results = history["loss"], history["mae"], model.evaluate(x, x, **how)
        outcomes.append([seen, *map(np.array, results), model.predict(x, **how)])
    assert_same(outcomes[1], outcomes[0], 1e-4)
    assert pieces_of(plan)[0] > 2 and plan.peak_bytes <= 5 * MIB < plan.plain_peak_bytes


@pytest.mark.slow
def test_like_blocks_are_compiled_once(counts):
    found = []
    for depth in (32, 96):
        counts.clear()
        msg.enable(deep(keras, depth=depth), memory_budget=0.6).train_on_batch(X, X)
        found.append((*pieces_of(msg.last_plan()), len(counts)))
    (few, _, _), (pieces, programs, compiled) = found
    assert pieces > 2 * few and compiled == programs <= pieces / 2


@pytest.mark.slow
def test_the_count_is_what_the_allocator_counts():
    model = msg.enable(deep(keras, depth=24), memory_budget=0.5)
    peak = working_memory(lambda: model.train_on_batch(X, X), runs=5)
    assert msg.last_plan().peak_bytes == pytest.approx(peak, rel=0.05)


def test_with_no_limit_nothing_is_compiled_to_be_counted(counts):
    msg.enable(deep(keras)).train_on_batch(X, X)
    assert pieces_of(msg.last_plan())[0] > 1 and not counts


def test_a_step_that_fits_stays_one_program():
    msg.enable(deep(keras), memory_budget="1GiB").train_on_batch(X, X)
    assert pieces_of(msg.last_plan()) == (1, 1)


def test_stateful_draws_differ_from_call_to_call_and_a_replay_sees_the_forward_pass_s():
    """Each layer multiplies by its own noise, so the input's gradient is the product of them all."""

    class Model(tf_keras.Model):
        def train_step(self, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                h, noises = x, []
                for _ in range(24):
                    noises.append(tf.random.uniform(x.shape, 0.9, 1.1))
                    h = tf.asinh(tf.sinh(h)) * noises[-1]
            firsts = tf.stack([noise[0] for noise in noises])
            return {"error": tf.reduce_max(abs(tape.gradient(h, x) * x - h)), "firsts": firsts}

    model = Model()
    model.compile(jit_compile=True)
    with small_pieces(4):
        msg.enable(model).make_train_function()
        batches = iter(tf.data.Dataset.from_tensors(X).repeat())
        steps = [model.train_function(batches) for _ in range(2)]
    pieces, programs = pieces_of(msg.last_plan())
    assert programs < pieces and msg.last_plan().recomputed
    assert max(step["error"] for step in steps) < 1e-3
    assert len({row.numpy().tobytes() for step in steps for row in step["firsts"]}) == 48


def test_an_op_that_xla_lacks_raises_stocks_error_before_any_weight_is_written():
    class Model(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            return {**logs, "text": tf.strings.length(tf.as_string(self.weights[0][0, 0]))}

    model = msg.enable(deep(keras, kind=Model))
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="AsString"):
        model.train_on_batch(X, X)
    assert_same(model.get_weights(), before, 0)


@pytest.mark.slow
def test_sizes_that_depend_on_the_data_cross_no_cut():
    def positive_rows(h):
        rows = tf.boolean_mask(h, h[:, 0] > 0)
        return h + tf.reduce_sum(tf.sin(tf.sin(rows)), 0) / ROWS

    def between():
        return [keras.layers.Lambda(positive_rows, lambda shape: shape)]

    with small_pieces(2):
        stock, ours = deep(keras, depth=3, between=between), deep(keras, depth=3, between=between)
        msg.enable(ours, memory_budget=0)
        for x in (X, -X):
            assert_same(*(np.array(own.train_on_batch(x, x)) for own in (ours, stock)), 1e-4)
    assert_same(values_of(ours), values_of(stock), 1e-4)


@pytest.mark.slow
def test_a_budget_holds_where_a_loop_is_replayed():
    def make():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.GRU(64, return_sequences=True), keras.layers.LSTM(64)]
        model = keras.Sequential([keras.Input((256, 8)), *layers])
        model.compile("sgd", "mse", jit_compile=True)
        return model

    x, y = tf.random.stateless_normal((32, 256, 8), [0, 0]), tf.ones((32, 64))
    stock, ours = make(), msg.enable(make(), memory_budget="20MiB")
    plain, peak = (working_memory(lambda m=m: m.train_on_batch(x, y)) for m in (stock, ours))
    assert_same(values_of(ours), values_of(stock), 1e-4)
    assert peak <= 20 * MIB < plain / 2 and "compiler gives" in str(msg.last_plan())


@pytest.mark.slow
def test_two_networks_that_train_in_turn_keep_to_one_budget():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [deep(keras, depth=16), deep(keras, depth=17)]

        def train_step(self, data):
            losses = {}
            for at, part in enumerate(self.parts):
                with tf.GradientTape() as tape:
                    losses[str(at)] = tf.reduce_mean(tf.square(part(data[0]) - data[1]))
                slopes = tape.gradient(losses[str(at)], part.weights)
                part.optimizer.apply(slopes, part.weights)
            return losses

    stock, ours = Pair(), msg.enable(Pair(), memory_budget="6MiB")
    for model in (stock, ours):
        model.built = True
        model.compile(jit_compile=True)
    batch = tf.constant(X), tf.constant(-X)  # A budget is for what a step holds beyond these.
    plain, peak = (working_memory(lambda m=m: m.train_on_batch(*batch)) for m in (stock, ours))
    assert_same(ours.get_weights(), stock.get_weights(), 1e-4)
    assert peak <= 6 * MIB < plain
