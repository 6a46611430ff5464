"""Warns, once, when a function is fed more than its byte budget was planned for."""

import math
import warnings
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from .._analysis.shapes import Shape
from .._tensorflow import formulas


def warn_when_outgrown(
    graph: tf.Graph, assumed: Mapping[str, Shape], room: float, asked: str
) -> None:
    """`room` is the limit over the plan's peak."""
    inputs = {name: graph.get_tensor_by_name(name) for name in assumed}
    inputs = {
        name: t for name, t in inputs.items() if t.op.type in ("Placeholder", "IteratorGetNext")
    }
    if not inputs:
        return
    # Memory grows with the batch, and at worst with the square of a length.
    most = [
        int(math.prod(assumed[name]) * max(room if _only_batch(t) else math.sqrt(room), 1))
        for name, t in inputs.items()
    ]
    said: list[bool] = []
    planned = ", ".join(f"{name} {list(assumed[name])}" for name in inputs)

    def say() -> np.bool_:
        if not said:
            said.append(True)
            warnings.warn(
                f"{asked} was planned for {planned}, and these inputs are larger, so the step may "
                "need more. Pass the largest shapes that you will feed as shape_hints.",
                stacklevel=2,
            )
        return np.True_

    with formulas.unrecorded(), tf.name_scope("size_check"):
        sizes = [tf.size(tensor, tf.int64) for tensor in inputs.values()]
        is_outgrown = tf.reduce_any(tf.stack(sizes) > tf.constant(most, tf.int64))
        done = tf.cond(is_outgrown, lambda: tf.numpy_function(say, [], tf.bool), lambda: True)
    graph.control_outputs.append(done.op)


def _only_batch(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[1:].is_fully_defined()
