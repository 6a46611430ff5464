"""Steps that are functions of their own, several steps an execution, and seeded draws across traces."""

import logging
import warnings

import keras
import keras_runs
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import least_memory, working_memory
from support import assert_same

import memory_saving_gradients as msg
from benchmarks.measure import MIB

pytestmark = pytest.mark.filterwarnings("ignore:.shuffle=True. was passed")
both_kerases = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
RNG = np.random.default_rng(0)
X, Y = (RNG.normal(size=(56, 256, width)).astype("f4") for width in (16, 4))
HOW = {"batch_size": 8, "verbose": 0}


def wide(k, is_decorated=False, noise=None):
    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(2048, "tanh"), k.layers.Dense(4), *([noise] if noise else [])]
    return keras_runs.sequential(k, is_decorated)([k.Input((None, 16)), *layers])


@pytest.mark.parametrize(
    ("k", "steps", "is_compiled", "is_decorated"),
    [
        (tf_keras, 3, False, False),
        pytest.param(tf_keras, 3, False, True, marks=pytest.mark.slow),
        pytest.param(tf_keras, 3, True, False, marks=pytest.mark.slow),
        pytest.param(tf_keras, 1, True, True, marks=pytest.mark.slow),
        pytest.param(keras, 3, False, False, marks=pytest.mark.slow),
        pytest.param(keras, 3, True, True, marks=pytest.mark.slow),
        pytest.param(keras, 1, True, True, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_whole_execution_keeps_to_the_budget(k, steps, is_compiled, is_decorated):
    stock, ours = wide(k, is_decorated), msg.enable(wide(k, is_decorated), memory_budget="12MiB")
    for model in stock, ours:
        model.compile("sgd", "mse", steps_per_execution=steps, jit_compile=is_compiled)
    for run in (
        lambda model: model.fit(X, Y, epochs=2, shuffle=False, **HOW) and model.get_weights(),
        lambda model: np.float32(model.evaluate(X, Y, **HOW)),
        lambda model: model.predict(X, **HOW),
    ):
        assert_same(run(ours), run(stock), 1e-4)
        plain = least_memory(lambda run=run: run(stock), is_warm=True)
        # The data are on the same device.
        assert working_memory(lambda run=run: run(ours), 2, is_warm=True) <= 12 * MIB + X.nbytes
    assert plain > 16 * MIB


def test_a_new_plan_at_an_epochs_last_execution_skips_no_batch():
    lengths = [4, 4, 4, 4, 4, 4, 64]
    run = {
        "draws": ["dropout"],
        "is_decorated": False,
        "steps": 3,
        "lengths": lengths,
        "replans": set(),
    }
    ours, stock = (keras_runs.run(side, "tf_keras", actions=["fit"] * 2, **run) for side in (1, 0))
    assert_same(ours, stock)


def growing(lengths=(64, 64, 128, 256, 64)):
    spec = tf.TensorSpec((None, None, 16)), tf.TensorSpec((None, None, 4))
    batches = [(X[:8, :length], Y[:8, :length]) for length in lengths]
    return tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec).apply(
        tf.data.experimental.assert_cardinality(len(batches))
    )


def trained(k, noise, **options):
    model = wide(k, noise=noise)
    (msg.enable(model, **options) if options else model).compile("sgd", "mse")
    model.fit(growing(), epochs=2, verbose=0)
    return model, model.get_weights()


@pytest.mark.slow
@both_kerases
def test_seeded_draws_go_on_in_each_new_bucket_and_the_budget_holds(k):
    def noise():
        if k is tf_keras:
            return k.layers.Dropout(0.5, seed=1)
        return k.layers.Lambda(keras_runs.DRAWS["normal"], lambda shape: shape)

    (stock, expected), (ours, weights) = (
        trained(k, noise()),
        trained(k, noise(), memory_budget="10MiB"),
    )
    assert_same(weights, expected, 1e-4)
    plain, peak = (
        working_memory(lambda m=m: m.fit(growing(), verbose=0), 1) for m in (stock, ours)
    )
    assert peak <= 10 * MIB < plain / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "kind"), [(keras, "normal"), (tf_keras, "dropout"), (tf_keras, "gamma")]
)
def test_each_replica_goes_on_with_its_own_draws(k, kind, mirrored):
    def weights(is_ours):
        with mirrored.scope():
            k.utils.set_random_seed(0)
            model = keras_runs.model_of(k, [kind], is_decorated=False, is_wide=False)
            (msg.enable(model) if is_ours else model).compile(k.optimizers.SGD(0.1), "mse")
        model.fit(
            keras_runs.dataset_of(keras_runs.batches_of([4, 4, 16, 64, 4])), epochs=2, verbose=0
        )
        return model.get_weights()

    assert_same(weights(True), weights(False))


@pytest.mark.slow
def test_a_draw_that_no_trace_can_take_over_keeps_the_first_and_a_limit_says_so():
    def noise():
        return tf_keras.layers.Lambda(keras_runs.DRAWS["gamma"])

    with pytest.warns(UserWarning, match="seeded RandomGamma.*shape_hints"):
        _, weights = trained(tf_keras, noise(), memory_budget="10MiB")
    assert_same(weights, trained(tf_keras, noise())[1], 1e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = wide(tf_keras, noise=noise())
        hints = {model.inputs[0].name: (8, 256, 16)}
        msg.enable(model, memory_budget="10MiB", shape_hints=hints).compile("sgd", "mse")
        assert working_memory(lambda: model.fit(growing(), verbose=0), 1) <= 10 * MIB
    assert "[8, 256, 4]" in str(msg.last_plan())  # The labels have no hint, and follow the inputs.


def backbone(k):
    layers = [k.layers.Dense(4, "tanh") for _ in range(2)]
    return msg.enable(k.Sequential([k.Input((256, 16)), *layers], name="backbone"))


@both_kerases
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_a_model_trained_inside_another_names_the_one_to_enable(k, run_eagerly):
    task = k.Sequential([k.Input((256, 16)), backbone(k)], name="task")
    task.compile("sgd", "mse", run_eagerly=run_eagerly)
    task.predict(X, **HOW)
    with pytest.warns(UserWarning, match="trains 'backbone'.*Call enable on 'task'") as said:
        task.fit(X, Y, **HOW)
    assert len([warning for warning in said if "backbone" in str(warning.message)]) == 1


@both_kerases
def test_a_model_built_on_an_enabled_ones_outputs_is_named_in_the_log(k, caplog):
    inner = backbone(k)
    task = k.Model(inner.inputs, k.layers.Dense(4)(inner.outputs[0]), name="task")
    task.compile("sgd", "mse")
    task.train_on_batch(X, Y)
    (record,) = [r for r in caplog.records if r.name == "memory_saving_gradients"]
    assert record.levelno == logging.WARNING and "Call enable on 'task'" in record.getMessage()


@pytest.mark.parametrize("is_nested", [False, True])
def test_under_a_tape_of_ones_own_only_stocks_gets_the_warning(is_nested):
    model = backbone(keras)
    call = tf.function(model) if is_nested else model

    def step(tape_class):
        with tape_class() as tape:
            loss = tf.reduce_sum(call(X))
        return tape.gradient(loss, model.trainable_weights)

    tf.function(step)(msg.GradientTape)
    call = tf.function(model) if is_nested else model
    with pytest.warns(UserWarning, match="memory_saving_gradients.GradientTape"):
        tf.function(step)(tf.GradientTape)
    msg.disable(model)
    assert not [name for layer in model.layers for name in vars(layer) if "super" in name]
