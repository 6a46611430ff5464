"""The stages' order, and what a failure in one leaves behind."""

import contextlib

import pytest
import tensorflow as tf
from support import chain, check, data, loss_of, plan_of, weights

import memory_saving_gradients as msg
from memory_saving_gradients._pipeline import planning, stages
from memory_saving_gradients._transforms import edits


def edges(graph):
    return {
        op: ([t.name for t in op.inputs], set(op.control_inputs)) for op in graph.get_operations()
    }


def test_a_transformation_is_added_in_one_place_and_surrounds_the_rewrite(monkeypatch):
    ws, copies = weights(), []

    @contextlib.contextmanager
    def count_copies(call):
        copies.append(sum("recompute" in op.name for op in call.graph.get_operations()))
        yield
        copies.append(sum("recompute" in op.name for op in call.graph.get_operations()))

    monkeypatch.setattr(stages, "TRANSFORMATIONS", [*stages.TRANSFORMATIONS, count_copies])
    check(lambda gradients, x: gradients(loss_of(chain(x, ws)), ws))
    assert copies[0] == 0 < copies[1]


@pytest.mark.parametrize("stage", ["extract", "choose", "rewrite", "describe"])
def test_a_stage_that_fails_leaves_every_edge_as_it_was(stage, monkeypatch):
    ws, before, run = weights(), {}, getattr(planning, stage)

    def failing(*args):
        run(*args)
        raise KeyboardInterrupt

    @contextlib.contextmanager
    def note_edges(call):
        before.update(edges(call.graph))
        yield

    def step(x):
        with pytest.raises(KeyboardInterrupt):
            msg.gradients(loss_of(chain(x, ws)), ws)
        assert before.items() <= edges(x.graph).items() and not edits._originals(x.graph)

    monkeypatch.setattr(stages, "TRANSFORMATIONS", [note_edges])
    monkeypatch.setattr(planning, stage, failing)
    previous = msg.last_plan()
    assert plan_of(step) is previous


def test_largest_batch_reads_its_own_plans_and_not_the_newest(monkeypatch):
    ws = weights(8)

    def answer():
        return msg.largest_batch(lambda x: loss_of(chain(x, ws)), [data()], device_memory="8MiB")

    expected = answer()
    tf.function(lambda x: msg.gradients(x * x, x))(tf.ones([]))
    monkeypatch.setattr(planning, "remember", lambda plan: None)
    assert answer() == expected


def test_a_compiled_step_with_an_opened_loop_is_still_planned_as_serial(monkeypatch):
    (w,), described, describe = weights(1), [], planning.describe
    monkeypatch.setattr(planning, "describe", lambda *a: described.append(a[0]) or describe(*a))

    def step(gradients, x):
        body = lambda h: [tf.tanh(tf.tanh(h @ w) @ w)]  # noqa: E731
        (y,) = tf.while_loop(lambda _: True, body, [x], maximum_iterations=49)
        return gradients(loss_of(y), w)

    check(step, function={"jit_compile": True})
    assert described[-1].openings and described[-1].problem.is_serial
