"""A pattern for attention that stays in chunks: each chunk reads only the keys that it may see.

A chunk works out its mask, finds the first and the last key that has any weight, and runs the
user's own ops on those. A causal mask so spares nearly half of the work, and a window more.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from ..._analysis.extract import Reading
from ..._analysis.recomputable import SAVED
from ..._ops.common.readings import Shape
from ..._ops.common.record import Scratch
from ..._ops.common.spans import ceil_div
from ..._target import Target
from ..._tensorflow import loops, runtime
from ..edits import Edits
from . import plain
from .axes import QUERIES, size_of
from .blocks import COLUMNS, ROWS, SEED, K, Q, Tensors, V, dim_of, in_blocks, leaves_of
from .finding import UnfitError, find
from .formula import Formula
from .job import SCORES, Job
from .swap import Swap, swap_all, why_stock

# With fewer keys, a chunk has so many of the queries that little is hidden from all of them.
LEAST_KEYS = 2048
# XLA needs fixed sizes, and compiles the chunk for so many lengths of keys.
_LENGTHS = 4
# A chunk of the batch has all the queries, and takes them in so many blocks.
_BLOCKS = 8
# The tensors of the scores' size that a forward and a backward pass hold at once, and move.
_HELD, _MOVED = (3, 5), (12, 32)
# The share of the keys that a causal mask leaves, with the blocks on its diagonal.
_SEEN = 0.55


@dataclass(frozen=True)
class Skipping(Job):
    formula: Formula
    queries: int
    """Their planned number."""
    size: int
    """The bytes of a score, in its widest type."""

    def compute(self, given: Tensors, is_compiled: bool) -> Tensors:
        work = partial(self._on_seen_keys, is_compiled)
        if given[Q].shape[2] != self.queries:
            return work(given)
        return in_blocks(lambda part, _: work(part), given, ROWS, ceil_div(self.queries, _BLOCKS))

    def flops(self, given: Sequence[Shape], target: Target) -> float:
        """With its passes over the scores, which the proxy's own tensors do not show."""
        is_backward, rates = SEED in self.names, target.rates
        products = 2 * (given[0][3] + given[2][3]) * (3 if is_backward else 1)
        speed = rates.product_flops(self.formula.nodes[0].details)
        moving = _MOVED[is_backward] * self.size / rates.bytes * speed
        return _SEEN * math.prod(given[0][:3]) * given[1][2] * (products + moving)

    def scratch(self, given: Sequence[Shape], target: Target) -> Scratch:
        """Its unread input is counted as one of them."""
        scores = self.size * math.prod(given[0][:3]) * given[1][2]
        return Scratch((_HELD[SEED in self.names] - 1) * scores)

    def _on_seen_keys(self, is_compiled: bool, given: Tensors) -> Tensors:
        keys, (slope, bias, _) = size_of(given[K], 2), self.formula.terms(leaves_of(given))
        reach = plain.reach(given, self.formula) * tf.reduce_max(tf.abs(slope))
        # In stock, a NaN spreads through a weight of zero too. Here it has every key read.
        # A product with 0 would not do, since TensorFlow 2.16's Grappler folds it.
        total = sum(tf.cast(tf.reduce_sum(given[n]), tf.float32) for n in (V, SEED) if n in given)
        reach = tf.where(tf.math.is_finite(total), reach, math.nan)
        least = tf.reduce_max(bias, -1, keepdims=True) - 2 * reach - plain.NEGLIGIBLE
        is_seen = tf.broadcast_to(~tf.reduce_all(bias < least, [0, 1, 2]), [keys])
        numbers = tf.range(keys)
        stop = tf.reduce_max(tf.where(is_seen, numbers + 1, 1))
        start = tf.reduce_min(tf.where(is_seen, numbers, stop - 1))
        if not is_compiled:
            # Whatever the device gave, the slice is within the keys, even if there are none.
            stop = tf.minimum(tf.maximum(stop, 1), keys)
            start = tf.maximum(tf.minimum(start, stop - 1), 0)
            return self._between(given, start, stop - start, False)
        step = ceil_div(keys, _LENGTHS)

        def side(count: int) -> list[tf.Tensor]:
            size = tf.minimum(count * step, keys) if tf.is_tensor(keys) else min(count * step, keys)
            return [*self._between(given, tf.minimum(start, keys - size), size, True).values()]

        sides = [partial(side, count + 1) for count in range(_LENGTHS)]
        return dict(
            zip(self.results, loops.branch((stop - start - 1) // step, sides, True), strict=True)
        )

    def _between(self, given: Tensors, start: tf.Tensor, size: Any, is_compiled: bool) -> Tensors:
        dims = {name: dim_of(name, tensor.shape, COLUMNS) for name, tensor in given.items()}

        def part(tensor: tf.Tensor, dim: int) -> tf.Tensor:
            sizes = [size if at == dim else size_of(tensor, at) for at in range(4)]
            cut = tf.slice(tensor, [start if at == dim else 0 for at in range(4)], sizes)
            cut.set_shape([None if tf.is_tensor(n) else n for n in sizes])
            return cut

        def whole(tensor: tf.Tensor, like: tf.Tensor, dim: int) -> tf.Tensor:
            return loops.write_rows(tf.zeros_like(like), tensor, dim, start, size, is_compiled)

        parts = {n: t if (dim := dims[n]) is None else part(t, dim) for n, t in given.items()}
        found = plain.by_own_ops(self.formula, parts, self.trained)
        return {
            n: t if (dim := dims.get(n)) is None else whole(t, given[n], dim)
            for n, t in found.items()
        }


def skip_hidden_keys(reading: Reading, least_bytes: int, edits: Edits) -> None:
    shapes, target = reading.shapes, reading.step.target
    # With no XLA, the host must stay ahead of the card, and cannot wait for each chunk's keys.
    if target.is_gpu and not target.is_compiled:
        return
    # An older XLA refuses a function that holds a proxy, even one that nothing reads.
    if target.is_compiled and runtime.RELEASE < (2, 22):
        return
    found = [
        attention
        for attention in find(reading.step, shapes)
        if shapes.of(weights := attention.softmax.outputs[0])[-1] >= LEAST_KEYS
        and shapes.bytes(weights) >= _BLOCKS * least_bytes
        and not any(reading.verdicts.get(op) in SAVED for op in attention.ops)
        and not why_stock(attention, reading)
    ]
    swap_all(found, reading, _skipping, edits)


def _skipping(swap: Swap, target: Target) -> Skipping:
    masks = swap.masks
    if masks.open_scales and swap.given[Q].dtype.size < tf.float32.size:
        raise UnfitError("its queries would be rounded")
    if not any(value and QUERIES in own.roles for own, value in masks.leaves_before_softmax):
        raise UnfitError("no mask follows from the places of its queries")
    size = max(op.outputs[0].dtype.size for op in swap.attention.ops)
    names = *swap.given, SCORES
    return Skipping(names, (*masks.trained.values(),), masks.formula, swap.planned[2], size)
