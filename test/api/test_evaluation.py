"""Validation, evaluation and prediction keep to the limit too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from support import assert_same, needs_numpy_2, script

import memory_saving_gradients as msg
from benchmarks.measure import MIB, in_use, peak_of

ROWS, WIDTH, HIDDEN = 4096, 16, 2048
X = tf.random.stateless_normal((ROWS, WIDTH), (1, 2))
Y = tf.roll(X, 1, axis=1)
BUDGET = 16 * MIB

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras", "tf_keras"])


def wide(k, kind=None, outputs=WIDTH, **compiled):
    """Its one hidden tensor takes twice the budget."""
    k.utils.set_random_seed(0)
    layers = [k.Input((WIDTH,)), k.layers.Dense(HIDDEN, "tanh"), k.layers.Dense(outputs)]
    model = (kind or k.Sequential)(layers)
    model.compile("sgd", "mse", metrics=["mae"], **compiled)
    return model


def ways(model, rows=ROWS):
    x, y, batched = X[:rows], Y[:rows], {"batch_size": ROWS, "verbose": 0}
    return [
        lambda: model.evaluate(x, y, **batched),
        lambda: model.test_on_batch(x, y),
        lambda: model.predict(x, **batched),
        lambda: model.predict_on_batch(x),
    ]


def check(stock, model, most=BUDGET, picked=slice(None)):
    for plain, ours in zip(ways(stock)[picked], ways(model)[picked], strict=True):
        assert_same(*(tf.constant(np.array(step(), "f4")) for step in (ours, plain)))
        assert working_memory(ours, is_warm=True) <= most < working_memory(plain, 1, is_warm=True)


@pytest.mark.slow
@both
@pytest.mark.parametrize("is_compiled", [False, True], ids=["graph", "xla"])
def test_every_way_fits_with_the_same_results(k, is_compiled):
    stock, model = (wide(k, jit_compile=is_compiled) for _ in range(2))
    check(stock, msg.enable(model, memory_budget=BUDGET))
    assert "of prediction" in str(msg.last_plan()) and msg.last_plan().chunked


@pytest.mark.slow
@both
def test_patch_covers_them_until_it_is_undone(k):
    stock, model = wide(k), wide(k)
    expected = [step() for step in ways(stock)]
    with msg.patch(memory_budget=BUDGET):
        check(stock, model, picked=slice(None, None, 2))
    assert not {"fit", "predict", "test_step", "make_test_function"} & set(vars(model))
    assert np.allclose(model.predict_on_batch(X[:7]), expected[2][:7], atol=1e-5)


@pytest.mark.slow
@both
def test_replicas_each_get_a_plan(k, mirrored):
    with mirrored.scope():
        stock, model = wide(k), msg.enable(wide(k), memory_budget=BUDGET // 2)
    check(stock, model, picked=slice(None, None, 2))


@pytest.mark.parametrize("decorate", [lambda step: step, tf.function], ids=["python", "traced"])
def test_steps_of_the_users_own_may_call_functions_and_take_gradients(decorate):
    class Custom(keras.Sequential):
        @decorate
        def test_step(self, data):
            with tf.GradientTape() as tape:
                tape.watch(data[0])
                result = self(data[0])
            return {"slope": tf.reduce_mean(tape.gradient(result, data[0]) ** 2)}

        @decorate
        def predict_step(self, data):
            return tf.function(self.call)(tf.nest.flatten(data)[0]) * 2

    stock, model = wide(keras, Custom), msg.enable(wide(keras, Custom), memory_budget=BUDGET)
    check(stock, model, picked=slice(2, None))
    slopes = [m.test_on_batch(X, Y, return_dict=True)["slope"] for m in (stock, model)]
    assert slopes[1] == pytest.approx(slopes[0], rel=1e-5)
    assert working_memory(lambda: model.test_on_batch(X, Y, return_dict=True)) <= BUDGET


def test_a_step_that_fits_is_left_alone():
    msg.enable(wide(keras), memory_budget="1GiB").predict_on_batch(X)
    assert not msg.last_plan().chunked and "of prediction" in str(msg.last_plan())


@pytest.mark.parametrize("budget", [None, 0.25])
def test_with_no_limit_in_bytes_it_stays_under_the_training_peak(budget):
    model = msg.enable(wide(keras), memory_budget=budget)
    model.test_on_batch(X, Y)
    model.train_on_batch(X, Y)
    plan = msg.last_plan()
    most = max(plan.peak_bytes, (budget or 0) * plan.plain_peak_bytes)
    assert working_memory(lambda: model.test_on_batch(X, Y)) <= most < ROWS * HIDDEN * 4


@both
def test_after_fit_the_plan_is_the_training_steps_and_names_the_others(k):
    model = msg.enable(wide(k), memory_budget=2 * BUDGET)
    for _ in range(2):
        model.fit(X, Y, ROWS, verbose=0, validation_data=(X, Y))
        text = str(msg.last_plan())
        assert text.startswith("Estimated peak:") and "\nEvaluation: " in text
        model.evaluate(X, Y, ROWS, verbose=0)
        assert str(msg.last_plan()).startswith("Estimated peak of evaluation:")


def test_a_result_that_is_too_large_by_itself_says_so():
    model = msg.enable(wide(keras, outputs=HIDDEN), memory_budget=BUDGET)
    with pytest.warns(UserWarning, match="result alone takes 32.0 MiB"):
        assert model.predict_on_batch(X).shape == (ROWS, HIDDEN)


@both
def test_disable_takes_it_all_back(k):
    model = wide(k)
    before = set(vars(model))
    assert working_memory(ways(msg.enable(model, memory_budget=BUDGET))[3], 1) <= BUDGET
    assert working_memory(ways(msg.disable(model))[3], 1) > 2 * BUDGET
    assert not {name for name in set(vars(model)) - before if not name.startswith("_")}


@both
def test_an_exported_model_holds_nothing_of_ours(k, tmp_path):
    model = msg.enable(wide(k), memory_budget=BUDGET)
    expected = model.predict_on_batch(X)
    serve = tf.function(lambda x: model.predict_step(x), [tf.TensorSpec(X.shape)])
    tf.saved_model.save(model, tmp_path, serve)
    assert b"While" not in (tmp_path / "saved_model.pb").read_bytes()
    (result,) = tf.saved_model.load(tmp_path).signatures["serving_default"](X).values()
    assert_same(result, tf.constant(expected))


@pytest.mark.alone
def test_what_else_the_device_holds_is_counted_even_if_it_comes_later():
    model = wide(keras)
    msg.enable(model, device_memory=in_use() + 96 * MIB).predict_on_batch(X)
    assert not msg.last_plan().chunked
    other = tf.ones((18 * MIB,))
    assert peak_of(lambda: model.predict_on_batch(X)) <= 96 * MIB - other.numpy().nbytes
    assert " + other " in str(msg.last_plan())


WHOLE_RUN = """
    import keras, numpy as np, tensorflow as tf
    import memory_saving_gradients as msg

    def fails(step):
        try:
            step()
        except tf.errors.ResourceExhaustedError as error:
            return error.message

    x = np.random.default_rng(0).normal(size=(16384, 16)).astype("f4")
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(5120, "tanh"), keras.layers.Dense(16)])
    model.compile("adam", "mse", jit_compile=False)
    how = {"batch_size": len(x), "verbose": 0}
    assert fails(lambda: model.evaluate(x, x, **how))
    print(fails(lambda: msg.enable(model, memory_budget="4GiB").fit(x, x, **how)))
    msg.enable(model, device_memory="auto").fit(x, x, epochs=2, validation_data=(x, x), **how)
    loss, predicted = model.evaluate(x, x, **how), model.predict(x, **how)
    model.save("model.keras")
    loaded = msg.enable(keras.saving.load_model("model.keras"), device_memory="auto")
    assert np.allclose(loaded.predict(x, **how), predicted, atol=1e-5)
    assert np.isclose(loss, np.mean((predicted - x) ** 2), rtol=1e-4)
"""


@pytest.mark.slow
@needs_numpy_2
def test_a_whole_run_under_a_real_cap_and_the_error_without_a_limit(tmp_path):
    said = script(WHOLE_RUN, cwd=tmp_path, TF_CPU_BFC_MEM_LIMIT_IN_MB="64", CUDA_VISIBLE_DEVICES="")
    assert "expected this step of training to take" in said and 'device_memory="auto"' in said
    assert "No gradient of this batch had been applied" in said
