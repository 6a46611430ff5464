"""The one place that says what may be recomputed: for plans, for regions and for loops."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from .._ops import traits
from .._target import may_mix_kernels
from .._tensorflow import graphs
from ..policies import CheckpointPolicy
from . import comparisons, contents, effects

STATEFUL = "it is stateful"
UNREPEATABLE = "under auto-clustering, a copy of it may draw other numbers"
CONTROL_FLOW = "it is in v1 control flow, or read there"
HANDLES = "it handles lists, resources or strings"
CHOICE = "it makes a discrete choice, which a copy could make otherwise"
TIE = "it compares tensors that may tie, which their copies might not"

SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
# The bodies of loops and conditionals are regions of their own.
_NOT_IN_REGIONS = traits.SOURCES | traits.LOOPS | traits.BRANCHES


def obstacle(op: tf.Operation) -> str | None:
    """Why `op` cannot be recomputed, if it cannot."""
    if not effects.is_stateful(op.type) and not effects.is_orderable(op):
        return CONTROL_FLOW
    if comparisons.may_tie(op):
        return TIE
    reason = kind_obstacle(op.type, [t.dtype for t in op.inputs], [t.dtype for t in op.outputs])
    return (_hidden_obstacle(op) or reason) if reason in (None, CHOICE) else reason


def _hidden_obstacle(op: tf.Operation) -> str | None:
    """Why an op that TensorFlow calls stateless may not run twice, with all that is inside it."""
    inside = contents.kinds_inside([op])[op] if op.type in traits.OPAQUE else frozenset()
    return effect_among(inside | {op.type}, op.graph)


def effect_among(kinds: frozenset[str], graph: tf.Graph) -> str | None:
    """Why ops of these types could do or give something else in a second run."""
    if any(map(effects.is_stateful, kinds)):
        return STATEFUL
    return UNREPEATABLE if kinds & traits.SEEDED and may_mix_kernels(graph) else None


def kind_obstacle(
    op_type: str, inputs: Sequence[tf.DType], outputs: Sequence[tf.DType]
) -> str | None:
    """The reasons that need no graph, and so hold for an eager op too."""
    if effects.is_stateful(op_type):
        return STATEFUL
    if not all(map(effects.is_data, (*inputs, *outputs))):
        return HANDLES
    return CHOICE if comparisons.is_choice(op_type, inputs, outputs) else None


def plan_obstacle(op: tf.Operation, is_early: bool) -> str | None:
    """Why the planner may not copy an op, if so."""
    reason = obstacle(op)
    # A gradient formula's own choice, such as softmax's pivot, suits any copy that it reads.
    return None if reason == CHOICE and is_early else reason


def may_replay(op: tf.Operation, inside: frozenset[str]) -> bool:
    """Whether a loop's or a branch's replay may run the op, with the op types `inside` it.

    A replay makes both sides of a comparison anew, so only effects and indices must be kept. The
    caller sees to it that variables still hold what they did.
    """
    harmless = traits.READS | traits.CALLS | traits.LOOPS | traits.BRANCHES
    if effect_among((inside | {op.type}) - harmless, op.graph):
        return False
    is_stackable = all(t.dtype.is_integer and t.shape.rank is not None for t in op.outputs)
    return not (is_stackable and op.type != "Where" and obstacle(op) == CHOICE)


def masks_of_draws(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The boolean masks of draws that cannot be repeated. Each is smaller than its draw."""
    return {op for op in _noise(ops) if [t.dtype for t in op.outputs] == [tf.bool]}


def _noise(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """Draws that cannot be repeated, and what is made of nothing else."""
    fixed, noise = shape_arithmetic(ops), set[tf.Operation]()
    for op in ops:
        varying = [tensor for tensor in op.inputs if tensor.op not in fixed]
        is_draw = not any(
            effects.is_differentiable(t) or t.dtype == tf.resource for t in varying
        ) and (effects.is_stateful(op.type) or _hidden_obstacle(op))
        if is_draw or (varying and noise.issuperset(tensor.op for tensor in varying)):
            noise.add(op)
    return noise


def region_may_drop(op: tf.Operation) -> bool:
    return (
        op.type not in _NOT_IN_REGIONS
        and not obstacle(op)
        and not any(map(_reads_reference, op.inputs))
    )


def region_drops(
    ops: Sequence[tf.Operation], verdicts: Mapping[tf.Operation, CheckpointPolicy]
) -> frozenset[tf.Operation]:
    """All that a region may drop and that is worth it."""
    fixed = shape_arithmetic(ops)
    # A dropout mask is smaller than the stateful draw that it would be recomputed from.
    noise = _noise(ops)
    saved = {op for op in ops if verdicts.get(op) in SAVED}
    for op in reversed(ops):
        if op.type in traits.VIEWS and op in saved and op.inputs[0].op not in verdicts:
            saved.add(op.inputs[0].op)
    return frozenset(
        op
        for op in ops
        if op not in fixed
        and op not in saved
        and (op not in noise or verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE)
        and region_may_drop(op)
    )


def _reads_reference(tensor: tf.Tensor) -> bool:
    """Whether it shares memory with a reference variable, which an update may overwrite."""
    return graphs.is_reference(effects.viewed(tensor).dtype)


def shape_arithmetic(ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    """The constants and shapes among `ops`, and the short lists of integers computed from them."""
    fixed: set[tf.Operation] = set()
    for op in ops:
        if (
            op.type in traits.SHAPES
            or op.type in traits.CONSTANTS
            or (
                not effects.is_stateful(op.type)
                and op.inputs
                and all(tensor.op in fixed for tensor in op.inputs)
                and all(t.dtype.is_integer and t.shape.rank in (0, 1) for t in op.outputs)
            )
        ):
            fixed.add(op)
    return fixed
