"""Chunks are right for sizes that the plan did not expect, and save where they can."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, check, compare, forced_chunks, loss_of

import memory_saving_gradients as msg

Spec, WORDS = tf.TensorSpec, 4096
entropy = tf.nn.sparse_softmax_cross_entropy_with_logits


def normal(*shape):
    return tf.random.stateless_normal(shape, (len(shape), 0))


def words(*shape):
    return tf.random.stateless_uniform(shape, (1, 2), 0, WORDS, tf.int32)


def both(loss, w, signature, jit_compile=False, **options):
    def traced(gradients):
        step = lambda *xs: gradients(loss(*xs), w)  # noqa: E731
        return tf.function(step, signature, autograph=False, jit_compile=jit_compile)

    return traced(tf.gradients), traced(partial(msg.gradients, **options))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_weights_that_are_fed_with_size_1_are_broadcast_in_each_chunk(jit_compile):
    w, x, labels = tf.Variable(normal(16, WORDS) / 4), normal(8, 256, 16), words(8, 256)
    stock, ours = both(
        lambda weights, x, labels: tf.reduce_mean(weights * entropy(labels, x @ w)),
        w,
        [Spec([None, None]), Spec([None, None, 16]), Spec([None, None], tf.int32)],
        jit_compile,
        shape_hints={"xs_0": (8, 256), "xs_1": x.shape, "xs_2": labels.shape},
    )
    for shape in [(8, 1), (1, 256), (1, 1), (8, 256)][: 2 if jit_compile else 4]:
        fed = tf.abs(normal(*shape)), x, labels
        compare(partial(stock, *fed), partial(ours, *fed), saves=2)


def test_a_padding_mask_is_broadcast_in_each_chunk_of_queries():
    def loss(mask, x):
        scores = tf.where(mask, tf.matmul(x @ w, x, transpose_b=True), -1e9)
        return loss_of(tf.nn.softmax(scores) @ x)

    w, x = tf.Variable(normal(16, 16) / 4), normal(2, 2048, 16)
    hints = {"xs_0": (2, 2048, 2048), "xs_1": x.shape}
    signature = [Spec([None] * 3, tf.bool), Spec([None, None, 16])]
    stock, ours = both(loss, w, signature, shape_hints=hints)
    for shape in (2, 1, 2048), (1, 2048, 2048):
        mask = normal(*shape) < 1
        compare(partial(stock, mask, x), partial(ours, mask, x), saves=3)


def test_lengths_that_differ_where_the_plan_saw_one_are_computed_whole(recwarn):
    w, x = tf.Variable(normal(16, WORDS) / 4), normal(2048, 16)
    stock, ours = both(
        lambda x, y: tf.reduce_mean(entropy(y, tf.slice(x @ w, [0, 0], [tf.shape(y)[0], -1]))),
        w,
        [Spec([None, 16]), Spec([None], tf.int32)],
        memory_budget="24MiB",
        shape_hints={"xs_0": x.shape, "xs_1": (2048,)},
    )
    compare(partial(stock, x, words(2048)), partial(ours, x, words(2048)), saves=2)
    assert_same(ours(x[:3], words(2)), stock(x[:3], words(2)))
    assert not recwarn
    for count in (1024, 1):
        assert_same(ours(x, words(count)), stock(x, words(count)))
    (said,) = recwarn
    assert "computed whole" in str(said.message)


def test_sizes_that_stock_refuses_are_refused():
    w = tf.Variable(normal(16, WORDS))
    signature = [Spec([None, 16]), Spec([None], tf.int32)]
    for step in both(lambda x, y: tf.reduce_mean(entropy(y, x @ w)), w, signature):
        for count in (1, 2047, 2049):
            with pytest.raises(tf.errors.InvalidArgumentError):
                step(normal(2048, 16), words(count))
    assert msg.last_plan().chunked


def test_a_mean_of_integers_is_not_added_up_from_chunks():
    def step(gradients, x):
        logits = x @ w
        level = tf.reduce_mean(tf.cast(logits[:, :8] * 100, tf.int32) + 500, 0)
        return level, gradients(tf.reduce_mean(tf.reduce_logsumexp(logits, 1)), w)

    w = tf.Variable(normal(16, WORDS) / 4)
    check(step, normal(2048, 16), saves=2)


def test_a_squeeze_without_axes_keeps_a_chunk_of_one_row():
    def step(gradients, x):
        hidden = tf.tanh((x @ w)[:, :, None] + (x @ w)[:, None])
        return gradients(tf.reduce_mean(tf.reduce_logsumexp(tf.squeeze(hidden @ v), 1)), [w, v])

    w, v = tf.Variable(normal(16, 64) / 4), tf.Variable(normal(64, 1) / 8)
    with forced_chunks(1):
        check(step, np.array(normal(4, 256, 16)), memory_budget=0.4)
    assert "1 of 4 rows" in str(msg.last_plan())
