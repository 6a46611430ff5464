"""Replicas on two logical devices, and clusters of real processes on loopback."""

import re

import keras
import pytest
import tensorflow as tf
from allocator import working_memory
from support import (
    ROWS,
    WIDTH,
    assert_same,
    chain,
    compare,
    data,
    documented,
    loss_of,
    weights,
)

import memory_saving_gradients as msg


@pytest.mark.slow
def test_each_replica_keeps_to_the_budget_and_collectives_run_once(mirrored):
    with mirrored.scope():
        ws = weights()
    x = tf.constant(data())

    def centred(index, x):
        context = tf.distribute.get_replica_context()
        return x - context.all_reduce("mean", tf.reduce_mean(x, 0)) if index == 17 else x

    def step_of(make_tape):
        def replica_step(x):
            with make_tape() as tape:
                loss = loss_of(chain(x, ws, centred))
            return tape.gradient(loss, ws)

        step = tf.function(
            lambda x: mirrored.experimental_local_results(mirrored.run(replica_step, (x,)))
        )
        return lambda: step(x)

    _, peak = compare(
        step_of(tf.GradientTape),
        step_of(lambda: msg.GradientTape(memory_budget="7MiB")),
        is_budget=True,
    )
    assert peak <= 2 * 7 * 2**20


@pytest.mark.slow
def test_fit_saves_on_two_replicas(mirrored):
    batch, results = tf.data.Dataset.from_tensors((data(2 * ROWS),) * 2), []
    for switch in (msg.disable, msg.enable):
        keras.utils.set_random_seed(0)
        with mirrored.scope():
            layers = [keras.layers.Dense(WIDTH, "tanh", False) for _ in range(30)]
            layers.insert(15, keras.layers.BatchNormalization(synchronized=True))
            model = switch(keras.Sequential([keras.Input((WIDTH,)), *layers]))
            model.compile("sgd", "mse")
        peak = working_memory(lambda m=model: m.fit(batch, shuffle=False, verbose=0), runs=1)
        results.append((peak, model.get_weights()))
    assert_same(results[1][1], results[0][1])
    assert results[0][0] > 2 * results[1][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "workers"),
    [
        ("python examples/local_cluster.py --strategy multi-worker", 2),
        ("python examples/local_cluster.py --strategy parameter-server", 1),
    ],
    ids=["multi-worker", "parameter-server"],
)
def test_every_worker_of_a_cluster_saves_with_one_plan(command, workers):
    output = documented(command).stdout
    pattern = r"(\w+): plain (\S+) MiB, rewritten (\S+) MiB, (\d+) ops recomputed, weights differ by (\S+)"
    rows = re.findall(pattern, output)
    assert len(rows) == 2 * workers and len({(row[0], row[3]) for row in rows}) == 2
    for _, plain, ours, _, difference in rows:
        assert float(plain) > 1.8 * float(ours) and float(difference) < 1e-5
