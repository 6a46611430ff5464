"""What TensorFlow folds into a constant stays allocated, so it must not be multiplied."""

import contextlib

import pytest
import tensorflow as tf
from allocator import fill_holes, in_use
from support import (
    ACTIVATION,
    ROWS,
    WIDTH,
    chain,
    compare,
    data,
    loss_of,
    weights,
    without_grappler,
)

import memory_saving_gradients as msg


def rotated(_, x):
    """As a rotary embedding does, each layer makes the same table for itself."""
    angles = tf.range(float(ROWS))[:, None] * tf.range(float(WIDTH)) / (ROWS * WIDTH * 2)
    return x * tf.cos(angles)


@pytest.mark.parametrize("setting", [contextlib.nullcontext, without_grappler])
def test_a_table_that_every_layer_makes_is_held_once_and_counted(setting):
    ws, x = weights(16), tf.constant(data())
    step = tf.function(
        lambda gradients, x: gradients(loss_of(chain(x, ws, rotated)), ws), autograph=False
    )
    with setting():
        _fillers = fill_holes()
        before = in_use()
        step(msg.gradients, x)
        assert in_use() - before < 3 * ACTIVATION
        compare(lambda: step(tf.gradients, x), lambda: step(msg.gradients, x))
    resident = msg.last_plan().resident_bytes
    assert resident == pytest.approx(2 * ACTIVATION + 16 * WIDTH * WIDTH * 4, rel=0.05)
