"""One turn of a loop: each op runs on the rows that the cover gives it."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import record_of, traits
from ..._ops.common.emitting import Chunk, Rows, Tile, masked
from ..._ops.common.spans import Span, are_same, is_open, is_same, times
from ..._target import Target
from ..._tensorflow import graphs
from ..._tensorflow.copies import copy_op
from ..._tensorflow.host import on_host
from .axes import Axis, Place, Rules, Split, operands, tensor_at
from .cover import Cover
from .grouping import Loop
from .guard import Extents
from .sizing import held_back, is_awaited, makes_rows


class Turn:
    """Builds the body in the current graph."""

    def __init__(
        self,
        loop: Loop,
        rules: Rules,
        target: Target,
        extents: Extents,
        cover: Cover,
        index: tf.Tensor,
    ) -> None:
        self._loop, self._rules, self._target = loop, rules, target
        self._extents, self._index, self.cover = extents, index, cover
        self._picked: dict[Hashable, tf.Tensor] = {}
        self._previous: tf.Operation | None = None
        self._values: dict[tuple[Key, Axis | None], tf.Tensor] = {}
        self._spans: dict[Place, Span] = {}
        """The rows of each of the `_values` that has the axis."""
        self.sums: dict[Key, tf.Tensor] = {}
        """This turn's term of each result that adds up."""
        scopes = zip(*(split.op.name.split("/") for split in loop.splits), strict=False)
        self._shared_scopes = len(list(takewhile(lambda names: len(set(names)) == 1, scopes)))

    def run(self, turned: Mapping[Key, tf.Tensor], thin: Sequence[bool]) -> None:
        """`turned` has the matrix for each entry that is its transpose. `thin` is by split."""
        for tensor, axis in self._loop.entries:
            if not axis:
                self._values[key(tensor), None] = captured(turned.get(key(tensor), tensor))
            elif span := self.cover.shared.get(place := (key(tensor), axis)):
                self._values[place], self._spans[place] = self.rows(place, span), span
        held, latest = held_back(self._loop, self._target), list[tf.Tensor]()
        for split, is_thin in zip(self._loop.splits, thin, strict=True):
            op, frames, places = split.op, self.cover.frames[split], split.places()
            with self._scope(op):
                inputs = [
                    self.rows(places[at], frames[at])
                    if at in places
                    else self._values[key(tensor), None]
                    for at, tensor in enumerate(operands(op))
                ]
                if split.window and record_of(op).tile:
                    outputs = self._moved(split, inputs)
                else:
                    with tf.control_dependencies(latest if split in held else []):
                        outputs = self._computed(split, inputs, turned, is_thin)
            for at, (tensor, output) in enumerate(
                zip(op.outputs, outputs, strict=True), len(inputs)
            ):
                if at not in places:
                    self.sums[key(tensor)] = output
                elif at in frames:
                    self._values[places[at]], self._spans[places[at]] = output, frames[at]
            made = next(output for output in outputs if output is not None)
            if self._loop.has_windows:
                self._order(split, made.op)
            elif makes_rows(split):
                latest = [made]
        self._previous = None

    def here(self, numbers: Any) -> Any:
        """This turn's entry of a vector that has one for each turn. A scalar is given back."""
        if not is_open(numbers) and np.ptp(numbers) == 0:
            return int(np.min(numbers))
        if not len(numbers.shape):
            return numbers
        name = key(numbers) if is_open(numbers) else numbers.tobytes()
        if name not in self._picked:
            with on_host():
                self._picked[name] = tf.raw_ops.GatherV2(
                    params=numbers, indices=self._index, axis=0
                )
        return self._picked[name]

    def rows(self, place: Place, span: Span) -> tf.Tensor:
        """The rows in `span`, cut from what the turn has made of the tensor, or from the whole."""
        source, within = self._values.get(place, tensor_at(place)), self._spans.get(place)
        if within and are_same(span, within):
            return source
        extent, dim = self._extents.places[place], place[1].dim
        dims, offset = self._extents.chunk_dims(place, span), self._offset(span, within)
        length, target = within.size if within else extent.length, self._target_of(place)
        # A slice of the first dimension is a view. On a GPU, the reshapes would cost transposes.
        is_view = is_same(extent.before, 1) and not (target.is_gpu or target.is_compiled)
        if is_same(extent.outer, 1) and source.shape.rank is not None and not (is_view and dim):
            begin = [times(extent.inner, offset) if at == dim else 0 for at in range(len(dims))]
            part = self._after_previous(tf.slice(source, begin, dims))
        else:
            runs = [] if is_view else [extent.before]
            flat = tf.reshape(source, [*runs, length, extent.after])
            part = tf.slice(flat, [*[0] * len(runs), offset, 0], [*runs, span.size, extent.after])
            part = tf.reshape(self._after_previous(part), dims)
        part.set_shape(self._extents.chunk_shape(place, span))
        return part

    def _target_of(self, place: Place) -> Target:
        return self._target.on(tensor_at(place).op)

    def _offset(self, span: Span, within: Span | None) -> Any:
        if within is None:
            return self.here(span.start)
        if is_open(span.start) or is_open(within.start):
            return self.here(span.start) - self.here(within.start)
        return self.here(span.start - within.start)

    def _computed(
        self, split: Split, inputs: list[tf.Tensor], turned: Mapping[Key, tf.Tensor], is_thin: bool
    ) -> Sequence[tf.Tensor]:
        """Runs the op, or its record's emitter, on inputs that have been cut to its rows."""
        op, frames, places = split.op, self.cover.frames[split], split.places()
        last, owned, record = frames[max(frames)], self.cover.owned.get(split), record_of(op)
        whole = None
        if owned and not are_same(owned, last):
            whole = list(inputs) if any(split.outputs) else None
            # A filter's gradient reads the image round the rows that are its own.
            for at in [max(places)] if split.window else (at for at in places if at < len(inputs)):
                inputs[at] = self._only(owned, inputs[at], places[at], frames[at])
        if self._rules.sizes.keeps_dimensions(op):
            return [tf.reduce_sum(*inputs, keepdims=True)]

        def runs() -> tuple[Any, Any, Any]:
            extent = self._extents.places[places[len(inputs)]]
            return extent.before, extent.length, extent.after

        chunk = Chunk(
            op,
            inputs,
            self._target.on(op),
            dims=tuple(own and own.dim for own in (*split.inputs, *split.outputs)),
            start=self.here(last.start),
            size=last.size,
            static=self._static(split),
            shape=partial(self._result_dims, split),
            runs=runs,
            shaped_by=record.shaped_by,
            holds=self._extents.holds,
            is_placed=split.is_placed,
            turned=[key(tensor) in turned for tensor in operands(op)],
            is_thin=is_thin,
            each_turn=self._each_turn if self._loop.has_windows else None,
        )
        results = record.chunk(chunk)
        # Where some results add up and others do not, those need the rows of other turns too.
        joined = record.chunk(replace(chunk, inputs=whole)) if whole else results
        return [own[bool(axis)] for *own, axis in zip(results, joined, split.outputs, strict=True)]

    def _moved(self, split: Split, inputs: list[tf.Tensor]) -> Sequence[tf.Tensor | None]:
        """Runs the emitter of an op that moves rows along the axis, such as a slice or a gather."""
        frames, owned = self.cover.frames[split], self.cover.owned.get(split)
        emit = record_of(split.op).tile
        assert emit and split.window
        tile = Tile(
            split.op,
            inputs,
            split.window,
            rows={at: Rows(self.here(span.start), span.size) for at, span in frames.items()},
            lengths={at: self._extents.places[p].length for at, p in split.places().items()},
            numbers=self._extents.numbers[split],
            owned=(self.here(owned.start), self.here(owned.stop)) if owned else None,
            shape=partial(self._result_dims, split),
        )
        outputs = emit(tile)
        for output, shape in zip(outputs, self._static(split), strict=True):
            if output is not None:
                output.set_shape(shape)
        return outputs

    def _static(self, split: Split) -> list[tf.TensorShape]:
        """What is known of each output's shape in this turn."""
        frames, places = self.cover.frames[split], split.places()
        return [
            self._extents.chunk_shape(places[at], frames[at]) if at in frames else tensor.shape
            for at, tensor in enumerate(split.op.outputs, len(split.inputs))
        ]

    def _result_dims(self, split: Split) -> list[Any]:
        """The sizes that the op's first output has in this turn. It must have the axis."""
        frames = self.cover.frames[split]
        return self._extents.chunk_dims(split.places()[len(split.inputs)], frames[max(frames)])

    def _only(self, owned: Span, part: tf.Tensor, place: Place, span: Span) -> tf.Tensor:
        """`part`, with zeros in the rows that other turns own."""
        extent, dims = self._extents.places[place], self._extents.chunk_dims(place, span)
        with on_host():
            rows = tf.range(span.size) + self.here(span.start)
            is_own = (rows >= self.here(owned.start)) & (rows < self.here(owned.stop))
            if self._target.is_compiled:
                is_own = tf.broadcast_to(is_own[:, None], [extent.outer, span.size, extent.inner])
                is_own = tf.reshape(is_own, [-1])
            else:
                is_own = tf.tile(is_own, [extent.before])
        if self._target.is_compiled:
            return masked(part, is_own, place[1].dim, len(dims))
        flat = tf.reshape(part, shape := [extent.before * span.size, extent.after])
        if self._target_of(place).is_gpu:
            return tf.reshape(masked(flat, is_own, 0, 2), dims)
        # The older select copies whole rows, and on a CPU takes a fifth of the time.
        zeros = self._after_previous(tf.fill(shape, self._each_turn(tf.zeros([], part.dtype))))
        return tf.reshape(tf.raw_ops.Select(condition=is_own, x=flat, y=zeros), dims)

    def _each_turn(self, value: tf.Tensor) -> tf.Tensor:
        """A scalar, hidden from Grappler, which would make a tile of it a constant and hold it."""
        return tf.where(self._index < 0, tf.zeros_like(value), value)

    def _order(self, split: Split, made: tf.Operation) -> None:
        """Runs a tile's ops one by one. Left alone, a crop or a broadcast would be held long."""
        op, target = split.op, self._target.on(split.op)
        if op.type not in traits.VIEWS:
            self._after_previous(made.outputs[0])
            if is_awaited(split, target):
                self._previous = made
        if target.is_gpu and made.type in traits.WITH_LAYOUT:
            # Grappler would turn it to channels first, and hold tiles in both layouts.
            graphs.shield_from_grappler(made)

    def _after_previous(self, tensor: tf.Tensor) -> tf.Tensor:
        previous, op = self._previous, tensor.op
        if (
            previous
            and not self._target.is_compiled
            and all(t.op is not previous for t in op.inputs)
        ):
            graphs.add_control_input(op, previous)
        return tensor

    @contextlib.contextmanager
    def _scope(self, op: tf.Operation) -> Iterator[None]:
        """Leaves out the layer's name, since layers may share this body. The call has that name."""
        graph = tf.compat.v1.get_default_graph()
        scope = "/".join(op.name.split("/")[self._shared_scopes : -1]).lstrip("_-") or "chunk"
        with graph.device(op.device), graph.name_scope(scope):
            yield


def captured(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in the current graph. A short constant is copied, so shapes can follow from it."""
    graph = tf.compat.v1.get_default_graph()
    if is_short_constant(tensor):
        return copy_op(tensor.op, [], graph, "constant").outputs[0]
    return graph.capture(tensor)


def is_short_constant(tensor: tf.Tensor) -> bool:
    is_constant = tensor.op.type in traits.CONSTANTS
    return is_constant and tensor.shape.rank <= 1 and tensor.shape.num_elements() <= 16
