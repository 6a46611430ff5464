"""Loops that are alike share one function, and those that only look alike do not."""

import pytest
import tensorflow as tf
from support import WIDTH, check, data, loss_of, weights


@pytest.mark.parametrize(("scales", "is_shared"), [((1, 1, 1), True), ((1, 2, 3), False)])
def test_layers_share_their_loops_unless_a_constant_differs(scales, is_shared):
    ws, graphs = weights(3), []

    def step(gradients, x):
        graphs.append(x.graph)
        for w, scale in zip(ws, scales, strict=True):
            scores = tf.matmul(x @ w, x, transpose_b=True) * (scale / WIDTH)
            x += tf.nn.softmax(scores) @ x
        return gradients(loss_of(x), ws)

    check(step, data(2048), saves=2)
    calls = [op for op in graphs[-1].get_operations() if op.type == "PartitionedCall"]
    names = {op.get_attr("f").name for op in calls}
    assert len(calls) >= 6 and (len(names) < len(calls)) == is_shared
