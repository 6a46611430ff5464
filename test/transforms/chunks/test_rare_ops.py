"""Diagonals and special functions in chunks, and what a plan says of an op that has no rule."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from outcomes import assert_alike, outcome_of
from support import check, forced_chunks

import memory_saving_gradients as msg

RNG = np.random.default_rng(0)


def variable(*shape):
    return tf.Variable(RNG.normal(size=shape).astype("f4") / 4)


def against_an_identity(scores):
    count = tf.shape(scores)[0]
    return tf.nn.softmax_cross_entropy_with_logits(tf.eye(count, count), scores)


def against_a_fixed_identity(scores):
    return tf.nn.softmax_cross_entropy_with_logits(tf.eye(scores.shape[0]), scores)


def against_the_diagonal(scores):
    return tf.reduce_logsumexp(scores, 1) - tf.linalg.diag_part(tf.stop_gradient(scores))


@pytest.mark.parametrize(
    "loss", [against_an_identity, against_a_fixed_identity, against_the_diagonal]
)
def test_in_batch_labels_are_made_by_the_chunk(loss):
    items = variable(2048, 32)

    def step(gradients, users):
        scores = tf.matmul(users, items, transpose_b=True)
        total = tf.reduce_sum(loss(scores))
        return total, gradients(total, [users, items])

    check(step, variable(2048, 32).numpy(), saves=3)
    assert any("diag" in name for name in msg.last_plan().chunked)


def square(h, d):
    diagonal = tf.range(tf.shape(h)[0], dtype=h.dtype) * tf.reduce_sum(d) / 9
    return tf.linalg.diag(diagonal, padding_value=2)


DIAGONALS = {
    "set": lambda h, d: tf.linalg.set_diag(h, d * d),
    "made by rows": lambda h, d: tf.reduce_sum(h, 1)[:, None] * square(h, d),
    "made by columns": lambda h, d: tf.reduce_sum(h, 1) * square(h, d),
    "taken": lambda h, d: tf.linalg.diag_part(h),
}


@pytest.mark.sampled
@pytest.mark.parametrize("tiles", [None, 1])
@pytest.mark.parametrize(("dim", "jit_compile"), [(0, False), (1, False), (0, True)])
@pytest.mark.parametrize("name", DIAGONALS)
def test_a_diagonal_of_any_matrix_gives_stocks_values_and_errors(name, dim, jit_compile, tiles):
    specs = tf.TensorSpec((None, None)), tf.TensorSpec((None,))

    def traced(gradients):
        def step(x, d):
            # A slice has a window, and so makes the loop one over tiles.
            h = tf.sin(x[1:, 1:] if tiles else x)
            loss = tf.reduce_sum(tf.cos(DIAGONALS[name](h, d)))
            return loss, gradients(loss, [x, d], unconnected_gradients="zero")

        function = tf.function(step, autograph=False, jit_compile=jit_compile)
        return function.get_concrete_function(*specs)

    more = bool(tiles)
    hints = {"x": (7 + more, 7 + more), "d": (7,)}
    with forced_chunks(2, dim, tiles):
        ours = traced(partial(msg.gradients, memory_budget="1GiB", shape_hints=hints))
    assert any("diag" in op for op in msg.last_plan().chunked) or (dim and name != "set")
    stock = traced(tf.gradients)
    sizes = [(7, 7, 7), (9, 4, 4), (4, 9, 4), (5, 5, 4), (5, 5, 1), (1, 1, 1), (3, 0, 0)]
    for rows, columns, length in sizes[: 3 if jit_compile else None]:
        fed = variable(rows + more, columns + more).value(), variable(length).value()
        assert_alike(outcome_of(partial(ours, *fed)), outcome_of(partial(stock, *fed)))


@pytest.mark.parametrize("function", [tf.math.ndtri, tf.math.bessel_i0e, tf.math.special.dawsn])
def test_a_special_function_of_large_logits_is_chunked(function):
    w = variable(32, 2048)

    def step(gradients, x):
        return gradients(tf.reduce_logsumexp(function(tf.sigmoid(x @ w / 4)), 1), w)

    check(step, variable(2048, 32).numpy(), saves=3)


def test_an_op_that_ends_a_saving_is_named_with_the_users_line():
    w = variable(32, 4096)

    def step(x):
        rolled = tf.roll(tf.sigmoid(x @ w), 1, 1)
        return msg.gradients(tf.reduce_logsumexp(rolled, 1), w)

    tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec((4096, 32)))
    line = step.__code__.co_firstlineno + 1
    assert f"(Roll, test_rare_ops.py:{line}), which has no rule" in " ".join(
        str(msg.last_plan()).split()
    )
