"""Shapes at the planned sizes and at others, so that no rule rests on two sizes being alike."""

import math
from collections.abc import Iterable, Sequence

import tensorflow as tf

from ..._tensorflow import op_types
from ..shapes import Shape, Shapes

# One dimension's size at the planned shapes, and then at the others if any shape is open.
Size = tuple[int, ...]


class Sizes:
    def __init__(self, ops: Sequence[tf.Operation], shapes: Shapes) -> None:
        """`ops` come after their inputs."""
        planned = (
            shapes if all(op in shapes for op in ops) else shapes.of_other(ops, shapes.assumed)
        )
        self.planned = planned
        self._probes = [planned]
        if planned.assumed:
            static = {t.name: t.shape for op in ops for t in op.outputs}
            others = {n: _other(s, static[n]) for n, s in planned.assumed.items() if n in static}
            self._probes.append(planned.of_other(ops, others))
        self.one: Size = (1,) * len(self._probes)
        self._unsure: set[tf.Operation] = set()
        for op in ops:
            is_open = not all(tensor.shape.is_fully_defined() for tensor in op.outputs)
            is_guessed = any(op in probe.guessed for probe in self._probes)
            if is_open and (is_guessed or any(t.op in self._unsure for t in op.inputs)):
                self._unsure.add(op)

    def of(self, tensor: tf.Tensor) -> tuple[Size, ...]:
        return tuple(zip(*(probe.of(tensor) for probe in self._probes), strict=False))

    def are_sure(self, op: tf.Operation) -> bool:
        """Not if a size depends on the data, or on a loop."""
        tensors = (*op.inputs, *op.outputs)
        is_ranked = all(len({len(p.of(t)) for p in self._probes}) == 1 for t in tensors)
        is_known = op.type not in op_types.SOURCES and op in self.planned
        return is_known and is_ranked and self._unsure.isdisjoint(t.op for t in tensors)

    def product(self, sizes: Iterable[Size]) -> Size:
        return tuple(map(math.prod, zip(self.one, *sizes, strict=True)))


def _other(shape: Shape, static: tf.TensorShape) -> Shape:
    """A larger batch, and shorter lengths, since a table of positions may have no more rows."""
    open_ = [True] * len(shape) if static.rank is None else [size is None for size in static]
    return tuple(
        size if not is_open else 3 * size if not axis else size // 2 if size > 3 else size + 4
        for axis, (size, is_open) in enumerate(zip(shape, open_, strict=True))
    )
