"""A large lookup in a small table is chunked, and still reads the table when stock's does."""

import numpy as np
import pytest
import tensorflow as tf
from outcomes import assert_alike, outcome_of
from support import assert_same, check, with_patterns

import memory_saving_gradients as msg

RNG = np.random.default_rng(0)


def test_attention_with_a_bias_by_relative_position_saves():
    table = tf.Variable(RNG.normal(size=(32, 4)).astype("f4"))

    def step(gradients, x, places):
        buckets = tf.minimum(tf.abs(places[:, None] - places), 31)
        bias = tf.transpose(tf.gather(table, buckets), [2, 0, 1])
        weights = tf.nn.softmax(tf.matmul(x, x, transpose_b=True) + bias)
        return gradients(tf.reduce_sum(tf.square(weights @ x)), x)

    check(step, RNG.normal(size=(4, 1024, 8)).astype("f4"), np.arange(1024, dtype="i4"), saves=2.5)
    assert any(name.startswith("Gather") for name in msg.last_plan().chunked)


def between_writes(gradients):
    table = tf.Variable(np.arange(6, dtype="f4").reshape(3, 2))

    @tf.function(autograph=False)
    def step(x, ids):
        table.assign_add(tf.ones_like(table))
        loss = tf.reduce_sum(tf.sin(x * tf.gather(table, ids)))
        slopes = gradients(loss, [x, table])
        table.scatter_sub(slopes[1])
        return loss, slopes[0]

    return step, table


@pytest.mark.parametrize("last", [2, 3], ids=["in range", "out of range"])
def test_it_reads_between_the_same_writes_and_raises_the_same(last):
    x, ids = tf.constant(RNG.normal(size=(64, 2)), tf.float32), tf.constant([0, 1, 1, last] * 16)
    (ours, own), (stock, table) = map(between_writes, (with_patterns, tf.gradients))
    for _ in range(3):
        expected = outcome_of(lambda: stock(x, ids), [table])
        assert_alike(outcome_of(lambda: ours(x, ids), [own]), expected)
    kinds = {op.type for op in ours.get_concrete_function(x, ids).graph.control_outputs}
    assert "ResourceGather" not in kinds


@pytest.mark.filterwarnings("ignore:.*the step runs eagerly")
@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("tape_type", [tf.GradientTape, msg.GradientTape])
def test_a_tape_round_such_a_step_gives_stocks_gradient(is_traced, tape_type):
    x, ids = tf.constant(RNG.normal(size=(64, 2)), tf.float32), tf.constant([0, 1, 1, 2] * 16)

    def outer(step, table, tape_type):
        with tape_type() as tape:
            tape.watch(x)
            loss, slope = step(x, ids)
            total = loss + tf.reduce_sum(slope**2)
        return tape.gradient(total, x), table.read_value()

    run = tf.function(outer, autograph=False) if is_traced else outer
    ours, table = between_writes(with_patterns)
    ours.get_concrete_function(x, ids)
    assert_same(run(ours, table, tape_type), run(*between_writes(tf.gradients), tf.GradientTape))
