"""What a loop needs of the sizes that it is fed, and what it does where they are otherwise.

The axes were chosen at planned sizes, which prove nothing. So each need is proved from the exact
shapes, or tested at run time. Where one fails, the axis is taken to have a single row, which holds
every tensor whole. The loop then takes one turn, and runs the ops as they stood.
"""

from collections.abc import Iterator

import tensorflow as tf

from ..._analysis.buffers import key
from ..._ops import traits
from ..._ops.common.readings import Dims
from ..._ops.common.symbols import Dim, Fact
from .axes import Axis, Rules, Split, operands
from .regions import Loop
from .whole_shapes import WholeShapes


class Guard:
    def __init__(self, loop: Loop, rules: Rules, shapes: WholeShapes) -> None:
        self._rules, self._symbols = rules, shapes.symbols
        self._dims = {key(tensor): shapes.of(tensor) for tensor, axis in loop.entries if axis}
        self._dims |= {key(t): shapes.made(t) for s in loop.splits for t in s.op.outputs}
        self._shapes = shapes
        places = [place for split in loop.splits for place in split.places()]
        lengths = [
            self._symbols.quotient(self._size(tensor, axis), outer * inner)
            for tensor, axis in places
            for outer, inner in [rules.factors(tensor, axis)]
            if outer and inner
        ]
        # Any of the open ones may be fed as 1, and broadcast.
        fixed = [length for length in lengths if isinstance(length, int)]
        self._length = max(fixed) if fixed else self._symbols.largest(lengths)
        needs = [self._symbols.positive(self._length)]
        needs += [self._fits(*place, may_broadcast=True) for place in places]
        needs += [need for split in loop.splits for need in self._needs(split)]
        needs += [
            self._fits(split.op.outputs[at], axis)
            for split, at in loop.exits
            if (axis := split.outputs[at])
        ]
        self.holds = self._symbols.every(needs)
        self.length = self._symbols.choice(self.holds, self._length, 1)

    def dims(self, tensor: tf.Tensor) -> Dims:
        return self._dims[key(tensor)] if key(tensor) in self._dims else self._shapes.of(tensor)

    def around(self, tensor: tf.Tensor, axis: Axis) -> tuple[Dim, Dim]:
        """The tensor is so many runs of the axis, each of whose rows has so many entries."""
        dims, symbols = self.dims(tensor), self._symbols
        outer, inner = self._factors(tensor, axis)
        outer = symbols.choice(self.holds, outer, 1)
        inner = symbols.choice(self.holds, inner, dims[axis.dim])
        before, after = dims[: axis.dim], dims[axis.dim + 1 :]
        return symbols.product([*before, outer]), symbols.product([inner, *after])

    def per_row(self, tensor: tf.Tensor, axis: Axis) -> Dim:
        """How much of the dimension goes with each row of the axis. 0 where it is broadcast."""
        size = self._size(tensor, axis)
        return self._symbols.choice(self.holds, self._symbols.quotient(size, self._length), size)

    def least(self, tensor: tf.Tensor, axis: Axis) -> Dim:
        """The least that a chunk has of the dimension: 1, if it may be broadcast."""
        is_spread = self._fits(tensor, axis) is True or not self._rules.is_plain(tensor, axis)
        return 0 if is_spread else self._symbols.choice(self.holds, 1, 0)

    def _size(self, tensor: tf.Tensor, axis: Axis) -> Dim:
        return self.dims(tensor)[axis.dim]

    def _factors(self, tensor: tf.Tensor, axis: Axis) -> tuple[Dim, Dim]:
        outer, inner = self._rules.factors(tensor, axis)
        known = self._symbols.product([self._length, outer or inner or 1])
        rest = self._symbols.quotient(self._size(tensor, axis), known)
        return outer or rest, inner or rest

    def _fits(self, tensor: tf.Tensor, axis: Axis, may_broadcast: bool = False) -> Fact:
        """Whether it has every row of the axis. One that is broadcast is whole in each chunk."""
        symbols, size = self._symbols, self._size(tensor, axis)
        has_all = symbols.equal(size, symbols.product([self._length, *self._factors(tensor, axis)]))
        if may_broadcast and self._rules.is_plain(tensor, axis):
            return symbols.either(has_all, symbols.equal(size, 1))
        return has_all

    def _needs(self, split: Split) -> Iterator[Fact]:
        op, places, symbols = split.op, split.places(), self._symbols
        sizes = [self._size(*place) for place in places]
        is_plain = all(self._rules.is_plain(*place) for place in places)
        yield from self._shapes.checks(split)
        for at, dim in split.ones:
            yield symbols.equal(self.dims((*operands(op), *op.outputs)[at])[dim], 1)
        # These depend on where a chunk starts, or would count a broadcast row once in each chunk.
        if split.is_placed or not all(split.outputs) or not is_plain:
            yield from (self._fits(*place) for place in places)
        if op.type in traits.RESHAPES:
            steps = (
                symbols.product([self._factors(t, axis)[1], *self.dims(t)[axis.dim + 1 :]])
                for t, axis in places
            )
            yield symbols.equal(*steps)
        if is_plain and op.type in traits.BROADCASTING:
            yield symbols.equal(sizes[-1], symbols.broadcast(sizes))
        elif is_plain or op.type not in traits.RESHAPES:
            yield from (symbols.equal(size, sizes[0]) for size in sizes)
