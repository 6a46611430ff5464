"""What `gradients` returns, in a tf.function."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from support import (
    DEPTH,
    ROWS,
    WIDTH,
    assert_same,
    chain,
    chain_plan,
    check,
    check_chain,
    data,
    every,
    loss_of,
    plan_of,
    weights,
    without_grappler,
)

import memory_saving_gradients as msg


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_chain_saves(jit_compile):
    check_chain(saves=1.8 if jit_compile else 2.2, function={"jit_compile": jit_compile})


@pytest.mark.slow
def test_under_xla_dropout_noise_is_not_all_drawn_at_the_start():
    seed = tf.Variable([1, 2])

    def dropout(index, x):
        return tf.nn.experimental.stateless_dropout(x, 0.1, seed + index)

    check_chain(dropout, saves=3.5, function={"jit_compile": True})


def test_gradients_are_equal_bit_for_bit_without_grappler():
    ws, x = weights(), tf.constant(data())
    with without_grappler():
        stock, ours = (
            tf.function(lambda x, g=g: g(loss_of(chain(x, ws)), ws))(x)
            for g in (tf.gradients, msg.gradients)
        )
    assert msg.last_plan().recomputed
    assert_same(ours, stock, tolerance=0)
    with without_grappler():
        check_chain()


@pytest.mark.parametrize("unconnected", ["none", "zero"])
def test_odd_sources_get_what_stock_gives(unconnected):
    ws, unused = weights(), tf.Variable([1.0, 2.0])

    def step(gradients, x):
        count = tf.shape(x)[0]
        loss = loss_of(chain(x, ws)) * tf.cast(count, tf.float32)
        sources = [*ws, unused, count, ws[0], x]
        return gradients(loss, sources, unconnected_gradients=unconnected)

    check(step)


def test_several_ys_with_grad_ys_and_stops():
    ws = weights()

    def step(gradients, x):
        first = chain(x, ws[:4])
        middle = chain(first, ws[4:20])
        last = chain(middle + tf.stop_gradient(middle * first), ws[20:])
        ys = [last, loss_of(middle), loss_of(last)]
        return gradients(ys, [*ws, first], [x, None, 3.0], stop_gradients=[first])

    check(step)


@pytest.mark.slow
def test_two_towers_with_their_own_losses_both_save():
    ws = weights(2 * DEPTH)
    check(lambda g, x: g([loss_of(chain(x, ws[:DEPTH])), loss_of(chain(x, ws[DEPTH:]))], ws))


def test_a_loss_whose_gradient_is_constant_saves():
    ws = weights()
    check(lambda gradients, x: gradients(tf.reduce_sum(chain(x, ws) @ ws[0]), ws))


def test_an_embedding_keeps_its_sparse_gradient():
    ws, table = weights(), tf.Variable(data(100))

    def step(gradients, ids):
        result = gradients(loss_of(chain(tf.gather(table, ids), ws)), [table, *ws])
        assert isinstance(result[0], tf.IndexedSlices)
        return result

    check(step, np.arange(ROWS) % 100)


@tf.custom_gradient
def crooked(x):
    y = tf.sin(x)
    return y, lambda dy: dy * (1 - 0.5 * y * x)


def test_custom_gradients_are_used():
    check_chain(every(2, crooked))


@pytest.mark.slow
@pytest.mark.parametrize("after", [lambda index, x: x, every(3, crooked)])
def test_a_gradient_of_the_result_is_right_and_saves(after):
    ws = weights()

    def step(gradients, x):
        (slope,) = gradients(tf.reduce_sum(chain(x, ws, after) ** 2), [x])
        return gradients(loss_of(slope), ws)

    check(step, saves=1.5)


def test_two_calls_on_one_graph_both_save():
    generator, critic = weights(), weights()

    def step(gradients, x):
        score = chain(chain(x, generator), critic)
        return gradients(loss_of(score - 1), generator) + gradients(loss_of(score), critic)

    check(step, saves=1.8)


def test_shared_weights():
    ws = weights(3)
    check(lambda gradients, x: gradients(loss_of(chain(x, ws * 12)), ws))


NOISES = {
    "dropout": lambda x: tf.nn.dropout(x, 0.2),
    "stateless dropout": lambda x: tf.nn.experimental.stateless_dropout(x, 0.2, [1, 2]),
    "stochastic depth": lambda x: x + tf.sin(x) * tf.round(tf.random.uniform([ROWS, 1])),
    "sampled latent": lambda x: x + tf.exp(x) * tf.random.normal(x.shape, stddev=0.1),
}


@pytest.mark.parametrize("noise", NOISES)
def test_the_backward_pass_sees_the_forward_draw(noise):
    check_chain(every(6, NOISES[noise]), saves=1.5)


def test_effects_happen_once_a_step(tmp_path):
    counter, calls, log = tf.Variable(0.0), [], tmp_path / "log"

    def seen(x):
        calls.append(1)
        return x

    def effects(x):
        tf.print("step", output_stream=f"file://{log}")
        x = x + 0 * counter.assign_add(1)
        same = tf.ensure_shape(tf.numpy_function(seen, [x], x.dtype, stateful=False), x.shape)
        return x + tf.stop_gradient(same) / 8

    ws = weights()
    step = tf.function(
        lambda x: msg.gradients(loss_of(chain(x, ws, every(DEPTH // 2, effects))), ws)
    )
    step(tf.constant(data()))
    assert (counter.numpy(), len(calls), log.read_text().count("step")) == (2, 2, 2)
    check_chain(every(DEPTH // 2, effects), state=[counter])


def test_recomputation_does_not_read_a_weight_written_in_the_step():
    ws = weights()

    def step(gradients, x):
        loss = loss_of(chain(x, ws))
        for w in ws:
            w.assign(w * 0.5)
        return gradients(loss, ws)

    check(step, state=ws)


CONTROL_FLOW = {
    "cond": lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: x * x),
    "while_loop": lambda x: tf.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y)), (0, x)
    )[1],
}


@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_what_lies_around_control_flow_saves(kind):
    check_chain(every(DEPTH // 2, CONTROL_FLOW[kind]), saves=1.7)


@pytest.mark.parametrize("shape", [(None, WIDTH), (None, None), None])
def test_unknown_sizes_save_and_are_stated(shape):
    check_chain(function={"input_signature": [tf.TensorSpec(shape)]})
    assert "Sizes assumed: xs_0:0 [" in str(msg.last_plan())


def test_hints_give_the_plan_of_the_known_shape():
    flat = every(2, lambda x: tf.reshape(tf.reshape(x, [tf.shape(x)[0] * 2, -1]) * 2, [-1, WIDTH]))
    known = chain_plan(flat)
    hinted = chain_plan(flat, tf.TensorSpec((None, WIDTH)), shape_hints={"x": (ROWS, WIDTH)})
    assert hinted.plain_peak_bytes == pytest.approx(known.plain_peak_bytes, rel=0.03)
    assert hinted.peak_bytes == pytest.approx(known.peak_bytes, rel=0.1)


def test_hints_may_be_keyed_by_tensor():
    ws = weights()

    def step(x):
        msg.gradients(loss_of(chain(x, ws)), ws, shape_hints={x.ref(): (777, WIDTH)})

    assert "[777, 32]" in str(plan_of(step, tf.TensorSpec((None, WIDTH))))


def test_one_layer_is_left_alone_with_a_reason(caplog):
    ws = weights(1)
    check(lambda gradients, x: gradients(loss_of(chain(x, ws)), ws), saves=0.6)
    plan = msg.last_plan()
    assert (plan.recomputed, plan.peak_bytes) == ((), plan.plain_peak_bytes)
    assert "Nothing is recomputed" in str(plan) and "Nothing is recomputed" in caplog.text


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "x", [data(0), data(8) * np.nan, data(8) * np.inf], ids=["empty", "nan", "inf"]
)
def test_odd_batches_give_the_same(x, jit_compile):
    ws, spec = weights(16), [tf.TensorSpec((None, WIDTH))]
    stock, ours = (
        tf.function(lambda x, g=g: g(chain(x, ws), ws, x), spec, jit_compile=jit_compile)(x)
        for g in (tf.gradients, msg.gradients)
    )
    assert msg.last_plan().recomputed
    np.testing.assert_allclose(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [tf.complex64, tf.complex128])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_complex_chains_with_ffts_save(dtype, jit_compile):
    phases = [tf.Variable(tf.cast(row, dtype.real_dtype)) for row in data(24)]

    def step(gradients, x):
        z = tf.cast(x, dtype)
        for phase in phases:
            z = tf.signal.ifft(tf.signal.fft(z) * tf.exp(tf.complex(0 * phase, phase)))
            z = z + 0.01 * z * tf.math.conj(z)
        return gradients(loss_of(tf.abs(z) - 1), phases)

    # Under 32,768 elements an FFT runs in one thread. Two larger ones can deadlock XLA on two cores.
    check(step, data(1000), saves=1.8, function={"jit_compile": jit_compile})


def test_copies_stay_on_their_originals_devices():
    ws = weights()

    def step(gradients, x):
        for half in range(2):
            with tf.device(f"/cpu:{half}"):
                x = chain(x, ws[half * 18 : half * 18 + 18])
        graphs.append(x.graph)
        return gradients(loss_of(x), ws)

    graphs = []
    check(step, saves=1.6)
    find = graphs[-1].get_operation_by_name
    names = msg.last_plan().recomputed
    assert names and all(find(f"recompute/{name}").device == find(name).device for name in names)
    assert {"/cpu:0", "/cpu:1"} <= set(msg.last_plan().devices)


@pytest.mark.slow
def test_a_chain_deeper_than_the_recursion_limit_saves():
    def step(gradients, x):
        y = x
        for _ in range(sys.getrecursionlimit() + 100):
            y = tf.sin(y)
        return gradients(y, [x])

    check(step, data(256), saves=8)


def test_an_eager_call_points_to_the_ways_in():
    with pytest.raises(RuntimeError, match=r"tf.function.*GradientTape.*checkpoint"):
        msg.gradients(tf.constant(1.0), [tf.Variable(1.0)])


def test_the_settings_of_2018_are_read_at_each_call(monkeypatch, caplog):
    monkeypatch.setattr(msg, "MIN_CHECKPOINT_NODE_SIZE", ROWS * WIDTH + 1)
    plan = chain_plan()
    assert not plan.checkpoints and "MIN_CHECKPOINT_NODE_SIZE" in str(plan)
    monkeypatch.setattr(msg, "MIN_CHECKPOINT_NODE_SIZE", 1)
    monkeypatch.setattr(msg, "DEBUG_LOGGING", True)
    assert chain_plan(spec=tf.TensorSpec((8, WIDTH))).plain_peak_bytes > 0
    assert str(chain_plan()) in caplog.text
