"""Follows an axis through an op, in either direction."""

from collections.abc import Container
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.effects import is_orderable, through_identities
from ..._ops import record_of, traits
from ..._ops.common.labels import Labels
from ..._ops.common.readings import Size
from ..._ops.common.spans import MOST_ENTRIES
from ..._ops.common.windows import Indexed, Stencil, Window
from ..._target import Target
from .sizes import Sizes


class Axis(NamedTuple):
    """A reshape may have merged it with its neighbours: a dimension is outer x length x inner."""

    dim: int
    length: Size
    inner: Size


Place = tuple[Key, Axis]
"""A tensor, with the axis that a loop follows through it."""


def tensor_at(place: Place) -> tf.Tensor:
    (op, index), _ = place
    return op.outputs[index]


class Split(NamedTuple):
    """How one op runs on a chunk. None is an input that is read whole, or a result that adds up."""

    op: tf.Operation
    inputs: tuple[Axis | None, ...]
    outputs: tuple[Axis | None, ...]
    ones: tuple[tuple[int, int], ...] = ()
    """The dimensions that lack the axis only while their size is 1. Outputs count after inputs."""
    window: Window | None = None
    """Set if the op reads other rows than it writes."""
    is_placed: bool = False
    """Whether a chunk's result depends on where the chunk starts."""

    def places(self) -> dict[int, Place]:
        """The inputs and outputs that have the axis, by their position. Outputs count last."""
        tensors, axes = (*operands(self.op), *self.op.outputs), (*self.inputs, *self.outputs)
        return {at: (key(tensors[at]), axis) for at, axis in enumerate(axes) if axis}


def operands(op: tf.Operation) -> list[tf.Tensor]:
    return [through_identities(tensor) for tensor in op.inputs]


class Rules:
    def __init__(
        self,
        sizes: Sizes,
        target: Target,
        splits_draws: bool,
        barred: Container[tf.Operation] = (),
        has_windows: bool = False,
    ) -> None:
        """The `barred` ops are another plan's, and join no loop of this one."""
        self.sizes, self.target = sizes, target
        self._splits_draws, self._barred = splits_draws, barred
        self.has_rule, self.split = cache(self._has_rule), cache(self._split)
        self._has_windows, self.windows = has_windows, cache(self._windows)
        self.labels = cache(self._labels)

    def with_windows(self) -> "Rules":
        """The rules for tiles, under which an axis may change its length from op to op."""
        return Rules(self.sizes, self.target, self._splits_draws, self._barred, has_windows=True)

    def _labels(self, op: tf.Operation) -> Labels | None:
        """The record's labels, with a row for every input, if the sizes bear them out."""
        rule, sizes = record_of(op).labels, self.sizes
        is_whole = op.type in traits.DRAWS and not self._splits_draws
        labels = rule(op, sizes) if rule and not is_whole and sizes.are_sure(op) else None
        if labels is None:
            return None
        inputs = [*labels.inputs, *[()] * (len(op.inputs) - len(labels.inputs))]
        rows = [*zip((*inputs, *labels.outputs), (*op.inputs, *op.outputs), strict=True)]
        if any(len(row) != len(sizes.of(tensor)) for row, tensor in rows if row):
            return None
        dims = [pair for row, t in rows for pair in zip(row, sizes.of(t), strict=False)]
        full = {label: size for label, size in dims if size != sizes.one}
        fit = (label is None or size in (full.get(label), sizes.one) for label, size in dims)
        return replace(labels, inputs=inputs) if all(fit) else None

    def _windows(self, op: tf.Operation) -> list[Window]:
        rule, value = record_of(op).windows, self.sizes.value
        found = rule(op, self.sizes) if rule and self.sizes.are_sure(op) else ()
        return [w for w in found if all(value(op.inputs[at]) is not None for at, _ in w.entries)]

    def _has_rule(self, op: tf.Operation) -> bool:
        is_known = self.sizes.are_sure(op) if op.type in traits.RESHAPES else self.labels(op)
        return bool(is_known) and is_orderable(op) and op not in self._barred

    def _split(self, op: tf.Operation, at: int, axis: Axis, is_output: bool) -> Split | None:
        """Given the axis of one input or output."""
        if not self.has_rule(op) or axis.length[0] > MOST_ENTRIES:
            return None
        follow = self._through_reshape if op.type in traits.RESHAPES else self._through_labels
        split = follow(op, at, axis, is_output)
        if self._has_windows and (not split or self._may_be_padded(op, axis)):
            split = self._through_window(op, at + len(op.inputs) * is_output, axis) or split
        # At run time, one factor of a merged dimension is found by dividing by the others.
        places = split.places().values() if split else ()
        return split if all(any(self.factors(place)) for place in places) else None

    def _may_be_padded(self, op: tf.Operation, axis: Axis) -> bool:
        """Whether a pad or a slice that leaves the axis alone as planned may not at other sizes."""
        labels = self.labels(op)
        if not labels or not labels.guessed or axis.dim not in labels.guessed:
            return False
        return any(tf.get_static_value(numbers) is None for numbers in op.inputs[1:])

    def _through_reshape(
        self, op: tf.Operation, at: int, axis: Axis, is_output: bool
    ) -> Split | None:
        pair = (op.outputs[0], op.inputs[0]) if is_output else (op.inputs[0], op.outputs[0])
        other = (
            None if at else (self._rescaled if self._has_windows else self._reshaped)(axis, *pair)
        )
        if other is None:
            return None
        given, made = (other, axis) if is_output else (axis, other)
        axes = (given, *[None] * (len(op.inputs) - 1), made)
        fine = frozenset([0 if given.length > made.length else len(op.inputs)])
        dims = tuple(own and own.dim for own in axes)
        window = Stencil(dims, fine=fine, stride=None, is_exact=True)
        return Split(
            op, axes[:-1], axes[-1:], window=None if axis.length == other.length else window
        )

    def _through_window(self, op: tf.Operation, place: int, axis: Axis) -> Split | None:
        tensors = (*op.inputs, *op.outputs)
        window = next((w for w in self.windows(op) if w.dims[place] == axis.dim), None)
        may_merge = isinstance(window, Indexed) and window.may_merge
        if window is None or not (may_merge or self.factors((key(tensors[place]), axis)) == (1, 1)):
            return None
        axes = [
            None if dim is None else Axis(dim, self.sizes.of(tensor)[dim], self.sizes.one)
            for tensor, dim in zip(tensors, window.dims, strict=True)
        ]
        axes[place] = axis
        if not all(min(own.length) > 0 for own in axes if own):
            return None
        return Split(op, (*axes[: len(op.inputs)],), (*axes[len(op.inputs) :],), window=window)

    def _through_labels(
        self, op: tf.Operation, at: int, axis: Axis, is_output: bool
    ) -> Split | None:
        labels = self.labels(op)
        row = labels and (labels.outputs if is_output else labels.inputs)[at]
        if not labels or not row or (label := row[axis.dim]) is None or label in labels.mixed:
            return None
        if label in labels.plain and self.sizes.of(op.outputs[0])[axis.dim] != axis.length:
            return None
        tensors, rows = (*op.inputs, *op.outputs), (*labels.inputs, *labels.outputs)
        dims = {n: row.index(label) for n, row in enumerate(rows) if label in row}
        ones = {n: d for n, d in dims.items() if self.sizes.of(tensors[n])[d] == self.sizes.one}
        axes = tuple(
            axis._replace(dim=dims[n]) if n in dims and n not in ones else None
            for n in range(len(rows))
        )
        split = Split(op, axes[: len(op.inputs)], axes[len(op.inputs) :], tuple(ones.items()))
        split = split._replace(is_placed=label in labels.placed)
        return split if any(axes) and (all(split.outputs) or label in labels.summed) else None

    def _reshaped(self, axis: Axis, source: tf.Tensor, target: tf.Tensor) -> Axis | None:
        """The axis keeps its place among the flat entries. It must lie within one dimension."""
        product, dims = self.sizes.product, self.sizes.of(target)
        after = product([axis.inner, *self.sizes.of(source)[axis.dim + 1 :]])
        through = product([axis.length, after])
        for dim in reversed(range(len(dims))):
            if _divides(through, product(dims[dim:])):
                trailing = product(dims[dim + 1 :])
                if not _divides(trailing, after):
                    return None
                return Axis(dim, axis.length, _quotient(after, trailing))
        return None

    def _rescaled(self, axis: Axis, source: tf.Tensor, target: tf.Tensor) -> Axis | None:
        """The axis that has as many runs, with all that is left of its dimension as its length.

        So where an upsampling merges `(rows, 2)`, the axis has twice the rows after it.
        """
        product, one, own, dims = (
            self.sizes.product,
            self.sizes.one,
            *map(self.sizes.of, (source, target)),
        )
        if not _divides(axis.length, through := product(own[: axis.dim + 1])):
            return None
        runs = _quotient(through, axis.length)
        for dim in range(len(dims)):
            leading, through = product(dims[:dim]), product(dims[: dim + 1])
            if _divides(leading, runs) and _divides(runs, through) and through != runs:
                length = _quotient(through, runs)
                is_scaled = _divides(*sorted([length, axis.length]))
                return Axis(dim, length, one) if is_scaled else None
        return None

    def factors(self, place: Place) -> tuple[int | None, int | None]:
        """Outer and inner, each None if it is not fixed."""
        axis = place[1]
        size = self.sizes.of(tensor_at(place))[axis.dim]
        parts = zip(size, axis.length, axis.inner, strict=True)
        outer, inner = {s // max(n * i, 1) for s, n, i in parts}, set(axis.inner)
        return min(outer) if len(outer) == 1 else None, min(inner) if len(inner) == 1 else None


def _divides(part: Size, whole: Size) -> bool:
    return all(p and w and not w % p for p, w in zip(part, whole, strict=True))


def _quotient(whole: Size, part: Size) -> Size:
    return tuple(w // p for w, p in zip(whole, part, strict=True))
