"""Builds one loop over tiles: chunks whose ops read other rows than they write."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import record_of, traits
from ..._ops.common.emitting import Rows, Tile, masked
from ..._ops.common.spans import Span, are_same, ceil_div, is_open, is_same, where
from ..._tensorflow import graphs
from ..._tensorflow.host import on_host
from .axes import Axis, Rules, Split, operands
from .body import Builder, times
from .regions import Loop
from .tiling import Extents, Place, cover, places_of, tensor_at
from .whole_shapes import WholeShapes

Values = dict[tuple[Key, Axis | None], tf.Tensor]


class TileLoop(Builder):
    def __init__(self, loop: Loop, rows: int, rules: Rules, shapes: WholeShapes) -> None:
        """Works out the whole shapes, in the current graph."""
        super().__init__(loop, rows, rules)
        extents, build = Extents(loop, rules, shapes), shapes.symbols.build
        self.holds = build(extents.holds)
        self._dims = {tensor: [*map(build, dims)] for tensor, dims in extents.dims.items()}
        self._outer = {place: build(outer) for place, outer in extents.outer.items()}
        self._lengths = {place: build(length) for place, length in extents.lengths.items()}
        self._around = {place: [*map(build, extents.around(place))] for place in extents.outer}
        self._numbers = {split: [*map(build, own)] for split, own in extents.numbers.items()}
        self._made: dict[Place, Span] = {}
        self._previous: tf.Operation | None = None

    def _sizes(self) -> list[Any]:
        tables = self._dims, self._outer, self._lengths, self._around, self._numbers
        return [[*table.items()] for table in tables]

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        loop = self._loop
        length = next(n for (_, axis), n in self._lengths.items() if axis.length[0] == loop.length)
        with on_host():
            tiles = where(self.holds, ceil_div(length, self._most), 1)
            self._cover = cover(loop, self._lengths, self._numbers, tiles, self.holds)
        for split, frames in self._cover.frames.items():
            made = ((at, p) for at, p in places_of(split).items() if at >= len(split.inputs))
            self._made |= {place: frames[at] for at, place in made if at in frames}
        exits = [(split, split.op.outputs[at], split.outputs[at]) for split, at in loop.exits]

        def iteration(index: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
            self._index, self._picked = index, dict[Hashable, tf.Tensor]()
            values, following = self._body(), [index + 1]
            self._previous = None
            for (split, tensor, axis), result in zip(exits, results, strict=True):
                part = values[key(tensor), axis]
                if axis:
                    following.append(self._written(result, part, (key(tensor), axis)))
                    continue
                size, whole = self._cover.frames[split], places_of(split)
                at = max(whole)
                following.append(
                    self._added(result, part, split, size[at].size, self._lengths[whole[at]])
                )
            return following

        start, gate = self._first_turn()
        start += [
            self._empty_whole(tensor, axis, gate) if axis else self._empty_sum(tensor, gate)
            for _, tensor, axis in exits
        ]
        results = self._turns(iteration, start, tiles)
        return [
            tf.reshape(result, self._dims[key(tensor)]) if axis else tf.cast(result, tensor.dtype)
            for (_, tensor, axis), result in zip(exits, results, strict=True)
        ]

    def _here(self, vector: Any) -> Any:
        """This tile's entry."""
        if not is_open(vector) and np.ptp(vector) == 0:
            return int(np.min(vector))
        name = key(vector) if is_open(vector) else vector.tobytes()
        if name not in self._picked:
            with on_host():
                self._picked[name] = tf.raw_ops.GatherV2(params=vector, indices=self._index, axis=0)
        return self._picked[name]

    def _offset(self, span: Span, within: Span | None) -> Any:
        if within is None:
            return self._here(span.start)
        if is_open(span.start) or is_open(within.start):
            return self._here(span.start) - self._here(within.start)
        return self._here(span.start - within.start)

    def _body(self) -> Values:
        entries = self._loop.entries
        values: Values = {(key(t), None): self._whole(t) for t, axis in entries if not axis}
        sums: Values = {}
        for split in self._loop.splits:
            op, frames, places = split.op, self._cover.frames[split], places_of(split)
            with self._scope(op):
                inputs = [
                    self._crop(values.get(p, tensor), p, frames[at], self._made.get(p))
                    if (p := places.get(at))
                    else values[key(tensor), None]
                    for at, tensor in enumerate(operands(op))
                ]
                outputs = self._tile(split, inputs)
            for tensor, axis, output in zip(op.outputs, split.outputs, outputs, strict=True):
                (values if axis else sums)[key(tensor), axis] = output
            made = next(output for output in outputs if output is not None).op
            is_gpu = self._target.on(op).is_gpu
            if op.type not in traits.VIEWS:
                self._in_turn(made)
                # A CPU's cores work on a convolution's two gradients side by side.
                is_awaited = is_gpu or (any(split.outputs) and op.type not in traits.PRODUCTS)
                self._previous = made if is_awaited else self._previous
            if is_gpu and made.type in traits.WITH_LAYOUT:
                # Grappler would turn it to channels first, and hold tiles in both layouts.
                graphs.shield_from_grappler(made)
        return values | sums

    def _in_turn(self, op: tf.Operation) -> None:
        """TensorFlow runs an op as soon as it can, and would hold a crop or a broadcast long."""
        previous = self._previous
        if (
            previous
            and not self._target.is_compiled
            and all(previous is not t.op for t in op.inputs)
        ):
            graphs.add_control_input(op, previous)

    def _each_turn(self, value: tf.Tensor) -> tf.Tensor:
        """The same scalar. Grappler would make a tile of a known one a constant, and hold it."""
        return tf.where(self._index < 0, tf.zeros_like(value), value)

    def _tile(self, split: Split, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        op, frames, places = split.op, self._cover.frames[split], places_of(split)
        last, owned = frames[max(frames)], self._cover.owned.get(split)
        if split.window and (emit := record_of(op).tile):
            tile = Tile(
                op,
                inputs,
                split.window,
                rows={at: Rows(self._here(s.start), s.size) for at, s in frames.items()},
                lengths={at: self._lengths[place] for at, place in places.items()},
                numbers=self._numbers[split],
                owned=(self._here(owned.start), self._here(owned.stop)) if owned else None,
                shape=partial(self._result_dims, split, last.size),
            )
            return list(map(self._shaped, emit(tile), op.outputs, split.outputs))
        if owned and not are_same(owned, last):
            # A filter's gradient reads the image round the rows that are its own.
            for at in [max(places)] if split.window else places:
                inputs[at] = self._only(owned, inputs[at], places[at], frames[at])
        return self._emit(split, inputs, self._here(last.start), last.size)

    def _shaped(self, part: tf.Tensor | None, tensor: tf.Tensor, axis: Axis | None) -> Any:
        if part is not None:
            part.set_shape(self._static(tensor, axis))
        return part

    def _only(self, owned: Span, part: tf.Tensor, place: Place, span: Span) -> tf.Tensor:
        """With zeros in the rows that other tiles own."""
        before, after = self._around[place]
        with on_host():
            rows = tf.range(span.size) + self._here(span.start)
            is_own = (rows >= self._here(owned.start)) & (rows < self._here(owned.stop))
            is_own = tf.tile(is_own, [self._outer[place] if self._target.is_compiled else before])
        if self._target.is_compiled:
            return masked(part, is_own, place[1].dim, len(self._dims[place[0]]))
        flat = tf.reshape(part, dims := [before * span.size, after])
        if self._target.on(tensor_at(place).op).is_gpu:
            own = masked(flat, is_own, 0, 2)
        else:
            # The older select copies whole rows, and on a CPU takes a fifth of the time.
            zeros = tf.fill(dims, self._each_turn(tf.zeros([], part.dtype)))
            self._in_turn(zeros.op)
            own = tf.raw_ops.Select(condition=is_own, x=flat, y=zeros)
        return tf.reshape(own, self._chunk_dims(tensor_at(place), place[1], span.size))

    def _crop(self, source: tf.Tensor, place: Place, span: Span, within: Span | None) -> tf.Tensor:
        if within and are_same(span, within):
            return source
        tensor, axis, (before, after) = tensor_at(place), place[1], self._around[place]
        dims, offset = self._chunk_dims(tensor, axis, span.size), self._offset(span, within)
        length = within.size if within else self._lengths[place]
        # A slice of the first dimension is a view. On a GPU, the reshapes would cost transposes.
        is_view = is_same(before, 1) and not (
            self._target.on(tensor.op).is_gpu or self._target.is_compiled
        )
        if is_view:
            part = tf.slice(tf.reshape(source, [length, after]), [offset, 0], [span.size, after])
        elif is_same(self._outer[place], 1) and source.shape.rank is not None:
            part = tf.slice(
                source, [offset if at == axis.dim else 0 for at in range(len(dims))], dims
            )
        else:
            runs = tf.reshape(source, [before, length, after])
            part = tf.slice(runs, [0, offset, 0], [before, span.size, after])
        self._in_turn(part.op)
        part = part if part.shape.rank == len(dims) > 3 else tf.reshape(part, dims)
        part.set_shape(self._with_rows(tensor, axis, span))
        return part

    def _written(self, result: tf.Tensor, part: tf.Tensor, place: Place) -> tf.Tensor:
        span = self._cover.written[place]
        part = self._crop(part, place, span, self._made[place])
        return self._write(
            result, part, tensor_at(place), place[1], self._here(span.start), span.size
        )

    def _chunk_dims(self, tensor: tf.Tensor, axis: Axis, count: Any) -> list[Any]:
        dims = list(self._dims[key(tensor)])
        dims[axis.dim] = times(self._outer[key(tensor), axis], count)
        return dims

    def _length_of(self, tensor: tf.Tensor, axis: Axis) -> Any:
        return self._lengths[key(tensor), axis]

    def _static(self, tensor: tf.Tensor, axis: Axis | None) -> tf.TensorShape:
        return (
            self._with_rows(tensor, axis, self._made[key(tensor), axis]) if axis else tensor.shape
        )

    def _with_rows(self, tensor: tf.Tensor, axis: Axis, span: Span) -> tf.TensorShape:
        if tensor.shape.rank is None:
            return tensor.shape
        dims, parts = tensor.shape.as_list(), (self._outer[key(tensor), axis], span.size)
        dims[axis.dim] = None if any(map(is_open, parts)) else parts[0] * parts[1]
        return tf.TensorShape(dims)
