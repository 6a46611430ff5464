"""Builds one loop over chunks, as a function of what enters it."""

from typing import Any, NamedTuple

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import traits
from ..._tensorflow import loops
from ..gates import Gate
from .axes import Axis, Rules, operands
from .body import Builder, takes_a_shape, times
from .guard import Guard
from .regions import Loop
from .sizing import is_written_in_place
from .whole_shapes import WholeShapes


class _Cut(NamedTuple):
    """Where a tensor's chunks lie, as `Guard` has it. Each is a number, or a scalar of int32."""

    per_row: Any
    least: Any


class ChunkLoop(Builder):
    def __init__(self, loop: Loop, rows: int, rules: Rules, shapes: WholeShapes) -> None:
        """Works out the whole shapes, in the current graph."""
        super().__init__(loop, rows, rules)
        guard, build = Guard(loop, rules, shapes), shapes.symbols.build
        self.holds, self._length = build(guard.holds), build(guard.length)
        made = [(s.op.outputs[0], s.outputs[0]) for s in loop.splits if takes_a_shape(s)]
        exits = [(split.op.outputs[at], split.outputs[at]) for split, at in loop.exits]
        self._in_place = [key(t) for t, _ in exits if is_written_in_place(t, rules)]
        sliced = [(tensor, axis) for tensor, axis in loop.entries if axis]
        self._dims = {key(t): [*map(build, guard.dims(t))] for t, _ in (*sliced, *made, *exits)}
        self._cuts = {
            (key(t), axis): _Cut(build(guard.per_row(t, axis)), build(guard.least(t, axis)))
            for t, axis in (*sliced, *made)
            if axis
        }
        merged = [place for place in sliced if not rules.is_plain(*place)]
        drawn = [(tensor, axis) for tensor, axis in made if tensor.op.type in traits.DRAWS]
        self._around = {
            (key(t), axis): [*map(build, guard.around(t, axis))]
            for t, axis in (*merged, *drawn, *exits)
            if axis
        }

    def _sizes(self) -> list[Any]:
        return [
            self._length,
            self._in_place,
            *([*t.items()] for t in (self._dims, self._cuts, self._around)),
        ]

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        loop, length, rows = self._loop, self._length, self._rows()
        trips = (length + rows - 1) // rows
        is_even = self._target.is_compiled or (isinstance(length, int) and not length % rows)
        self._static_rows = rows if is_even and isinstance(rows, int) else None
        exits = [(split, at, split.op.outputs[at]) for split, at in loop.exits]

        def iteration(index: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
            start = index * rows
            count = rows if is_even else tf.minimum(rows, length - start)
            values = self._body(start, count)
            following = [index + 1]
            for (split, at, tensor), result in zip(exits, results, strict=True):
                part = values[key(tensor), split.outputs[at]]
                if (axis := split.outputs[at]) and key(tensor) in self._in_place:
                    following.append(self._write(result, part, tensor, axis, start, count))
                    continue
                if axis:
                    following.append(
                        loops.set_item(index, result, self._rows_first(part, tensor, axis, count))
                    )
                    continue
                following.append(self._added(result, part, split, count, length))
            return following

        start, gate = self._first_turn()
        start += [
            self._empty_list(tensor, axis, trips, rows, gate)
            if (axis := split.outputs[at])
            else self._empty_sum(tensor, gate)
            for split, at, tensor in exits
        ]
        results = self._turns(iteration, start, trips)
        return [
            self._joined(result, tensor, axis)
            if (axis := split.outputs[at])
            else tf.cast(result, tensor.dtype)
            for (split, at, tensor), result in zip(exits, results, strict=True)
        ]

    def _empty_list(
        self, tensor: tf.Tensor, axis: Axis, trips: Any, rows: Any, gate: Gate
    ) -> tf.Tensor:
        """XLA allocates a list whole. With no gate, it would make every loop's lists at once."""
        if key(tensor) in self._in_place:
            return self._empty_whole(tensor, axis, gate)
        if not self._target.is_compiled:
            return loops.reserve_list(tf.TensorSpec([None] * 3, tensor.dtype), trips)
        before, after = self._around[key(tensor), axis]
        return loops.split_rows(gate.zeros([trips, rows, before, after], tensor.dtype))

    def _rows(self) -> Any:
        """XLA needs all chunks to have one size. Elsewhere that is only quicker."""
        length, most = self._length, self._most
        if isinstance(length, int):
            divisor = next(rows for rows in range(most, 0, -1) if not length % rows)
            return divisor if self._target.is_compiled or 4 * divisor >= 3 * most else most
        if not self._target.is_compiled:
            return most
        candidates = tf.range(1, most + 1)
        return tf.reduce_max(tf.where(tf.equal(length % candidates, 0), candidates, 1))

    def _chunk_dims(self, tensor: tf.Tensor, axis: Axis, count: Any) -> list[Any]:
        dims, (per_row, least) = list(self._dims[key(tensor)]), self._cuts[key(tensor), axis]
        size = times(per_row, count)
        dims[axis.dim] = size if isinstance(least, int) and not least else tf.maximum(size, least)
        return dims

    def _length_of(self, tensor: tf.Tensor, axis: Axis) -> Any:
        return self._length

    def _slice(self, tensor: tf.Tensor, axis: Axis, start: Any, count: Any) -> tf.Tensor:
        dims = self._chunk_dims(tensor, axis, count)
        if self._rules.is_plain(tensor, axis):
            begin = [0] * len(dims)
            begin[axis.dim] = times(self._cuts[key(tensor), axis].per_row, start)
            is_ranked = tensor.shape.rank is not None
            whole = tensor if is_ranked else tf.reshape(tensor, self._dims[key(tensor)])
            part = tf.slice(whole, begin, dims)
        else:
            before, after = self._around[key(tensor), axis]
            runs = tf.reshape(tensor, [before, self._length, after])
            part = tf.reshape(tf.slice(runs, [0, start, 0], [before, count, after]), dims)
        part.set_shape(self._static(tensor, axis))
        return part

    def _rows_first(self, part: tf.Tensor, tensor: tf.Tensor, axis: Axis, count: Any) -> tf.Tensor:
        before, after = self._around[key(tensor), axis]
        return tf.transpose(tf.reshape(part, [before, count, after]), [1, 0, 2])

    def _joined(self, parts: tf.Tensor, tensor: tf.Tensor, axis: Axis) -> tf.Tensor:
        if key(tensor) in self._in_place:
            return tf.reshape(parts, self._dims[key(tensor)])
        before, after = self._around[key(tensor), axis]
        rows = loops.join_items(parts, tensor.dtype, [-1, before, after])
        return tf.reshape(tf.transpose(rows, [1, 0, 2]), self._dims[key(tensor)])

    def _static(self, tensor: tf.Tensor, axis: Axis | None) -> tf.TensorShape:
        if not axis or tensor.shape.rank is None:
            return tensor.shape
        dims, rows = tensor.shape.as_list(), self._static_rows
        is_known = rows and dims[axis.dim] and isinstance(self._length, int)
        dims[axis.dim] = dims[axis.dim] // self._length * rows if is_known else None
        return tf.TensorShape(dims)

    def _body(self, start: Any, count: Any) -> dict[tuple[Key, Axis | None], tf.Tensor]:
        values = {
            (key(tensor), axis): self._slice(tensor, axis, start, count)
            if axis
            else self._whole(tensor)
            for tensor, axis in self._loop.entries
        }
        sums: dict[tuple[Key, Axis | None], tf.Tensor] = {}
        for split in self._loop.splits:
            op = split.op
            inputs = [
                values[key(t), axis] for t, axis in zip(operands(op), split.inputs, strict=True)
            ]
            with self._scope(op):
                outputs = self._emit(split, inputs, start, count)
            for tensor, axis, output in zip(op.outputs, split.outputs, outputs, strict=True):
                (values if axis else sums)[key(tensor), axis] = output
        return values | sums
