"""The shapes of tensors that never exist whole, worked out from those that do.

They are exact for every input that the ops accept. Nothing here reads a planned size.
"""

import operator
from collections.abc import Iterable, Sequence

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.effects import through_identities
from ..._tensorflow import op_types
from .axes import Rules, operands
from .labels import static_axes
from .symbols import Dim, Symbol, Symbols
from .window_rules import made_length

Dims = Sequence[Dim]
_MOST = 2**31 - 1


class WholeShapes:
    def __init__(self, rules: Rules, derived: Iterable[Key] = ()) -> None:
        """`derived` come after their inputs. Any other tensor is asked for its shape."""
        self.symbols, self._rules = Symbols(), rules
        self._known: dict[Key, Dims] = {}
        for op, index in derived:
            self._known[op, index] = self.made(op.outputs[index])

    def of(self, tensor: tf.Tensor) -> Dims:
        tensor = through_identities(tensor)
        if key(tensor) not in self._known:
            is_nominal = self._rules.sizes.keeps_dimensions(tensor.op)
            self._known[key(tensor)] = self.made(tensor) if is_nominal else self._asked(tensor)
        return self._known[key(tensor)]

    def _asked(self, tensor: tf.Tensor) -> Dims:
        dims = self.symbols.entries(self.symbols.apply(tf.shape, tensor), tensor.shape.rank)
        return [dim if size is None else size for size, dim in zip(tensor.shape, dims, strict=True)]

    def can_tell(self, op: tf.Operation) -> bool:
        """Whether the shapes of its outputs can be told without computing them."""
        return all(None not in self._derive(tensor) for tensor in op.outputs)

    def made(self, tensor: tf.Tensor) -> Dims:
        """From its op's inputs, where `can_tell`."""
        dims = self._derive(tensor)
        assert None not in dims
        return [dim for dim in dims if dim is not None]

    def _derive(self, tensor: tf.Tensor) -> Sequence[Dim | None]:
        if tensor.shape.is_fully_defined():
            return list(tensor.shape)
        dims = self._by_kind(tensor)
        static = [None] * len(dims) if tensor.shape.rank is None else tensor.shape
        return [dim if size is None else size for size, dim in zip(static, dims, strict=True)]

    def _by_kind(self, tensor: tf.Tensor) -> Sequence[Dim | None]:
        op, symbols, rank = tensor.op, self.symbols, len(self._rules.sizes.of(tensor))
        if op.type == "Reshape":
            return self._reshaped(op, rank)
        if op.type == "Slice":
            return self._sliced(op, rank)
        if op.type in op_types.SHAPED_BY:
            return self.values(op.inputs[op_types.SHAPED_BY[op.type]], rank)
        if op.type == "Squeeze":
            source, dropped = self.of(op.inputs[0]), squeezed_axes(op)
            return [dim for at, dim in enumerate(source) if at not in dropped]
        if op.type == "ExpandDims":
            source, added = self.of(op.inputs[0]), static_axes(op.inputs[1], rank)
            return [*source[: added[0]], 1, *source[added[0] :]] if added else [None] * rank
        if op.type == "Tile":
            pairs = zip(self.of(op.inputs[0]), self.values(op.inputs[1], rank), strict=True)
            return list(map(symbols.product, pairs))
        if op.type in op_types.PADS | {"MirrorPadGrad"}:
            source, pads = self.of(op.inputs[0]), self.values(op.inputs[1], 2 * rank)
            if op.type == "MirrorPadGrad":
                pads = [symbols.product([-1, pad]) for pad in pads]
            return list(map(symbols.total, zip(source, pads[::2], pads[1::2], strict=True)))
        if op.type in op_types.ALL_REDUCTIONS and len(source := self.of(op.inputs[0])) == rank:
            return self._reduced(source, op.inputs[1])
        return self._by_labels(tensor, rank)

    def _by_labels(self, tensor: tf.Tensor, rank: int) -> Sequence[Dim | None]:
        labels = self._rules.labels(tensor.op)
        if labels is None:
            return [None] * rank
        rows = list(zip(operands(tensor.op), labels.inputs, strict=True))
        proved = {label for row in labels.inputs for label in row} - labels.guessed - {None}
        alike = (
            [self.of(t)[row.index(label)] for t, row in rows if label in proved and label in row]
            for label in labels.outputs[tensor.value_index]
        )
        return [
            self.symbols.broadcast(dims) if dims else self._by_window(tensor, dim)
            for dim, dims in enumerate(alike)
        ]

    def _by_window(self, tensor: tf.Tensor, dim: int) -> Dim | None:
        op, inputs = tensor.op, operands(tensor.op)
        if tensor.shape.rank and tensor.shape[dim] is not None:
            return int(tensor.shape[dim])
        if op.type in ("BatchToSpaceND", "SpaceToBatchND") and not dim:
            batch, blocks = self.of(inputs[0])[0], self.symbols.product(self.integers(inputs[1]))
            is_split = op.type == "SpaceToBatchND"
            return (
                self.symbols.product([batch, blocks])
                if is_split
                else self.symbols.quotient(batch, blocks)
            )
        for window in self._rules.windows(op):
            if window.dims[len(inputs) + tensor.value_index] == dim:
                dims = zip(inputs, window.dims, strict=False)
                given = {at: self.of(t)[own] for at, (t, own) in enumerate(dims) if own is not None}
                formula = made_length(tensor, window, given, lambda at: self.integers(inputs[at]))
                return self.symbols.evaluate(*formula)
        return None

    def integers(self, tensor: tf.Tensor) -> Dims:
        """All its entries. A slice's bound of int64 may lie beyond any size."""
        values = self.values(tensor, self._rules.sizes.planned.elements(tensor))
        return [max(min(n, _MOST), -_MOST) if isinstance(n, int) else n for n in values]

    def _reshaped(self, op: tf.Operation, rank: int) -> Dims:
        source, given, symbols = (
            self.of(op.inputs[0]),
            self.values(op.inputs[1], rank),
            self.symbols,
        )
        others = [dim for dim in given if dim != -1]
        if all(map(_is_size, given)):
            return given
        if all(isinstance(dim, int) and dim > 0 for dim in others):
            rest = symbols.quotient(symbols.product(source), symbols.product(others))
            return [rest if dim == -1 else dim for dim in given]
        filled = symbols.entries(symbols.apply(_without_wildcard, op.inputs[1], *source), rank)
        return [dim if _is_size(dim) else other for dim, other in zip(given, filled, strict=True)]

    def _sliced(self, op: tf.Operation, rank: int) -> Dims:
        begins, sizes = (self.values(tensor, rank) for tensor in op.inputs[1:])
        return [
            size
            if _is_size(size)
            else dim
            if (begin, size) == (0, -1)
            else self.symbols.apply(_slice_size, dim, begin, size)
            for dim, begin, size in zip(self.of(op.inputs[0]), begins, sizes, strict=True)
        ]

    def _reduced(self, source: Dims, axes: tf.Tensor) -> Dims:
        symbols, rank = self.symbols, len(source)
        if (static := static_axes(axes, rank)) is not None:
            return [1 if at in static else dim for at, dim in enumerate(source)]
        dims = symbols.entries(symbols.apply(_reduced, axes, *source), rank) if rank else []
        lengths = [tensor.shape.num_elements() for tensor in axes.op.inputs]
        if axes.op.type == "BroadcastGradientArgs" and None not in lengths:
            # The gradient of a broadcast is summed back to the size that its operand had.
            shapes = list(map(self.values, axes.op.inputs, lengths))
            shapes = [[*[1] * (max(lengths) - len(shape)), *shape] for shape in shapes]
            for at, pair in enumerate(zip(*shapes, strict=True) if max(lengths) <= rank else ()):
                own = pair[axes.value_index]
                dims[at] = own if source[at] in (own, symbols.broadcast(pair)) else dims[at]
        return dims

    def values(self, tensor: tf.Tensor, count: int) -> Dims:
        """The entries of a few integers. Those that are taken from shapes are traced back."""
        op = tensor.op
        if (static := tf.get_static_value(tensor)) is not None:
            return [int(entry) for entry in static.reshape(-1)]
        if op.type in ("Shape", "ShapeN"):
            source = operands(op)[tensor.value_index]
            if source.shape.rank == count:
                return self.of(source)
        if op.type == "Pack" and len(op.inputs) == count:
            return [self.values(part, 1)[0] for part in op.inputs]
        if op.type == "Mul" and tensor.shape.rank == 0:
            factors = [self.values(part, 1)[0] for part in op.inputs]
            if all(map(_is_size, factors)):
                return [self.symbols.product(factors)]
        if (index := _index_into_shape(op)) is not None:
            return [self.values(op.inputs[0], op.inputs[0].shape[0])[index]]
        return self.symbols.entries(tensor, count)


def squeezed_axes(op: tf.Operation) -> list[int]:
    """With none named, its output's rank is known only if its input's shape is."""
    shape = op.inputs[0].shape
    named = [axis % shape.rank for axis in op.get_attr("squeeze_dims")]
    return named or [at for at, size in enumerate(shape) if size == 1]


def _is_size(dim: Dim) -> bool:
    """Whether it is no wildcard, as an entry of an arbitrary tensor could be."""
    if isinstance(dim, int):
        return dim >= 0
    return dim.formula is not operator.getitem or isinstance(dim.parts[0].parts[0], Symbol)


def _index_into_shape(op: tf.Operation) -> int | None:
    """The `i` of `tf.shape(x)[i]`."""
    if op.type != "StridedSlice" or op.inputs[0].op.type != "Shape" or op.outputs[0].shape != []:
        return None
    begin = tf.get_static_value(op.inputs[1])
    is_plain = begin is not None and begin.size == 1 and not op.get_attr("begin_mask")
    return int(begin[0]) if is_plain and op.inputs[0].shape[0] else None


def _without_wildcard(given: tf.Tensor, *source: tf.Tensor) -> tf.Tensor:
    """As the kernel has it: where the new shape has a zero, no zero counts on either side."""
    given, sizes = tf.cast(given, tf.int64), tf.cast(tf.stack(source or [1]), tf.int64)
    least = tf.cast(tf.reduce_any(tf.equal(given, 0)), tf.int64)
    rest = tf.reduce_prod(tf.maximum(sizes, least)) // tf.reduce_prod(tf.maximum(given, 1))
    return tf.where(given < 0, rest, given)


def _slice_size(whole: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.less(size, 0), whole - begin, size)


def _reduced(axes: tf.Tensor, *source: tf.Tensor) -> tf.Tensor:
    named = tf.reshape(tf.cast(axes, tf.int32), [-1, 1]) % len(source)
    return tf.where(tf.reduce_any(tf.equal(named, tf.range(len(source))), 0), 1, tf.stack(source))
