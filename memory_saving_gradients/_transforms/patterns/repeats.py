"""Turns an upsampling that is spelled with single rows into one that tiles can pass.

tf-keras repeats rows by splitting a tensor into all of them, and joining each several times:
`concat([a, a, b, b, c, c])`. Every tile of that join would need a row of every piece, and so the
whole tensor. A new dimension that is tiled and merged gives the same entries, and has a window.
The gradient splits, adds and joins alike, and becomes a sum over such a dimension.
"""

from collections.abc import Sequence

import tensorflow as tf

from ..._analysis.buffers import key
from ..._analysis.extract import Reading
from ..._ops.common.labels import static_axes
from ..._ops.joins import split_source
from ..._tensorflow import graphs
from ..edits import Edits
from .scopes import beside


def fold(reading: Reading, least_bytes: int, edits: Edits) -> None:
    joins = [op for op in (*reading.step.forward, *reading.step.backward) if op.type == "ConcatV2"]
    for join in (op for op in joins if reading.shapes.bytes(op.outputs[0]) >= least_bytes):
        (old,), (*parts, axis) = join.outputs, join.inputs
        axes = static_axes(axis, old.shape.rank or 0)
        if not axes or graphs.control_readers(join):
            continue
        with beside(join):
            new = _repeated(parts, axes[0])
            new = _summed(parts, axes[0]) if new is None else new
        if new is not None:
            new.set_shape(old.shape)
            edits.replace(old, new)


def _whole(rows: Sequence[tf.Tensor], dim: int) -> tf.Tensor | None:
    """The tensor of which these are all the rows, in order."""
    split = rows[0].op
    is_all = [*map(key, rows)] == [*map(key, split.outputs)] and not split.control_inputs
    are_single = all(row.shape.rank and row.shape[dim] == 1 for row in rows)
    return split_source(split, dim) if is_all and are_single else None


def _repeated(parts: Sequence[tf.Tensor], dim: int) -> tf.Tensor | None:
    count = len(parts) // len(parts[0].op.outputs)
    if count < 2 or [*map(key, parts)] != [key(t) for t in parts[::count] for _ in range(count)]:
        return None
    if (source := _whole(parts[::count], dim)) is None:
        return None
    counts = [count if at == dim + 1 else 1 for at in range(parts[0].shape.rank + 1)]
    spread = tf.tile(tf.expand_dims(source, dim + 1), counts)
    return tf.reshape(spread, _sizes(source, parts[0], dim, [len(parts)]))


def _summed(parts: Sequence[tf.Tensor], dim: int) -> tf.Tensor | None:
    if any(part.op.type != "AddN" or part.op.control_inputs for part in parts):
        return None
    groups = [sorted(part.op.inputs, key=lambda term: term.value_index) for part in parts]
    source = _whole([term for group in groups for term in group], dim)
    if source is None or len(set(map(len, groups))) > 1:
        return None
    grouped = tf.reshape(source, _sizes(source, parts[0], dim, [len(parts), len(groups[0])]))
    return tf.reduce_sum(grouped, dim + 1)


def _sizes(source: tf.Tensor, row: tf.Tensor, dim: int, middle: list[int]) -> list[tf.Tensor | int]:
    """The source's shape, with one dimension replaced."""
    known = source.shape.merge_with([None if at == dim else n for at, n in enumerate(row.shape)])
    sizes = [tf.shape(source)[at] if size is None else size for at, size in enumerate(known)]
    return [*sizes[:dim], *middle, *sizes[dim + 1 :]]
