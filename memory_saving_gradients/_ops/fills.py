"""Ops that repeat a value or a tensor, and the band that makes a causal mask of one."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow.host import on_host
from .common import formulas
from .common import traits as t
from .common.emitting import Chunk
from .common.labels import Labels, from_left, from_right, where_unchanged
from .common.readings import Dims, Exact, Probed
from .common.record import describe, record_of
from .common.symbols import Fact
from .elementwise import elementwise

_ANY_WIDTH = 2**32


def _filled_like(chunk: Chunk) -> list[tf.Tensor]:
    (like,), value = chunk.inputs, record_of(chunk.op).value
    if chunk.each_turn:
        scalar = chunk.each_turn(tf.cast(value, like.dtype))
        return [tf.ensure_shape(tf.fill(tf.shape(like), scalar), like.shape)]
    if like.shape.is_fully_defined():
        # As one constant for the whole body. Grappler would make one for each such op.
        return [tf.fill(like.shape, tf.cast(value, like.dtype))]
    return chunk.run()


elementwise("OnesLike", t.IN_PLACE, t.FILLED_LIKE, value=1, chunk=_filled_like)
elementwise("ZerosLike", t.IN_PLACE, t.FILLED_LIKE, value=0, chunk=_filled_like)


def _from_a_shape(op: tf.Operation, sizes: Probed) -> Labels:
    return Labels([], [from_left(op.outputs[0], sizes)])


def _filled(chunk: Chunk) -> list[tf.Tensor]:
    if chunk.each_turn:
        chunk.inputs[1] = chunk.each_turn(chunk.inputs[1])
    return chunk.run()


describe("Fill", t.ALIKE_UNDER_XLA, labels=_from_a_shape, shaped_by=0, chunk=_filled)
describe("Range", t.ALIKE_UNDER_XLA)


def _broadcast(op: tf.Operation, sizes: Probed) -> Labels:
    return Labels([from_right(op.inputs[0], sizes)], [from_right(op.outputs[0], sizes)])


def _tiled_shape(op: tf.Operation, rank: int, shapes: Exact) -> Dims:
    pairs = zip(shapes.of(op.inputs[0]), shapes.values(op.inputs[1], rank), strict=True)
    return list(map(shapes.symbols.product, pairs))


def _tiled(chunk: Chunk) -> list[tf.Tensor]:
    """A dimension of size 1 that becomes the axis is repeated as often as the chunk has rows."""
    if chunk.dim is not None and chunk.dims[0] is None:
        sizes, counts = chunk.shape(), chunk.inputs[1]
        with on_host():
            is_axis = tf.equal(tf.range(len(sizes)), chunk.dim) & chunk.holds
            chunk.inputs[1] = tf.where(is_axis, tf.cast(sizes[chunk.dim], counts.dtype), counts)
    return chunk.run()


_REPEATING = t.ALIKE_UNDER_XLA, t.LINEAR, t.MAYBE_VIEWS, t.MOVES
describe("BroadcastTo", *_REPEATING, t.BROADCASTING, labels=_broadcast, shaped_by=1)
describe(
    "Tile",
    *_REPEATING,
    t.FOLLOWING_LAYOUT,
    t.SIZED_BY_VALUES,
    labels=partial(where_unchanged, may_spread=True),
    shape=_tiled_shape,
    chunk=_tiled,
)


def _band_labels(op: tf.Operation, sizes: Probed) -> Labels:
    row, matrix = from_right(op.inputs[0], sizes), frozenset([-2, -1])
    return Labels([row], [row], placed=matrix, plain=matrix)


def _band(chunk: Chunk) -> list[tf.Tensor]:
    """A chunk of a matrix's rows or columns is masked by their places in the whole."""
    if not chunk.is_placed:
        return chunk.run()
    (part, *widths), dim = chunk.inputs, chunk.dim - chunk.op.outputs[0].shape.rank
    shape, ends = tf.shape(part), []
    with on_host():
        rows, columns = (tf.range(shape[at]) + (chunk.start if at == dim else 0) for at in (-2, -1))
        for width in widths:
            width = tf.cast(width, tf.int64)
            # A negative width keeps the whole triangle.
            ends.append(tf.where(width < 0, tf.cast(_ANY_WIDTH, tf.int64), width))
        # A GPU would compare int32 on the host, and then have to fetch the whole mask.
        rows, columns = tf.cast(rows, tf.int64)[:, None], tf.cast(columns, tf.int64)
        first, last = rows - ends[0], rows + ends[1]
    lower, upper = map(tf.get_static_value, widths)
    tests = [columns >= first] if lower is None or lower >= 0 else []
    tests += [columns <= last] if upper is None or upper >= 0 else []
    if not tests:
        return [part]
    return [tf.where(reduce(tf.logical_and, tests), part, tf.zeros([], part.dtype))]


def _band_fits(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    sizes = shapes.of(op.inputs[0])[-2:]
    widths = [shapes.integers(tensor)[0] for tensor in op.inputs[1:]]
    # XLA's own op takes any width.
    if all(map(_is_within, widths, sizes)) or target.is_compiled:
        return ()
    return formulas.tried(_band_of, shapes, sizes, widths)


def _is_within(width: Any, size: Any) -> bool:
    return isinstance(width, int) and width <= (size if isinstance(size, int) else 0)


def _band_of(empty: tf.Tensor, lower: Any, upper: Any) -> tf.Tensor:
    return tf.linalg.band_part(empty, tf.cast(lower, tf.int64), tf.cast(upper, tf.int64))


describe("MatrixBandPart", t.ALIKE_UNDER_XLA, labels=_band_labels, chunk=_band, check=_band_fits)
