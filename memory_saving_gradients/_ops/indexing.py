"""Gathers, scatters and segments, and the ops whose sizes depend on the data."""

import math
from collections.abc import Iterable, Iterator

import tensorflow as tf

from .common import traits as t
from .common.emitting import Tile, masked, with_entry
from .common.labels import Labels, from_left, from_right, static_axes
from .common.readings import Planned, Probed, Shape
from .common.record import describe, others
from .common.windows import Indexed, Window, dim_at


def _windows(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    dims: Iterable[int] = [0]
    if op.type == "GatherV2":
        axes = static_axes(op.inputs[2], len(sizes.of(op.inputs[0])))
        dims = () if op.get_attr("batch_dims") else axes or ()
    elif op.type.endswith("Nd"):
        dims = range(op.inputs[op.type == "GatherNd"].shape[-1] or 0)
    for dim in dims if op.outputs[0].dtype.is_floating else ():
        window = dim_at(op, dim, [0 if op.type.startswith("Gather") else 3])
        # The gradient of a gather with batch dimensions sums into them all, flattened.
        yield Indexed(window, may_merge=op.type == "UnsortedSegmentSum")


def _gather_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    table, shared = from_left(op.inputs[0], sizes), op.get_attr("batch_dims")
    axes = static_axes(op.inputs[2], len(table))
    if axes is None or shared < 0:
        return None
    (axis,), own = axes, from_right(op.inputs[1], sizes)[shared:]
    rows = (*table[:axis], None, *table[axis + 1 :]), (*table[:shared], *own)
    return Labels(rows, [(*table[:axis], *own, *table[axis + 1 :])])


def _by_coordinates(op: tf.Operation, sizes: Probed) -> Labels | None:
    is_gather = op.type == "GatherNd"
    indices, table = (op.inputs[1], op.inputs[0]) if is_gather else (op.inputs[0], op.outputs[0])
    if (indices.shape.rank or 0) < 2 - is_gather or not (depth := indices.shape[-1]):
        return None
    own, rest = from_right(indices, sizes)[:-1], from_left(table, sizes)[depth:]
    rows = (*[None] * depth, *rest), (*own, None), (*own, *rest)
    return Labels(rows[:2], rows[2:]) if is_gather else Labels(rows[1:], rows[:1], frozenset(own))


def _gathered(tile: Tile) -> list[tf.Tensor]:
    """Gives zeros for the indices that other tiles own, so that the tiles' results add up.

    An index beyond either end goes to the tile at that end, and is beyond that too. The kernel then
    does what it does in stock: a CPU raises, a GPU gives zeros, and XLA takes the nearest row.
    """
    assert tile.owned
    indices, dim, has_columns = tile.inputs[1], tile.dim, tile.op.type == "GatherNd"
    own = indices[..., dim] if has_columns else indices
    numbers = *tile.owned, tile.rows[0].start, tile.lengths[0] - 1
    start, stop, first, last = (tf.cast(number, own.dtype) for number in numbers)
    nearest = tf.maximum(tf.minimum(own, last), 0)
    is_own = (nearest >= start) & (nearest < stop)
    own = tf.where(is_own, own - first, tf.zeros([], own.dtype))
    tile.inputs[1] = _with_column(indices, dim, own) if has_columns else own
    return [masked(tile.run(), is_own, 0 if has_columns else dim, tile.op.outputs[0].shape.rank)]


def _scattered(tile: Tile) -> list[tf.Tensor]:
    """Leaves out what lands in other tiles. An index beyond the whole stays beyond the tile."""
    (given, updates, shape), dim = tile.inputs, tile.dim
    indices = given[..., dim]
    start, size, length = (tf.cast(n, indices.dtype) for n in (*tile.rows[3], tile.lengths[3]))
    is_own = (indices >= start) & (indices < start + size) | (indices < 0) | (indices >= length)
    tile.inputs[:] = (
        _with_column(given, dim, tf.where(is_own, indices - start, tf.zeros_like(start))),
        masked(updates, is_own, 0, tile.op.inputs[1].shape.rank),
        with_entry(shape, dim, tile.rows[3].size),
    )
    return [tile.run()]


def _with_column(indices: tf.Tensor, column: int, values: tf.Tensor) -> tf.Tensor:
    is_there = [at == column for at in range(indices.shape[-1])]
    return tf.where(is_there, values[..., None], indices)


_GATHERING = t.INDEXING, t.LINEAR, t.MOVES
describe(
    "GatherV2",
    *_GATHERING,
    t.PICKING_SIZES,
    labels=_gather_labels,
    windows=_windows,
    tile=_gathered,
)
describe("GatherNd", *_GATHERING, labels=_by_coordinates, windows=_windows, tile=_gathered)
describe("Gather", t.MOVES)
describe(
    "ScatterNd",
    t.INDEXING,
    labels=_by_coordinates,
    windows=_windows,
    tile=_scattered,
    shaped_by=2,
    gpu_scratch=lambda op, shapes, *_: shapes.bytes(op.inputs[0]),
)
describe("TensorScatterMax TensorScatterMin", t.EXTREMES)


def _segment_labels(op: tf.Operation, sizes: Probed) -> Labels:
    data, ids = (from_left(tensor, sizes) for tensor in op.inputs[:2])
    return Labels([data, ids], [(None, *data[len(ids) :])], frozenset(ids))


def _segment_tile(tile: Tile) -> list[tf.Tensor]:
    """The dimension may be several runs of the axis. The op drops negative indices."""
    (_, indices, given), rows = tile.inputs, tile.shape()[0]
    start, size, length = (tf.cast(n, indices.dtype) for n in (*tile.rows[3], tile.lengths[3]))
    run, own = indices // tf.maximum(length, 1), indices % tf.maximum(length, 1) - start
    own = tf.where((own >= 0) & (own < size), run * size + own, -tf.ones_like(start))
    # An index beyond the whole stays beyond the tile, for the kernel to treat as in stock.
    count = tf.cast(rows, indices.dtype)
    own = tf.where(run * size >= count, tf.maximum(indices, count), own)
    tile.inputs[1:] = own, tf.cast(rows, given.dtype)
    return [tile.run()]


def _a_segment_each(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    if not (known.rank and (data := shapes.of(tensor.op.inputs[0]))):
        return None
    return shapes.elements(tensor.op.inputs[1]), *data[len(data) - known.rank + 1 :]


describe(
    "UnsortedSegmentSum",
    *(t.INDEXING, t.SIZED_BY_VALUES),
    labels=_segment_labels,
    windows=_windows,
    tile=_segment_tile,
    length=lambda along: along.integers(2)[0],
    likely=_a_segment_each,
)
describe(others("^(Unsorted)?Segment(Max|Min)"), t.EXTREMES, likely=_a_segment_each)
describe(others("Segment"), likely=_a_segment_each)


def _every_entry(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape:
    source = shapes.of(tensor.op.inputs[0])
    return math.prod(source), len(source)


def _every_row(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    return shapes.of(tensor.op.inputs[0])[:1] or None if known.rank == 1 else None


def _an_even_part(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape:
    data, ids = map(shapes.of, tensor.op.inputs)
    return math.ceil(math.prod(ids) / len(tensor.op.outputs)), *data[len(ids) :]


def _all_parts(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape:
    inputs = list(map(shapes.of, tensor.op.inputs))
    places = inputs[: len(inputs) // 2]
    return sum(map(math.prod, places)), *inputs[-1][len(places[-1]) :]


def _even_rows(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    if len(inputs := tensor.op.inputs) != 4:
        return None
    values, splits = shapes.of(inputs[1]), shapes.of(inputs[3])
    if not (values and splits and known.rank == len(values) + 1):
        return None
    rows = known[0] or max(splits[0] - 1, 1)
    return rows, known[1] or math.ceil(values[0] / rows), *values[1:]


describe("Where", bound=_every_entry)
describe(others("^(ListDiff|NonMaxSuppression|Unique)"), bound=_every_row)
describe("DynamicPartition", likely=_an_even_part)
describe("DynamicStitch ParallelDynamicStitch", likely=_all_parts)
describe("RaggedTensorToTensor", likely=_even_rows)
