"""A tile of an op that only moves or hides rows, such as a slice, a pad, a gather or a band."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import tensorflow as tf

from ..._tensorflow.host import on_host
from ..copies import copy_op
from .windows import Lengths, Placed

_ANY_WIDTH = 2**32


class Rows(NamedTuple):
    """Those of one place in the tile at hand."""

    start: Any
    size: Any


def placed(
    op: tf.Operation,
    window: Placed,
    inputs: list[tf.Tensor],
    rows: Mapping[int, Rows],
    lengths: Lengths,
    offsets: Mapping[int, Any],
) -> Sequence[tf.Tensor | None]:
    """The op keeps its work on the other dimensions. An output that no one needs is None."""
    whole, dim, count = rows[window.whole], window.dims[window.whole], len(inputs)
    assert dim is not None
    if op.type.startswith("Split"):
        return [
            _part(
                inputs[window.whole], dim, offsets[at] + rows[at].start - whole.start, rows[at].size
            )
            if at in rows
            else None
            for at in offsets
        ]
    if op.type == "Slice":
        inputs[1:] = _with(inputs[1], dim, 0), _with(inputs[2], dim, whole.size)
    elif op.type.startswith("Strided"):
        size = rows[4].size if window.whole else whole.size
        inputs[1:3] = _with(inputs[1], window.slot, 0), _with(inputs[2], window.slot, size)
    if window.whole < count:
        return [_run(op, inputs)]

    # The parts are put end to end, with one row of padding last. A gather then spreads them out.
    if op.type.startswith("Pad"):
        inputs[1] = _with(_with(inputs[1], 2 * dim, 0), 2 * dim + 1, 1)
    elif op.type == "StridedSliceGrad":
        inputs[0], inputs[3] = _with(inputs[0], dim, size), _with(inputs[3], window.slot, 1)
        pads = [[0, int(at == dim)] for at in range(op.outputs[0].shape.rank)]
        packed = tf.pad(inputs[4] if window.is_alone else _run(op, inputs), pads)
        return [_spread(packed, window, rows, lengths, offsets)]
    return [_spread(_run(op, inputs), window, rows, lengths, offsets)]


def _spread(
    packed: tf.Tensor,
    window: Placed,
    rows: Mapping[int, Rows],
    lengths: Lengths,
    offsets: Mapping[int, Any],
) -> tf.Tensor:
    whole, first = rows[window.whole], 0
    with on_host():
        wanted = tf.range(whole.size) + whole.start
        indices = sum(rows[at].size for at in offsets)
        for at, offset in offsets.items():
            own = (wanted - offset) // window.stride
            is_there = tf.equal(own * window.stride + offset, wanted)
            is_there &= (own >= 0) & (own < lengths[at])
            indices = tf.where(is_there, own - rows[at].start + first, indices)
            first += rows[at].size
    return tf.gather(packed, indices, axis=window.dims[window.whole])


def gathered(
    op: tf.Operation,
    dim: int,
    inputs: list[tf.Tensor],
    rows: Rows,
    length: Any,
    start: Any,
    stop: Any,
) -> tf.Tensor:
    """Zero for indices outside `start` to `stop`, so that the tiles' results add up.

    An index beyond either end goes to the tile at that end, and is beyond that too. The kernel then
    does what it does in stock: a CPU raises, a GPU gives zeros, and XLA takes the nearest row.
    """
    indices = inputs[1]
    own = indices[..., dim] if op.type == "GatherNd" else indices
    start, stop, first, last = (
        tf.cast(number, own.dtype) for number in (start, stop, rows.start, length - 1)
    )
    nearest = tf.maximum(tf.minimum(own, last), 0)
    is_own = (nearest >= start) & (nearest < stop)
    own = tf.where(is_own, own - first, tf.zeros([], own.dtype))
    inputs[1] = _with_column(indices, dim, own) if op.type == "GatherNd" else own
    return masked(
        _run(op, inputs), is_own, 0 if op.type == "GatherNd" else dim, op.outputs[0].shape.rank
    )


def scattered(
    op: tf.Operation,
    dim: int,
    inputs: list[tf.Tensor],
    rows: Rows,
    length: Any,
    dims: Sequence[Any],
) -> tf.Tensor:
    """`dims` is the tile's shape. What lands in other tiles is left out.

    An index beyond the whole stays beyond the tile, for the kernel to refuse or drop as in stock.
    """
    indices = inputs[0][..., dim] if op.type == "ScatterNd" else inputs[1]
    start, size, length = (tf.cast(number, indices.dtype) for number in (*rows, length))
    if op.type == "ScatterNd":
        is_own = (indices >= start) & (indices < start + size) | (indices < 0) | (indices >= length)
        own = _with_column(inputs[0], dim, tf.where(is_own, indices - start, tf.zeros_like(start)))
        updates = masked(inputs[1], is_own, 0, op.inputs[1].shape.rank)
        return _run(op, [own, updates, _with(inputs[2], dim, rows.size)])
    # The dimension may be several runs of the axis. A segment sum drops negative indices.
    run, own = indices // tf.maximum(length, 1), indices % tf.maximum(length, 1) - start
    own = tf.where((own >= 0) & (own < size), run * size + own, -tf.ones_like(start))
    count = tf.cast(dims[0], indices.dtype)
    own = tf.where(run * size >= count, tf.maximum(indices, count), own)
    return _run(op, [inputs[0], own, tf.cast(dims[0], inputs[2].dtype)])


def band(inputs: list[tf.Tensor], dim: int, start: Any) -> tf.Tensor:
    """`band_part` of a chunk that starts at this row (`dim` is -2) or this column (-1)."""
    chunk, *widths = inputs
    shape, ends = tf.shape(chunk), []
    with on_host():
        rows, columns = (tf.range(shape[at]) + (start if at == dim else 0) for at in (-2, -1))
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
        return chunk
    return tf.where(reduce(tf.logical_and, tests), chunk, tf.zeros([], chunk.dtype))


def masked(tensor: tf.Tensor, is_kept: tf.Tensor, dim: int, rank: int) -> tf.Tensor:
    """`is_kept` has the tensor's dimensions from `dim` on, or some of them."""
    for _ in range(rank - dim - is_kept.shape.rank):
        is_kept = tf.expand_dims(is_kept, -1)
    return tf.where(is_kept, tensor, tf.zeros([], tensor.dtype))


def _run(op: tf.Operation, inputs: list[tf.Tensor]) -> tf.Tensor:
    like = [tf.TensorSpec([None] * op.outputs[0].shape.rank, op.outputs[0].dtype)]
    graph = tf.compat.v1.get_default_graph()
    return copy_op(op, inputs, graph, op.name.rpartition("/")[2], like).outputs[0]


def _part(tensor: tf.Tensor, dim: int, start: Any, size: Any) -> tf.Tensor:
    rank = range(tensor.shape.rank)
    begin, sizes = (
        [start if at == dim else 0 for at in rank],
        [size if at == dim else -1 for at in rank],
    )
    return tf.slice(tensor, begin, sizes)


def _with(numbers: tf.Tensor, index: int, number: Any) -> tf.Tensor:
    """With one flat entry changed."""
    if (fixed := tf.get_static_value(numbers)) is not None and not tf.is_tensor(number):
        fixed = fixed.copy()
        fixed.flat[index] = number
        return tf.constant(fixed)
    shape = tf.shape(numbers)
    with on_host():
        is_there = tf.reshape(tf.equal(tf.range(tf.reduce_prod(shape)), index), shape)
        return tf.where(is_there, tf.cast(number, numbers.dtype), numbers)


def _with_column(indices: tf.Tensor, column: int, values: tf.Tensor) -> tf.Tensor:
    is_there = [at == column for at in range(indices.shape[-1])]
    return tf.where(is_there, values[..., None], indices)
