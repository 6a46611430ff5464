"""Plans follow the sizes that `fit` is fed."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from support import WIDTH, assert_same, data

import memory_saving_gradients as msg
from benchmarks.measure import MIB
from memory_saving_gradients._report.plan import recent_plans

LENGTHS = [*range(18, 26), 256, 20]


def padded(k):
    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(WIDTH, "tanh", False, "orthogonal") for _ in range(20)]
    model = k.Sequential([k.Input((None, WIDTH)), *layers])
    model.compile(k.optimizers.SGD(0.5), "mse")
    return model


def growing():
    rows = tf.constant(data(16 * 256))
    batches = tf.data.Dataset.from_tensor_slices(LENGTHS)
    return batches.map(
        lambda n: (tf.reshape(rows[: 16 * n], (16, n, WIDTH)), tf.zeros((16, n, WIDTH)))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "way"),
    [
        (keras, "enable"),
        (tf_keras, "patch, two at a time"),
        (keras, "replicas"),
        (tf_keras, "replicas"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_budget_holds_as_batches_grow_with_few_traces_and_none_lost(k, way, mirrored):
    results, plans = [], set()
    replicas = 2 if way == "replicas" else 1
    budget = 8 * MIB // replicas
    note = k.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: plans.add(msg.last_plan()))
    for ours in (False, True):
        with mirrored.scope() if way == "replicas" else contextlib.nullcontext():
            model = padded(k)
            if way == "patch, two at a time":
                model.compile(k.optimizers.SGD(0.5), "mse", steps_per_execution=2)
        with (
            msg.patch(memory_budget=budget)
            if ours and way == "patch, two at a time"
            else contextlib.nullcontext()
        ):
            if ours and way != "patch, two at a time":
                msg.enable(model, memory_budget=budget)
            model.fit(growing(), verbose=0, callbacks=[note] if ours else [])
        results.append(model.get_weights())
        last = growing().skip(len(LENGTHS) - 2)
        results.append(working_memory(lambda m=model, last=last: m.fit(last, verbose=0), runs=3))
    expected, plain_peak, trained, peak = results
    assert_same(trained, expected, tolerance=1e-4)
    # The dataset makes its batches, of 1 MiB, inside the count.
    assert peak <= 8 * MIB + 2 * MIB < plain_peak
    assert 2 <= len(plans) <= 6
    assert ("train_step" in vars(model)) == (way != "patch, two at a time")


@pytest.mark.slow
def test_a_budget_that_a_later_batch_cannot_meet_warns_and_training_goes_on():
    model = msg.enable(padded(keras), memory_budget="1MiB")
    with pytest.warns(UserWarning, match="below this step's floor"):
        model.fit(growing().take(1).concatenate(growing().skip(8)), verbose=0, shuffle=False)
    assert model.optimizer.iterations == 3


def test_hints_may_name_the_keys_of_a_dict():
    class Keyed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, batch):
            return self.dense(batch["rows"]) + batch["bias"]

    model = msg.enable(Keyed(), shape_hints={"rows": (7777, WIDTH), "bias": (7777, 1)})
    model.compile("sgd", "mse")
    model.fit({"rows": data(5), "bias": np.ones((5, 1), "f4")}, np.ones((5, 1)), 3, verbose=0)
    assert f"[7777, {WIDTH}]" in str(msg.last_plan())


def attending():
    keras.utils.set_random_seed(0)
    rows = keras.Input((None, 8))
    model = keras.Model(rows, rows + keras.layers.MultiHeadAttention(2, 4)(rows, rows))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.slow
def test_batches_bucketed_by_length_are_planned_for_shapes_that_are_fed():
    batches = [tf.random.stateless_normal((*s, 8), (1, 2)) for s in [(32, 64), (1, 2048), (31, 60)]]
    stock, model = attending(), msg.enable(attending(), memory_budget=24 * MIB)
    plain, peak = (
        working_memory(lambda m=m: [m.train_on_batch(x, x) for x in batches], 2)
        for m in (stock, model)
    )
    assert peak <= 24 * MIB < plain
    assert any("[32, 64, 8]" in str(plan) for plan in recent_plans())
    assert_same(model.get_weights()[::2], stock.get_weights()[::2], 1e-4)


@pytest.mark.slow
def test_a_step_that_is_a_function_already_gets_a_plan_for_each_bucket():
    class Traced(keras.Sequential):
        @tf.function(input_signature=[(tf.TensorSpec((None, None, WIDTH)),) * 2])
        def train_step(self, data):
            return super().train_step(data)

    model = Traced([keras.Input((None, WIDTH)), *padded(keras).layers])
    model.compile("sgd", "mse")
    msg.enable(model, memory_budget=8 * MIB).fit(growing(), verbose=0)
    last = growing().skip(len(LENGTHS) - 2)
    # The dataset makes its batches, of 1 MiB, inside the count.
    assert working_memory(lambda: model.fit(last, verbose=0)) <= 10 * MIB


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted", [False, True])
def test_two_hundred_shapes_take_few_traces(is_sorted):
    traces, rng = [], np.random.default_rng(0)

    class Counting(keras.Sequential):
        def train_step(self, data):
            traces.append(None)
            return super().train_step(data)

    model = Counting([keras.Input((None, 1)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    lengths = rng.permutation(np.geomspace(200, 6400, 200).astype(int))
    shapes = [(12800 // n, n, 1) for n in (sorted(lengths) if is_sorted else lengths)]
    batches = tf.data.Dataset.from_generator(
        lambda: ((np.zeros(shape, "f4"),) * 2 for shape in shapes),
        output_signature=(tf.TensorSpec((None, None, 1)),) * 2,
    )
    msg.enable(model, memory_budget="64MiB").fit(batches, verbose=0, steps_per_epoch=200)
    assert model.optimizer.iterations == len(set(shapes)) == 200 and len(traces) <= 40


@pytest.mark.slow
@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_bucket_grows_by_less_where_its_usual_growth_would_not_fit(k):
    """A warning of the floor would be an error here."""
    model = k.Sequential([k.Input((None, WIDTH)), k.layers.Dense(WIDTH)])
    model.compile("sgd", lambda _, z: tf.reduce_mean(tf.signal.dct(z) ** 2))

    def fit(*lengths):
        rows = tf.data.Dataset.from_tensor_slices(list(lengths))
        model.fit(rows.map(lambda n: (tf.ones((16, n, WIDTH)),) * 2), verbose=0)

    msg.enable(model, memory_budget=0)
    fit(1000)
    budget = int(1.4 * msg.last_plan().peak_bytes)
    msg.enable(model, memory_budget=budget)
    fit(999, 1000, 1001, 1002)
    assert model.optimizer.iterations == 5 and msg.last_plan().peak_bytes <= budget


def test_batches_of_unknown_rank_are_planned_at_their_real_sizes():
    pair = np.ones((8, 512, 16), "f"), np.ones((8, 512, 4), "f")
    batches = tf.data.Dataset.from_tensors(pair).map(
        lambda *both: tuple(tf.numpy_function(lambda *same: same, both, [tf.float32] * 2))
    )
    layers = [tf_keras.layers.Dense(2048, "tanh"), tf_keras.layers.Dense(4)]
    model = tf_keras.Sequential([tf_keras.Input((512, 16)), *layers])
    msg.enable(model, memory_budget="12MiB").compile("sgd", "mse")
    with pytest.warns(UserWarning, match="below this step's floor"):
        peak = working_memory(lambda: model.fit(batches, verbose=0), 1)
    assert msg.last_plan().peak_bytes == pytest.approx(peak, rel=0.2)
    assert "tf.ensure_shape" in str(msg.last_plan())
