"""Ops that sum or compare along axes, in all or as they go."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow import graphs
from .._tensorflow.host import HOST
from .common import traits as t
from .common.emitting import Chunk
from .common.images import is_channels_last
from .common.labels import Labels, from_left, static_axes, without
from .common.readings import Exact, Planned, Probed
from .common.record import LoopScratch, Scratch, describe
from .common.symbols import Dim


def _reduced_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    row = from_left(op.inputs[0], sizes)
    axes, is_kept = static_axes(op.inputs[1], len(row)), len(sizes.of(op.outputs[0])) == len(row)
    # A mean of integers is rounded, so those of its chunks do not add up to it.
    adds_up = op.type == "Sum" or (op.type == "Mean" and not op.outputs[0].dtype.is_integer)
    if axes is None:
        # The gradient of a broadcast finds its axes at run time. What it sums has size 1 after.
        return Labels([row], [row], frozenset(row if adds_up else ())) if is_kept else None
    result = tuple(None if at in axes else at for at in row) if is_kept else without(row, axes)
    return Labels([row], [result], frozenset(axes if adds_up else ()))


def _reduced_shape(op: tf.Operation, rank: int, shapes: Exact) -> Sequence[Dim | None]:
    """The result's shape, if the op keeps the dimensions that it reduces."""
    source, axes, symbols = shapes.of(op.inputs[0]), op.inputs[1], shapes.symbols
    if len(source) != rank:
        return [None] * rank
    if (static := static_axes(axes, rank)) is not None:
        return [1 if at in static else dim for at, dim in enumerate(source)]
    dims = symbols.entries(symbols.apply(_with_ones, axes, *source), rank) if rank else []
    lengths = [tensor.shape.num_elements() for tensor in axes.op.inputs]
    if axes.op.type == "BroadcastGradientArgs" and None not in lengths:
        # The gradient of a broadcast is summed back to the size that its operand had.
        operands = list(map(shapes.values, axes.op.inputs, lengths))
        operands = [[*[1] * (max(lengths) - len(shape)), *shape] for shape in operands]
        for at, pair in enumerate(zip(*operands, strict=True) if max(lengths) <= rank else ()):
            own = pair[axes.value_index]
            dims[at] = own if source[at] in (own, symbols.broadcast(pair)) else dims[at]
    return dims


def _with_ones(axes: tf.Tensor, *source: tf.Tensor) -> tf.Tensor:
    named = tf.reshape(tf.cast(axes, tf.int32), [-1, 1]) % len(source)
    return tf.where(tf.reduce_any(tf.equal(named, tf.range(len(source))), 0), 1, tf.stack(source))


def _transposed_first(op: tf.Operation, shapes: Planned, target: Target) -> Scratch:
    """The kernel copies its input if kept and reduced axes alternate more than twice."""
    axes, shape = tf.get_static_value(op.inputs[1]), shapes.of(op.inputs[0])
    reduced = {axis % len(shape) for axis in axes.reshape(-1)} if axes is not None and shape else ()
    runs = len(list(groupby(axis in reduced for axis, size in enumerate(shape) if size > 1)))
    size = shapes.bytes(op.inputs[0]) if runs > 3 else 0
    return Scratch(size, size)


def _reduction(types: str, *having: t.Trait, **fields: Any) -> None:
    rules: dict[str, Any] = {"labels": _reduced_labels, "shape": _reduced_shape}
    describe(types, t.ALIKE_UNDER_XLA, t.SIZED_BY_VALUES, *having, **rules, **fields)


_NUMERIC = t.FUSED_READERS, t.FOLLOWING_LAYOUT
_reduction("Sum", *_NUMERIC, t.LINEAR, t.MAYBE_VIEWS, t.DISTRIBUTIVE, scratch=_transposed_first)
_reduction("Mean", *_NUMERIC, t.LINEAR, t.MAYBE_VIEWS, scratch=_transposed_first)
_reduction("Max Min", *_NUMERIC, t.EXTREMES, scratch=_transposed_first)
_reduction("Prod", *_NUMERIC, scratch=_transposed_first)
_reduction("All Any ArgMax ArgMin")
describe("NthElement", t.EXTREMES)


def _by_channel(op: tf.Operation, sizes: Probed) -> Labels:
    row = from_left(op.inputs[0], sizes)
    channels = row[-1:] if is_channels_last(op) else (1,)
    return Labels([row], [channels], frozenset(row) - set(channels))


def _is_summed_narrow(op: tf.Operation, target: Target) -> bool:
    """Whether the kernel adds up in half precision, where a long sum can be off by a third."""
    return target.has_native_cpu_kernels and op.outputs[0].dtype.size < tf.float32.size


def _bias_chunk(chunk: Chunk) -> list[tf.Tensor]:
    op = chunk.op
    if not _is_summed_narrow(op, chunk.target):
        return chunk.run()
    wide, layout = tf.cast(chunk.inputs[0], tf.float32), op.get_attr("data_format").decode()
    total = tf.raw_ops.BiasAddGrad(out_backprop=wide, data_format=layout)
    return [tf.cast(total, op.outputs[0].dtype)]


def _bias_scratch(op: tf.Operation, shapes: Planned, target: Target, is_tiled: bool) -> LoopScratch:
    wide = tf.float32.size * shapes.elements(op.inputs[0])
    return LoopScratch(0, wide if _is_summed_narrow(op, target) else 0)


describe(
    "BiasAddGrad",
    *(t.WITH_LAYOUT, t.FUSED_READERS),
    labels=_by_channel,
    chunk=_bias_chunk,
    loop_scratch=_bias_scratch,
)


def _is_counting(op: tf.Operation) -> bool:
    """Whether it is a running sum of one integer, as in Keras's causal mask."""
    if op.type != "Cumsum" or op.get_attr("reverse") or not op.outputs[0].dtype.is_integer:
        return False
    return op.inputs[0].op.type in ("Fill", "OnesLike")


def _running_labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    row = from_left(op.inputs[0], sizes)
    if (axes := static_axes(op.inputs[1], len(row))) is None:
        return None
    plain = frozenset(row if op.type == "Cumsum" else ())
    if _is_counting(op):
        return Labels([row], [row], placed=frozenset(axes), plain=plain)
    return Labels([row], [row], mixed=frozenset(axes), plain=plain)


def _running_sum(chunk: Chunk) -> list[tf.Tensor]:
    (part,) = chunk.run()
    if _is_counting(chunk.op) and part.dtype == tf.int32 and chunk.target.is_gpu:
        # Of a mask's ops on int32, this one alone would run on the card.
        graphs.set_device(part.op, HOST)
    if chunk.is_placed:
        # The chunk's entries all have the value that the earlier chunks counted up in.
        part += chunk.inputs[0] * tf.cast(chunk.start, part.dtype)
    return [part]


describe("Cumsum", t.ALIKE_UNDER_XLA, labels=_running_labels, chunk=_running_sum)
describe("Cumprod", labels=_running_labels)
describe("ReverseV2", t.CROSSED_BY_CASTS, t.FOLLOWING_LAYOUT, labels=_running_labels)
