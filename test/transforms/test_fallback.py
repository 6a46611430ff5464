"""Where the library fails on a graph that stock TensorFlow runs, training goes on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from nested_programs import WIDTH, step_of
from support import assert_same, chain, check, data, loss_of, session_step, v1_weights, weights

import memory_saving_gradients as msg
from memory_saving_gradients._pipeline import planning, whole_step
from memory_saving_gradients._transforms import calls, inline
from memory_saving_gradients._transforms.chunks import build, entry
from memory_saving_gradients._transforms.loops import backward, forward, hook, offers
from memory_saving_gradients._transforms.recompute import entry as recomputing
from memory_saving_gradients._transforms.regions import backward as region_backward
from memory_saving_gradients._transforms.regions import running


@pytest.fixture
def broken(monkeypatch, recwarn):
    """Makes a function fail once it has done its work. Checks that the user is told so, once."""

    failed = []

    def fail(owner, name, is_early=False):
        run = getattr(owner, name)
        failed.append(name)

        def failing(*args, **kwargs):
            if not is_early:
                run(*args, **kwargs)
            raise KeyError("a fault")

        monkeypatch.setattr(owner, name, failing)

    yield fail
    if not failed:  # The test ran in a process of its own, where this fixture has checked it.
        return
    (said,) = [str(w.message) for w in recwarn if w.category is UserWarning]
    assert "KeyError: 'a fault'" in said and "limit may not hold" in said


def logits_step(gradients, x, ws, table):
    return gradients(loss_of(tf.nn.softmax(chain(x, ws) @ table)), ws)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (entry, "Chunking"),
        (build.Built, "add"),
        (build.Built, "stand_in"),
        (entry, "check_order"),
    ],
)
def test_without_chunks_or_loops_a_step_still_recomputes(broken, owner, name):
    broken(owner, name)
    ws, table = weights(72), tf.random.stateless_normal((32, 1024), (1, 2))
    check(lambda gradients, x: logits_step(gradients, x, ws, table), saves=1.3, memory_budget=0)
    assert msg.last_plan().recomputed and not msg.last_plan().chunked


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (whole_step, "find_step"),
        (whole_step, "infer_shapes"),
        (planning, "Reading"),
        (recomputing, "rewrite"),
    ],
)
def test_with_no_plan_the_plain_step_runs_and_no_limit_refuses_it(broken, owner, name):
    broken(owner, name)
    ws = weights(8)
    step = lambda gradients, x: gradients(loss_of(chain(x, ws)), ws)  # noqa: E731
    check(step, saves=0.5, memory_budget="5MiB")


@pytest.mark.parametrize("name", ["phases", "groups"])
def test_if_the_whole_step_cannot_be_planned_each_call_keeps_a_plan(broken, name):
    broken(whole_step.whole_step, name)
    first, second = weights(), weights()

    def step(gradients, x):
        slopes = gradients(loss_of(chain(x, first)), first)
        return slopes, gradients(loss_of(chain(x + tf.reduce_sum(slopes[0]), second)), second)

    check(step, saves=1.5)


@pytest.mark.parametrize(
    ("owner", "name", "wrappers", "way"),
    [
        (calls._Opener, "inline_backward", ["twice"], "gradients"),
        (calls._Opener, "_stand_in", ["call", "loop"], "tape"),
        (hook.openings, "leanest", ["call", "long loop"], "gradients"),
        (backward, "_repeat", ["long loop"], "gradients"),
        (forward, "keep_in_list", ["long loop"], "tape"),
        (offers, "open_pair", ["long loop"], "gradients"),
        (running, "mark_region", ["region"], "stock tape"),
        (region_backward._BackwardPass, "_copy", ["region"], "stock tape"),
        (inline, "replay", ["region", "call"], "eager"),
    ],
)
def test_a_failure_in_a_call_a_loop_or_a_region_changes_no_result(
    broken, owner, name, wrappers, way
):
    broken(owner, name)
    x = tf.random.stateless_normal((512, WIDTH), (1, 2))
    stock, ours = (step_of(wrappers, "write", way, is_ours) for is_ours in (False, True))
    assert_same(ours(x), stock(x))


def test_fit_traces_twice_and_warns_once(broken):
    broken(planning, "Reading", is_early=True)
    results = []
    for switch in (msg.disable, msg.enable):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(32, "tanh") for _ in range(3)])
        model.compile("adam", "mse")
        switch(model).fit(data(64), data(64), verbose=0, shuffle=False)
        results.append(model.get_weights())
    assert_same(*results)


def test_a_session_goes_on_too(broken):
    broken(planning, "describe")

    def result(gradients):
        def fetches(x):
            ws = v1_weights(count=8)
            return gradients(loss_of(chain(x, ws)), ws)

        return session_step(fetches)()

    assert_same(result(msg.gradients), result(tf.compat.v1.gradients))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": lambda op: 1 / 0}, "raised ZeroDivisionError"),
        ({"policy": lambda op: "keep"}, "returned 'keep'"),
        ({"policy": lambda op: msg.CheckpointPolicy.MUST_RECOMPUTE}, "stateful"),
        ({"memory_budget": "2KiB"}, "floor"),
    ],
)
def test_a_users_mistake_still_raises(options, message):
    ws = weights(4)

    def step(x):
        return msg.gradients(loss_of(tf.nn.dropout(chain(x, ws), 0.1)), ws, **options)

    with pytest.raises(ValueError, match=message):
        tf.function(step, autograph=False)(np.float32(data()))
