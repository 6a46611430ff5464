"""Fused attention with cuDNN's own kernel. The mock gives its memory, and a card its values too."""

from functools import partial

import attention_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from attention_cases import Sizes, inputs, program, said, traced
from support import needs_the_kernel

import memory_saving_gradients as msg
from benchmarks import families
from benchmarks.measure import is_mock
from memory_saving_gradients._tensorflow import loops

pytestmark = needs_the_kernel
LONG = Sizes(2, 2048, 2048, 8, 2, 64)
SCORES = 2 * 8 * 2048**2 * 2


def compared(attend, given, saves, **how):
    stock, ours = traced(attend, given, **how)
    assert said().startswith("Fused attention") and "Not fused" not in said(), said()
    if not is_mock():
        cases.assert_close(ours(*given), stock(*given), given[0].dtype)
    plain, peak = (working_memory(lambda step=step: step(*given)) for step in (stock, ours))
    assert plain >= saves * peak, (plain >> 20, peak >> 20)
    return peak


@pytest.mark.values
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_proved_mask_holds_no_scores(jit_compile):
    peak = compared(program(cases.einsum, cases.by_sums), inputs(LONG), 5, jit_compile=jit_compile)
    assert peak < SCORES / 2


@pytest.mark.values
@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("side", [0, 1])
def test_either_side_of_each_run_time_test_saves(side, jit_compile, monkeypatch):
    branch = loops.branch
    if is_mock():
        # It computes no flag, so the host picks the side.
        pick = lambda flag, sides, _: sides[side]()  # noqa: E731
        monkeypatch.setattr(loops, "branch", lambda *a: (branch if a[2] else pick)(*a))
    given = inputs(LONG._replace(groups=8), ("end", "start")[side])
    attend = program(cases.merged, cases.causal_by_key, cases.added)
    compared(attend, given, 2.5, jit_compile=jit_compile, open_dims=(0, 1))


@pytest.mark.values
@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_trained_bias_is_never_whole(jit_compile):
    table = tf.Variable(np.random.default_rng(0).normal(size=(64, 8)).astype("f4"))

    def weigh(s):
        places = tf.range(s.shape[2], dtype=tf.int64)
        bias = tf.gather(table * 1, tf.minimum(tf.abs(places[:, None] - places), 63))
        return tf.nn.softmax(s + tf.cast(tf.transpose(bias, [2, 0, 1]), s.dtype))

    given = inputs(Sizes(1, 8192, 8192, 8, 8, 64))
    attend = lambda q, k, v, _: cases.einsum(q, k, v, weigh)  # noqa: E731
    peak = compared(
        attend, given, 4, weights=[table], jit_compile=jit_compile, memory_budget="900MiB"
    )
    assert "trained bias" in said() and peak <= 900 * 2**20 < 8 * 8192**2 * 2


def decoder(package, length):
    with families._in_half(package):
        given = package.Input((length,), dtype="int32")
        x = package.layers.Embedding(100, 128, mask_zero=True, trainable=False)(given)
        for _ in range(2):
            y = package.layers.MultiHeadAttention(8, 16)(x, x, use_causal_mask=True)
            x = package.layers.Add()([x, y])
        return package.Model(
            given, package.layers.EinsumDense("btd,de->bte", (None, 1), dtype="float32")(x)
        )


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("package", [keras, tf_keras])
def test_keras_fuses_all_three_steps(package, jit_compile):
    model, x = decoder(package, 2048), np.ones((5, 2048), "i4")
    model.compile("sgd", "mse", jit_compile=jit_compile)
    msg.enable(model)
    y = np.ones((5, 2048, 1), "f4")
    for step, given in (
        (model.train_on_batch, (x, y)),
        (model.test_on_batch, (x, y)),
        (model.predict_on_batch, (x,)),
    ):
        # With no XLA, a mean's gradient works open sizes out on the card, which the mock cannot.
        for batch in (2, 1) if jit_compile else (2,):
            run = partial(step, *(tensor[:batch] for tensor in given))
            assert working_memory(run, 1) < SCORES
            assert "with a causal mask and lengths" in said() and "Not fused" not in said()


@pytest.mark.slow
@pytest.mark.mock(MOCK_GPUS=2)
def test_each_replica_is_fused():
    with tf.distribute.MirroredStrategy(
        cross_device_ops=tf.distribute.ReductionToOneDevice()
    ).scope():
        model = decoder(keras, 2048)
        model.compile("sgd", "mse", jit_compile=False)
    msg.enable(model)
    x, y = np.ones((4, 2048), "i4"), np.ones((4, 2048, 1), "f4")
    assert working_memory(lambda: model.fit(x, y, batch_size=4, verbose=0), 1) < SCORES
    assert "Fused attention" in said()


@pytest.mark.mock(MOCK_CC=75)
def test_an_older_card_gets_chunks():
    traced(program(cases.einsum, cases.by_sums), inputs(LONG, dtype=tf.float16))
    assert "compute capability 8.0" in said() and msg.last_plan().chunked


@pytest.mark.slow
@pytest.mark.parametrize("is_concrete", [False, True])
def test_what_is_saved_holds_no_kernel(is_concrete, tmp_path):
    model, x = decoder(keras, 64), tf.ones((2, 64), tf.int32)
    model.compile("sgd", "mse")
    msg.enable(model, memory_budget="1GiB").predict(x, verbose=0)
    assert "Fused attention" in said()
    model.export(tmp_path / "exported")
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]

    @tf.function(input_signature=[tf.TensorSpec(x.shape, x.dtype)])
    def slopes(x):
        return msg.gradients(tf.reduce_sum(model(x)), module.weights)[-4:]

    function = slopes.get_concrete_function()
    assert "fmha" in str(function.graph.as_graph_def())
    module.slopes = function if is_concrete else slopes
    tf.saved_model.save(module, tmp_path / "module")
    for name in ("exported", "module"):
        assert b"fmha" not in (tmp_path / name / "saved_model.pb").read_bytes()
    with tf.device("CPU"):
        assert len(tf.saved_model.load(tmp_path / "module").slopes(x)) == 4
