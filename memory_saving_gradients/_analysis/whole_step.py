"""Divides a finished function into phases: gradient calls, each with the ops round it."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from .._ops import traits
from .._tensorflow.functions import Made
from . import effects
from .buffers import key
from .step import GradientCall, Surroundings, ancestry, descendants, walk_back

# Calls that share only smaller tensors, such as a mask or the inputs' casts, are planned apart.
_SHARED_ELEMENTS = 2**12

Live = dict[tf.Operation, list[tf.Operation]]


@dataclass(frozen=True)
class Phase:
    calls: Sequence[GradientCall]
    """They share a forward pass, and so must share a plan."""
    surroundings: Surroundings


def live_ops(graph: tf.Graph) -> Live:
    """All that a finished function runs, with their parents."""
    return walk_back([*(tensor.op for tensor in graph.outputs), *graph.control_outputs])


def outermost(calls: Sequence[GradientCall]) -> list[GradientCall]:
    """Leaves out the calls whose gradients are part of a later call's forward pass."""
    forward = ancestry((loss for call in calls[1:] for loss in call.losses), controls=False)
    return [call for call in calls if not any(seed.op in forward for seed in call.seeds)]


def groups(calls: Sequence[GradientCall]) -> list[list[GradientCall]] | None:
    """The calls that share activations, in order. None if an update comes between two such."""
    found: list[list[GradientCall]] = []
    earlier: list[set[tf.Operation]] = []
    for call in calls:
        forward = ancestry(call.losses)
        large = set(filter(_is_large, ancestry(call.losses, controls=False)))
        first = next((i for i, ops in enumerate(earlier) if not ops.isdisjoint(large)), len(found))
        joined = [other for group in found[first:] for other in group]
        if any(seed.op in forward for other in joined for seed in other.seeds):
            return None
        found[first:], earlier[first:] = [[*joined, call]], [large.union(*earlier[first:])]
    return found


def phases(grouped: Sequence[Sequence[GradientCall]]) -> list[Phase]:
    """One phase for each group of calls. An op runs in the first phase that it can."""
    graph = grouped[0][0].graph
    live = live_ops(graph)
    needs = [
        ancestry(tensor for call in group for tensor in (*call.losses, *call.results))
        for group in grouped
    ]
    done: set[tf.Operation] = set()
    lasting: list[tf.Tensor] = []
    found = []
    for index, group in enumerate(grouped):
        later = [call for other in grouped[index + 1 :] for call in other]
        losses = [loss for call in later for loss in call.losses]
        starts = [*filter(_is_large, ancestry(losses, controls=False))]
        starts += [tensor.op for call in later for tensor in (*call.losses, *call.seeds)]
        starts = [op for op in starts if op not in needs[index] and op not in done]
        own = {*live, *needs[index]} - done - (descendants(starts, live) - set(needs[index]))
        outputs = set(map(key, graph.outputs))
        results = [
            tensor
            for op in sorted(own, key=lambda op: op.name)
            for tensor in op.outputs
            if key(tensor) in outputs or any(r in live and r not in own for r in tensor.consumers())
        ]
        rest = [op for op in live if op in own and op not in needs[index]]
        found.append(Phase(group, Surroundings(rest, frozenset(done), results, tuple(lasting))))
        done |= own
        lasting += [t for t in results if t.op.type not in traits.SOURCES]
    return found


def _is_large(op: tf.Operation) -> bool:
    return op.type not in traits.SOURCES and any(
        effects.is_differentiable(tensor)
        and (tensor.shape.num_elements() or _SHARED_ELEMENTS) >= _SHARED_ELEMENTS
        and effects.viewed(tensor).op.type not in traits.SOURCES
        for tensor in op.outputs
    )


def is_draft(made: Made) -> bool:
    """A trace that makes variables never runs, unless a first value depends on its inputs."""
    values = [value for _, value in made.initializers if tf.is_symbolic_tensor(value)]
    return bool(made.variables) and not any(op.type == "Placeholder" for op in ancestry(values))
