"""Finds the ops of one training step, splits them into two passes and puts them in order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
import tensorflow as tf

from .. import _op_types
from . import effects, private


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
    """The gradients of the losses, where the backward pass starts."""
    results: Sequence[tf.Tensor]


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


def find_step(
    losses: Sequence[tf.Tensor],
    seeds: Sequence[tf.Tensor],
    results: Sequence[tf.Tensor],
    first_new: int,
) -> Step:
    """`first_new` is the creation index of the first op that differentiation added."""
    graph = losses[0].graph
    ancestors = ancestry([*losses, *results])
    ops = sorted(ancestors, key=private.creation_index)
    number = {op: index for index, op in enumerate(ops)}
    new = next((i for i, op in enumerate(ops) if private.creation_index(op) >= first_new), len(ops))
    dag = nx.DiGraph()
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

    # When each forward value was last used tells which backward ops should come first.
    last_use: dict[int, int] = {}
    for index in range(new):
        for parent in dag.pred[index]:
            last_use[parent] = index

    def priority(index: int) -> tuple[int, int]:
        if index not in backward:
            return 0, index if index < new else -1
        activations = [
            last_use.get(parent, parent)
            for parent in dag.pred[index]
            if parent < new and ops[parent].type not in _op_types.SOURCES | _op_types.SHAPES
        ]
        return 1, -max(activations, default=new)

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
    )
