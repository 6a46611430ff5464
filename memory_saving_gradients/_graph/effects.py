"""Which ops are safe to run a second time."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from .. import _op_types
from .._analysis import comparisons
from .._analysis.sessions import may_be_dead
from . import private

STATEFUL = "it is stateful"
CONTROL_FLOW = "it is in v1 control flow, or read there"
HANDLES = "it handles lists, resources or strings"
CHOICE = "it makes a discrete choice, which a copy could make otherwise"
TIE = "it compares tensors that may tie, which their copies might not"

# Longer than any gradient formula's run of products. Unbounded, the search would be quadratic.
_LONGEST_RUN = 8


@cache
def is_stateful(op_type: str) -> bool:
    definition = private.op_definition(op_type)
    return (
        definition is None
        or definition.is_stateful
        or op_type in _op_types.HIDDEN_EFFECTS
        # Assign and its kin write to reference variables without being marked stateful.
        or any(argument.is_ref for argument in definition.input_arg)
    )


def is_data(dtype: tf.DType) -> bool:
    return dtype.base_dtype not in (tf.resource, tf.variant, tf.string)


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def is_orderable(op: tf.Operation) -> bool:
    """A control edge across the border of v1 control flow would kill its target, or never fire."""
    return not (
        op.type in _op_types.V1_CONTROL_FLOW or private.in_v1_control_flow(op) or may_be_dead(op)
    )


def may_be_regrouped(op: tf.Operation) -> bool:
    """Whether Grappler may swap one of the op's inputs for a constant of a later op's.

    It passes a constant up a run of like ops, one op at a time.
    """
    for family in (family for family in _op_types.REGROUPED if op.type in family):
        run = {op}
        for _ in range(_LONGEST_RUN):
            run = {
                reader for o in run for reader in o.outputs[0].consumers() if reader.type in family
            }
            if any(tensor.op.type == "Const" for reader in run for tensor in reader.inputs):
                return True
    return False


def obstacle(op: tf.Operation) -> str | None:
    """Why `op` cannot be recomputed, if it cannot."""
    if not is_stateful(op.type) and not is_orderable(op):
        return CONTROL_FLOW
    if comparisons.may_tie(op):
        return TIE
    return kind_obstacle(op.type, [t.dtype for t in op.inputs], [t.dtype for t in op.outputs])


def kind_obstacle(
    op_type: str, inputs: Sequence[tf.DType], outputs: Sequence[tf.DType]
) -> str | None:
    """The reasons that need no graph, and so hold for an eager op too."""
    if is_stateful(op_type):
        return STATEFUL
    if not all(map(is_data, (*inputs, *outputs))):
        return HANDLES
    return CHOICE if comparisons.is_choice(op_type, inputs, outputs) else None
