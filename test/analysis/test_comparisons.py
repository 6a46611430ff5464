"""Copies that differ from their originals in the last bit must not change a maximum or an index."""

import numpy as np
import pytest
import tensorflow as tf
from support import WIDTH, chain, compare, data, loss_of, nudged_copies, weights

import memory_saving_gradients as msg

ROWS = 1024
SEGMENTS = np.arange(ROWS) // 4


def tied_choice(x):
    """The column is chosen by a difference that is 0 in the forward pass, and not in a copy."""
    kept = tf.stop_gradient(tf.numpy_function(np.copy, [x], x.dtype))
    scores = tf.stack([tf.zeros_like(x[:, 0]), tf.abs(x - tf.ensure_shape(kept, x.shape))[:, 0]], 1)
    return scores, tf.stack([x, -x], 1)


def by_argmax(x):
    scores, options = tied_choice(x)
    return tf.gather(options, tf.argmax(scores, 1), batch_dims=1)


def by_top_k(x):
    scores, options = tied_choice(x)
    return tf.gather(options, tf.math.top_k(scores).indices[:, 0], batch_dims=1)


KINDS = {
    "max": lambda x: x - tf.reduce_max(x, 0),
    "segment min": lambda x: x - tf.gather(tf.math.segment_min(x, SEGMENTS), SEGMENTS),
    "unsorted": lambda x: x - tf.gather(tf.math.unsorted_segment_max(x, SEGMENTS, 256), SEGMENTS),
    "nth element": lambda x: x - tf.raw_ops.NthElement(input=x, n=3)[:, None],
    "scatter": lambda x: tf.tensor_scatter_nd_max(x / 2, SEGMENTS[:, None], x),
    "maximum": lambda x: x + tf.maximum(-x, -tf.reduce_max(x, 0)) / 2,
    "mask": lambda x: x + x * tf.cast(tf.equal(x, tf.reduce_max(x, 0)), x.dtype),
    "argmax": by_argmax,
    "top_k": by_top_k,
}


def step_of(way, block, ws, x):
    def step(x):
        with (msg.GradientTape if way == "planned" else tf.GradientTape)() as tape:
            for start in range(0, len(ws), 4):
                wrap = msg.checkpoint if "region" in way else lambda block: block
                x = wrap(block)(x, ws[start : start + 4])
            loss = loss_of(x)
        return tape.gradient(loss, ws)

    run = step if "eager" in way else tf.function(step, autograph=False)
    return lambda: run(x)


@pytest.mark.parametrize("way", ["planned", "region", "eager region"])
@pytest.mark.parametrize("kind", KINDS)
def test_both_sides_of_a_comparison_come_from_one_run(kind, way):
    def block(x, ws):
        return chain(tf.tanh(KINDS[kind](chain(x, ws[:2]) @ ws[2])), ws[3:])

    # Stock's own peak varies by a third with its order, so the chain is deep enough to cover that.
    ws, x = weights(32), tf.constant(data(ROWS))
    stock = step_of("eager" if "eager" in way else "", block, ws, x)
    with nudged_copies():
        compare(stock, step_of(way, block, ws, x), saves=1.2, tolerance=1e-4)


@pytest.mark.parametrize("way", ["planned", "region"])
def test_a_poolings_gradient_reads_the_pooled_form_of_the_very_input_that_it_reads(way):
    """The CPU's kernel ignores the pooled tensor, and cuDNN's compares the input with it."""
    ws, graphs = weights(20), []

    def block(x, ws):
        graphs.append(x.graph)
        wide = tf.reshape(tf.tile(chain(x, ws), [4, 1]), [1, 64, 64, WIDTH])
        return tf.nn.max_pool2d(tf.sin(wide), 2, 2, "VALID")

    def blocks(x, ws):
        return block(tf.reshape(x, [ROWS, WIDTH]), ws)

    x = tf.constant(data(ROWS))
    compare(step_of("", blocks, ws, x), step_of(way, blocks, ws, x), saves=1.5)
    gradients = [op for op in graphs[-1].get_operations() if op.type == "MaxPoolGrad"]
    assert any("recompute" in op.inputs[0].name for op in gradients)
    assert all(op.inputs[1].op.inputs[0] is op.inputs[0] for op in gradients)
