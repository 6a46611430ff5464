"""Notes which ops of a graph are in regions. The forward pass itself is left as it is."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from ..._analysis.recomputable import region_drops, region_may_drop
from ..._analysis.verdicts import ask_policy
from ..._target import Target
from ..._tensorflow import graphs
from ..._tensorflow.control_flow import differentiated_bodies
from ...policies import Policy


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
    """A graph's regions, in the order in which they ended."""
    return graphs.attached(graph, "regions", list)


def mark_region(ops: Sequence[tf.Operation], policy: Policy | None, warn: bool = True) -> None:
    """Makes a region of `ops`, and one of each branch and loop body among them."""
    if not ops:
        return
    groups = [ops]
    for group in groups:
        groups += [body.get_operations() for op in group for body in differentiated_bodies(op)]
    say = warnings.warn if warn else lambda _: None
    verdicts = ask_policy(policy, [op for group in groups for op in group], say)
    is_compiled = Target.of(ops[0].graph).may_be_compiled
    for group in filter(None, groups):
        members, known = frozenset(group), regions_of(group[0].graph)
        inner = [region for region in known if region.ops <= members]
        if not (inner and inner[-1].ops == members):
            height = 1 + max((region.height for region in inner), default=-1)
            known.append(Region(members, region_drops(group, verdicts), height, is_compiled))


def carry_regions(source: tf.Graph, copies: Mapping[tf.Operation, Iterable[tf.Operation]]) -> None:
    """Gives the copies of a graph's ops the regions that the originals are in."""
    for region in regions_of(source):
        ops, dropped = (
            frozenset(copy for op in part for copy in copies.get(op, ()))
            for part in (region.ops, region.dropped)
        )
        if ops:
            graph = next(iter(ops)).graph
            safe = frozenset(filter(region_may_drop, dropped))
            is_compiled = region.is_compiled or Target.of(graph).may_be_compiled
            regions_of(graph).append(Region(ops, safe, region.height, is_compiled))
