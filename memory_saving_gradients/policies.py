"""Policies: functions that say, op by op, what is saved and what is recomputed.

>>> msg.policies.combine(msg.policies.by_op_type("Softmax"), msg.policies.save_nothing)
combine(by_op_type('Softmax'), save_nothing)
"""

import enum
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ._mistakes import UsageError

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["CheckpointPolicy", "by_name", "by_op_type", "combine", "save_nothing", "save_products"]


class CheckpointPolicy(enum.Enum):
    """A policy's verdict on one op.

    >>> def keep_tanh(op):
    ...     return msg.CheckpointPolicy.MUST_SAVE if op.type == "Tanh" else None
    >>> region = msg.checkpoint(model, policy=keep_tanh)
    """

    MUST_SAVE = enum.auto()
    """Never recomputed. Returning `True` means the same."""
    PREFER_SAVE = enum.auto()
    """Recomputed only if a memory budget cannot be met otherwise."""
    MUST_RECOMPUTE = enum.auto()
    """Never kept from the forward pass."""
    PREFER_RECOMPUTE = enum.auto()
    """The first to go when memory is short. Returning `False` means the same."""


Policy: TypeAlias = Callable[["tf.Operation"], CheckpointPolicy | bool | None]

_MUSTS = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE)


def save_products(op: "tf.Operation") -> CheckpointPolicy | None:
    """Saves matrix products and convolutions.

    >>> region = msg.checkpoint(model, policy=msg.policies.save_products)
    """
    from ._ops import traits

    return CheckpointPolicy.MUST_SAVE if op.type in traits.PRODUCTS else None


def save_nothing(op: "tf.Operation") -> CheckpointPolicy:
    """Prefers to recompute every op. In `combine`, it covers the ops that the others leave.

    >>> tape = msg.GradientTape(memory_budget=0.5, policy=msg.policies.save_nothing)
    """
    return CheckpointPolicy.PREFER_RECOMPUTE


def by_op_type(*types: str, verdict: CheckpointPolicy = CheckpointPolicy.MUST_SAVE) -> Policy:
    """Gives `verdict` to the ops of these types, such as "Softmax".

    >>> tape = msg.GradientTape(policy=msg.policies.by_op_type("Softmax", "Conv2D"))
    """
    return _Matching("by_op_type", types, verdict, lambda op, wanted: op.type == wanted)


def by_name(
    *names: str | re.Pattern[str], verdict: CheckpointPolicy = CheckpointPolicy.MUST_SAVE
) -> Policy:
    """Gives `verdict` to the ops with these names.

    A string matches whole parts of a name, so "dense" covers "model/dense/MatMul" and not
    "model/dense_1/MatMul". A compiled regular expression is searched for anywhere in it.

    >>> tape = msg.GradientTape(policy=msg.policies.by_name("attention"))
    """
    return _Matching("by_name", names, verdict, _has_name)


def combine(*policies: Policy) -> Policy:
    """Asks every policy. A must beats a preference, and an earlier preference beats a later one.

    One policy's `MUST_SAVE` against another's `MUST_RECOMPUTE` is an error.

    >>> policy = msg.policies.combine(msg.policies.save_products, msg.policies.save_nothing)
    """
    for policy in policies:
        if not callable(policy):
            raise TypeError(f"combine takes policies as separate arguments, not {policy!r}.")
    return _Combined(policies)


def _has_name(op: "tf.Operation", name: str | re.Pattern[str]) -> bool:
    if isinstance(name, str):
        return f"/{name.partition(':')[0].strip('/')}/" in f"/{op.name}/"
    return name.search(op.name) is not None


@dataclass(frozen=True, repr=False)
class _Matching:
    kind: str
    wanted: Sequence[str | re.Pattern[str]]
    verdict: CheckpointPolicy
    matches: Callable[["tf.Operation", str | re.Pattern[str]], bool]

    def __post_init__(self) -> None:
        if not self.wanted or not all(isinstance(w, str | re.Pattern) for w in self.wanted):
            raise TypeError(f"{self.kind} takes one or more strings as separate arguments: {self}.")

    def __call__(self, op: "tf.Operation") -> CheckpointPolicy | None:
        return self.verdict if any(self.matches(op, w) for w in self.wanted) else None

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.wanted))})"


@dataclass(frozen=True, repr=False)
class _Combined:
    policies: Sequence[Policy]

    def __call__(self, op: "tf.Operation") -> CheckpointPolicy | None:
        verdicts: dict[CheckpointPolicy, Policy] = {}
        for policy in self.policies:
            if verdict := _ask(policy, op):
                verdicts.setdefault(verdict, policy)
        musts = [verdict for verdict in _MUSTS if verdict in verdicts]
        if len(musts) > 1:
            saver, dropper = (_label(verdicts[verdict]) for verdict in musts)
            raise _PolicyError(
                f"The policy {saver} must save op {op.name!r}, and {dropper} must recompute it. "
                "Narrow one of them, or make it a preference."
            )
        return next(iter(musts or verdicts), None)

    def __repr__(self) -> str:
        return f"combine({', '.join(map(_label, self.policies))})"


class _PolicyError(UsageError):
    pass


def _label(policy: Policy) -> str:
    return getattr(policy, "__name__", repr(policy))


def _ask(policy: Policy, op: "tf.Operation") -> CheckpointPolicy | None:
    try:
        verdict = policy(op)
    except _PolicyError:
        raise
    except Exception as error:
        raise _PolicyError(
            f"The policy {_label(policy)} raised {error!r} on op {op.name!r} ({op.type}). "
            "Return None for the ops that it does not know."
        ) from error
    if isinstance(verdict, bool):
        return CheckpointPolicy.MUST_SAVE if verdict else CheckpointPolicy.PREFER_RECOMPUTE
    if verdict is None or isinstance(verdict, CheckpointPolicy):
        return verdict
    raise _PolicyError(
        f"The policy {_label(policy)} returned {verdict!r} for op {op.name!r} ({op.type}). "
        "Return a CheckpointPolicy, True, False or None."
    )


def _unmatched(policy: Policy, ops: Sequence["tf.Operation"]) -> list[str]:
    """The names and types in a ready-made policy that match none of the ops."""
    if isinstance(policy, _Combined):
        return [name for part in policy.policies for name in _unmatched(part, ops)]
    if isinstance(policy, _Matching):
        return [repr(w) for w in policy.wanted if not any(policy.matches(op, w) for op in ops)]
    return []
