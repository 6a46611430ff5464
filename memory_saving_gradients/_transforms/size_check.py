"""Warns, once, when a function meets sizes that its limit was not planned for."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from .._analysis.guesses import Guesses
from .._analysis.shapes import ASSUMED_LENGTH, Shape, Shapes
from .._analysis.step import inputs_first
from .._analysis.trips import most_trips
from .._ops import traits
from .._tensorflow import formulas
from .._tensorflow.host import on_host


def warn_when_outgrown(graph: tf.Graph, shapes: Shapes, room: float, asked: str) -> None:
    """`room` is the limit over the plan's peak."""
    inputs = [graph.get_tensor_by_name(name) for name in shapes.assumed]
    inputs = [t for t in inputs if t.op.type in ("Placeholder", "IteratorGetNext")]
    planned = ", ".join(f"{tensor.name} {list(shapes.of(tensor))}" for tensor in inputs)
    with formulas.unrecorded(), tf.name_scope("size_check"):
        _warn_once(
            [_growth(tensor, shapes.of(tensor), 2) for tensor in inputs],
            max(room, 1),
            f"{asked} was planned for {planned}, and these inputs are larger, so the step may "
            "need more. Pass the largest shapes that you will feed as shape_hints.",
        )


def is_watched(op: tf.Operation, shapes: Shapes) -> bool:
    """Whether the guess at an op's iterations is checked. One about a loop inside it is not."""
    return op.type in traits.LOOPS and most_trips(op, shapes) is None


def warn_when_guessed_low(guesses: Guesses, shapes: Shapes, room: float, asked: str) -> None:
    loops = [op for op in guesses.loops if is_watched(op, shapes)]
    with formulas.unrecorded(), tf.name_scope("size_check"):
        if tensors := guesses.tensors:
            _warn_once(
                [_growth(tensor, shapes.of(tensor), 1) for tensor in tensors],
                max(room, 1),
                f"{asked} was planned with a guess at sizes that depend on the data, such as "
                f"{list(shapes.of(tensors[0]))} for {tensors[0].name}. They are larger, so the "
                "step may need more. Pass their largest shapes, by name, as shape_hints.",
            )
        if loops:
            _warn_once(
                [partial(tf.cast, op.outputs[0], tf.float32) for op in loops],
                ASSUMED_LENGTH * max(room, 1),
                f"{asked} was planned for loops of {ASSUMED_LENGTH} iterations, such as "
                f"{loops[0].name}. One took more, so the step may need more. Give it "
                "maximum_iterations.",
            )


def warn_when_unchunked(overflows: Sequence[tf.Tensor], asked: str) -> None:
    with formulas.unrecorded(), tf.name_scope("size_check"):
        _warn_once(
            [lambda: tf.cast(tf.reduce_any(overflows), tf.float32)],
            0,
            f"{asked} was planned with chunks, for open sizes that are equal to each other. In "
            "these inputs they differ, so large tensors are computed whole and the step may need "
            "more. The results are right. Fix those sizes in the function's input signature.",
        )


def is_any_set(flags: Sequence[tf.Tensor], planned: Shapes, inputs: dict[str, Shape]) -> bool:
    """Whether a flag that follows from sizes is true for these inputs. The step is not run."""
    ops = inputs_first([flag.op for flag in flags], lambda tensor: True)
    shapes = planned.of_other(ops, planned.assumed | inputs)
    return any(map(shapes.value, flags))


def _growth(tensor: tf.Tensor, planned: Shape, power: int) -> Callable[[], tf.Tensor]:
    """The factor by which memory may have grown: with the first axis, and each other to `power`.

    An axis that is shorter makes up for nothing, since some tensors lack it.
    """
    if tensor.shape.rank != len(planned):
        size = tf.size(tensor, tf.int64)
        return lambda: tf.cast(size, tf.float32) / max(np.prod(planned, dtype=np.float32), 1)
    shape, least = tf.shape(tensor), np.maximum(planned, 1).astype(np.float32)
    powers = [power if axis else 1 for axis in range(len(planned))]
    return lambda: tf.reduce_prod(tf.maximum(tf.cast(shape, tf.float32) / least, 1) ** powers)


def _warn_once(figures: Sequence[Callable[[], tf.Tensor]], most: float, message: str) -> None:
    """Makes the current function warn the first time that any figure is over `most`."""
    said: list[bool] = []

    def say() -> np.bool_:
        if not said:
            said.append(True)
            warnings.warn(message, stacklevel=2)
        return np.True_

    if figures:
        with on_host():
            is_over = tf.reduce_max([figure() for figure in figures]) > most
            done = tf.cond(is_over, lambda: tf.numpy_function(say, [], tf.bool), lambda: True)
        done.graph.control_outputs.append(done.op)
