"""Formulas for sizes that several families share, and a way to keep an op's errors for sizes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from .readings import Dims, Exact
from .spans import maximum
from .symbols import Dim, Fact, Symbol
from .windows import Stencil, Window


class Along(NamedTuple):
    """An output of an op along one of its windows, whose length a record's `length` gives."""

    tensor: tf.Tensor
    window: Window
    dim: int
    given: Mapping[int, Dim]
    """The lengths of the inputs that have the axis, by their places."""
    shapes: Exact

    @property
    def first(self) -> Dim:
        return next(iter(self.given.values()))

    def integers(self, place: int) -> Dims:
        """The entries of one of the op's inputs."""
        return self.shapes.integers(self.tensor.op.inputs[place])

    def evaluate(self, formula: Callable[..., Any], *parts: Dim) -> Dim:
        return self.shapes.symbols.evaluate(formula, *parts)


def through_a_stencil(along: Along) -> Dim:
    op, window = along.tensor.op, along.window
    assert isinstance(window, Stencil) and window.stride
    pads = [along.integers(at)[index + side] for at, index in window.entries for side in (0, 1)]
    if len(op.inputs) + along.tensor.value_index in window.fine:
        return along.evaluate(_spread, along.first, window.stride, *pads)
    if window.before is None:
        is_same = window.stride == 1
        return along.first if is_same else along.evaluate(passes, along.first, 1, window.stride)
    if op.node_def.attr["padding"].s == b"EXPLICIT":
        pads = op.get_attr("explicit_paddings")[2 * along.dim : 2 * along.dim + 2]
    return along.evaluate(passes, along.first, window.extent, window.stride, *pads)


def total(*lengths: Any) -> Any:
    return sum(lengths[1:], lengths[0])


def passes(length: Any, extent: int, stride: int, *pads: Any) -> Any:
    """How many times a window of this extent fits, moving by the stride."""
    return maximum((total(length, *pads) - extent) // stride + 1, 0)


def _spread(length: Any, stride: int, *crops: Any) -> Any:
    return length * stride - sum(crops)


def is_size(dim: Dim) -> bool:
    """Whether it cannot be the wildcard -1, as an entry of an arbitrary tensor could."""
    if isinstance(dim, int):
        return dim >= 0
    return dim.formula is not operator.getitem or isinstance(dim.parts[0].parts[0], Symbol)


def tried(
    trial: Callable[..., tf.Tensor], shapes: Exact, sizes: Dims, arguments: Sequence[Any]
) -> Iterator[Fact]:
    """A fact that is true if an op accepts these sizes, and raises at run time if it does not.

    A tile of `tf.slice(x, [0, 5], [-1, 9])` is cut out by other means, so nothing would notice that
    `x` has only 10 columns. So `trial` runs the real op once, before the loop, on a tensor that has
    an empty first dimension and then these sizes. TensorFlow raises its own error, under XLA too.
    """
    yield shapes.symbols.apply(_on_nothing(trial, len(sizes)), *sizes, *arguments)


def tried_if_open(
    trial: Callable[..., tf.Tensor], shapes: Exact, size: Dim, arguments: Sequence[Any]
) -> Iterator[Fact]:
    """Calls `tried` for one size. TensorFlow has checked fixed sizes when the op was made."""
    if not all(isinstance(number, int) for number in (size, *arguments)):
        yield from tried(trial, shapes, [size], arguments)


@cache
def _on_nothing(trial: Callable[..., tf.Tensor], rank: int) -> Callable[..., tf.Tensor]:
    def formula(*numbers: Any) -> tf.Tensor:
        # Grappler drops an op whose result it knows to be empty, so the 0 is not a constant.
        known = next((number for number in numbers if tf.is_tensor(number)), numbers[0])
        empty = tf.zeros([tf.minimum(tf.abs(known), 0), *numbers[:rank]])
        return tf.reduce_sum(tf.shape(trial(empty, *numbers[rank:]))) >= 0

    return formula
