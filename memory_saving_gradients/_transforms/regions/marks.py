"""Notes which ops of a graph are in regions. The forward pass itself is left as it is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from ... import _op_types
from ..._graph import effects, private
from ..._graph.gates import needs_data_gates
from ..._graph.verdicts import Verdicts, ask_policy, shape_arithmetic
from ..._tensorflow.concrete import differentiated_bodies
from ...policies import CheckpointPolicy, Policy

SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
# The bodies of loops and conditionals are regions of their own.
_NOT_COPIED = _op_types.SOURCES | _op_types.LOOPS | _op_types.BRANCHES


@dataclass(frozen=True)
class Region:
    ops: frozenset[tf.Operation]
    dropped: frozenset[tf.Operation]
    """Those that are recomputed, unless an op outside the region reads them."""
    height: int
    """How many levels of regions it holds."""
    is_compiled: bool
    """Whether XLA will run it. A function's backward graph does not tell."""


def regions_of(graph: tf.Graph) -> list[Region]:
    """In the order in which they ended."""
    return private.attached(graph, "regions", list)


def mark_region(ops: Sequence[tf.Operation], policy: Policy | None, warn: bool = True) -> None:
    """Makes a region of `ops`, and one of each branch and loop body among them."""
    if not ops:
        return
    groups = [ops]
    for group in groups:
        groups += [body.get_operations() for op in group for body in differentiated_bodies(op)]
    verdicts = ask_policy(policy, [op for group in groups for op in group], warn)
    is_compiled = needs_data_gates(ops[0].graph)
    for group in filter(None, groups):
        members, known = frozenset(group), regions_of(group[0].graph)
        inner = [region for region in known if region.ops <= members]
        if not (inner and inner[-1].ops == members):
            height = 1 + max((region.height for region in inner), default=-1)
            known.append(Region(members, _dropped(group, verdicts), height, is_compiled))


def carry_regions(source: tf.Graph, copies: Mapping[tf.Operation, Iterable[tf.Operation]]) -> None:
    """Gives the copies of a graph's ops the regions that the originals are in."""
    for region in regions_of(source):
        ops, dropped = (
            frozenset(copy for op in part for copy in copies.get(op, ()))
            for part in (region.ops, region.dropped)
        )
        if ops:
            graph = next(iter(ops)).graph
            safe = frozenset(filter(_may_be_dropped, dropped))
            is_compiled = region.is_compiled or needs_data_gates(graph)
            regions_of(graph).append(Region(ops, safe, region.height, is_compiled))


def _dropped(ops: Sequence[tf.Operation], verdicts: Verdicts) -> frozenset[tf.Operation]:
    fixed = shape_arithmetic(ops)
    # A dropout mask is smaller than the stateful draw that it would be recomputed from.
    noise: set[tf.Operation] = set()
    for op in ops:
        varying = [tensor.op for tensor in op.inputs if tensor.op not in fixed]
        is_draw = effects.is_stateful(op.type) and not any(
            effects.is_differentiable(t) or t.dtype == tf.resource
            for t in op.inputs
            if t.op not in fixed
        )
        if is_draw or (varying and noise.issuperset(varying)):
            noise.add(op)
    saved = {op for op in ops if verdicts.get(op) in SAVED}
    for op in reversed(ops):
        if op.type in _op_types.VIEWS and op in saved and op.inputs[0].op not in verdicts:
            saved.add(op.inputs[0].op)
    return frozenset(
        op
        for op in ops
        if op not in fixed
        and op not in saved
        and (op not in noise or verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE)
        and _may_be_dropped(op)
    )


def _may_be_dropped(op: tf.Operation) -> bool:
    return (
        op.type not in _NOT_COPIED
        and not effects.obstacle(op)
        and not any(map(_reads_reference, op.inputs))
    )


def _reads_reference(tensor: tf.Tensor) -> bool:
    """Whether it shares memory with a reference variable, which an update may overwrite."""
    while tensor.op.type in _op_types.VIEWS:
        tensor = tensor.op.inputs[0]
    return private.is_reference(tensor.dtype)
