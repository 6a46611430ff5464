"""Folds views into the buffers that they share, and picks the buffers worth planning."""

import copy
from collections.abc import Callable, Iterable

import tensorflow as tf

from .._ops import record_of, traits
from .._tensorflow import graphs
from . import contents, effects
from .constants import folded_ops
from .fusion import Fusion
from .shapes import Shapes
from .step import Merged, Step

# Tensors are unhashable inside a tf.function.
Key = tuple[tf.Operation, int]

# The smallest tensors, up to this share of all bytes, are always kept. That leaves the planner a
# tenth of the ops, and spares it recomputing the statistics of every normalisation.
_NEGLIGIBLE = 0.001


def key(tensor: tf.Tensor) -> Key:
    return tensor.op, tensor.value_index


def is_view(op: tf.Operation, shapes: Shapes) -> bool:
    """Whether the op's output shares its first input's buffer, at these shapes."""
    if op.type in traits.MAYBE_VIEWS:
        return shapes.elements(op.inputs[0]) == shapes.elements(op.outputs[0])
    rule = record_of(op).is_view
    return rule(op, shapes) if rule else op.type in traits.VIEWS


def copying_reads(step: Step) -> dict[tf.Operation, None]:
    """The reads that allocate, since the step also uses their variables by rows.

    Grappler removes one whose value nothing needs.
    """
    ops = () if step.target.is_compiled else (*step.forward, *step.backward)
    by_rows = {op.inputs[0].op for op in ops if op.type in traits.BY_ROWS}
    if not by_rows:
        return {}
    needed = {tensor.op for op in ops if op.type not in traits.SHAPES for tensor in op.inputs}
    reads = (op for op in ops if op.type in traits.WHOLE_READS and op in needed)
    return dict.fromkeys(op for op in reads if op.inputs[0].op in by_rows)


class Buffers:
    def __init__(self, step: Step, shapes: Shapes, fusion: Fusion | None) -> None:
        """What XLA fuses into its readers counts as a view of what it is made from."""
        self._shapes, self._fusion = shapes, fusion
        self._bases: dict[tf.Operation, tf.Tensor] = {}
        self.passed: dict[Key, tf.Tensor] = {}
        """The outputs of loops that are their inputs unchanged, each with its buffer's owner."""
        self.sizes: dict[Key, int] = {}
        """The bytes of each buffer that the step allocates."""
        folded, copies = set(folded_ops(step)), copying_reads(step)
        ops = (*step.forward, *step.backward)
        entries = (tensor for op in ops if isinstance(op, Merged) for tensor in op.inputs)
        stored = {effects.viewed(tensor).op for tensor in entries}
        for op in ops:
            if is_view(op, shapes) and effects.is_orderable(op):
                self._bases[op] = self.base(op.inputs[0])
            elif (
                fusion and op not in stored and (source := fusion.source(op, self.base)) is not None
            ):
                self._bases[op] = source
            elif (op.type not in traits.SOURCES and op not in folded) or op in copies:
                (body,) = contents.bodies_of(op) if op.type in traits.LOOPS else (None,)
                for index, tensor in enumerate(op.outputs):
                    if body and contents.is_invariant(body, index):
                        self.passed[op, index] = self.base(op.inputs[index])
                    else:
                        self.sizes[key(tensor)] = self._allocated(tensor)
        lasting = [key(tensor) for op in step.forward for tensor in op.outputs]
        lasting += [key(self.base(tensor)) for tensor in step.gradients]
        self.threshold = _threshold(self.sizes.get(buffer, 0) for buffer in lasting)
        """Buffers of fewer bytes are left out of the problem."""

    def base(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor that owns the buffer."""
        return self._bases.get(tensor.op, self.passed.get(key(tensor), tensor))

    def swapped(self, swap: Callable[[tf.Tensor], tf.Tensor]) -> "Buffers":
        """A copy in which `swap` has replaced each buffer's owner."""
        other = copy.copy(self)
        other._bases = {op: swap(base) for op, base in self._bases.items()}  # noqa: SLF001
        other.passed = {place: swap(base) for place, base in self.passed.items()}
        return other

    def is_view(self, op: tf.Operation) -> bool:
        return op in self._bases

    def is_mutable(self, tensor: tf.Tensor) -> bool:
        """Whether it is a reference variable's own memory, which an update overwrites."""
        return graphs.is_reference(self.base(tensor).dtype)

    def _allocated(self, tensor: tf.Tensor) -> int:
        op = tensor.op
        if graphs.is_reference(tensor.dtype):
            return 0
        # tf.custom_gradient passes its arguments through an IdentityN and ignores those outputs.
        if op.type == "IdentityN" and not tensor.consumers():
            return 0
        if tensor.dtype == tf.variant:
            return self._list_bytes(tensor)
        return self._fusion.stored_bytes(tensor) if self._fusion else self._shapes.bytes(tensor)

    def _list_bytes(self, items: tf.Tensor) -> int:
        """One that is made like another is as large as that, once it is filled."""
        if (other := _made_like(items)) is not None:
            return self.sizes.get(key(self.base(other)), 0)
        return _rows_bytes(*self._shapes.real_tensor(items))


def _made_like(items: tf.Tensor) -> tf.Tensor | None:
    op = items.op
    if op.type in traits.LOOPS and (start := op.inputs[items.value_index].op).inputs:
        length = start.inputs[-1].op
        is_unset = (start.type, length.type) == ("TensorListReserve", "TensorListLength")
        return length.inputs[0] if is_unset else None
    return op.inputs[0] if op.type == "ZerosLike" else None


def _rows_bytes(items: tf.Tensor, shapes: Shapes) -> int:
    """A list is as large as the tensor that it is split from, or stacked into."""
    op = items.op
    if op.type == "TensorListFromTensor":
        return shapes.bytes(op.inputs[0])
    if op.type not in traits.LOOPS:
        return 0
    if contents.is_invariant(contents.bodies_of(op)[0], items.value_index):
        return _rows_bytes(contents.passed_on(op.inputs[items.value_index]), shapes)
    readers = items.consumers()
    for reader in readers:
        if reader.type == "TensorListStack" and reader in shapes:
            return shapes.bytes(reader.outputs[0])
        readers += reader.outputs[0].consumers() if reader.type in traits.IDENTITIES else []
    return 0


def _threshold(sizes: Iterable[int]) -> int:
    ascending = sorted(sizes)
    allowance = _NEGLIGIBLE * sum(ascending)
    for size in ascending:
        allowance -= size
        if allowance < 0:
            return size
    return 1
