"""Asks a policy about the forward ops, and checks its demands against the other options."""

import warnings
from collections.abc import Callable, Sequence

import tensorflow as tf

from .._mistakes import UsageError
from .._ops import traits
from ..policies import CheckpointPolicy, Policy, _ask, _label, _unmatched
from . import recomputable
from .recomputable import shape_arithmetic

Verdicts = dict[tf.Operation, CheckpointPolicy]


def ask_policy(
    policy: Policy | None, ops: Sequence[tf.Operation], warn: Callable[[str], None] = warnings.warn
) -> Verdicts:
    """The verdicts on those of `ops` that make activations."""
    if policy is None:
        return {}
    # Constants, variables and arithmetic on shapes are not activations. A policy that says
    # "recompute all the rest" does not mean them.
    fixed = shape_arithmetic(ops)
    asked = [op for op in ops if op not in fixed and op.type not in traits.SOURCES and op.outputs]
    warn_unmatched(policy, asked, warn)
    verdicts = {op: verdict for op in asked if (verdict := _ask(policy, op))}
    for op, verdict in verdicts.items():
        if verdict is CheckpointPolicy.MUST_RECOMPUTE and (reason := recomputable.obstacle(op)):
            raise conflict(policy, op, reason)
    return verdicts


def warn_unmatched(
    policy: Policy, ops: Sequence[tf.Operation], warn: Callable[[str], None] = warnings.warn
) -> None:
    if unmatched := _unmatched(policy, ops):
        warn(
            f"In the policy {_label(policy)}, {', '.join(unmatched)} matches no op of "
            f"the forward pass. It has ops such as {[(op.name, op.type) for op in ops[:3]]}."
        )


def conflict(policy: Policy, op: tf.Operation, reason: str) -> UsageError:
    return UsageError(
        f"The policy {_label(policy)} must recompute op {op.name!r} ({op.type}), but "
        f"{reason}. Return PREFER_RECOMPUTE or None for that op."
    )
