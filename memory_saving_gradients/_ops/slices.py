"""Slices and pads, each of which is the other's gradient."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from .._target import Target
from .common import formulas
from .common import traits as t
from .common.emitting import Tile, with_entry
from .common.labels import Labels, where_unchanged
from .common.readings import Dims, Exact, Planned, Probed, Shape
from .common.record import Scratch, describe
from .common.spans import ceil_div, maximum
from .common.symbols import Dim, Fact
from .common.windows import Mirror, Placed, Window, dim_at, dims_at, from_the_start


def at_most_the_input(tensor: tf.Tensor, known: tf.TensorShape, shapes: Planned) -> Shape | None:
    source = shapes.of(tensor.op.inputs[0])
    if known.rank != len(source):
        return None
    return tuple(most if size is None else size for size, most in zip(known, source, strict=True))


def _takes_rows(op: tf.Operation, shapes: Planned) -> bool:
    """A run of whole rows shares its tensor's buffer, and so keeps all of it alive."""
    row, taken = shapes.of(op.inputs[0])[1:], shapes.of(op.outputs[0])
    strides = tf.get_static_value(op.inputs[3]) if op.type == "StridedSlice" else [1]
    is_run = strides is not None and all(stride == 1 for stride in strides)
    return is_run and bool(row) and (taken[1:] == row or (taken == row and len(strides) == 1))


def _pad_or_slice(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    made, is_slice = len(op.inputs), op.type == "Slice"
    for dim in range(len(sizes.of(op.inputs[0]))):
        entry = 1, dim if is_slice else 2 * dim
        yield Placed(dim_at(op, dim, (0, made)), (entry,), whole=0 if is_slice else made)


def _sliced_shape(op: tf.Operation, rank: int, shapes: Exact) -> Dims:
    def size_of(whole: Dim, begin: Dim, size: Dim) -> Dim:
        if formulas.is_size(size):
            return size
        is_all = (begin, size) == (0, -1)
        return whole if is_all else shapes.symbols.apply(_or_the_rest, whole, begin, size)

    begins, sizes = (shapes.values(tensor, rank) for tensor in op.inputs[1:])
    return list(map(size_of, shapes.of(op.inputs[0]), begins, sizes))


def _or_the_rest(whole: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.less(size, 0), whole - begin, size)


def _slice_tile(tile: Tile) -> list[tf.Tensor]:
    """The input has been cut to the rows that are wanted, so the op takes all of them."""
    begin, sizes = tile.inputs[1:]
    tile.inputs[1:] = with_entry(begin, tile.dim, 0), with_entry(sizes, tile.dim, tile.rows[0].size)
    return [tile.run()]


def _slice_fits(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    size, bounds = shapes.of(op.inputs[0])[dim], [shapes.integers(t)[dim] for t in op.inputs[1:]]
    return formulas.tried_if_open(_slice_of, shapes, size, bounds)


def _slice_of(empty: tf.Tensor, begin: Any, size: Any) -> tf.Tensor:
    return tf.slice(empty, [0, begin], [-1, size])


_SLICING = t.LINEAR, t.FUSED_READERS, t.FOLLOWING_LAYOUT, t.SIZED_BY_VALUES
describe(
    "Slice",
    *_SLICING,
    labels=where_unchanged,
    windows=_pad_or_slice,
    tile=_slice_tile,
    check=_slice_fits,
    shaped_by=2,
    shape=_sliced_shape,
    bound=at_most_the_input,
    is_view=_takes_rows,
)


def _padded_shape(op: tf.Operation, rank: int, shapes: Exact) -> Dims:
    source, pads = shapes.of(op.inputs[0]), shapes.values(op.inputs[1], 2 * rank)
    if op.type == "MirrorPadGrad":
        pads = [shapes.symbols.product([-1, pad]) for pad in pads]
    return list(map(shapes.symbols.total, zip(source, pads[::2], pads[1::2], strict=True)))


def _pad_tile(tile: Tile) -> list[tf.Tensor]:
    tile.inputs[1] = with_entry(with_entry(tile.inputs[1], 2 * tile.dim, 0), 2 * tile.dim + 1, 1)
    return [tile.spread(tile.run())]


def _pad_fits(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    size, pads = shapes.of(op.inputs[0])[dim], shapes.integers(op.inputs[1])[2 * dim : 2 * dim + 2]
    return formulas.tried_if_open(_pad_of, shapes, size, pads)


def _pad_of(empty: tf.Tensor, front: Any, back: Any) -> tf.Tensor:
    return tf.pad(empty, [[0, 0], [front, back]])


def _mirrored(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    fine = frozenset([0 if op.type == "MirrorPad" else 2])
    for dim in range(len(sizes.of(op.inputs[0]))):
        yield Mirror(dim_at(op, dim, (0, 2)), ((1, 2 * dim),), fine)


def _pad(types: str, *having: t.Trait, **fields: Any) -> None:
    rules: dict[str, Any] = {"labels": where_unchanged, "shape": _padded_shape}
    describe(types, t.FOLLOWING_LAYOUT, t.SIZED_BY_VALUES, *having, **rules, **fields)


_WITH_A_VALUE = {"windows": _pad_or_slice, "tile": _pad_tile, "check": _pad_fits}
_pad("Pad", t.ALIKE_UNDER_XLA, t.LINEAR, t.FUSED_READERS, **_WITH_A_VALUE)
_pad("PadV2", t.ALIKE_UNDER_XLA, **_WITH_A_VALUE)
_pad("MirrorPad", t.ALIKE_UNDER_XLA, windows=_mirrored)
_pad(
    "MirrorPadGrad",
    windows=_mirrored,
    scratch=lambda op, shapes, _: Scratch(shapes.bytes(op.inputs[0])),
)


def _slots(op: tf.Operation, sizes: Probed) -> list[tuple[int | None, int | None, int | None]]:
    """Each index among a strided slice's bounds, with its dimensions in the whole and in the part.

    The bounds of a dimension that an ellipsis skips are None, and so is one that a side lacks. For
    a tensor of rank 3, `x[0, ..., None]` gives (0, 0, None), (None, 1, 0), (None, 2, 1) and
    (2, None, 2).
    """
    rank = len(sizes.of(op.outputs[0] if op.type.endswith("Grad") else op.inputs[0]))
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return []
    ellipsis, new, shrink = (
        op.get_attr(f"{n}_mask") for n in ("ellipsis", "new_axis", "shrink_axis")
    )
    slots: list[int | None] = []
    skipped = [None] * (rank - sum(not (new | ellipsis) >> at & 1 for at in range(len(strides))))
    for at in range(len(strides)):
        slots += skipped if ellipsis >> at & 1 else [at]
    slots += [] if ellipsis else skipped
    whole, part = itertools.count(), itertools.count()
    return [
        (
            at,
            None if at is not None and new >> at & 1 else next(whole),
            None if at is not None and (shrink & ~new) >> at & 1 else next(part),
        )
        for at in slots
    ]


def _strided_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    """A dimension that is taken with a bare colon or an ellipsis is left alone."""
    if not (slots := _slots(op, sizes)):
        return None
    strides, bare = tf.get_static_value(op.inputs[3]), op.get_attr("begin_mask")
    bare &= op.get_attr("end_mask") & ~op.get_attr("shrink_axis_mask")
    labels = [
        dim if at is None or (bare >> at & 1 and strides[at] == 1) else None for at, dim, _ in slots
    ]
    whole, part = (
        tuple(label for label, slot in zip(labels, slots, strict=True) if slot[side] is not None)
        for side in (1, 2)
    )
    if op.type.endswith("Grad"):
        return Labels([(), (), (), (), part], [whole])
    return Labels([whole], [part])


def _strided_windows(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    whole, strides = 5 if op.type.endswith("Grad") else 0, tf.get_static_value(op.inputs[3])
    labels = _strided_labels(op, sizes)
    rows = (*labels.inputs, *labels.outputs) if labels else ()
    is_alone = sum(row.count(None) for row in rows) == 2
    for slot, dim, own in _slots(op, sizes):
        if slot is not None and dim is not None and own is not None and strides[slot] > 0:
            entries = () if op.get_attr("begin_mask") >> slot & 1 else ((1, slot),)
            dims = dims_at(op, {whole: dim, 4: own})
            yield Placed(dims, entries, whole, int(strides[slot]), slot, is_alone)


class FilledRows(NamedTuple):
    """The rows that a strided slice's gradient fills. All its other entries are zero."""

    dim: int
    rows: range
    part: tf.Tensor
    is_dropped: bool
    """Whether the part lacks the dimension, as the gradient of `x[0]` does."""


def filled_rows(op: tf.Operation, whole: tf.TensorShape) -> FilledRows | None:
    """The run of a gradient whose slice took fixed, adjacent rows along just one dimension."""
    if op.type != "StridedSliceGrad" or not whole.rank or op.get_attr("new_axis_mask"):
        return None
    begin, end, strides = map(tf.get_static_value, op.inputs[1:4])
    if begin is None or end is None or strides is None or op.control_inputs or set(strides) != {1}:
        return None
    names = "begin", "end", "ellipsis", "shrink_axis"
    from_start, to_end, ellipsis, dropped = (op.get_attr(f"{name}_mask") for name in names)
    bare = (from_start & to_end & ~dropped) | ellipsis
    if len(slots := [at for at in range(len(begin)) if not bare >> at & 1]) != 1:
        return None
    (slot,) = slots
    dim = whole.rank - len(begin) + slot if ellipsis % (1 << slot) else slot
    if not (length := whole[dim]):
        return None
    if dropped >> slot & 1:
        first = int(begin[slot]) % length
        return FilledRows(dim, range(first, first + 1), op.inputs[4], is_dropped=True)
    bounds = (
        None if mask >> slot & 1 else n[slot] for mask, n in ((from_start, begin), (to_end, end))
    )
    rows = range(length)[slice(*bounds)]
    return FilledRows(dim, rows, op.inputs[4], is_dropped=False) if rows else None


def _strided_length(along: formulas.Along) -> Dim:
    window, op = along.window, along.tensor.op
    assert isinstance(window, Placed)
    begin = along.integers(1)[window.slot] if window.entries else 0
    is_open = op.get_attr("end_mask") >> window.slot & 1
    end = along.first if is_open else along.integers(2)[window.slot]
    return along.evaluate(_steps, along.first, begin, end, window.stride)


def _steps(length: Any, begin: Any, end: Any, stride: int) -> Any:
    return maximum(ceil_div(from_the_start(end, length) - from_the_start(begin, length), stride), 0)


def _strided_tile(tile: Tile) -> list[tf.Tensor]:
    inputs, window = tile.inputs, tile.placed
    size = tile.rows[4 if window.whole else 0].size
    inputs[1:3] = with_entry(inputs[1], window.slot, 0), with_entry(inputs[2], window.slot, size)
    if not window.whole:
        return [tile.run()]
    inputs[0], inputs[3] = (
        with_entry(inputs[0], tile.dim, size),
        with_entry(inputs[3], window.slot, 1),
    )
    pads = [[0, int(at == tile.dim)] for at in range(tile.op.outputs[0].shape.rank)]
    return [tile.spread(tf.pad(inputs[4] if window.is_alone else tile.run(), pads))]


_STRIDED: dict[str, Any] = {
    "labels": _strided_labels,
    "windows": _strided_windows,
    "tile": _strided_tile,
}
describe(
    "StridedSlice",
    *(*_SLICING, t.ALIKE_UNDER_XLA, t.PICKING_SIZES),
    **_STRIDED,
    length=_strided_length,
    bound=at_most_the_input,
    is_view=_takes_rows,
)
describe("StridedSliceGrad", **_STRIDED, shaped_by=0)
