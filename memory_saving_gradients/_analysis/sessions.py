"""What limits waiting in v1 graphs: dead branches, and the feeds that a fetch needs."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from .._ops import traits
from .._tensorflow import control_flow, graphs
from .contents import passed_on

T = TypeVar("T")

# A predicate's op and output, and the branch taken.
Conditions = frozenset[tuple[tf.Operation, int, int]]


class _Flow(Generic[T]):
    """A fact about each op that follows from its parents', worked out on demand."""

    def __init__(self, rule: Callable[[tf.Operation, dict[tf.Operation, T]], T]) -> None:
        self._rule = rule
        self._facts: dict[tf.Operation, T] = {}

    def of(self, op: tf.Operation) -> T:
        facts, pending = self._facts, [op]
        while op not in facts:
            if missing := [parent for parent in waited_for(pending[-1]) if parent not in facts]:
                pending += missing
            elif (top := pending.pop()) not in facts:
                facts[top] = self._rule(top, facts)
        return facts[op]


def waited_for(op: tf.Operation) -> list[tf.Operation]:
    """An op's parents, without cycles: what a v1 loop's back edges bring, its exits wait for."""
    found = [p for p in _parents(op) if p.type not in traits.V1_BACK_EDGES]
    if op.type not in traits.V1_EXITS:
        return found
    # Depth counts the loops inside this one that the walk has entered from their ends.
    seen, pending = {op}, [(op, 0)]
    for inner, depth in pending:
        for parent in (parent for parent in _parents(inner) if parent not in seen):
            seen.add(parent)
            is_entry, is_exit = parent.type in traits.V1_ENTRIES, parent.type in traits.V1_EXITS
            if is_entry and not depth:
                found.append(parent)
            else:
                pending.append((parent, depth + is_exit - is_entry))
    return found


def _parents(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def may_be_dead(op: tf.Operation) -> bool:
    """Whether it runs only on one branch of a v1 `cond`, other than the one being built.

    The gradient of a `cond` has such ops outside any branch's context, so the edges must tell.
    """
    if not control_flow.has_v1_control_flow(op.graph):
        return False
    flow = graphs.attached(op.graph, "conditions", lambda: _Flow(_conditions))
    pivot = control_flow.current_pivot(op.graph)
    return bool(flow.of(op) - (flow.of(pivot) if pivot else frozenset()))


def _conditions(op: tf.Operation, known: dict[tf.Operation, Conditions]) -> Conditions:
    edges = [known[t.op] | _branch(t) for t in op.inputs if t.op in known]
    if op.type in traits.V1_MERGES:
        return frozenset.intersection(*edges) if edges else frozenset()
    return frozenset().union(*edges, *(known.get(parent, ()) for parent in op.control_inputs))


def _branch(tensor: tf.Tensor) -> Conditions:
    if tensor.op.type not in traits.V1_SWITCHES:
        return frozenset()
    predicate = passed_on(tensor.op.inputs[1])
    if predicate.op.type == "LoopCond":
        return frozenset()
    return frozenset({(predicate.op, predicate.value_index, tensor.value_index)})


class Demands:
    """The placeholders and effects that fetching an op needs, as the bits of a number.

    A Session runs only what its fetches depend on. An op may wait for another only if that demands
    nothing more, or one loss's gradients would need another's feeds, or take from its queue.
    """

    def __init__(self, graph: tf.Graph, is_stateful: Callable[[str], bool]) -> None:
        self._is_stateful, self._count = is_stateful, 0
        # A function gets all its inputs, and runs all its effects.
        self._flow = None if graph.building_function else _Flow(self._demands)

    def of(self, op: tf.Operation) -> int:
        return self._flow.of(op) if self._flow else 0

    def common(self, ops: Sequence[tf.Operation]) -> int:
        """What is there whichever of `ops` runs."""
        shared = -1
        for op in ops:
            shared &= self.of(op)
        return shared

    def _demands(self, op: tf.Operation, known: dict[tf.Operation, int]) -> int:
        demands = 0
        for parent in waited_for(op):
            demands |= known[parent]
        is_fed = op.type in traits.PLACEHOLDERS
        is_effect = self._is_stateful(op.type) and op.type not in traits.V1_CONTROL_FLOW
        if is_fed or (is_effect and op.type not in traits.VARIABLES):
            self._count += 1
            demands |= 1 << self._count
        return demands
