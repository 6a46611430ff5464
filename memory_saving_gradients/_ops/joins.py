"""Ops that join tensors along a dimension, or take one apart."""

from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from .._target import Target
from .common import formulas
from .common import traits as t
from .common.emitting import Tile
from .common.labels import Labels, from_left, static_axes
from .common.readings import Exact, Probed
from .common.record import describe
from .common.spans import where
from .common.symbols import Dim, Fact
from .common.windows import Placed, Window, dim_at


def _axes(op: tf.Operation, sizes: Probed) -> list[int] | None:
    return static_axes(op.inputs[0 if op.type == "Split" else -1], len(sizes.of(op.outputs[0])))


def split_source(op: tf.Operation, dim: int) -> tf.Tensor | None:
    """The tensor that the op splits along this dimension, if it does."""
    if op.type not in ("Split", "SplitV") or not (rank := op.outputs[0].shape.rank):
        return None
    source, axis = op.inputs[::-1] if op.type == "Split" else op.inputs[::2]
    return source if static_axes(axis, rank) == [dim] else None


def _labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    if (axes := _axes(op, sizes)) is None:
        return None
    row = tuple(None if at in axes else at for at in from_left(op.outputs[0], sizes))
    count = len(op.inputs) - 1 if op.type == "ConcatV2" else 1
    return Labels([(), row] if op.type == "Split" else [row] * count, [row] * len(op.outputs))


def _windows(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    count = len(op.inputs)
    if op.type == "ConcatV2":
        whole, parts = count, range(count - 1)
    else:
        whole, parts = int(op.type == "Split"), range(count, count + len(op.outputs))
    for dim in _axes(op, sizes) or ():
        yield Placed(dim_at(op, dim, (whole, *parts)), whole=whole)


def _split_tile(tile: Tile) -> list[tf.Tensor | None]:
    source, first = tile.inputs[tile.placed.whole], tile.rows[tile.placed.whole].start

    def part(start: Any, size: Any) -> tf.Tensor:
        is_axis = [at == tile.dim for at in range(source.shape.rank)]
        begin, sizes = (
            [start if it else 0 for it in is_axis],
            [size if it else -1 for it in is_axis],
        )
        return tf.slice(source, begin, sizes)

    return [
        part(offset + rows.start - first, rows.size) if (rows := tile.rows.get(at)) else None
        for at, offset in tile.offsets().items()
    ]


def _even_length(along: formulas.Along) -> Dim:
    count = len(along.tensor.op.outputs)
    return along.evaluate(formulas.passes, along.first, count, count)


def _given_length(along: formulas.Along) -> Dim:
    return along.evaluate(_piece, along.first, along.tensor.value_index, *along.integers(1))


def _piece(length: Any, at: int, *sizes: Any) -> Any:
    """One size may be -1, and takes what the others leave."""
    return where(sizes[at] < 0, length - formulas.total(*sizes) + sizes[at], sizes[at])


def _divides(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    size = shapes.of(op.inputs[1])[dim]
    return formulas.tried_if_open(_split_evenly, shapes, size, [len(op.outputs)])


def _split_evenly(empty: tf.Tensor, count: int) -> tf.Tensor:
    return tf.split(empty, count, 1)[0]


def _adds_up(op: tf.Operation, dim: int, shapes: Exact, target: Target) -> Iterable[Fact]:
    size = shapes.of(op.inputs[0])[dim]
    return formulas.tried_if_open(_split_into, shapes, size, shapes.integers(op.inputs[1]))


def _split_into(empty: tf.Tensor, *sizes: Any) -> tf.Tensor:
    return tf.split(empty, tf.stack(sizes), 1, len(sizes))[0]


def _join(types: str, *having: t.Trait, **fields: Any) -> None:
    rules: dict[str, Any] = {"labels": _labels, "windows": _windows}
    describe(types, t.ALIKE_UNDER_XLA, t.FOLLOWING_LAYOUT, *having, **rules, **fields)


_join(
    "ConcatV2",
    *(t.LINEAR, t.FUSED_READERS),
    tile=lambda tile: [tile.spread(tile.run())],
    length=lambda along: along.evaluate(formulas.total, *along.given.values()),
)
_join("Split", tile=_split_tile, length=_even_length, check=_divides)
_join("SplitV", t.SIZED_BY_VALUES, tile=_split_tile, length=_given_length, check=_adds_up)


def _one_more_dimension(op: tf.Operation, sizes: Probed) -> Labels:
    is_unpack = op.type == "Unpack"
    short = from_left(op.outputs[0] if is_unpack else op.inputs[0], sizes)
    axis = op.get_attr("axis") % (len(short) + 1)
    long = (*short[:axis], None, *short[axis:])
    if is_unpack:
        return Labels([long], [short] * len(op.outputs))
    return Labels([short] * (len(op.inputs) if op.type == "Pack" else 1), [long])


describe("Pack", t.ALIKE_UNDER_XLA, labels=_one_more_dimension)
describe("Unpack", t.ALIKE_UNDER_XLA, t.PICKING_SIZES, labels=_one_more_dimension)
describe("OneHot", labels=_one_more_dimension)
