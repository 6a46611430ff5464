"""Which ops are safe to run a second time."""

from functools import cache

import tensorflow as tf

from .. import _op_types
from . import private

STATEFUL = "it is stateful"
CONTROL_FLOW = "it is v1 control flow"
HANDLES = "it handles lists, resources or strings"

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


def is_orderable(op: tf.Operation) -> bool:
    """A control edge across the border of v1 control flow would kill its target, or never fire."""
    return op.type not in _op_types.V1_CONTROL_FLOW and not private.in_v1_control_flow(op)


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
    if is_stateful(op.type):
        return STATEFUL
    if not is_orderable(op):
        return CONTROL_FLOW
    if not all(is_data(tensor.dtype) for tensor in (*op.inputs, *op.outputs)):
        return HANDLES
    return None
