"""Ops on a matrix's diagonals: the band of a causal mask, and the identity of in-batch labels.

A chunk of a matrix's rows or columns finds its diagonal by their places in the whole.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow.host import on_host
from .common import formulas
from .common import traits as t
from .common.emitting import Chunk
from .common.labels import Labels, from_right
from .common.readings import Dims, Exact, Probed
from .common.record import describe
from .common.spans import minimum
from .common.symbols import Fact

_ANY_WIDTH = 2**32
_MATRIX = frozenset([-2, -1])


def _places(chunk: Chunk, shape: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The numbers that the chunk's rows and columns have in the whole, as a column and a row."""
    dim = chunk.dim - chunk.op.outputs[0].shape.rank
    with on_host():
        rows, columns = (tf.range(shape[at]) + (chunk.start if at == dim else 0) for at in (-2, -1))
        # A GPU would compare int32 on the host, and then have to fetch the whole mask.
        return tf.cast(rows, tf.int64)[:, None], tf.cast(columns, tf.int64)


def _band_labels(op: tf.Operation, sizes: Probed) -> Labels:
    row = from_right(op.inputs[0], sizes)
    return Labels([row], [row], placed=_MATRIX, plain=_MATRIX)


def _band(chunk: Chunk) -> list[tf.Tensor]:
    if not chunk.is_placed:
        return chunk.run()
    (part, *widths), ends = chunk.inputs, []
    rows, columns = _places(chunk, tf.shape(part))
    with on_host():
        for width in widths:
            width = tf.cast(width, tf.int64)
            # A negative width keeps the whole triangle.
            ends.append(tf.where(width < 0, tf.cast(_ANY_WIDTH, tf.int64), width))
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


def _are(tensors: Sequence[tf.Tensor], *numbers: int) -> bool:
    """Whether they are constants, each of just its number."""
    values = map(tf.get_static_value, tensors)
    pairs = zip(values, numbers, strict=True)
    return all(value is not None and value.ravel().tolist() == [n] for value, n in pairs)


def _with_diagonal(chunk: Chunk, shape: Any, diagonal: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    rows, columns = _places(chunk, shape)
    # A tall matrix has rows beyond its diagonal's end. They read the one entry of padding.
    last = tf.shape(diagonal, tf.int64)[0]
    entries = tf.gather(tf.pad(diagonal, [(0, 1)]), tf.minimum(rows, last))
    return tf.where(tf.equal(rows, columns), entries, others)


def _made_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    """The labels of one square matrix that is made from its main diagonal."""
    if op.outputs[0].shape.rank != 2 or not _are(op.inputs[1:4], 0, -1, -1):
        return None
    return Labels([], [(-2, -1)], placed=_MATRIX, plain=_MATRIX)


def _made_shape(op: tf.Operation, rank: int, shapes: Exact) -> Dims:
    return [shapes.of(op.inputs[0])[0]] * 2


def _made(chunk: Chunk) -> list[tf.Tensor]:
    part = _with_diagonal(chunk, chunk.shape(), chunk.inputs[0], chunk.inputs[4])
    part.set_shape(chunk.static[0])
    return [part]


def _set_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    if op.outputs[0].shape.rank != 2 or not _are(op.inputs[2:], 0):
        return None
    return Labels([(-2, -1)], [(-2, -1)], placed=_MATRIX, plain=_MATRIX)


def _set(chunk: Chunk) -> list[tf.Tensor]:
    part, diagonal, _ = chunk.inputs
    made = _with_diagonal(chunk, tf.shape(part), diagonal, part)
    made.set_shape(chunk.static[0])
    return [made]


def _set_fits(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    sizes, given = shapes.of(op.inputs[0]), shapes.of(op.inputs[1])
    is_fixed = all(isinstance(size, int) for size in (*sizes, *given))
    return () if is_fixed else formulas.tried(_set_of, shapes, sizes, given)


def _set_of(empty: tf.Tensor, length: Any) -> tf.Tensor:
    return tf.linalg.set_diag(empty, tf.zeros([tf.shape(empty)[0], length]))


def _part_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    """A row each, which holds for a matrix that is no taller than it is wide."""
    if op.inputs[0].shape.rank != 2 or not _are(op.inputs[1:2], 0):
        return None
    rows = frozenset([0])
    return Labels([(0, None)], [(0,)], guessed=rows, placed=rows, plain=rows)


def _part_shape(op: tf.Operation, rank: int, shapes: Exact) -> Dims:
    return [shapes.symbols.evaluate(minimum, *shapes.of(op.inputs[0]))]


def _part(chunk: Chunk) -> list[tf.Tensor]:
    """Takes the square of the chunk's rows that the diagonal runs through."""
    with on_host():
        width = chunk.size if chunk.holds is True else tf.where(chunk.holds, chunk.size, -1)
    chunk.inputs[0] = tf.slice(chunk.inputs[0], [0, chunk.start], [-1, width])
    return chunk.run()


describe("MatrixDiagV3", labels=_made_labels, shape=_made_shape, chunk=_made)
describe("MatrixSetDiagV3", labels=_set_labels, chunk=_set, check=_set_fits)
describe("MatrixDiagPartV3", labels=_part_labels, shape=_part_shape, chunk=_part)
