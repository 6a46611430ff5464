"""v1 graphs and Sessions, and the global patch."""

import contextlib
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from allocator import peaks
from support import (
    DEPTH,
    chain,
    compare,
    data,
    every,
    loss_of,
    script,
    session_step,
    v1_control_flow,
    v1_weights,
    weights,
)
from tensorflow.python.ops import gradients as gradients_module

import memory_saving_gradients as msg

v1 = tf.compat.v1


def chain_step(gradients, after=lambda index, x: x, use_resource=True):
    def build(x):
        ws = v1_weights(use_resource)
        return gradients(loss_of(chain(x, ws, after)), ws)

    return session_step(build)


@pytest.mark.parametrize("ours", [msg.gradients, msg.gradients_memory, msg.gradients_collection])
def test_a_session_saves(ours):
    marked = every(6, msg.mark)
    compare(chain_step(v1.gradients, marked), chain_step(ours, marked))


def test_speed_saves_without_recomputing_products():
    gated = lambda index, x: x * tf.sigmoid(x) + tf.sin(x)  # noqa: E731
    compare(chain_step(v1.gradients, gated), chain_step(msg.gradients_speed, gated), saves=1.7)
    assert not [name for name in msg.last_plan().recomputed if "MatMul" in name]


def flow(x):
    x = v1.cond(tf.reduce_sum(x) > 0, lambda: tf.sin(x), lambda: tf.tanh(x) * x)
    return v1.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y) + x), (0, x))[1]


@pytest.mark.parametrize("version", [v1_control_flow, contextlib.nullcontext])
def test_what_lies_around_control_flow_saves(version):
    with version():
        steps = [chain_step(g, every(DEPTH // 2, flow)) for g in (v1.gradients, msg.gradients)]
    compare(*steps, saves=1.4)


def normalised(x, training):
    mean = v1.Variable(np.zeros(x.shape[1], "f4"))
    return v1.cond(training, lambda: x - tf.reduce_mean(x, 0) / 2, lambda: x - mean)


FLAGGED = {
    "cond": lambda x, training: v1.cond(training, lambda: tf.sin(x), lambda: x * 2),
    "one-sided": lambda x, training: x + v1.cond(training, lambda: tf.sin(x), lambda: 0.0),
    "normalisation": normalised,
    "dropout": lambda x, training: v1.cond(
        training, lambda: tf.nn.dropout(x, 0.1, seed=1), lambda: x
    ),
}


@pytest.mark.parametrize("kind", FLAGGED)
def test_a_v1_cond_on_a_fed_flag_saves_on_both_branches(kind):
    def build(gradients):
        with v1_control_flow(), tf.Graph().as_default():
            x, training = v1.placeholder(tf.float32, data().shape), v1.placeholder(tf.bool, [])
            ws, after = v1_weights(), every(13, lambda y: tf.tanh(FLAGGED[kind](y, training)))
            slopes, session = gradients(loss_of(chain(x, ws, after)), ws), v1.Session()
            session.run(v1.global_variables_initializer())
        return partial(lambda rows, flag: session.run(slopes, {x: rows, training: flag}), data())

    stock, ours = build(v1.gradients), build(msg.gradients)
    for flag in (True, False):
        compare(partial(stock, flag), partial(ours, flag), saves=1.6)


@pytest.mark.parametrize("way", ["gradients", "regions"])
@pytest.mark.parametrize("tower", [0, 1])
def test_one_losss_gradients_need_no_feed_or_effect_of_another(way, tower):
    def build(ours):
        wrap = msg.checkpoint if ours and way == "regions" else lambda block: block
        with tf.Graph().as_default():
            ws, losses, feeds, counters = [v1_weights(), v1_weights()], [], [], []
            for own in ws:
                feeds.append(y := v1.placeholder(tf.float32, data().shape))
                counters.append(v1.Variable(0.0))
                y += 0 * counters[-1].assign_add(1)
                for start in range(0, DEPTH, 6):
                    y = wrap(chain)(y, own[start : start + 6])
                losses.append(loss_of(y))
            gradients = msg.gradients if ours and way == "gradients" else v1.gradients
            slopes, session = gradients(losses, [*ws[0], *ws[1]]), v1.Session()
            session.run(v1.global_variables_initializer())
        run = partial(session.run, slopes[tower * DEPTH :][:DEPTH], {feeds[tower]: data()})
        run()
        assert session.run(counters[1 - tower]) == 0
        return run

    compare(build(False), build(True), saves=1.8)


@pytest.mark.parametrize("kind", ["cond", "while_loop"])
def test_v1_control_flow_is_named_when_it_keeps_the_peak_high(kind, caplog):
    def build(x):
        ws = v1_weights()
        if kind == "cond":
            y = v1.cond(x[0, 0] > 0, lambda: chain(x, ws), lambda: x)
        else:
            y = v1.while_loop(lambda i, _: i < 9, lambda i, y: (i + 1, chain(y, ws[:4])), (0, x))[1]
        return msg.gradients(loss_of(y), ws[:4])

    with v1_control_flow():
        session_step(build)
    assert "v1 control flow" in caplog.text and "scratch" not in caplog.text


@pytest.mark.parametrize("use_resource", [False, True])
def test_minimize_saves_under_the_patch_and_reads_no_updated_weight(use_resource):
    def build(x):
        ws, biases = v1_weights(use_resource), []

        def biased(index, x):
            biases.append(v1.Variable(np.zeros(x.shape[1], "f4"), use_resource=use_resource))
            return tf.sin(x + biases[-1])

        train = v1.train.GradientDescentOptimizer(1.0).minimize(
            loss_of(chain(x, ws, biased)),
            aggregation_method=tf.AggregationMethod.EXPERIMENTAL_TREE,
            colocate_gradients_with_ops=True,
        )
        with tf.control_dependencies([train]):
            return [v.read_value() + 0 for v in (*ws, *biases)]

    stock = session_step(build)
    with msg.patch():
        ours = session_step(build)
    compare(stock, ours)


def test_gradients_may_be_added_to_a_graph_that_has_run():
    with tf.Graph().as_default(), v1.Session() as session:
        x, ws = v1.placeholder(tf.float32, data().shape), v1_weights()
        loss, feed = loss_of(chain(x, ws)), {x: data()}
        session.run(v1.global_variables_initializer())
        session.run(loss, feed)
        stock, ours = v1.gradients(loss, ws), msg.gradients(loss, ws)
    with v1.Session(graph=x.graph) as session:
        session.run([w.initializer for w in ws])
        compare(lambda: session.run(stock, feed), lambda: session.run(ours, feed))


def test_feeding_a_recomputed_tensor_is_refused():
    with tf.Graph().as_default(), v1.Session() as session:
        x, ws = v1.placeholder(tf.float32, data().shape), v1_weights()
        gradients = msg.gradients(loss_of(chain(x, ws)), ws)
        with pytest.raises(ValueError, match="may not be fed"):
            session.run(gradients, {x: data(), f"{msg.last_plan().recomputed[0]}:0": data()})


def test_peak_memory_agrees_with_the_allocator():
    for step in (chain_step(v1.gradients), chain_step(msg.gradients)):
        options, metadata = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
        # Peaks differ from step to step, so count the very step that is traced.
        (counted,) = peaks(partial(step, options=options, run_metadata=metadata), runs=1)
        assert max(msg.peak_memory(metadata).values()) == pytest.approx(counted, rel=0.2)
        assert "/cpu:0" in msg.peak_memory(metadata)
    with pytest.raises(ValueError, match="FULL_TRACE"):
        msg.peak_memory(v1.RunMetadata())


def bindings():
    modules = tf, v1, tf.compat.v2, v1.compat.v1, gradients_module
    return [module.gradients for module in modules] + [tf.GradientTape.gradient]


def test_the_patch_reaches_every_binding_with_its_own_signature():
    before = bindings()
    with msg.patch():
        assert not set(before) & set(bindings())
        ours = chain_step(lambda ys, xs: v1.gradients(ys, xs, None, "slopes", True))
        ours_v2 = chain_step(lambda ys, xs: tf.gradients(ys=ys, xs=xs, name="slopes"))
    compare(chain_step(v1.gradients), ours)
    compare(chain_step(v1.gradients), ours_v2)


def test_patches_end_in_any_order_and_leave_tensorflow_as_it_began():
    before = bindings()
    first, second = msg.patch("memory"), msg.patch("speed")
    first.undo()
    first.undo()
    chain_step(v1.gradients)
    assert "checkpoints: speed" in str(msg.last_plan())
    with pytest.raises(ZeroDivisionError), msg.patch():
        raise ZeroDivisionError
    second.undo()
    assert bindings() == before
    with pytest.raises(ValueError, match="strategy"):
        msg.patch("memroy")
    assert bindings() == before


def test_the_patch_covers_tapes():
    ws, x = weights(), tf.constant(data())

    def step(x):
        with tf.GradientTape() as tape:
            loss = loss_of(chain(x, ws))
        return tape.gradient(loss, ws)

    stock, ours = tf.function(step), tf.function(step)
    with msg.patch():
        ours(x)
    compare(lambda: stock(x), lambda: ours(x))


def test_a_hand_written_patch_saves(monkeypatch):
    def wrapper(ys, xs, grad_ys=None, **kwargs):
        return msg.gradients(ys, xs, grad_ys, checkpoints="memory", **kwargs)

    stock = chain_step(tf.gradients)
    monkeypatch.setitem(tf.__dict__, "gradients", wrapper)
    compare(stock, chain_step(tf.gradients))


def test_a_program_of_2018_runs_with_the_library_imported_after_its_patch():
    output = script("""
        from benchmarks.measure import device, working_memory
        device()
        import tensorflow.compat.v1 as tf
        from tensorflow.python.ops import gradients
        tf.disable_v2_behavior()
        stock = gradients.gradients

        def gradients_memory(ys, xs, grad_ys=None, **kwargs):
            import memory_saving_gradients
            return memory_saving_gradients.gradients(ys, xs, grad_ys, checkpoints="memory", **kwargs)

        tf.__dict__["gradients"] = gradients.__dict__["gradients"] = gradients_memory
        x = h = tf.random_normal([4096, 32], seed=1)
        for layer in range(36):
            h = tf.tanh(tf.matmul(h, tf.get_variable(f"w{layer}", [32, 32])))
        loss, ws = tf.reduce_sum(h * h), tf.trainable_variables()
        plain, ours = stock(loss, ws), tf.gradients(loss, ws)
        train = tf.train.AdamOptimizer().minimize(loss)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            a, b = session.run([plain, ours])
            assert all(abs(p - q).max() <= 1e-5 * abs(p).max() for p, q in zip(a, b))
            print(*(working_memory(lambda: session.run(f)) for f in (plain, ours, train)))
    """)
    plain, ours, train = map(int, output.split())
    assert plain > 2 * max(ours, train)
