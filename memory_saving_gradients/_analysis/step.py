"""Finds the ops of one training step, splits them into two passes and puts them in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import networkx as nx
import tensorflow as tf

from .._tensorflow import graphs, op_types
from . import effects


@dataclass(frozen=True)
class Shadows:
    """Ops that never run, and stand for those inside nested calls."""

    calls: dict[tf.Operation, tf.Operation] = field(default_factory=dict)
    """Each shadow's call."""
    stand_ins: dict[tf.Operation, tf.Operation] = field(default_factory=dict)
    """The real op behind each shadow of one that cannot be copied."""


@dataclass
class GradientCall:
    """What stock TensorFlow has just built. A transformation may swap its tensors for others."""

    losses: Sequence[tf.Tensor]
    seeds: Sequence[tf.Tensor]
    """The gradients of the losses, where the backward pass starts."""
    gradients: Any
    """In the structure that the user gets."""
    checkpoints: Sequence[tf.Tensor]
    first_new: int
    """The creation index of the first op that differentiation added."""
    shadows: Shadows = field(default_factory=Shadows)

    @property
    def graph(self) -> tf.Graph:
        return self.losses[0].graph

    @property
    def results(self) -> list[tf.Tensor]:
        return tensors_in(self.gradients, self.graph)


@dataclass(frozen=True)
class Step:
    graph: tf.Graph
    forward: Sequence[tf.Operation]
    backward: Sequence[tf.Operation]
    """The ops that depend on a seed, in the order that frees activations soonest."""
    early: frozenset[tf.Operation]
    """The ops of `forward` that only gradient formulas need."""
    losses: Sequence[tf.Tensor]
    seeds: Sequence[tf.Tensor]
    results: Sequence[tf.Tensor]
    shadows: Shadows

    @property
    def v1_loop(self) -> tf.Operation | None:
        """An op that reads what a v1 loop has kept of each of its steps."""
        return next((op for op in (*self.forward, *self.backward) if op.type == "StackPopV2"), None)


def tensors_in(structure: Any, graph: tf.Graph) -> list[tf.Tensor]:
    parts = tf.nest.flatten(structure, expand_composites=True)
    return [part for part in parts if tf.is_symbolic_tensor(part) and part.graph is graph]


def parents(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def ancestry(tensors: Iterable[tf.Tensor]) -> dict[tf.Operation, list[tf.Operation]]:
    """Every op that the tensors depend on, with its parents."""
    found: dict[tf.Operation, list[tf.Operation]] = {}
    pending = [tensor.op for tensor in tensors]
    while pending:
        op = pending.pop()
        if op not in found:
            found[op] = parents(op)
            pending += found[op]
    return found


def inputs_first(
    roots: Sequence[tf.Operation], follow: Callable[[tf.Tensor], bool]
) -> list[tf.Operation]:
    """The roots in turn, each after the ops that it reads through tensors that `follow` accepts."""
    return _depth_first(roots, lambda op: (t.op for t in op.inputs if follow(t)))


def parents_first(
    roots: Sequence[tf.Operation], before: Mapping[tf.Operation, Sequence[tf.Operation]]
) -> list[tf.Operation]:
    """The roots that are in `before`, each after all that it lists for them, however deeply."""
    return _depth_first([op for op in roots if op in before], before.__getitem__)


def _depth_first(
    roots: Sequence[tf.Operation], before: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> list[tf.Operation]:
    order: list[tf.Operation] = []
    seen: set[tf.Operation] = set()
    pending = [(op, False) for op in reversed(roots)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            pending += [(op, True), *((parent, False) for parent in before(op))]
    return order


def find_step(call: GradientCall) -> Step:
    graph, losses, seeds, results = call.graph, call.losses, call.seeds, call.results
    first_new, shadows = call.first_new, call.shadows
    ancestors = ancestry([*losses, *results])
    place = {op: graphs.creation_index(shadows.calls.get(op, op)) for op in ancestors}
    ops = sorted(ancestors, key=lambda op: (place[op], graphs.creation_index(op)))
    number = {op: index for index, op in enumerate(ops)}
    new = next((i for i, op in enumerate(ops) if place[op] >= first_new), len(ops))
    dag: nx.DiGraph[int] = nx.DiGraph()
    dag.add_nodes_from(range(len(ops)))
    dag.add_edges_from(
        (number[parent], index)
        for index, op in enumerate(ops)
        for parent in ancestors[op]
        if parent.type not in ("NextIteration", "RefNextIteration")
    )
    starts = [number[seed.op] for seed in seeds if seed.op in number]
    if graph.building_function:
        # tf.function will chain effects in the order they were written. The order here must agree,
        # or a gate could close a cycle.
        stateful = [index for index, op in enumerate(ops) if effects.is_stateful(op.type)]
        dag.add_edges_from(pairwise(stateful))
        starts += [index for index in stateful if index >= new]
    backward = {index for layer in nx.bfs_layers(dag, starts) for index in layer}

    # Backward ops go in the reverse of the order in which what they read was last used.
    last_use = {parent: index for index in range(new) for parent in dag.pred[index]}
    due: dict[int, int] = {}

    def reads(index: int) -> list[int]:
        return [due[parent] for parent in dag.pred[index] if parent in due]

    for index, op in enumerate(ops):
        if index in backward or op.type in op_types.SOURCES | op_types.SHAPES:
            continue
        if index < new:
            due[index] = last_use.get(index, index)
        elif reads(index):
            due[index] = max(reads(index))

    def priority(index: int) -> tuple[int, int]:
        if index in backward:
            return 1, -max(reads(index), default=new)
        return 0, index if index < new else -1

    order = list(nx.lexicographical_topological_sort(dag, key=priority))
    forward = order[: len(order) - len(backward)]
    return Step(
        graph,
        [ops[index] for index in forward],
        [ops[index] for index in order[len(forward) :]],
        frozenset(ops[index] for index in forward if index >= new),
        losses,
        seeds,
        results,
        shadows,
    )
