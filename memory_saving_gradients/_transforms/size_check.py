"""Warns, once, when a function is fed sizes that its budget was not planned for."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from .._analysis.shapes import Shape
from .._tensorflow import formulas
from .._tensorflow.host import on_host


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
    planned = ", ".join(f"{name} {list(assumed[name])}" for name in inputs)
    with formulas.unrecorded(), tf.name_scope("size_check"):
        sizes = [tf.size(tensor, tf.int64) for tensor in inputs.values()]
        _warn_once(
            lambda: tf.stack(sizes) > tf.constant(most, tf.int64),
            f"{asked} was planned for {planned}, and these inputs are larger, so the step may "
            "need more. Pass the largest shapes that you will feed as shape_hints.",
        )


def warn_when_unchunked(overflows: Sequence[tf.Tensor], asked: str) -> None:
    with formulas.unrecorded(), tf.name_scope("size_check"):
        _warn_once(
            lambda: tf.stack(overflows),
            f"{asked} was planned with chunks, for open sizes that are equal to each other. In "
            "these inputs they differ, so large tensors are computed whole and the step may need "
            "more. The results are right. Fix those sizes in the function's input signature.",
        )


def _warn_once(flags: Callable[[], tf.Tensor], message: str) -> None:
    """Makes the current function warn the first time that any flag is set."""
    said: list[bool] = []

    def say() -> np.bool_:
        if not said:
            said.append(True)
            warnings.warn(message, stacklevel=2)
        return np.True_

    with on_host():
        is_set = tf.reduce_any(flags())
        done = tf.cond(is_set, lambda: tf.numpy_function(say, [], tf.bool), lambda: True)
    done.graph.control_outputs.append(done.op)


def _only_batch(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank) and tensor.shape[1:].is_fully_defined()
