"""The benchmarks of work whose peak is held by single tensors, all with dropout on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from . import measure  # noqa: F401  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg

from . import candidates, models
from .candidates import Row, ours, plain

_ROWS = 128


def chunks(rounds: int) -> Iterator[Row]:
    work = models.by_name("lm-4")
    by_hand = candidates.traced(
        "by hand, with scan", work, partial(_by_hand, work.model), msg.gradients
    )
    for row in candidates.compare(
        "lm-4", [plain(work), ours("default", work), by_hand], work.model.variables, rounds
    ):
        # It draws other dropout masks.
        yield {**row, "error": None} if row["gradients"] == by_hand.name else row
    work = replace(work, signature=[tf.TensorSpec((None, None), tf.int32)] * 2)
    hints = {"inputs": work.inputs.shape, "labels": work.labels.shape}
    yield from candidates.compare(
        "lm-4, open batch and length",
        [plain(work), ours("default", work, shape_hints=hints)],
        work.model.variables,
        rounds,
    )
    work = models.workload(models.gpt(4, length=1024, words=32768), 1)
    yield from candidates.compare(
        "lm-4, length 1,024", [plain(work), ours("default", work)], work.model.variables, rounds
    )
    work = models.by_name(name := "gpt-12x16")
    yield from candidates.compare(
        name,
        [plain(work), ours("default", work), ours("budget 0.1", work, memory_budget=0.1)],
        work.model.variables,
        rounds,
    )

    towers = [
        keras.Input((2, 128)),
        keras.layers.Dense(256, "gelu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(128),
    ]
    work = models.workload(keras.Sequential(towers), 8192)
    field = [
        candidates.traced(label, work, partial(_contrastive, work.model), gradients)
        for label, gradients in (("plain", tf.gradients), ("default", msg.gradients))
    ]
    yield from candidates.compare("contrastive, batch 8,192", field, work.model.variables, rounds)


def _contrastive(model: Any, pairs: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """Over rows and columns, as in CLIP."""
    left, right = tf.unstack(tf.math.l2_normalize(model(pairs, training=True), -1), axis=1)
    logits, labels = tf.matmul(left, right, transpose_b=True) / 0.07, tf.range(left.shape[0])
    return models.cross_entropy(labels, logits) + models.cross_entropy(labels, tf.transpose(logits))


def _by_hand(model: Any, tokens: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The same model at batch 1, with attention and the loss taken 128 rows at a time."""
    words, positions, *blocks, normalise, head = model.layers
    x = positions(words(tokens))
    for block in blocks:
        _, first, attention, drop, _, second, wide, narrow, drop_again, _ = block.layers
        x += drop(_attend(attention, first(x)), training=True)
        x += drop_again(narrow(wide(second(x))), training=True)
    losses = _in_rows(lambda h, y: models.cross_entropy(y, head(h)), normalise(x)[0], labels[0])
    return tf.reduce_mean(losses)


def _attend(layer: Any, x: tf.Tensor) -> tf.Tensor:
    q, k, v = (dense(x)[0] for dense in (layer.query_dense, layer.key_dense, layer.value_dense))
    places = tf.range(q.shape[0])

    def rows(q: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
        scores = tf.einsum("qhd,khd->hqk", q * q.shape[-1] ** -0.5, k)
        weights = tf.nn.softmax(tf.where(at[:, None] >= places, scores, -1e9))
        return tf.einsum("hqk,khd->qhd", tf.nn.dropout(weights, layer.dropout), v)

    return layer.output_dense(tf.reshape(_in_rows(rows, q, places), (1, *q.shape)))


def _in_rows(fn: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
    parts = [tf.reshape(tensor, (-1, _ROWS, *tensor.shape[1:])) for tensor in tensors]
    return msg.scan(lambda carry, part: (carry, fn(*part)), 0, parts)[1]
