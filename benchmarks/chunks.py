"""The benchmarks of work whose peak is held by single tensors, all with dropout on."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from . import measure  # noqa: F401  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg

from . import apart, candidates, models
from .candidates import Row, ours, plain

_ROWS = 128
_SCAN = "by hand, with scan"


def chunks(rounds: int) -> Iterator[Row]:
    """The contrastive loss is over the rows and the columns of a batch of 8,192.

    By hand, attention and the loss run in a `scan` of 128 rows, whose stateful dropout draws other
    numbers.
    """
    names = "lm-4", "lm-4 with open sizes", "lm-4 at 1024", "gpt-12x16", "contrastive"
    return apart.each(_chunks, names, rounds)


def _chunks(name: str, rounds: int) -> list[Row]:
    if name == "contrastive":
        layers = keras.layers
        tower = [layers.Dense(256, "gelu"), layers.Dropout(0.1), layers.Dense(128)]
        work = models.workload(keras.Sequential([keras.Input((2, 128)), *tower]), 8192)
        field = [
            candidates.traced(label, work, partial(_contrastive, work.model), gradients)
            for label, gradients in (("plain", tf.gradients), ("default", msg.gradients))
        ]
        return candidates.compare(name, field, work.model.variables, rounds)
    work, hints = models.by_name(name.split()[0]), None
    if name.endswith("1024"):
        work = models.workload(models.gpt(4, length=1024, words=32768), 1)
    if name.endswith("open sizes"):
        work = replace(work, signature=[tf.TensorSpec((None, None), tf.int32)] * 2)
        hints = {"inputs": work.inputs.shape, "labels": work.labels.shape}
    field = [plain(work), ours("default", work, shape_hints=hints)]
    if name.startswith("gpt"):
        field.append(ours("budget 0.1", work, memory_budget=0.1))
    if name == "lm-4":
        field.append(candidates.traced(_SCAN, work, partial(_by_hand, work.model), msg.gradients))
    rows = candidates.compare(name, field, work.model.variables, rounds)
    # It draws other dropout masks.
    return [{**row, "error": None} if row["gradients"] == _SCAN else row for row in rows]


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
