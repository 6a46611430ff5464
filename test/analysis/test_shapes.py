"""Sizes that the graph leaves open."""

import tensorflow as tf

from memory_saving_gradients._analysis.shapes import Shapes


def test_a_mask_that_a_branch_builds_from_sizes_has_those_sizes():
    def step(x):
        rows = tf.shape(x)[0]
        return tf.cond(rows > 1, lambda: tf.ones((rows, 3)), lambda: tf.zeros((rows, 3)))

    graph = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec((None, 2))).graph
    shapes = Shapes(graph.get_operations(), {"x:0": (7, 2)}, 32)
    assert shapes.of(graph.outputs[0]) == (7, 3) and not shapes.doubted
