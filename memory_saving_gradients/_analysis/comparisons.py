"""Ops whose result could jump if a copy differed from its original in the last bit.

A GPU's atomic sums, and XLA's fusions, make such copies. A threshold like ReLU's then moves for a
rare element, as it does between two stock runs. But a tensor *ties* with its own maximum in every
row, and an index decides what all later ops compute, so those are taken from the forward pass.
"""

from collections.abc import Iterable

import tensorflow as tf

from .._ops import traits

# More than the arithmetic on any rate or bound takes. What needs more counts as computed.
_MOST_FIXED_OPS = 16
_FIXED = traits.SOURCES | traits.SHAPES | traits.FILLED_LIKE
_CARRIERS = traits.MOVES | traits.SELECTS | traits.FILLED_LIKE


def is_choice(op_type: str, inputs: Iterable[tf.DType], outputs: Iterable[tf.DType]) -> bool:
    """Whether such an op turns measurements into integers, as `argmax` and `top_k` do."""
    if op_type in traits.SHAPES or op_type == "Bitcast":
        return False
    is_measured = any(dtype.is_floating or dtype == tf.bool for dtype in inputs)
    return is_measured and op_type not in traits.SELECTS and any(t.is_integer for t in outputs)


def may_tie(op: tf.Operation) -> bool:
    """Whether it compares two computed tensors, as the gradient of a maximum does."""
    return op.type in traits.COMPARISONS and not any(
        _is_fixed(tensor) or not tensor.dtype.is_floating for tensor in op.inputs[:2]
    )


def tied(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The ops that may tie, with those among `ops` that only carry a tensor to them."""
    among = set(ops)
    found = set(filter(may_tie, among))
    pending = list(found)
    while pending:
        for parent in (tensor.op for tensor in pending.pop().inputs):
            if parent.type in _CARRIERS and parent in among and parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


def _is_fixed(tensor: tf.Tensor) -> bool:
    pending = [tensor.op]
    for _ in range(_MOST_FIXED_OPS):
        op = pending.pop()
        if op.type not in _FIXED:
            is_scalar = bool(op.inputs) and all(t.shape.rank == 0 for t in op.inputs)
            if not (is_scalar or op.type in traits.MOVES or op.type in ("Fill", "Neg")):
                return False
            pending += [t.op for t in op.inputs if t.dtype.is_floating]
        if not pending:
            return True
    return False
