"""The three ways in which a loop gathers a whole result from its turns."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ..._analysis.buffers import key
from ..._ops.common.spans import is_open, is_same, times
from ..._target import Target
from ..._tensorflow import loops
from ..gates import Gate
from .axes import Place, Split
from .body import Turn
from .cover import Cover
from .guard import Extent, Extents


@dataclass(frozen=True)
class _Result:
    """One result of a loop. Each kind has `empty`, its first value, then `add` and `finish`.

    XLA would make every loop's empty result when the step starts, so those wait at a gate.
    """

    split: Split
    tensor: tf.Tensor
    extents: Extents
    target: Target

    @property
    def dims(self) -> list[Any]:
        return list(self.extents.dims[key(self.tensor)])

    @property
    def place(self) -> Place:
        return self.split.places()[len(self.split.inputs) + self.tensor.value_index]

    @property
    def extent(self) -> Extent:
        return self.extents.places[self.place]


class Summed(_Result):
    """A result without the axis. Half precision is added up in float32."""

    def empty(self, gate: Gate, first: Cover, turns: Any) -> tf.Tensor:
        """One zero, which the first term broadcasts, unless XLA needs the sum's own shape.

        Grappler would make whole zeros a constant, which holds its memory between steps too.
        """
        is_half = self.tensor.dtype in (tf.bfloat16, tf.float16)
        dtype = tf.float32 if is_half else self.tensor.dtype
        if self.target.is_compiled:
            return gate.zeros(self.dims, dtype)
        return tf.zeros([1] * len(self.dims), dtype)

    def add(self, total: tf.Tensor, turn: Turn, index: tf.Tensor) -> tf.Tensor:
        part, places = tf.cast(turn.sums[key(self.tensor)], total.dtype), self.split.places()
        if self.split.op.type == "Mean":
            rows, length = (
                turn.cover.frames[self.split][0].size,
                self.extents.places[places[0]].length,
            )
            part *= tf.cast(rows, part.dtype) / tf.cast(length, part.dtype)
        return tf.ensure_shape(total + part, total.shape)

    def finish(self, total: tf.Tensor) -> tf.Tensor:
        return tf.cast(total, self.tensor.dtype)


class Written(_Result):
    """Written in place, so that it exists once, and not also as a list and its transpose."""

    def empty(self, gate: Gate, first: Cover, turns: Any) -> tf.Tensor:
        return gate.zeros(self._layout()[0], self.tensor.dtype)

    def add(self, whole: tf.Tensor, turn: Turn, index: tf.Tensor) -> tf.Tensor:
        span, (dims, dim, step) = turn.cover.written[self.place], self._layout()
        dims[dim] = times(step, span.size)
        part, start = tf.reshape(turn.rows(self.place, span), dims), turn.here(span.start)
        is_compiled = self.target.is_compiled
        return loops.write_rows(whole, part, dim, times(step, start), dims[dim], is_compiled)

    def finish(self, whole: tf.Tensor) -> tf.Tensor:
        return tf.reshape(whole, self.dims)

    def _layout(self) -> tuple[list[Any], int, int]:
        """The result's shape inside the loop, the dimension written along, and a row's size there.

        A strided update works out the place of each entry, so it gets the fewest dimensions.
        """
        before, length, after = self.extent.before, self.extent.length, self.extent.after
        dim, is_compiled = self.place[1].dim, self.target.is_compiled
        if is_compiled and is_same(self.dims[dim], length):
            return self.dims, dim, 1
        if is_compiled or is_open(length) or is_open(after) or length * after >= 2**31:
            return [before, length, after], 1, 1
        if is_same(before, 1):
            return [length * after], 0, after
        return [before, length * after], 1, after


class Listed(_Result):
    """Joined from a list of chunks, each with its rows first. The chunks must not overlap."""

    def empty(self, gate: Gate, first: Cover, turns: Any) -> tf.Tensor:
        dtype, extent = self.tensor.dtype, self.extent
        if not self.target.is_compiled:
            return loops.reserve_list(tf.TensorSpec([None] * 3, dtype), turns)
        rows = first.written[self.place].size
        return loops.split_rows(gate.zeros([turns, rows, extent.before, extent.after], dtype))

    def add(self, items: tf.Tensor, turn: Turn, index: tf.Tensor) -> tf.Tensor:
        span, extent = turn.cover.written[self.place], self.extent
        part = tf.reshape(turn.rows(self.place, span), [extent.before, span.size, extent.after])
        return loops.set_item(index, items, tf.transpose(part, [1, 0, 2]))

    def finish(self, items: tf.Tensor) -> tf.Tensor:
        rows = loops.join_items(
            items, self.tensor.dtype, [-1, self.extent.before, self.extent.after]
        )
        return tf.reshape(tf.transpose(rows, [1, 0, 2]), self.dims)
