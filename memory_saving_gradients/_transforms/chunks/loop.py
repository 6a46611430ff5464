"""Builds one loop, as a function of what enters it. A chunk is a tile whose ops have no windows."""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from ..._analysis.buffers import key
from ..._ops import traits
from ..._ops.common.spans import Span, ceil_div, is_open, minimum, where
from ..._tensorflow import graphs, loops
from ..._tensorflow.host import on_host
from ..additions import keep_in_pairs
from ..gates import Gate
from .axes import Axis, Rules, Split, operands
from .body import Turn, captured, is_short_constant
from .compiling import target_of
from .cover import Cover, chunk_cover, tile_cover
from .grouping import Loop, untransposed
from .guard import Guard
from .results import Listed, Summed, Written
from .sizing import is_written_in_place
from .whole_shapes import WholeShapes

# A CPU packs a transposed right operand slowly, and anew for each chunk. With a matrix this many
# times the result, swapping the operands and transposing the result was up to 3x quicker.
_THIN = 4

# How many turns a loop takes, and the cover of the turn with a given number.
_Turns = tuple[Any, Callable[[Any], Cover]]


class Builder:
    def __init__(self, loop: Loop, rows: int, rules: Rules, shapes: WholeShapes) -> None:
        """Works out the whole shapes, in the current graph. No turn has more than `rows` rows."""
        self._loop, self._rules, self._most = loop, rules, rows
        self.target = target_of(loop, rules)
        self.extents = Guard(loop, rules, shapes).build()
        self._turned = {
            key(tensor): source
            for tensor, _ in loop.entries
            if (source := untransposed(loop, tensor)) is not None
        }
        self._thin = list(map(self._is_thin, loop.splits))
        self._overlaps = loop.has_windows
        # XLA needs all turns to have one size, so where no fair size divides the axis they overlap.
        is_fixed = self.target.is_compiled and not is_open(self.extents.length)
        if is_fixed and not loop.has_windows and self._divisor() < rows // 4:
            # The copies that hide a shared row from a sum may double a turn's memory.
            self._overlaps, self._most = True, rows // 2
        self._results = [self._result(split, at) for split, at in loop.exits]

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        turns, cover_of = self._tiles() if self._overlaps else self._chunks()

        def iteration(index: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
            turn = Turn(self._loop, self._rules, self.target, self.extents, cover_of(index), index)
            turn.run(self._turned, self._thin)
            pairs = zip(self._results, values, strict=True)
            after = [index + 1, *(result.add(value, turn, index) for result, value in pairs)]
            keep_in_pairs(tf.compat.v1.get_default_graph(), self.target)
            return after

        (number, gate), is_compiled = self._first_turn(), self.target.is_compiled
        first = cover_of(0)
        start = [number, *(result.empty(gate, first, turns) for result in self._results)]
        _, *values = loops.loop(
            lambda index, *_: index < turns,
            iteration,
            start,
            [tf.TensorShape(t.shape if is_compiled else [None] * t.shape.rank) for t in start],
            # XLA needs the bound. Elsewhere it would put the loop's condition on the card.
            turns if is_compiled else None,
        )
        return [result.finish(value) for result, value in zip(self._results, values, strict=True)]

    def form(self) -> tuple[Hashable, list[tf.Tensor]]:
        """All that `run` depends on, with each op as a number. And every tensor that it may read.

        Two loops of one form compute the same of those tensors.
        """
        loop, numbers, given = self._loop, dict[tf.Operation, int](), list[tf.Tensor]()

        def plain(part: Any) -> Any:
            if isinstance(part, tf.Operation):
                return "op", numbers.setdefault(part, len(numbers))
            if isinstance(part, tf.Tensor):
                given.append(part)
                shape = None if part.shape.rank is None else tuple(part.shape)
                return plain(key(part)), part.dtype, shape
            if isinstance(part, dict):
                return plain([*part.items()])
            return tuple(map(plain, part)) if isinstance(part, list | tuple) else part

        def described(split: Split) -> list[Any]:
            op, is_kept = split.op, self._rules.sizes.keeps_dimensions(split.op)
            return [split, operands(op), op.outputs, graphs.signature(op), is_kept]

        def entry(tensor: tf.Tensor, axis: Axis | None) -> list[Any]:
            source = self._turned.get(key(tensor), tensor)
            value = is_short_constant(source) and graphs.signature(source.op)
            return [tensor, axis, source, value, source.op.type in traits.SOURCES]

        ops, entries = [*map(described, loop.splits)], [entry(*place) for place in loop.entries]
        choices = self.target, self._most, self._overlaps, self._thin, [*map(type, self._results)]
        return plain([ops, entries, loop.exits, self.extents, choices]), given

    def _result(self, split: Split, at: int) -> Summed | Written | Listed:
        tensor = split.op.outputs[at]
        is_written = self._overlaps or is_written_in_place(tensor, self._rules)
        kind = Summed if not split.outputs[at] else Written if is_written else Listed
        return kind(split, tensor, self.extents, self.target)

    def _tiles(self) -> _Turns:
        """Turns of one size, which may overlap. Their rows are worked out before the first."""
        extents = self.extents
        with on_host():
            turns = where(extents.holds, ceil_div(extents.length, self._most), 1)
            cover = tile_cover(self._loop, extents.lengths, extents.numbers, turns, extents.holds)
        return turns, lambda _: cover

    def _chunks(self) -> _Turns:
        """Turns that follow each other. The last may be shorter, unless XLA compiles them."""
        holds, length, rows = self.extents.holds, self.extents.length, self._most
        # Without XLA, chunks of one size are only somewhat quicker.
        if self.target.is_compiled or not (is_open(length) or 4 * self._divisor() < 3 * rows):
            rows = self._divisor()
        is_even = self.target.is_compiled or not (is_open(length) or length % rows)
        with on_host():
            turns, most = where(holds, ceil_div(length, rows), 1), where(holds, rows, length)

        def cover_of(index: Any) -> Cover:
            start = index * rows
            span = Span.sized(start, most if is_even else minimum(most, length - start))
            return chunk_cover(self._loop, self.extents.lengths, length, span)

        return turns, cover_of

    def _divisor(self) -> Any:
        """The most rows that are allowed, and divide the axis."""
        length = self.extents.length
        if not is_open(length):
            return next(rows for rows in range(self._most, 0, -1) if not length % rows)
        candidates = tf.range(1, self._most + 1)
        return tf.reduce_max(tf.where(tf.equal(length % candidates, 0), candidates, 1))

    def _first_turn(self) -> tuple[tf.Tensor, Gate]:
        """The first turn's number, and a gate that opens with it."""
        graph = tf.compat.v1.get_default_graph()
        entries = [self._turned.get(key(tensor), tensor) for tensor, _ in self._loop.entries]
        made = [graph.capture(t) for t in entries if t.op.type not in traits.SOURCES]
        # Or the first chunk would start on some of the entries, beside an earlier loop.
        with tf.control_dependencies(made):
            number = tf.constant(0)
        return number, Gate(made or list(map(captured, entries)), by_data=True)

    def _is_thin(self, product: Split) -> bool:
        """Whether the op multiplies a few rows by a whole matrix, in a CPU's own kernel."""
        op, planned = product.op, self._rules.sizes.planned
        target = self.target.on(op)
        is_by_a_whole = op.type in traits.TURNING and not product.inputs[1]
        if not is_by_a_whole or target.is_gpu or target.is_compiled:
            return False
        made = planned.elements(op.outputs[0]) * self._most / self._loop.length
        return _THIN * made <= planned.elements(op.inputs[1])
