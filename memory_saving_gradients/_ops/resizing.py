"""Ops that change an image's resolution by a whole factor: resizings and shuffles of pixels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .._target import Target
from .common import traits as t
from .common.emitting import Chunk
from .common.images import by_example, spatial_dims
from .common.labels import Labels, from_left
from .common.readings import Exact, Planned, Probed
from .common.record import Scratch, describe, record_of
from .common.symbols import Dim
from .common.windows import Stencil, Window, dim_at

# How many coarse rows to either side a row is mixed with. A cubic one also rescales near an edge.
_MARGINS = {"ResizeNearestNeighbor": 0, "ResizeBilinear": 1, "ResizeBicubic": 3}


def _resized(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    """The ratio is read from the planned sizes, and tested at run time."""
    margin, places = _MARGINS[op.type.removesuffix("Grad")], (*record_of(op).batched, 2)
    for dim in () if op.get_attr("align_corners") else (1, 2):
        given, made = (sizes.of(tensor)[dim][0] for tensor in (op.inputs[0], op.outputs[0]))
        stride, rest = divmod(max(given, made), max(min(given, made), 1))
        # The kernels scale an index by a float32, which for some ratios falls short of a row.
        if stride and not rest and float(np.float32(1 / stride)) * stride >= 1:
            yield Stencil(
                dim_at(op, dim, places),
                fine=frozenset(places[:1] if given > made else places[1:]),
                stride=stride,
                extent=(1 + 2 * margin) * stride,
                before=margin * stride,
                is_exact=True,
            )


def _to_the_tile(chunk: Chunk) -> list[tf.Tensor]:
    if chunk.dim:
        chunk.inputs[1] = tf.stack(chunk.shape()[1:3])
    return chunk.run()


def _in_float32(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    made = op.outputs[0]
    return Scratch(4 * shapes.elements(made) if made.dtype.size < 4 else 0)


def _rows_first(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """The kernel resamples the rows into a float32 tensor, and then that tensor's columns."""
    given, made = shapes.of(op.inputs[0]), shapes.of(op.outputs[0])
    return Scratch(4 * math.prod([*made[:2], *given[2:]]))


# The one kind is told a height and a width. The other is given an image of that size.
_TOLD: dict[str, Any] = {
    "labels": by_example,
    "windows": _resized,
    "batched": (0,),
    "chunk": _to_the_tile,
    "length": lambda along: along.integers(1)[along.dim - 1],
}
_SHOWN: dict[str, Any] = {
    "labels": by_example,
    "windows": _resized,
    "batched": (0, 1),
    "length": lambda along: along.given[1],
}
describe("ResizeBilinear ResizeNearestNeighbor", t.SIZED_BY_VALUES, t.LINEAR, **_TOLD)
describe("ResizeBicubic ResizeNearestNeighborGrad", t.SIZED_BY_VALUES, **_TOLD)
describe("ResizeBicubicGrad", **_SHOWN)
describe("ResizeBilinearGrad", **_SHOWN, scratch=_in_float32)
describe("ScaleAndTranslate ScaleAndTranslateGrad", scratch=_rows_first)


def _shuffled(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    block, fine = op.get_attr("block_size"), frozenset([int(op.type == "DepthToSpace")])
    for dim in spatial_dims(op, sizes):
        yield Stencil(dim_at(op, dim, (0, 1)), fine=fine, stride=block, extent=block)


describe(
    "DepthToSpace SpaceToDepth",
    *(t.WITH_LAYOUT, t.CROSSED_BY_CASTS),
    labels=by_example,
    windows=_shuffled,
    batched=(0,),
)


def _block_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    if (count := op.inputs[1].shape.num_elements()) is None:
        return None
    row = (*[None] * (count + 1), *from_left(op.inputs[0], sizes)[count + 1 :])
    return Labels([row], [row])


def _block_windows(op: tf.Operation, sizes: Probed) -> Iterator[Window]:
    blocks, fine = tf.get_static_value(op.inputs[1]), 0 if op.type.startswith("Space") else 3
    for at, block in enumerate([] if blocks is None else blocks.tolist()):
        yield Stencil(dim_at(op, at + 1, (0, 3)), ((2, 2 * at),), frozenset([fine]), block, block)


def _block_batch(op: tf.Operation, rank: int, shapes: Exact) -> Sequence[Dim | None]:
    symbols, batch = shapes.symbols, shapes.of(op.inputs[0])[0]
    blocks = symbols.product(shapes.integers(op.inputs[1]))
    is_split = op.type.startswith("Space")
    made = symbols.product([batch, blocks]) if is_split else symbols.quotient(batch, blocks)
    return [made, *[None] * (rank - 1)]


describe(
    "BatchToSpaceND SpaceToBatchND",
    *(t.BLOCKS, t.CROSSED_BY_CASTS, t.SIZED_BY_VALUES),
    labels=_block_labels,
    windows=_block_windows,
    shape=_block_batch,
)
