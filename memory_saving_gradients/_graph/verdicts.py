"""Asks a policy about the forward ops, and checks its demands against the other options."""

import warnings
from collections.abc import Sequence

import tensorflow as tf

from .. import _op_types, policies
from ..policies import CheckpointPolicy, Policy
from . import effects

Verdicts = dict[tf.Operation, CheckpointPolicy]


def ask_policy(policy: Policy | None, ops: Sequence[tf.Operation], warn: bool = True) -> Verdicts:
    """The verdicts on those of `ops` that make activations."""
    if policy is None:
        return {}
    # Constants, variables and arithmetic on shapes are not activations. A policy that says
    # "recompute all the rest" does not mean them.
    fixed = shape_arithmetic(ops)
    asked = [
        op for op in ops if op not in fixed and op.type not in _op_types.SOURCES and op.outputs
    ]
    if warn:
        warn_unmatched(policy, asked)
    verdicts = {op: verdict for op in asked if (verdict := policies._ask(policy, op))}
    for op, verdict in verdicts.items():
        if verdict is CheckpointPolicy.MUST_RECOMPUTE and (reason := effects.obstacle(op)):
            raise conflict(policy, op, reason)
    return verdicts


def warn_unmatched(policy: Policy, ops: Sequence[tf.Operation]) -> None:
    if unmatched := policies._unmatched(policy, ops):
        warnings.warn(
            f"In the policy {policies._label(policy)}, {', '.join(unmatched)} matches no op of "
            f"the forward pass. It has ops such as {[(op.name, op.type) for op in ops[:3]]}.",
            stacklevel=2,
        )


def shape_arithmetic(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The constants and shapes among `ops`, and the short lists of integers computed from them."""
    fixed: set[tf.Operation] = set()
    for op in ops:
        if (
            op.type in _op_types.SHAPES
            or op.type == "Const"
            or (
                not effects.is_stateful(op.type)
                and op.inputs
                and all(tensor.op in fixed for tensor in op.inputs)
                and all(t.dtype.is_integer and t.shape.rank in (0, 1) for t in op.outputs)
            )
        ):
            fixed.add(op)
    return fixed


def conflict(policy: Policy, op: tf.Operation, reason: str) -> ValueError:
    return ValueError(
        f"The policy {policies._label(policy)} must recompute op {op.name!r} ({op.type}), but "
        f"{reason}. Return PREFER_RECOMPUTE or None for that op."
    )
