"""Keeps the errors that ops raise for sizes, where a chunk of the op would not raise them.

A tile of `tf.slice(x, [0, 5], [-1, 9])` is cut out by other means, so nothing would notice that `x`
has only 10 columns. The real op is therefore tried once, before the loop, on a tensor that has the
same sizes and no entries. TensorFlow then raises its own error, under XLA too.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import tensorflow as tf

from ..._tensorflow import control_flow
from .axes import Split
from .symbols import Fact
from .whole_shapes import WholeShapes


def size_checks(split: Split, shapes: WholeShapes) -> Iterator[Fact]:
    """A fact that is true if the op accepts its sizes, and raises at run time if it does not."""
    op = split.op
    if op.type == "MatrixBandPart":
        sizes = shapes.of(op.inputs[0])[-2:]
        widths = [shapes.integers(tensor)[0] for tensor in op.inputs[1:]]
        # XLA's own op takes any width.
        if not (all(map(_is_within, widths, sizes)) or control_flow.compiled_by_xla(op.graph)):
            yield shapes.symbols.apply(_tried(_band, 2), *sizes, *widths)
        return
    if op.type != "EnsureShape" and not (split.window and op.type in _TRIALS):
        return
    source, axis = split.places()[0]
    numbers = [shapes.of(source)[axis.dim], *_arguments(op, axis.dim, shapes)]
    # TensorFlow has checked fixed sizes when the op was made.
    if None not in numbers and not all(isinstance(number, int) for number in numbers):
        yield shapes.symbols.apply(_tried(_TRIALS[op.type], 1), *numbers)


def _is_within(width: Any, size: Any) -> bool:
    return isinstance(width, int) and width <= (size if isinstance(size, int) else 0)


def _arguments(op: tf.Operation, dim: int, shapes: WholeShapes) -> list[Any]:
    """What the op is told about one dimension."""
    if op.type == "EnsureShape":
        return [tf.TensorShape(op.get_attr("shape"))[dim]]
    if op.type == "Split":
        return [len(op.outputs)]
    if op.type == "Slice":
        return [shapes.integers(tensor)[dim] for tensor in op.inputs[1:]]
    numbers = list(shapes.integers(op.inputs[1]))
    return numbers if op.type == "SplitV" else numbers[2 * dim : 2 * dim + 2]


@cache
def _tried(trial: Callable[..., tf.Tensor], rank: int) -> Callable[..., tf.Tensor]:
    """A formula of `rank` sizes, and then the trial's own arguments."""

    def formula(*numbers: Any) -> tf.Tensor:
        # Grappler drops an op whose result it knows to be empty, so the 0 is not a constant.
        known = next((number for number in numbers if tf.is_tensor(number)), numbers[0])
        empty = tf.zeros([tf.minimum(tf.abs(known), 0), *numbers[:rank]])
        return tf.reduce_sum(tf.shape(trial(empty, *numbers[rank:]))) >= 0

    return formula


def _band(empty: tf.Tensor, lower: Any, upper: Any) -> tf.Tensor:
    return tf.linalg.band_part(empty, tf.cast(lower, tf.int64), tf.cast(upper, tf.int64))


def _pad(empty: tf.Tensor, front: Any, back: Any) -> tf.Tensor:
    return tf.pad(empty, [[0, 0], [front, back]])


_TRIALS: dict[str, Callable[..., tf.Tensor]] = {
    "EnsureShape": lambda empty, size: tf.ensure_shape(empty, [None, size]),
    "Pad": _pad,
    "PadV2": _pad,
    "Slice": lambda empty, begin, size: tf.slice(empty, [0, begin], [-1, size]),
    "Split": lambda empty, count: tf.split(empty, count, 1)[0],
    "SplitV": lambda empty, *sizes: tf.split(empty, tf.stack(sizes), 1, len(sizes))[0],
}
