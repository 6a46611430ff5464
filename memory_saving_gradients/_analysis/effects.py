"""What an op does beyond computing its outputs, and whether others can wait for it."""

from functools import cache
from typing import Any

import tensorflow as tf

from .._ops import traits
from .._tensorflow import control_flow, graphs
from .sessions import may_be_dead

# Longer than any gradient formula's run of products. Unbounded, the search would be quadratic.
_LONGEST_RUN = 8


@cache
def is_stateful(op_type: str) -> bool:
    definition = graphs.op_definition(op_type)
    return (
        definition is None
        or definition.is_stateful
        or op_type in traits.HIDDEN_EFFECTS
        # Assign and its kin write to reference variables without being marked stateful.
        or any(argument.is_ref for argument in definition.input_arg)
    )


@cache
def is_data(dtype: tf.DType) -> bool:
    return dtype.base_dtype not in (tf.resource, tf.variant, tf.string)


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def viewed(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor whose buffer this one shares, through any reshapes."""
    while tensor.op.type in traits.VIEWS:
        tensor = tensor.op.inputs[0]
    return tensor


def is_orderable(op: tf.Operation) -> bool:
    """A control edge into or out of v1 control flow would kill its target, or never fire."""
    return not (
        op.type in traits.V1_CONTROL_FLOW or control_flow.in_v1_control_flow(op) or may_be_dead(op)
    )


def may_be_regrouped(op: tf.Operation) -> bool:
    """Whether Grappler may swap one of the op's inputs for a constant of a later op's.

    It passes a constant up a run of like ops, one op at a time.
    """
    for family in (family for family in (traits.SCALING, traits.ADDING) if op.type in family):
        run = {op}
        for _ in range(_LONGEST_RUN):
            run = {
                reader for o in run for reader in o.outputs[0].consumers() if reader.type in family
            }
            if any(_is_known(tensor.op) for reader in run for tensor in reader.inputs):
                return True
    return False


def _is_known(op: tf.Operation, depth: int = _LONGEST_RUN) -> bool:
    """Whether it is a constant, or Grappler makes it one, as it does `sqrt(cast(width))`."""
    if op.type in traits.CONSTANTS or not (op.inputs and depth) or is_stateful(op.type):
        return bool(op.type in traits.CONSTANTS)
    if op.type in traits.SHAPES:
        return all(tensor.shape.is_fully_defined() for tensor in op.inputs)
    return all(_is_known(tensor.op, depth - 1) for tensor in op.inputs)


def through_identities(tensor: tf.Tensor) -> tf.Tensor:
    """A custom gradient passes several tensors through one op, each by itself."""
    while tensor.op.type == "IdentityN":
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
