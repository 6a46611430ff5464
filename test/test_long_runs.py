import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from support import chain, compare, data, loss_of, weights

import memory_saving_gradients as msg
from benchmarks.measure import in_use


def held():
    gc.collect()
    return in_use()


@pytest.mark.slow
def test_five_hundred_steps_hold_no_more_than_one():
    ws, x = weights(12), tf.constant(data(256))
    rewritten = tf.function(lambda x: msg.gradients(loss_of(chain(x, ws)), ws))

    def step():
        rewritten(x)
        with tf.GradientTape() as tape:
            loss = loss_of(msg.checkpoint(chain)(x, ws))
        tape.gradient(loss, ws)

    step()
    before = held()
    for _ in range(500):
        step()
    assert held() <= before


@pytest.mark.slow
def test_fifty_retraces_keep_no_graph_alive():
    ws, graphs = weights(8), []

    def step(x):
        graphs.append(weakref.ref(x.graph))
        x = msg.checkpoint(chain)(msg.mark(chain(x, ws[:4])), ws[4:])
        return msg.gradients(loss_of(x), ws, memory_budget=None if len(graphs) % 10 else 0)

    before = held()
    for rows in range(500, 550):
        tf.function(step, autograph=False)(tf.constant(data(rows)))
    gc.collect()
    assert held() <= before + 2**16 and not [graph for graph in graphs if graph()]


def test_two_threads_may_trace_at_once():
    ws, x = weights(), tf.constant(data())

    def traced(gradients):
        step = tf.function(lambda x: gradients(loss_of(chain(x, ws)), ws), autograph=False)
        return step.get_concrete_function(x)

    with ThreadPoolExecutor(2) as pool:
        steps = list(pool.map(traced, [msg.gradients, msg.gradients_memory]))
    stock = traced(tf.gradients)
    for step in steps:
        compare(lambda: stock(x), lambda step=step: step(x))
