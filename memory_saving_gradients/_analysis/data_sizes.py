"""Sizes that depend on the data: a bound from above where the op has one, or else a fair guess."""

import math
from collections.abc import Callable

import tensorflow as tf

Shape = tuple[int, ...]
ShapeOf = Callable[[tf.Tensor], Shape]

# Each picks among the entries of its first input.
_PICKING = ("ListDiff", "NonMaxSuppression", "Unique")
# Each gives a part of its first input.
_PARTS = ("Slice", "StridedSlice", "TopKV2")


def bound(tensor: tf.Tensor, partial: tf.TensorShape, of: ShapeOf) -> Shape | None:
    op = tensor.op
    source = of(op.inputs[0]) if op.inputs else ()
    if op.type == "Where":
        return math.prod(source), len(source)
    if op.type.startswith(_PICKING) and partial.rank == 1:
        return source[:1] or None
    if op.type in _PARTS and partial.rank == len(source):
        return tuple(most if n is None else n for n, most in zip(partial, source, strict=True))
    return None


def likely(tensor: tf.Tensor, partial: tf.TensorShape, of: ShapeOf) -> Shape | None:
    """With the right number of entries in all, spread evenly."""
    op = tensor.op
    if op.type == "DynamicPartition":
        data, ids = map(of, op.inputs)
        return math.ceil(math.prod(ids) / len(op.outputs)), *data[len(ids) :]
    if op.type.endswith("DynamicStitch"):
        places, data = [*map(of, op.inputs[: len(op.inputs) // 2])], of(op.inputs[-1])
        return sum(map(math.prod, places)), *data[len(places[-1]) :]
    if op.type == "RaggedTensorToTensor" and len(op.inputs) == 4:
        values, splits = of(op.inputs[1]), of(op.inputs[3])
        if values and splits and partial.rank == len(values) + 1:
            rows = partial[0] or max(splits[0] - 1, 1)
            return rows, partial[1] or math.ceil(values[0] / rows), *values[1:]
    if "Segment" in op.type and partial.rank and (data := of(op.inputs[0])):
        rest = data[len(data) - partial.rank + 1 :]
        return math.prod(of(op.inputs[1])), *rest
    return None
