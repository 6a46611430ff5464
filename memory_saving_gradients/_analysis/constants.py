"""The forward ops that TensorFlow runs once, before the first step, and then holds the results of.

Rotary tables and causal masks of a fixed length are such. Left alone, those that are alike become
one. A gate or a copy would make each a constant of its own, which no plan could free.
"""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from .._ops import traits
from .._tensorflow import graphs
from . import effects
from .step import Step, parents

# TensorFlow's default for `max_folded_constant_in_bytes`.
_LARGEST_FOLDED = 10 * 2**20
# Grappler's `kMaxConstantSize`.
_ALWAYS_FOLDED = 100 * 2**10
# Constants of more elements are taken to differ, which spares copying them.
_LARGEST_COMPARED = 1024


def folded_ops(step: Step) -> list[tf.Operation]:
    """Inputs come first."""
    if step.target.may_be_compiled:
        return []
    fixed: dict[tf.Operation, None] = {}
    for op in step.forward:
        if op.type in traits.CONSTANTS or (
            op.inputs and all(parent in fixed for parent in parents(op)) and _is_plain(op)
        ):
            fixed[op] = None
    # Grappler folds a result of any size that is no larger than the arrays that it is made of.
    arrays: set[tf.Operation] = set()
    for op in fixed:
        given = sum(map(static_bytes, op.inputs))
        is_small = all(static_bytes(tensor) <= max(given, _ALWAYS_FOLDED) for tensor in op.outputs)
        if op.type in traits.CONSTANTS or (is_small and arrays.issuperset(t.op for t in op.inputs)):
            arrays.add(op)
    # Any other large result is made in every step, and so are the large ones that lead to it.
    for op in reversed([op for op in fixed if op not in arrays]):
        large = (tensor for tensor in op.outputs if static_bytes(tensor) > _LARGEST_FOLDED)
        if any(reader not in fixed for tensor in large for reader in tensor.consumers()):
            del fixed[op]
    return list(fixed)


def held_constants(step: Step) -> list[tf.Tensor]:
    """One of each folded result that the rest of the step reads."""
    folded = firsts(folded_ops(step))
    read = {
        (folded[op], tensor.value_index): None
        for op in folded
        for tensor in op.outputs
        if op.type not in traits.CONSTANTS or static_bytes(tensor) > _ALWAYS_FOLDED
        if any(reader not in folded for reader in tensor.consumers())
    }
    return [op.outputs[index] for op, index in read]


def firsts(ops: Sequence[tf.Operation], has_waits: bool = True) -> dict[tf.Operation, tf.Operation]:
    """For each of these pure ops, the first that computes the same. Inputs must come first.

    With `has_waits`, ops differ if their control inputs do.
    """
    found: dict[tf.Operation, tf.Operation] = {}
    seen: dict[Hashable, tf.Operation] = {}

    def value(tensor: tf.Tensor) -> Hashable:
        while tensor.op.type in traits.PASSED_THROUGH:
            tensor = tensor.op.inputs[0]
        return found.get(tensor.op, tensor.op), tensor.value_index

    for op in ops:
        if (
            op.type in traits.CONSTANTS
            and (op.outputs[0].shape.num_elements() or 0) > _LARGEST_COMPARED
        ):
            found[op] = op
            continue
        waits = frozenset(op.control_inputs if has_waits else ())
        signature = graphs.signature(op), tuple(map(value, op.inputs)), waits
        found[op] = seen.setdefault(signature, op)
    return found


def static_bytes(tensor: tf.Tensor) -> int:
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def _is_plain(op: tf.Operation) -> bool:
    return (
        op.type not in traits.OPAQUE | traits.SOURCES
        and not effects.is_stateful(op.type)
        and effects.is_orderable(op)
        and all(effects.is_data(t.dtype) and t.shape.is_fully_defined() for t in op.outputs)
    )
