"""The step as it will be once its loops over chunks are built, worked out with no edit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import tensorflow as tf

from ..._analysis import effects
from ..._analysis.buffers import Key, key
from ..._analysis.sessions import waited_for
from ..._analysis.step import Merged, Step
from ..._ops import traits
from ..._planner.problem import Chunks
from .axes import operands
from .grouping import Grouping, Loop, untransposed


@dataclass(frozen=True)
class Chunked:
    """The part of a change that puts ops into loops."""

    grouping: Grouping
    ops: Sequence[Merged]
    """One for each loop."""


def merged(loop: Loop, chunks: Chunks, seconds: float) -> Merged:
    exits = [split.op.outputs[at] for split, at in loop.exits]
    sources = ((tensor, untransposed(loop, tensor)) for tensor, _ in loop.entries)
    entries = [tensor if source is None else source for tensor, source in sources]
    last = loop.splits[-1].op
    ops = [split.op for split in loop.splits]
    return Merged(last.name, last.device, entries, exits, loop.waits, ops, chunks, seconds)


def merged_step(step: Step, chunked: Chunked, needed: Iterable[tf.Tensor | tf.Operation]) -> Step:
    """The step with each loop in the place of the last op that it ends, and its readers after.

    A loss that shares a loop with its gradient so becomes part of the backward pass.
    """
    dag, nodes = _dependencies(chunked, needed)
    place: dict[Any, int] = {op: at for at, op in enumerate((*step.forward, *step.backward))}
    backward, early = set(step.backward), set(step.early)
    for op in chunked.ops:
        if ends := [tensor.op for tensor in op.outputs if tensor.op in place]:
            place[op] = max(map(place.__getitem__, ends))
            backward.update([] if backward.isdisjoint(op.members) else [op])
            early.update([op] if early.issuperset(ends) else [])
    for at in nx.topological_sort(dag):
        if any(nodes[parent] in backward for parent in dag.pred[at]):
            backward.add(nodes[at])
    order = nx.lexicographical_topological_sort(
        dag, lambda at: (nodes[at] in backward, place.get(nodes[at], -1))
    )
    ops = [nodes[at] for at in order if nodes[at] in place]
    forward = [op for op in ops if op not in backward]
    made = {key(tensor) for op in ops for tensor in op.outputs}
    return replace(
        step,
        forward=forward,
        backward=[op for op in ops if op in backward],
        early=frozenset(early.intersection(forward)),
        losses=[loss for loss in step.losses if key(loss) in made] or step.seeds,
        sizers=frozenset(chunked.grouping.sizers),
    )


def _dependencies(
    chunked: Chunked, needed: Iterable[tf.Tensor | tf.Operation]
) -> tuple["nx.DiGraph[int]", list[Any]]:
    """Between all that will run: ops, loops, and (as its key) each shape that is worked out."""
    grouping = chunked.grouping
    makers = {key(tensor): op for op in chunked.ops for tensor in op.outputs}
    derived, sizers = set(grouping.derived), set(grouping.sizers)

    def values(tensors: Iterable[tf.Tensor]) -> list[Any]:
        return [makers.get(key(tensor), tensor.op) for tensor in tensors]

    def shapes(tensors: Iterable[tf.Tensor]) -> list[Key | tf.Operation | Merged]:
        open_ = (tensor for tensor in tensors if not tensor.shape.is_fully_defined())
        return [key(t) if key(t) in derived else makers.get(key(t), t.op) for t in open_]

    def before(node: Any) -> list[Any]:
        if isinstance(node, tuple):
            # Some operands are themselves shapes, and are needed for their values.
            whole = (t for t in operands(node[0]) if t.dtype.is_integer and key(t) not in derived)
            return [*shapes(operands(node[0])), *values(whole)]
        if isinstance(node, Merged):
            made = (
                tensor for op in node.members for tensor in op.outputs if key(tensor) in derived
            )
            return [*values(node.inputs), *node.control_inputs, *shapes(made)]
        if node in sizers:
            return shapes(operands(node))
        if node.type in traits.V1_CONTROL_FLOW:
            others = (op for op in waited_for(node) if op not in grouping.gone)
            return [*values(t for t in node.inputs if key(t) in makers), *others]
        is_stateful = effects.is_stateful(node.type)
        waits = (op for op in node.control_inputs if is_stateful or op not in grouping.gone)
        return [*values(node.inputs), *waits]

    nodes: list[Any] = list(
        dict.fromkeys(n if isinstance(n, tf.Operation) else values([n])[0] for n in needed)
    )
    number = {node: at for at, node in enumerate(nodes)}
    dag: nx.DiGraph[int] = nx.DiGraph()
    for at, node in enumerate(nodes):
        dag.add_node(at)
        for parent in before(node):
            if parent not in number:
                number[parent] = len(nodes)
                nodes.append(parent)
            dag.add_edge(number[parent], at)
    return dag, nodes
