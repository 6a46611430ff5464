"""What loops over chunks and over tiles share: running one op on some of its rows."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._ops import record_of, traits
from ..._ops.common.emitting import Chunk
from ..._ops.common.spans import is_open, is_same
from ..._tensorflow import graphs, loops
from ..._tensorflow.copies import copy_op
from ..gates import Gate
from .axes import Axis, Rules, Split, operands
from .regions import Loop, untransposed

# A CPU packs a transposed right operand slowly, and anew for each chunk. With a matrix this many
# times the result, swapping the operands and transposing the result was up to 3x quicker.
_THIN = 4


class Builder:
    holds: Any
    """Whether the sizes fed allow more than one turn."""
    _dims: dict[Key, list[Any]]
    _around: dict[tuple[Key, Axis], list[Any]]
    _each_turn: Callable[[tf.Tensor], tf.Tensor] | None = None

    def __init__(self, loop: Loop, rows: int, rules: Rules) -> None:
        self._loop, self._rules, self._most = loop, rules, rows
        self._target = rules.target
        self._turned = {
            key(tensor): source
            for tensor, _ in loop.entries
            if (source := untransposed(loop, tensor)) is not None
        }

    def run(self) -> list[tf.Tensor]:
        """The exits, whole."""
        raise NotImplementedError

    def _sizes(self) -> list[Any]:
        """Every size that `run` reads."""
        raise NotImplementedError

    def _chunk_dims(self, tensor: tf.Tensor, axis: Axis, count: Any) -> list[Any]:
        raise NotImplementedError

    def _static(self, tensor: tf.Tensor, axis: Axis | None) -> tf.TensorShape:
        """What is known of a chunk's shape before the step runs."""
        raise NotImplementedError

    def _length_of(self, tensor: tf.Tensor, axis: Axis) -> Any:
        raise NotImplementedError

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
            is_kept = self._rules.sizes.keeps_dimensions(split.op)
            return [graphs.signature(split.op), self._is_thin(split), is_kept]

        def entry(tensor: tf.Tensor, axis: Axis | None) -> list[Any]:
            source = self._turned.get(key(tensor), tensor)
            value = _is_short(source) and graphs.signature(source.op)
            is_plain = axis and self._rules.is_plain(tensor, axis)
            return [tensor, axis, source, value, source.op.type in traits.SOURCES, is_plain]

        ops = [(split, operands(split.op), split.op.outputs, way(split)) for split in loop.splits]
        entries = [entry(*place) for place in loop.entries]
        return plain([ops, entries, loop.exits, self._sizes(), self.holds, self._most]), given

    def _first_turn(self) -> tuple[list[tf.Tensor], Gate]:
        """Its number, and a gate that opens with it."""
        loop = self._loop
        graph = tf.compat.v1.get_default_graph()
        entries = [self._turned.get(key(tensor), tensor) for tensor, _ in loop.entries]
        made = [graph.capture(t) for t in entries if t.op.type not in traits.SOURCES]
        # Or the first chunk would start on some of the entries, beside an earlier loop.
        with tf.control_dependencies(made):
            start = [tf.constant(0)]
        return start, Gate(made or list(map(_here, entries)), by_data=True)

    def _turns(
        self, iteration: Callable[..., list[tf.Tensor]], start: list[tf.Tensor], trips: Any
    ) -> list[tf.Tensor]:
        shapes = [t.shape if self._target.is_compiled else [None] * t.shape.rank for t in start]
        return loops.loop(
            lambda index, *_: index < trips,
            iteration,
            start,
            list(map(tf.TensorShape, shapes)),
            # XLA needs the bound. Elsewhere it would put the loop's condition on the card.
            trips if self._target.is_compiled else None,
        )[1:]

    def _empty_sum(self, tensor: tf.Tensor, gate: Gate) -> tf.Tensor:
        """One zero, which the first term broadcasts, unless XLA needs the sum's own shape.

        Grappler would make whole zeros a constant, which holds its memory between steps too.
        """
        dims, dtype = self._dims[key(tensor)], _wide(tensor.dtype)
        return (
            gate.zeros(dims, dtype)
            if self._target.is_compiled
            else tf.zeros([1] * len(dims), dtype)
        )

    def _empty_whole(self, tensor: tf.Tensor, axis: Axis, gate: Gate) -> tf.Tensor:
        return gate.zeros(self._layout(tensor, axis)[0], tensor.dtype)

    def _write(
        self,
        whole: tf.Tensor,
        part: tf.Tensor,
        tensor: tf.Tensor,
        axis: Axis,
        start: Any,
        rows: Any,
    ) -> tf.Tensor:
        """In place, so that a result exists once, and not also as a list and its transpose."""
        dims, dim, step = self._layout(tensor, axis)
        dims[dim] = times(step, rows)
        part, start = tf.reshape(part, dims), times(step, start)
        return loops.write_rows(whole, part, dim, start, dims[dim], self._target.is_compiled)

    def _layout(self, tensor: tf.Tensor, axis: Axis) -> tuple[list[Any], int, int]:
        """A whole result's shape inside the loop, the dimension written along, and a row's size.

        A strided update works out the place of each entry, so it gets the fewest dimensions.
        """
        (before, after), length = self._around[key(tensor), axis], self._length_of(tensor, axis)
        dims = list(self._dims[key(tensor)])
        if self._target.is_compiled and is_same(dims[axis.dim], length):
            return dims, axis.dim, 1
        if self._target.is_compiled or is_open(length) or is_open(after) or length * after >= 2**31:
            return [before, length, after], 1, 1
        return (
            ([length * after], 0, after)
            if is_same(before, 1)
            else ([before, length * after], 1, after)
        )

    @staticmethod
    def _added(
        total: tf.Tensor, part: tf.Tensor, split: Split, rows: Any, length: Any
    ) -> tf.Tensor:
        part = tf.cast(part, total.dtype)
        if split.op.type == "Mean":
            part *= tf.cast(rows, part.dtype) / tf.cast(length, part.dtype)
        return tf.ensure_shape(total + part, total.shape)

    def _whole(self, entry: tf.Tensor) -> tf.Tensor:
        return _here(self._turned.get(key(entry), entry))

    @cached_property
    def _shared_scopes(self) -> int:
        parts = zip(*(split.op.name.split("/") for split in self._loop.splits), strict=False)
        return len(list(takewhile(lambda names: len(set(names)) == 1, parts)))

    @contextlib.contextmanager
    def _scope(self, op: tf.Operation) -> Iterator[None]:
        """The call names the layer, since other layers may share this body."""
        graph = tf.compat.v1.get_default_graph()
        scope = "/".join(op.name.split("/")[self._shared_scopes : -1]).lstrip("_-") or "chunk"
        with graph.device(op.device), graph.name_scope(scope):
            yield

    def _emit(
        self, split: Split, inputs: list[tf.Tensor], start: Any, count: Any
    ) -> Sequence[tf.Tensor]:
        """Runs one op on inputs that have been cut to its rows."""
        op, axis = split.op, split.outputs[0]
        if self._rules.sizes.keeps_dimensions(op):
            return [tf.reduce_sum(*inputs, keepdims=True)]

        def runs() -> tuple[Any, Any, Any]:
            assert axis
            before, after = self._around[key(op.outputs[0]), axis]
            return before, self._length_of(op.outputs[0], axis), after

        record = record_of(op)
        chunk = Chunk(
            op,
            inputs,
            self._target.on(op),
            dims=tuple(own and own.dim for own in (*split.inputs, *split.outputs)),
            start=start,
            size=count,
            static=list(map(self._static, op.outputs, split.outputs)),
            shape=partial(self._result_dims, split, count),
            runs=runs,
            shaped_by=record.shaped_by,
            holds=self.holds,
            is_placed=split.is_placed,
            turned=[key(tensor) in self._turned for tensor in operands(op)],
            is_thin=self._is_thin(split),
            each_turn=self._each_turn,
        )
        return record.chunk(chunk)

    def _result_dims(self, split: Split, count: Any) -> list[Any]:
        """The sizes of a chunk of the op's first output, which must have the axis."""
        assert split.outputs[0]
        return self._chunk_dims(split.op.outputs[0], split.outputs[0], count)

    def _is_thin(self, product: Split) -> bool:
        """Whether it multiplies a few rows by a whole matrix, in a CPU's own kernel."""
        op, planned = product.op, self._rules.sizes.planned
        target = self._target.on(op)
        is_by_a_whole = op.type in traits.TURNING and not product.inputs[1]
        if not is_by_a_whole or target.is_gpu or target.is_compiled:
            return False
        made = planned.elements(op.outputs[0]) * self._most / self._loop.length
        return _THIN * made <= planned.elements(op.inputs[1])


def takes_a_shape(split: Split) -> bool:
    """Whether the op must be told how many rows to make."""
    return record_of(split.op).shaped_by is not None or not any(split.inputs)


def _here(tensor: tf.Tensor) -> tf.Tensor:
    """Constants are made again, so that shapes can still be inferred from them."""
    graph = tf.compat.v1.get_default_graph()
    is_short = _is_short(tensor)
    return (
        copy_op(tensor.op, [], graph, "constant").outputs[0] if is_short else graph.capture(tensor)
    )


def _is_short(tensor: tf.Tensor) -> bool:
    return (
        tensor.op.type in traits.CONSTANTS
        and tensor.shape.rank <= 1
        and tensor.shape.num_elements() <= 16
    )


def times(factor: Any, number: Any) -> Any:
    return number if isinstance(factor, int) and factor == 1 else factor * number


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.bfloat16, tf.float16) else dtype
