"""Builds one loop over chunks, as a function of what enters it."""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import tensorflow as tf

from ..._analysis import costs
from ..._analysis.buffers import Key, key
from ..._tensorflow import control_flow, graphs, loops, op_types
from ..._tensorflow.host import HOST, on_host
from ..copies import copy_op
from ..gates import Gate
from .axes import Axis, Rules, Split, operands
from .draws import draw_chunk
from .guard import Guard
from .labels import counted_value, static_axes
from .regions import Loop, untransposed
from .whole_shapes import WholeShapes, squeezed_axes

# A CPU packs a transposed right operand slowly, and anew for each chunk. With a matrix this many
# times the result, swapping the operands and transposing the result was up to 3x quicker.
_THIN = 4


class _Cut(NamedTuple):
    """Where a tensor's chunks lie, as `Guard` has it. Each is a number, or a scalar of int32."""

    per_row: Any
    least: Any


class ChunkLoop:
    def __init__(self, loop: Loop, rows: int, rules: Rules, shapes: WholeShapes) -> None:
        """Works out the whole shapes, in the current graph."""
        self._loop, self._rules, self._most = loop, rules, rows
        self._turned = {
            key(tensor): source
            for tensor, _ in loop.entries
            if (source := untransposed(loop, tensor)) is not None
        }
        guard, build = Guard(loop, rules, shapes), shapes.symbols.build
        self.holds, self._length = build(guard.holds), build(guard.length)
        made = [(s.op.outputs[0], s.outputs[0]) for s in loop.splits if _takes_a_shape(s)]
        exits = [(split.op.outputs[at], split.outputs[at]) for split, at in loop.exits]
        sliced = [(tensor, axis) for tensor, axis in loop.entries if axis]
        self._dims = {key(t): [*map(build, guard.dims(t))] for t, _ in (*sliced, *made, *exits)}
        self._cuts = {
            (key(t), axis): _Cut(build(guard.per_row(t, axis)), build(guard.least(t, axis)))
            for t, axis in (*sliced, *made)
            if axis
        }
        merged = [place for place in sliced if not rules.is_plain(*place)]
        drawn = [(tensor, axis) for tensor, axis in made if tensor.op.type in op_types.DRAWS]
        self._around = {
            (key(t), axis): [*map(build, guard.around(t, axis))]
            for t, axis in (*merged, *drawn, *exits)
            if axis
        }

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
            return tuple(map(plain, part)) if isinstance(part, list | tuple) else part

        def way(split: Split) -> list[Any]:
            op = split.op
            counted = counted_value(op) is not None and _running_axes(op)
            is_thin = op.type == "MatMul" and self._is_thin(split)
            return [graphs.signature(op), counted, is_thin, self._rules.sizes.keeps_dimensions(op)]

        def entry(tensor: tf.Tensor, axis: Axis | None) -> list[Any]:
            source = self._turned.get(key(tensor), tensor)
            value = _is_short(source) and graphs.signature(source.op)
            is_plain = axis and self._rules.is_plain(tensor, axis)
            return [tensor, axis, source, value, source.op.type in op_types.SOURCES, is_plain]

        ops = [(split, operands(split.op), split.op.outputs, way(split)) for split in loop.splits]
        entries = [entry(*place) for place in loop.entries]
        sizes = [[*table.items()] for table in (self._dims, self._cuts, self._around)]
        return plain([ops, entries, loop.exits, sizes, self.holds, self._length, self._most]), given

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        loop, length, rows = self._loop, self._length, self._rows()
        trips = (length + rows - 1) // rows
        is_even = self._is_compiled() or (isinstance(length, int) and not length % rows)
        self._static_rows = rows if is_even and isinstance(rows, int) else None
        exits = [(split, at, split.op.outputs[at]) for split, at in loop.exits]

        def iteration(index: tf.Tensor, *results: tf.Tensor) -> list[tf.Tensor]:
            start = index * rows
            count = rows if is_even else tf.minimum(rows, length - start)
            values = self._body(start, count)
            following = [index + 1]
            for (split, at, tensor), result in zip(exits, results, strict=True):
                part = values[key(tensor), split.outputs[at]]
                if axis := split.outputs[at]:
                    following.append(
                        loops.set_item(index, result, self._rows_first(part, tensor, axis, count))
                    )
                    continue
                part = tf.cast(part, result.dtype)
                if split.op.type == "Mean":
                    part *= tf.cast(count, part.dtype) / tf.cast(length, part.dtype)
                following.append(tf.ensure_shape(result + part, result.shape))
            return following

        graph = tf.compat.v1.get_default_graph()
        entries = [self._turned.get(key(tensor), tensor) for tensor, _ in loop.entries]
        made = [graph.capture(t) for t in entries if t.op.type not in op_types.SOURCES]
        # Or the first chunk would start on some of the entries, beside an earlier loop.
        with tf.control_dependencies(made):
            start = [tf.constant(0)]
        gate = Gate(made or list(map(_here, entries)), by_data=True)
        start += [
            self._empty_list(tensor, axis, trips, rows, gate)
            if (axis := split.outputs[at])
            else self._empty_sum(tensor, gate)
            for split, at, tensor in exits
        ]
        shapes = [t.shape if self._is_compiled() else [None] * t.shape.rank for t in start]
        results = loops.loop(
            lambda index, *_: index < trips,
            iteration,
            start,
            list(map(tf.TensorShape, shapes)),
            # XLA needs the bound. Elsewhere it would put the loop's condition on the card.
            trips if self._is_compiled() else None,
        )
        return [
            self._joined(result, tensor, axis)
            if (axis := split.outputs[at])
            else tf.cast(result, tensor.dtype)
            for (split, at, tensor), result in zip(exits, results[1:], strict=True)
        ]

    def _empty_list(
        self, tensor: tf.Tensor, axis: Axis, trips: Any, rows: Any, gate: Gate
    ) -> tf.Tensor:
        """XLA allocates a list whole. With no gate, it would make every loop's lists at once."""
        if not self._is_compiled():
            return loops.reserve_list(tf.TensorSpec([None] * 3, tensor.dtype), trips)
        before, after = self._around[key(tensor), axis]
        return loops.split_rows(gate.zeros([trips, rows, before, after], tensor.dtype))

    def _empty_sum(self, tensor: tf.Tensor, gate: Gate) -> tf.Tensor:
        """One zero, which the first term broadcasts, unless XLA needs the sum's own shape.

        Grappler would make whole zeros a constant, which holds its memory between steps too.
        """
        dims, dtype = self._dims[key(tensor)], _wide(tensor.dtype)
        return gate.zeros(dims, dtype) if self._is_compiled() else tf.zeros([1] * len(dims), dtype)

    @staticmethod
    def _is_compiled() -> bool:
        return control_flow.compiled_by_xla(tf.compat.v1.get_default_graph())

    def _rows(self) -> Any:
        """XLA needs all chunks to have one size. Elsewhere that is only quicker."""
        length, most = self._length, self._most
        if isinstance(length, int):
            divisor = next(rows for rows in range(most, 0, -1) if not length % rows)
            return divisor if self._is_compiled() or 4 * divisor >= 3 * most else most
        if not self._is_compiled():
            return most
        candidates = tf.range(1, most + 1)
        return tf.reduce_max(tf.where(tf.equal(length % candidates, 0), candidates, 1))

    def _chunk_dims(self, tensor: tf.Tensor, axis: Axis, count: Any) -> list[Any]:
        dims, (per_row, least) = list(self._dims[key(tensor)]), self._cuts[key(tensor), axis]
        size = _times(per_row, count)
        dims[axis.dim] = size if isinstance(least, int) and not least else tf.maximum(size, least)
        return dims

    def _slice(self, tensor: tf.Tensor, axis: Axis, start: Any, count: Any) -> tf.Tensor:
        dims = self._chunk_dims(tensor, axis, count)
        if self._rules.is_plain(tensor, axis):
            begin = [0] * len(dims)
            begin[axis.dim] = _times(self._cuts[key(tensor), axis].per_row, start)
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
        graph = tf.compat.v1.get_default_graph()
        values = {
            (key(tensor), axis): self._slice(tensor, axis, start, count)
            if axis
            else _here(self._turned.get(key(tensor), tensor))
            for tensor, axis in self._loop.entries
        }
        sums: dict[tuple[Key, Axis | None], tf.Tensor] = {}
        # The call names the layer, since other layers may share this body.
        parts = zip(*(split.op.name.split("/") for split in self._loop.splits), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, parts)))
        for split in self._loop.splits:
            op = split.op
            inputs = [
                values[key(t), axis] for t, axis in zip(operands(op), split.inputs, strict=True)
            ]
            scope = "/".join(op.name.split("/")[shared:-1]).lstrip("_-") or "chunk"
            with graph.device(op.device), graph.name_scope(scope):
                outputs = self._emit(split, inputs, start, count)
            for tensor, axis, output in zip(op.outputs, split.outputs, outputs, strict=True):
                (values if axis else sums)[key(tensor), axis] = output
        return values | sums

    def _emit(
        self, split: Split, inputs: list[tf.Tensor], start: Any, count: Any
    ) -> Sequence[tf.Tensor]:
        op, axis = split.op, split.outputs[0]
        if op.type == "EnsureShape":
            return [tf.ensure_shape(inputs[0], self._static(op.outputs[0], axis))]
        if op.type == "Squeeze":
            # With no axes named, it would also drop the one row of a chunk.
            return [tf.squeeze(inputs[0], axes)] if (axes := squeezed_axes(op)) else inputs
        if self._rules.sizes.keeps_dimensions(op):
            return [tf.reduce_sum(*inputs, keepdims=True)]
        if op.type == "MatMul":
            turned = [key(tensor) in self._turned for tensor in operands(op)]
            flags = op.get_attr("transpose_a") != turned[0], op.get_attr("transpose_b") != turned[1]
            if flags[1] and self._is_thin(split):
                return [tf.transpose(tf.matmul(*inputs[::-1], False, not flags[0]))]
            if any(turned):
                return [tf.matmul(*inputs, *flags)]
        if axis and _takes_a_shape(split):
            at = op_types.SHAPED_BY.get(op.type, 1)
            inputs[at] = self._shape_operand(op, inputs[at], axis, count)
        if op.type in op_types.DRAWS and axis:
            before, after = self._around[key(op.outputs[0]), axis]
            drawn = draw_chunk(op, inputs, before, self._length, after, start, count)
            return [
                tf.ensure_shape(tf.reshape(drawn, inputs[0]), self._static(op.outputs[0], axis))
            ]
        like = [
            tf.TensorSpec(self._static(t, a), t.dtype)
            for t, a in zip(op.outputs, split.outputs, strict=True)
        ]
        graph = tf.compat.v1.get_default_graph()
        outputs = list(copy_op(op, inputs, graph, op.name.rpartition("/")[2], like).outputs)
        if (
            counted_value(op) is not None
            and outputs[0].dtype == tf.int32
            and costs.is_gpu(op.device)
        ):
            # Of a mask's ops on int32, this one alone would run on the card.
            graphs.set_device(outputs[0].op, HOST)
        if axis and counted_value(op) is not None and [axis.dim] == _running_axes(op):
            # The chunk's entries all have the value that the earlier chunks counted up in.
            outputs[0] += inputs[0] * tf.cast(start, outputs[0].dtype)
        return outputs

    def _shape_operand(
        self, op: tf.Operation, whole: tf.Tensor, axis: Axis, count: Any
    ) -> tf.Tensor:
        dims = self._chunk_dims(op.outputs[0], axis, count)
        if op.type != "Tile" and whole.dtype == tf.int32:
            return tf.stack(dims)
        with on_host():
            if op.type != "Tile":
                return tf.cast(tf.stack(dims), whole.dtype)
            is_axis = tf.equal(tf.range(len(dims)), axis.dim) & self.holds
            return tf.where(is_axis, tf.cast(dims[axis.dim], whole.dtype), whole)

    def _is_thin(self, product: Split) -> bool:
        """Whether it multiplies a few rows by a whole matrix, in a CPU's own kernel."""
        op, planned = product.op, self._rules.sizes.planned
        if product.inputs[1] or costs.is_gpu(op.device) or self._is_compiled():
            return False
        made = planned.elements(op.outputs[0]) * self._most / self._loop.length
        return _THIN * made <= planned.elements(op.inputs[1])


def _takes_a_shape(split: Split) -> bool:
    """Whether an operand tells the op how many rows to make."""
    is_spreading = split.op.type == "Tile" and not split.inputs[0]
    return is_spreading or split.op.type in op_types.SHAPED_BY


def _running_axes(op: tf.Operation) -> list[int] | None:
    return static_axes(op.inputs[1], op.outputs[0].shape.rank)


def _here(tensor: tf.Tensor) -> tf.Tensor:
    """Constants are made again, so that shapes can still be inferred from them."""
    graph = tf.compat.v1.get_default_graph()
    is_short = _is_short(tensor)
    return (
        copy_op(tensor.op, [], graph, "constant").outputs[0] if is_short else graph.capture(tensor)
    )


def _is_short(tensor: tf.Tensor) -> bool:
    return (
        tensor.op.type == "Const" and tensor.shape.rank <= 1 and tensor.shape.num_elements() <= 16
    )


def _times(factor: Any, number: Any) -> Any:
    return number if isinstance(factor, int) and factor == 1 else factor * number


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.bfloat16, tf.float16) else dtype
