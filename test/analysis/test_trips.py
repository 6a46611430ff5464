"""A loop's bound is proved from its condition, and never read off a part of it."""

import pytest
import tensorflow as tf

from memory_saving_gradients._analysis.shapes import Shapes
from memory_saving_gradients._analysis.trips import most_trips


def loop(condition, start=0, step=lambda i: i + 1, **kwargs):
    return lambda x: tf.while_loop(
        lambda i, h: condition(i, h), lambda i, h: (step(i), h * 2), (start, x), **kwargs
    )


def with_a_break(x):
    for _ in tf.range(2, 30, 4):
        x = x * 2
        if x > 5:
            break
    return x


CASES = {
    "less": (loop(lambda i, _: i < 10), 10),
    "at most": (loop(lambda i, _: i <= 999), 1000),
    "turned": (loop(lambda i, _: tf.greater(10, i), 4), 6),
    "down": (loop(lambda i, _: i >= 0, 9, lambda i: i - 2), 5),
    "from below 0": (loop(lambda i, _: i < 3, -100), 103),
    "in time": (loop(lambda t, _: t < 1.0, 0.0, lambda t: t + 0.125), 8),
    "and": (loop(lambda i, h: (i < 7) & (h < 5)), 7),
    "or": (loop(lambda i, h: (i < 3) | ((i < 200) & (h < 5))), 200),
    "or the data": (loop(lambda i, h: (i < 3) | (h < 5)), None),
    "the data steps": (loop(lambda i, _: i < 9, 1, lambda i: i + i % 2), None),
    "never ends": (loop(lambda i, _: i < 9, 0, lambda i: i - 1), None),
    "named": (loop(lambda _, h: h < 5, maximum_iterations=12), 12),
    "a break": (with_a_break, 7),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bound(name):
    body, expected = CASES[name]
    graph = tf.function(body).get_concrete_function(tf.TensorSpec(())).graph
    (op,) = (op for op in graph.get_operations() if op.type.endswith("While"))
    assert most_trips(op, Shapes([], {}, 1)) == expected
