"""Points the gradient ops that TensorFlow has just built at copies of the regions' ops."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import tensorflow as tf

from ..._analysis import comparisons, effects
from ..._analysis.buffers import Key, key
from ..._analysis.sessions import Demands, waited_for
from ..._analysis.step import inputs_first, parents_first, tensors_in
from ..._ops import traits
from ..._ops.pooling import pool_again
from ..._target import Target
from ..._tensorflow import formulas, graphs
from ..._tensorflow.copies import copy_op, dummy
from ..._tensorflow.differentiation import Request
from .. import fills
from ..edits import Edits
from ..fallback import surviving
from ..gates import SCOPE, Gate, hold_in_place, hold_wide, loose_ends
from .marks import Region, regions_of

# The newest forward op that a gradient op depends on, and then the longest path that leads to it.
Lateness = tuple[float, int]


def with_regions(request: Request, differentiate: Callable[[], Any]) -> Any:
    """Differentiates, with the forward graph's regions recomputed."""
    forward, seeds = request.forward, request.seeds
    if not regions_of(forward):
        return differentiate()
    return _BackwardPass(forward, tf.compat.v1.get_default_graph()).build(seeds, differentiate)


class _BackwardPass:
    def __init__(self, forward: tf.Graph, graph: tf.Graph) -> None:
        self._forward, self._graph = forward, graph
        self._start = graphs.operation_count(graph)
        self._gradient_ops: set[tf.Operation] = graphs.attached(forward, "gradient_ops", set)
        self._regions = {region: self._dropped(region) for region in regions_of(forward)}
        self._droppable = frozenset().union(*self._regions.values())
        self._stand_ins: dict[Key, tf.Tensor] = {}
        self._originals: dict[Key, tf.Tensor] = {}
        self._copies: dict[Key, tf.Tensor] = {}
        self._demands = Demands(graph, effects.is_stateful)
        self._seeds: set[tf.Operation] = set()
        self._unawaited: list[tf.Operation] = []
        self._stretches: list[tuple[tf.Tensor, list[tf.Operation]]] = []
        """Each gradient that opens a region's gate, with the ops that run behind that gate."""

    def _dropped(self, region: Region) -> frozenset[tf.Operation]:
        """What leaves a region is kept, whether it is returned or passed to `add_loss`."""
        return frozenset(
            op
            for op in region.dropped
            if all(
                reader in region.ops or reader in self._gradient_ops
                for tensor in op.outputs
                for reader in tensor.consumers()
            )
        )

    def build(self, seeds: Any, differentiate: Callable[[], Any]) -> Any:
        graph, is_apart = self._graph, self._graph is not self._forward
        # The backward pass of a function, a branch or a loop is a graph of its own. What it
        # captures becomes an output of the forward one for good, so it first gets stand-ins.
        intercepted = graphs.intercepting_captures(graph, self._stand_in) if is_apart else None
        with intercepted or contextlib.nullcontext():
            gradients = differentiate()
            given = filter(tf.is_symbolic_tensor, tf.nest.flatten(seeds, expand_composites=True))
            self._seeds = {(graph.capture(t) if is_apart else t).op for t in given}
            with (
                surviving(graph),
                formulas.unrecorded(),
                graphs.no_control_dependencies(graph),
                graph.name_scope(None),
                graph.name_scope(SCOPE),
            ):
                # Inner regions go first, so that their copies start from the outer ones'.
                for height in sorted({region.height for region in self._regions}):
                    level = [region for region in self._regions if region.height == height]
                    self._recompute(level, tensors_in(gradients, graph))
        for stand_in in self._stand_ins.values():
            if readers := stand_in.consumers():
                original = graph.capture(self._originals[key(stand_in)])
                graphs.rewire_readers(stand_in, original, readers)
        with surviving(graph), graphs.no_control_dependencies(graph):
            self._guard_fills()
        if is_apart:
            return self._after_loose_ends(gradients)
        self._gradient_ops.update(self._new_ops())
        return gradients

    def _guard_fills(self) -> None:
        """Hangs each fill on a gradient that it waits for anyway. No stand-in may be left."""
        seen, target = set[tf.Operation](), Target.of(self._graph)
        for gradient, ops in self._stretches:
            fills.hang_on(gradient, [op for op in ops if op not in seen], target, Edits())
            seen.update(ops)

    def _new_ops(self) -> list[tf.Operation]:
        return list(self._graph.get_operations()[self._start :])

    def _stand_in(self, tensor: tf.Tensor) -> tf.Tensor:
        if not tf.is_symbolic_tensor(tensor) or tensor.op not in self._droppable:
            return tensor
        if key(tensor) not in self._stand_ins:
            with self._graph.as_default(), formulas.unrecorded():
                stand_in = self._stand_ins[key(tensor)] = dummy(tensor)
            self._originals[key(stand_in)] = tensor
        return self._stand_ins[key(tensor)]

    def _recompute(self, level: Sequence[Region], results: list[tf.Tensor]) -> None:
        """Rewires the readers of regions that do not overlap, and gates each region's copies.

        An op's *rank* is the first region whose copies it depends on. A region's gate waits only
        for ops of higher ranks, which are over before it is needed, so no wait closes a cycle.
        """
        new = self._new_ops()
        before = self._parents_among(new)
        stateful = [op for op in new if effects.is_stateful(op.type)]
        needed = set(parents_first([*(t.op for t in results), *stateful], before))
        # In a graph of its own, even an op that nothing needs would capture what it reads.
        is_apart = self._graph is not self._forward
        order = parents_first([op for op in new if is_apart or op in needed], before)
        owners = {op: rank for rank, region in enumerate(level) for op in self._regions[region]}
        exact = comparisons.tied(order)

        ranks: dict[tf.Operation, int] = {}
        lateness: dict[tf.Operation, Lateness] = {}
        reads: dict[int, list[tuple[tf.Operation, int, tf.Tensor]]] = defaultdict(list)
        by_rank: dict[int, list[tf.Operation]] = defaultdict(list)
        for op in order:
            rank = min((ranks[parent] for parent in before[op]), default=len(level))
            for index, tensor in enumerate(op.inputs):
                original = self._originals.get(key(tensor), tensor)
                if original.op in owners and op not in exact and self._may_read_copies(op):
                    reads[owners[original.op]].append((op, index, original))
                    rank = min(rank, owners[original.op])
            ranks[op], lateness[op] = rank, self._lateness(op, lateness)
            if op in needed:
                by_rank[rank].append(op)

        self._unawaited, returned = [], {tensor.op for tensor in results}
        for rank in sorted(reads, reverse=True):
            entering = [
                tensor
                for op in by_rank[rank]
                for tensor in op.inputs
                if ranks.get(tensor.op, -1) > rank and key(tensor) not in self._originals
            ]
            behind = by_rank[rank] + [
                op
                for op in _own_inputs(by_rank[rank], needed)
                if op in ranks and op not in returned
            ]
            self._replay(level[rank], reads[rank], self._latest(entering, lateness), behind)
            self._unawaited += loose_ends(by_rank[rank])

    def _parents_among(self, new: list[tf.Operation]) -> dict[tf.Operation, list[tf.Operation]]:
        among = set(new)
        before = {op: [parent for parent in waited_for(op) if parent in among] for op in new}
        if self._graph.building_function:
            # tf.function will chain effects in the order in which they were written.
            for first, second in pairwise(op for op in new if effects.is_stateful(op.type)):
                before[second].append(first)
        return before

    def _may_read_copies(self, op: tf.Operation) -> bool:
        # Beside the forward pass, a shape is read as soon as its tensor exists, and holds nothing.
        is_early = op.type in traits.SHAPES and not op.control_inputs
        return effects.is_orderable(op) and not (is_early and self._graph is self._forward)

    def _lateness(self, op: tf.Operation, known: dict[tf.Operation, Lateness]) -> Lateness:
        def of(parent: tf.Operation) -> Lateness:
            if parent in self._seeds:
                return float("inf"), 0
            if parent in known:
                return known[parent]
            return 0 if parent.type in traits.SOURCES else graphs.creation_index(parent), 0

        if op.type in traits.SHAPES:
            return 0, 0
        newest, length = max((of(tensor.op) for tensor in op.inputs), default=(0, 0))
        return newest, length + 1

    @staticmethod
    def _latest(
        tensors: list[tf.Tensor], lateness: dict[tf.Operation, Lateness]
    ) -> list[tf.Tensor]:
        """The tensors that can be waited for, the latest first: that is the incoming gradient."""
        usable = [t for t in tensors if effects.is_differentiable(t) and t.op in lateness]
        usable.sort(key=lambda tensor: lateness[tensor.op], reverse=True)
        while usable and effects.may_be_regrouped(usable[0].op):
            inputs = [t for t in usable[0].op.inputs if t.op in lateness]
            if not inputs:
                break
            usable[0] = max(inputs, key=lambda tensor: lateness[tensor.op])
        return usable

    def _replay(
        self,
        region: Region,
        reads: list[tuple[tf.Operation, int, tf.Tensor]],
        entering: list[tf.Tensor],
        behind: list[tf.Operation],
    ) -> None:
        """Points the `reads` at copies. `behind` has the gradient ops that may wait for those."""
        given = self._demands.common([op for op, _, _ in reads])

        def may_wait_for(op: tf.Operation) -> bool:
            return effects.is_orderable(op) and not self._demands.of(op) & ~given

        after = [tensor for tensor in entering if may_wait_for(tensor.op)][:1]
        after += filter(may_wait_for, self._unawaited)
        self._unawaited = []
        if not after:
            return
        gate = Gate(after, region.is_compiled or Target.of(self._graph).may_be_compiled)
        copies = self._copy(self._regions[region], [original for _, _, original in reads], gate)
        if not gate.by_data and tf.is_symbolic_tensor(after[0]):
            copied = dict.fromkeys(copy.op for copy in copies.values())
            later = [op for op in behind if op is not after[0].op]
            self._stretches.append((after[0], [*copied, *later]))
        move = Edits().redirect if self._graph is self._forward else graphs.rewire
        for op, index, original in reads:
            move(op, index, copies[key(original)])
        for op, index, _ in reads:
            if index == 0 and (pooled := pool_again(op)) is not None:
                move(op, 1, pooled)

    def _copy(
        self, dropped: frozenset[tf.Operation], wanted: list[tf.Tensor], gate: Gate
    ) -> dict[Key, tf.Tensor]:
        copies: dict[Key, tf.Tensor] = {}
        for op in inputs_first([tensor.op for tensor in wanted], lambda t: t.op in dropped):
            inputs = [copies.get(key(tensor), tensor) for tensor in op.inputs]
            if any(tensor.op in dropped for tensor in op.inputs):
                copy = copy_op(op, inputs, self._graph, op.name)
            else:
                large = [
                    index
                    for index, tensor in enumerate(inputs)
                    if effects.is_differentiable(tensor) and tensor.op.type not in traits.CONSTANTS
                ]
                copy = gate.copy(op, inputs, large[:1], op.name)
                if large and not gate.by_data:
                    hold_wide(inputs[large[0]], Edits())
            if not gate.by_data:
                hold_in_place(copy, Edits())
            if op.type == "IdentityN" and self._graph is not self._forward:
                reachable = partial(_reachable, self._copies, self._forward, self._graph)
                formulas.redirect_gradient(copy, reachable)
            copies.update(zip(map(key, op.outputs), copy.outputs, strict=True))
        self._copies.update(copies)
        return copies

    def _after_loose_ends(self, gradients: Any) -> Any:
        """The next call or step of a loop has no gate that could wait for this one's last ops."""
        if not self._unawaited:
            return gradients
        gate = Gate(self._unawaited, Target.of(self._graph).may_be_compiled)

        def held(gradient: Any) -> Any:
            if not (tf.is_symbolic_tensor(gradient) and effects.is_differentiable(gradient)):
                return gradient
            return gate.passed(gradient)

        return tf.nest.map_structure(held, gradients)


def _own_inputs(ops: list[tf.Operation], needed: set[tf.Operation]) -> list[tf.Operation]:
    """The `needed` ops that these read, and that no other of the `needed` reads or waits for."""
    own = set(ops)
    parents = {t.op: None for op in ops for t in op.inputs if t.op in needed and t.op not in own}
    return [
        parent
        for parent in parents
        if all(own.issuperset(needed.intersection(t.consumers())) for t in parent.outputs)
        and not graphs.control_readers(parent)
    ]


def _reachable(
    copies: dict[Key, tf.Tensor], forward: tf.Graph, backward: tf.Graph, tensor: tf.Tensor
) -> tf.Tensor:
    """A second derivative can read the backward graph, and not the forward one behind it."""
    if tf.is_symbolic_tensor(tensor) and tensor.graph is forward:
        return backward.capture(copies.get(key(tensor), tensor))
    return tensor
