"""A step is read once and edited once, and a failure leaves nothing behind."""

import pytest
import tensorflow as tf
from support import chain, check, data, loss_of, plan_of, script, v1_weights, weights

import memory_saving_gradients as msg
from benchmarks import models
from memory_saving_gradients._pipeline import planning, whole_step
from memory_saving_gradients._transforms import edits
from memory_saving_gradients._transforms.loops.offers import Opened
from memory_saving_gradients._transforms.recompute import entry as recomputing


def edges(graph):
    return {
        op: ([t.name for t in op.inputs], set(op.control_inputs)) for op in graph.get_operations()
    }


@pytest.mark.slow
def test_fit_reads_and_rewrites_a_chunked_step_once(calls_of):
    counted = [(planning, "Reading"), (whole_step, "find_step"), (recomputing, "rewrite")]
    calls = [calls_of(*place) for place in counted]
    work = models.workload(models.gpt(4, 1024, 16), 1)
    work.model.compile("adam", models.cross_entropy)
    msg.enable(work.model).train_on_batch(work.inputs, work.labels)
    assert msg.last_plan().chunked and list(map(len, calls)) == [1, 1, 1]


def test_inside_a_trace_the_calls_own_plan_can_be_seen_and_nothing_is_built_yet():
    ws = weights()

    def step(x):
        slopes = msg.gradients(loss_of(chain(x, ws)), ws)
        seen.append((msg.last_plan(), any("recompute" in op.name for op in edges(x.graph))))
        return slopes

    seen = []
    final = plan_of(step)
    ((plan, is_built),) = seen
    assert plan is not final and plan.peak_bytes == final.peak_bytes and not is_built


def test_a_hopeless_budget_raises_at_the_call():
    ws = weights()

    def step(x):
        with pytest.raises(ValueError, match="floor"):
            msg.gradients(loss_of(chain(x, ws)), ws, memory_budget="1MiB")

    plan_of(step)


@pytest.mark.parametrize("stage", ["Reading", "advise", "describe", "rewrite"])
def test_a_stage_that_fails_leaves_every_edge_as_it_was(stage, monkeypatch):
    owner = recomputing if stage == "rewrite" else planning
    before, run, read = {}, getattr(owner, stage), whole_step.find_step

    def failing(*args):
        run(*args)
        raise KeyboardInterrupt

    def noting_edges(call):
        before.update(edges(call.graph))
        return read(call)

    monkeypatch.setattr(whole_step, "find_step", noting_edges)
    monkeypatch.setattr(owner, stage, failing)
    previous = msg.last_plan()
    with tf.Graph().as_default() as graph, pytest.raises(KeyboardInterrupt):
        ws = v1_weights()
        msg.gradients(loss_of(chain(tf.constant(data()), ws)), ws)
    assert before and before.items() <= edges(graph).items() and not edits._originals(graph)
    assert msg.last_plan() is previous


def test_largest_batch_reads_its_own_plans_and_not_the_newest(monkeypatch):
    ws = weights(8)

    def answer():
        return msg.largest_batch(lambda x: loss_of(chain(x, ws)), [data()], device_memory="8MiB")

    expected = answer()
    tf.function(lambda x: msg.gradients(x * x, x))(tf.ones([]))
    monkeypatch.setattr(planning, "remember", lambda plan: None)
    assert answer() == expected


def test_a_compiled_step_with_an_opened_loop_is_still_planned_as_serial(calls_of):
    (w,), described = weights(1), calls_of(planning, "describe")

    def step(gradients, x):
        body = lambda h: [tf.tanh(tf.tanh(h @ w) @ w)]  # noqa: E731
        (y,) = tf.while_loop(lambda _: True, body, [x], maximum_iterations=49)
        return gradients(loss_of(y), w)

    check(step, function={"jit_compile": True})
    choice = described[-1][1]
    assert choice.change.part(Opened) and choice.offer.problem.is_serial


@pytest.mark.slow
def test_a_budget_that_only_the_finished_functions_chunks_meet_is_not_refused_at_the_call():
    script(
        """
        from benchmarks import measure, packages
        from support import compare
        measure.device()

        def step(options):
            packages.keras.utils.set_random_seed(0)
            return packages.t5(options)

        ours = step({"memory_budget": "192MiB"})
        assert compare(step(None), ours, saves=3, is_budget=True, cancels=True)[1] <= 192 * measure.MIB
        """
    )
