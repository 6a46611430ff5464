"""Builds one loop over chunks, as a function of what enters it."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..._analysis import costs
from ..._analysis.buffers import Key, key
from ..._analysis.chunks.axes import Axis, Rules, Split
from ..._analysis.chunks.labels import counted_value
from ..._analysis.chunks.regions import Loop, length_source, operands, untransposed
from ..._tensorflow import control_flow, loops, op_types
from ..copies import copy_op
from .draws import draw_chunk
from .shapes import Dims, WholeShapes

# A CPU packs a transposed right operand slowly, and anew for each chunk. With a matrix this many
# times the result, swapping the operands and transposing the result was up to 3x quicker.
_THIN = 4


class ChunkLoop:
    def __init__(self, loop: Loop, rows: int, rules: Rules, shapes: WholeShapes) -> None:
        """Works out the whole shapes, in the current graph."""
        self._loop, self._rules, self._most = loop, rules, rows
        self._turned = {
            key(tensor): source
            for tensor, _ in loop.entries
            if (source := untransposed(loop, tensor)) is not None
        }
        sliced = [(tensor, axis) for tensor, axis in loop.entries if axis]
        exits = [split.op.outputs[at] for split, at in loop.exits]
        drawn = [split.op.outputs[0] for split in loop.splits if split.op.type in op_types.DRAWS]
        self._dims = {key(t): shapes.of(t) for t in (*(t for t, _ in sliced), *drawn)}
        self._dims |= {key(tensor): shapes.derive(tensor) for tensor in exits}
        source = length_source(loop, rules, shapes.derived)
        assert source
        whole = self._dims.get(key(source[0])) or shapes.of(source[0])
        self._length = whole[source[1].dim] // math.prod(filter(None, rules.factors(*source) or ()))

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        loop, length, rows = self._loop, self._length, self._rows()
        # An empty batch takes one turn too, which gives the results their shapes.
        trips = _most((length + rows - 1) // rows, 1)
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
                # The gradient of a broadcast also sums over whatever has size 1 at run time.
                part = tf.reshape(tf.cast(part, result.dtype), self._dims[key(tensor)])
                if split.op.type == "Mean":
                    part *= tf.cast(count, part.dtype) / tf.cast(length, part.dtype)
                following.append(tf.ensure_shape(result + part, result.shape))
            return following

        start = [
            loops.reserve_list(tf.TensorSpec([None] * 3, tensor.dtype), trips)
            if split.outputs[at]
            else self._empty_sum(tensor)
            for split, at, tensor in exits
        ]
        # Or the first chunk would start on some of the entries, beside an earlier loop.
        graph = tf.compat.v1.get_default_graph()
        entries = (self._turned.get(key(tensor), tensor) for tensor, _ in loop.entries)
        made = [tensor for tensor in entries if tensor.op.type not in op_types.SOURCES]
        with tf.control_dependencies(list(map(graph.capture, made))):
            first = tf.constant(0)
        start.insert(0, first)
        shapes = [t.shape if self._is_compiled() else [None] * t.shape.rank for t in start]
        results = loops.loop(
            lambda index, *_: index < trips,
            iteration,
            start,
            list(map(tf.TensorShape, shapes)),
            trips,
        )
        return [
            self._joined(result, tensor, axis)
            if (axis := split.outputs[at])
            else tf.cast(result, tensor.dtype)
            for (split, at, tensor), result in zip(exits, results[1:], strict=True)
        ]

    def _empty_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """One zero, which the first term broadcasts, unless XLA needs the sum's own shape.

        Grappler would make whole zeros a constant, which holds its memory between steps too.
        """
        dims = self._dims[key(tensor)]
        return tf.zeros(dims if self._is_compiled() else [1] * len(dims), _wide(tensor.dtype))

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

    def _around(self, tensor: tf.Tensor, axis: Axis) -> tuple[Any, Any]:
        """The tensor is so many runs of the axis, each of whose rows has so many entries."""
        dims, (outer, inner) = self._dims[key(tensor)], self._rules.factors(tensor, axis) or (1, 1)
        rest = dims[axis.dim] // _most(self._length * (outer or inner), 1)
        outer, inner = outer or rest, inner or rest
        return math.prod(dims[: axis.dim]) * outer, math.prod(dims[axis.dim + 1 :]) * inner

    def _slice(self, tensor: tf.Tensor, axis: Axis, start: Any, count: Any) -> tf.Tensor:
        dims: Dims = list(self._dims[key(tensor)])
        size = dims[axis.dim]
        before, after = self._around(tensor, axis)
        if self._rules.factors(tensor, axis) == (1, 1):
            if not isinstance(size, int) and not self._is_compiled():
                is_broadcast = tf.equal(size, 1)
                start, count = tf.where(is_broadcast, 0, start), tf.where(is_broadcast, 1, count)
            begin, dims[axis.dim] = (
                [start if at == axis.dim else 0 for at in range(len(dims))],
                count,
            )
            part = tf.slice(tensor, begin, dims)
        else:
            dims[axis.dim] = size // _most(self._length, 1) * count
            runs = tf.reshape(tensor, [before, self._length, after])
            part = tf.reshape(tf.slice(runs, [0, start, 0], [before, count, after]), dims)
        part.set_shape(self._static(tensor, axis))
        return part

    def _rows_first(self, part: tf.Tensor, tensor: tf.Tensor, axis: Axis, count: Any) -> tf.Tensor:
        before, after = self._around(tensor, axis)
        return tf.transpose(tf.reshape(part, [before, count, after]), [1, 0, 2])

    def _joined(self, parts: tf.Tensor, tensor: tf.Tensor, axis: Axis) -> tf.Tensor:
        before, after = self._around(tensor, axis)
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
        for split in self._loop.splits:
            op = split.op
            inputs = [
                values[key(t), axis] for t, axis in zip(operands(op), split.inputs, strict=True)
            ]
            with graph.device(op.device), graph.name_scope(op.name.rpartition("/")[0] or "chunk"):
                outputs = self._emit(split, inputs, start, count)
            for tensor, axis, output in zip(op.outputs, split.outputs, outputs, strict=True):
                (values if axis else sums)[key(tensor), axis] = output
        return values | sums

    def _emit(
        self, split: Split, inputs: list[tf.Tensor], start: Any, count: Any
    ) -> Sequence[tf.Tensor]:
        op, axis = split.op, split.outputs[0]
        if op.type == "EnsureShape":
            return inputs
        if op.type == "MatMul":
            turned = [key(tensor) in self._turned for tensor in operands(op)]
            flags = op.get_attr("transpose_a") != turned[0], op.get_attr("transpose_b") != turned[1]
            if flags[1] and self._is_thin(split):
                return [tf.transpose(tf.matmul(*inputs[::-1], False, not flags[0]))]
            if any(turned):
                return [tf.matmul(*inputs, *flags)]
        at = 1 if op.type == "Tile" and not split.inputs[0] else op_types.SHAPED_BY.get(op.type)
        if at is not None and axis:
            inputs[at] = self._shrunk(op.inputs[at], inputs[at], axis, count)
        if op.type in op_types.DRAWS and axis:
            before, after = self._around(op.outputs[0], axis)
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
        if axis and counted_value(op) is not None and axis.dim == _axis_of(op, self._rules):
            # The chunk's entries all have the value that the earlier chunks counted up in.
            outputs[0] += inputs[0] * tf.cast(start, outputs[0].dtype)
        return outputs

    def _is_thin(self, product: Split) -> bool:
        """Whether it multiplies a few rows by a whole matrix, in a CPU's own kernel."""
        op, planned = product.op, self._rules.sizes.planned
        if product.inputs[1] or costs.is_gpu(op.device) or self._is_compiled():
            return False
        made = planned.elements(op.outputs[0]) * self._most / self._loop.length
        return _THIN * made <= planned.elements(op.inputs[1])

    def _shrunk(self, original: tf.Tensor, shape: tf.Tensor, axis: Axis, count: Any) -> tf.Tensor:
        """A shape that an op is given, for a chunk. A wildcard stays one."""
        static = tf.get_static_value(original)
        if static is not None and isinstance(count, int) and isinstance(self._length, int):
            static = static.copy()
            static[axis.dim] = max(static[axis.dim] // self._length * count, -1)
            return tf.constant(static)
        length, count = (tf.cast(number, shape.dtype) for number in (_most(self._length, 1), count))
        is_axis = tf.equal(tf.range(tf.size(shape)), axis.dim) & (shape > 0)
        return tf.where(is_axis, shape // length * count, shape)


def _axis_of(op: tf.Operation, rules: Rules) -> int:
    return int(tf.get_static_value(op.inputs[1])) % len(rules.sizes.of(op.outputs[0]))


def _here(tensor: tf.Tensor) -> tf.Tensor:
    """Constants are made again, so that shapes can still be inferred from them."""
    graph = tf.compat.v1.get_default_graph()
    is_short = (
        tensor.op.type == "Const" and tensor.shape.rank <= 1 and tensor.shape.num_elements() <= 16
    )
    return (
        copy_op(tensor.op, [], graph, "constant").outputs[0] if is_short else graph.capture(tensor)
    )


def _most(first: Any, second: int) -> Any:
    return max(first, second) if isinstance(first, int) else tf.maximum(first, second)


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.bfloat16, tf.float16) else dtype
