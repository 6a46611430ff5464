"""The shapes of tensors that never exist whole, worked out from those that do."""

from typing import Any

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.chunks.axes import Rules
from ..._analysis.chunks.regions import operands, shape_sources, through_identities
from ..._analysis.step import inputs_first
from ..._tensorflow import op_types

# Each is a number, or a scalar of int32.
Dims = list[Any]


class WholeShapes:
    def __init__(self, derived: frozenset[Key], rules: Rules) -> None:
        self.derived, self._rules = derived, rules
        self._known: dict[Key, Dims] = {}

    def of(self, tensor: tf.Tensor) -> Dims:
        tensor = through_identities(tensor)
        if self._is_pending(tensor):
            # In order, since a chain of any length may lie before it.
            for op in inputs_first([tensor.op], self._is_pending):
                for made in filter(self._is_pending, op.outputs if op.type != "IdentityN" else ()):
                    self._known[key(made)] = self.derive(made)
        if key(tensor) not in self._known:
            is_static = tensor.shape.is_fully_defined()
            self._known[key(tensor)] = self._filled(tensor, None if is_static else tf.shape(tensor))
        return self._known[key(tensor)]

    def _is_pending(self, tensor: tf.Tensor) -> bool:
        place = key(through_identities(tensor))
        is_new = place in self.derived and place not in self._known
        return is_new and not tensor.shape.is_fully_defined()

    def derive(self, tensor: tf.Tensor) -> Dims:
        """From the op's inputs."""
        op, planned = tensor.op, self._rules.sizes.of(tensor)
        if tensor.shape.is_fully_defined():
            return list(tensor.shape)
        if op.type in ("ExpandDims", "Squeeze"):
            one, source = self._rules.sizes.one, op.inputs[0]
            pairs = zip(self.of(source), self._rules.sizes.of(source), strict=True)
            others = iter([dim for dim, size in pairs if size != one])
            return [1 if size == one else next(others) for size in planned]
        if op.type == "Tile":
            times = self._filled(None, op.inputs[1], len(planned))
            return [dim * n for dim, n in zip(self.of(op.inputs[0]), times, strict=True)]
        if op.type in op_types.SHAPED_BY:
            given = op.inputs[op_types.SHAPED_BY[op.type]]
            if op.type in ("Reshape", "Slice") and given.op.type not in op_types.SHAPES:
                given = self._without_wildcard(op, tf.cast(given, tf.int32))
            return self._filled(tensor, given)
        sources = shape_sources(tensor, self._rules)
        assert sources is not None
        pairs = zip(sources, planned, strict=True)
        return [self.of(like[0])[like[1]] if like else size[0] for like, size in pairs]

    def _without_wildcard(self, op: tf.Operation, given: tf.Tensor) -> tf.Tensor:
        source = tf.stack(self.of(operands(op)[0]) or [1])
        if op.type == "Slice":
            return tf.where(given < 0, source - tf.cast(op.inputs[1], tf.int32), given)
        # A tensor that is chunked may have more entries than int32 can count.
        total, others = (tf.reduce_prod(tf.cast(s, tf.int64)) for s in (source, tf.abs(given)))
        return tf.where(given < 0, tf.cast(total // tf.maximum(others, 1), tf.int32), given)

    def _filled(self, tensor: tf.Tensor | None, vector: tf.Tensor | None, rank: int = 0) -> Dims:
        rank = rank if tensor is None else len(self._rules.sizes.of(tensor))
        static = [None] * rank if tensor is None or not tensor.shape else list(tensor.shape)
        if None not in static:
            return static
        parts = tf.unstack(tf.cast(vector, tf.int32), rank)
        return [part if size is None else size for size, part in zip(static, parts, strict=True)]
