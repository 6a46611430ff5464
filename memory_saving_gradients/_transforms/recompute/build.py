"""Carries out a schedule: copies the forward ops, and points the backward ops at the copies."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import tensorflow as tf

from ..._analysis import effects
from ..._analysis.buffers import Key, key
from ..._analysis.extract import Extraction
from ..._analysis.sessions import Demands, waited_for
from ..._analysis.shapes import Shape
from ..._analysis.step import depth_first, inputs_first, walk_back
from ..._ops import traits
from ..._ops.pooling import pool_again
from ..._planner.ordering import Schedule
from ..._tensorflow import formulas, graphs
from ..._tensorflow.copies import copy_op
from ..edits import Edits
from ..gates import SCOPE, Gate, end_of, hold_in_place, hold_wide, loose_ends


def rewrite(extraction: Extraction, schedule: Schedule, edits: Edits) -> list[tf.Operation]:
    """Returns the op of each tick."""
    graph = extraction.step.graph
    with graph.as_default(), formulas.unrecorded(), graph.name_scope(None), graph.name_scope(SCOPE):
        with graph.colocate_with(None, ignore_existing=True), graph.device(None):
            return _Rewriter(extraction, schedule, edits).run()


class _Rewriter:
    def __init__(self, extraction: Extraction, schedule: Schedule, edits: Edits) -> None:
        self._extraction, self._schedule, self._trace = extraction, schedule, schedule.trace
        self._graph, self._edits = extraction.step.graph, edits
        self._by_data = extraction.step.target.may_be_compiled
        self._tensor_of = self._trace.tensor.tolist()
        self._ops: list[tf.Operation] = []
        self._buffers = list(extraction.tensors)
        self._views: dict[tuple[Key, Key], tf.Tensor] = {}
        self._snapshots: dict[Key, tf.Tensor] = {}
        self._gates: dict[tuple[int, int], Gate] = {}
        self._demands = Demands(self._graph, effects.is_stateful)
        self._given = self._what_is_given()

    def _what_is_given(self) -> list[int]:
        """For each tick, the demands that are met whenever it runs. A copy runs for any reader."""
        trace, forward = self._trace, self._trace.problem.forward
        ticks, birth = trace.ticks.tolist(), trace.birth.tolist()
        given = [
            -1 if tick >= forward > number else self._demands.of(self._extraction.ops[number])
            for tick, number in enumerate(ticks)
        ]
        for tick in reversed(range(forward, len(ticks))):
            for maker in (birth[buffer] for buffer in trace.reads[tick]):
                if maker >= forward > ticks[maker]:
                    given[maker] &= given[tick]
        return given

    def run(self) -> list[tf.Operation]:
        forward = self._trace.problem.forward
        for tick, number in enumerate(self._trace.ticks.tolist()):
            op = original = self._extraction.ops[number]
            if tick >= forward > number:
                op = self._copy(tick, op)
            elif tick >= forward:
                self._redirect(op, self._inputs(tick, op))
                self._keep_grouping(op, number)
            if (
                tick >= forward
                and not self._by_data
                and (self._may_spread(original) or self._may_scale_early(original))
            ):
                self._edits.shield(op)
            if tick >= forward and self._extraction.has_transposes and not self._by_data:
                self._keep_one_layout(tick, op)
            self._ops.append(op)
        self._order()
        self._free_constants()
        if not self._by_data:
            self._hold_kept_casts()
        return self._ops

    def _redirect(self, op: tf.Operation, inputs: list[tf.Tensor]) -> None:
        moved = [index for index, tensor in enumerate(inputs) if tensor is not op.inputs[index]]
        for index in moved:
            self._edits.redirect(op, index, inputs[index])
        if 0 in moved and (pooled := pool_again(op)) is not None:
            self._edits.redirect(op, 1, pooled)

    def _keep_grouping(self, op: tf.Operation, number: int) -> None:
        """Grappler would scale an activation by a later constant at once, and hold the product.

        A gate does not stop it, since it first drops control edges that look redundant.
        """
        problem = self._trace.problem
        reads = problem.ops[number].inputs
        if problem.ops[number].is_regrouped and not problem.saved.isdisjoint(reads):
            self._edits.shield(op)

    def _free_constants(self) -> None:
        """Some gradient formulas have a constant wait for the gradient. No plan rests on that.

        Grappler may move the constant into the op that it waits for, and give up on that cycle.
        """
        for op in self._extraction.step.backward:
            if op.type in traits.CONSTANTS:
                for awaited in filter(effects.may_be_regrouped, op.control_inputs):
                    self._edits.release(awaited, op)

    def _hold_kept_casts(self) -> None:
        trace, forward = self._trace, self._trace.problem.forward
        for buffer in {buffer for reads in trace.reads[forward:] for buffer in reads}:
            if trace.birth[buffer] < forward:
                hold_wide(self._buffers[buffer], self._edits)

    def _may_spread(self, op: tf.Operation) -> bool:
        """Whether Grappler could make `(x * column) * row` into `x * (column * row)`.

        That product is as large as `x` and waits for no gate, as in an RMS normalisation.
        """
        shapes = self._extraction.shapes

        def small(other: tf.Operation) -> list[Shape]:
            whole = shapes.elements(other.outputs[0])
            return [shapes.of(t) for t in other.inputs if 1 < shapes.elements(t) < whole]

        if op.type not in ("Add", "AddV2", "Mul") or not (own := small(op)):
            return False
        readers = (r for r in op.outputs[0].consumers() if r.type == op.type and r in shapes)
        return any(shape not in own for reader in readers for shape in small(reader))

    def _may_scale_early(self, op: tf.Operation) -> bool:
        """Whether Grappler could make `(seed * scalar) * kept` into `seed * (scalar * kept)`.

        That product waits for no seed, and is made beside `kept`, as for a loss of `x**2`.
        """
        extraction, elements = self._extraction, self._extraction.shapes.elements
        if op.type != "Mul" or not min(map(elements, op.inputs)) == 1 < elements(op.outputs[0]):
            return False
        readers = (reader for reader in op.outputs[0].consumers() if reader.type == "Mul")
        factors = (extraction.number(tensor) for reader in readers for tensor in reader.inputs)
        return any(number in self._kept for number in factors)

    @cached_property
    def _kept(self) -> frozenset[int]:
        return frozenset(self._trace.kept.tolist())

    def _keep_one_layout(self, tick: int, op: tf.Operation) -> None:
        """Has the op read kept images through a gate.

        Grappler turns some ops to channels first, and transposes their inputs as soon as those
        exist. A kept tensor would then be held in both layouts.
        """
        trace, forward = self._trace, self._trace.problem.forward
        makers = [int(trace.birth[buffer]) for buffer in trace.reads[tick]]
        latest = max([self._schedule.gates.get(tick, -1), *makers])
        if (
            latest < forward
            or not effects.is_orderable(op)
            or not self._may_wait(self._given[tick], latest)
        ):
            return
        gate = Gate([self._ops[latest]], by_data=False)
        for index, tensor in enumerate(op.inputs):
            number = self._extraction.number(tensor)
            is_kept = number is not None and trace.problem.producer[number] < forward
            if is_kept and tensor.shape.rank in (4, 5):
                self._edits.redirect(op, index, gate.passed(tensor))

    def _may_wait(self, given: int, earlier: int) -> bool:
        return not self._given[earlier] & ~given

    def _order(self) -> None:
        ticks, forward = self._trace.ticks, self._trace.problem.forward
        gates = self._schedule.gates.items()
        waits = [(gate, tick) for tick, gate in gates if not tick >= forward > ticks[tick]]
        shadows = self._extraction.step.shadows.calls
        # A shadow's readers will read its call, and so come after all that the call needs.
        needed_by_calls = walk_back(shadows.values())
        newest = _newest_needed(self._ops, shadows) if shadows else {}
        for earlier, tick in (*waits, *self._schedule.fences):
            before, op = self._ops[earlier], self._ops[tick]
            # A Session may have run the forward ops already, and then they cannot be changed.
            may_change = tick >= forward or self._graph.building_function
            if not may_change or before in shadows or op in shadows:
                continue
            may_cycle = op in needed_by_calls and newest[before] >= graphs.creation_index(op)
            if may_cycle or not self._may_wait(self._given[tick], earlier):
                continue
            if not self._by_data:
                self._edits.order(end_of(before), op)
            elif op.type in traits.DRAWS and tick < forward:
                # XLA would draw every dropout's noise at the start, and hold it.
                self._gate(earlier, self._given[tick]).hold(op, self._edits)

    def _copy(self, tick: int, op: tf.Operation) -> tf.Operation:
        extraction = self._extraction
        inputs = [
            self._snapshot(tensor, op) if extraction.buffers.is_mutable(tensor) else tensor
            for tensor in self._inputs(tick, op)
        ]
        if tick in self._schedule.gates:
            large = [i for i, t in enumerate(op.inputs) if extraction.number(t) is not None]
            gate = self._gate(self._schedule.gates[tick], self._given[tick])
            if self._by_data and large:
                for index in large:
                    inputs[index] = self._gated(op.inputs[index], tick, gate)
                copy = copy_op(op, inputs, self._graph, op.name)
            else:
                copy = gate.copy(op, inputs, large, op.name)
        else:
            copy = copy_op(op, inputs, self._graph, op.name)
        if not self._by_data:
            hold_in_place(copy, self._edits)
        self._note_inputs(op, copy)
        for original, output in zip(op.outputs, copy.outputs, strict=True):
            self._edits.note_copy(output, original)
            if key(original) in extraction.numbers:
                self._buffers.append(self._adopt(original, output))
        return copy

    def _note_inputs(self, op: tf.Operation, copy: tf.Operation) -> None:
        """A shadow never runs, nor what reads one, so a later derivative passes through copies."""
        step = self._extraction.step
        if op in step.shadows.calls or (step.shadows.calls and op in step.early):
            for index, tensor in enumerate(op.inputs):
                self._edits.note(copy, index, tensor)

    def _adopt(self, original: tf.Tensor, copy: tf.Tensor) -> tf.Tensor:
        if not self._graph.building_function:
            # A value fed for it would reach the loss and not the gradients.
            self._graph.prevent_feeding(original)
        return copy

    def _gate(self, tick: int, given: int) -> Gate:
        """A gate that opens after `tick`, or as near before it as the `given` demands allow."""
        if (tick, given) not in self._gates:
            after = self._awaited(tick, given)
            if self._by_data:
                after += self._loose_ends(tick, given)
            self._gates[tick, given] = Gate(after, self._by_data)
        return self._gates[tick, given]

    @cached_property
    def _rest(self) -> frozenset[tf.Operation]:
        around = self._extraction.step.surroundings
        return frozenset(around.rest if around else ())

    def _unread(self, start: int, tick: int) -> list[int]:
        """The loose ends between two ticks. The trace also knows what is read through fused ops."""
        # XLA puts the updates last, so it does not help a gradient that its update reads it.
        trace, rest = self._trace, self._rest
        stretch = [s for s in range(start + 1, tick + 1) if s == tick or self._ops[s] not in rest]
        ends = set(loose_ends([self._ops[s] for s in stretch]))
        read = {int(trace.birth[buffer]) for s in stretch for buffer in trace.reads[s]}
        return [s for s in stretch[:-1] if self._ops[s] in ends and s not in read]

    def _awaited(self, tick: int, given: int) -> list[tf.Operation]:
        calls, problem = self._extraction.step.shadows.calls, self._trace.problem
        losses = [calls.get(t.op, t.op) for t in self._extraction.step.losses]
        # A loss that shares a loop with its gradient comes after some copies.
        backward = set(self._extraction.step.backward) if tick < 0 else ()
        losses = [op for op in losses if op not in backward and not self._demands.of(op) & ~given]
        for earlier in reversed(range(tick + 1 if tick >= 0 else 0 if losses else problem.forward)):
            described = problem.ops[self._trace.ticks[earlier]]
            is_usable = earlier == tick or (described.orderable and not described.early)
            if is_usable and self._may_wait(given, earlier):
                return [self._ops[earlier]]
        return losses

    def _loose_ends(self, tick: int, given: int) -> list[tf.Operation]:
        """XLA would put off the weights' gradients since the last gate to the end of the step."""
        trace = self._trace
        start = max([trace.problem.forward - 1, *(gate for gate, _ in self._gates if gate < tick)])
        return [
            self._ops[s]
            for s in self._unread(start, tick)
            if trace.ticks[s] >= trace.problem.forward
            and effects.is_orderable(self._ops[s])
            and self._may_wait(given, s)
        ]

    def _inputs(self, tick: int, op: tf.Operation) -> list[tf.Tensor]:
        """The op's inputs, each as the schedule has it read at this tick."""
        originals = len(self._extraction.tensors)
        copies = {self._tensor_of[b]: b for b in self._trace.reads[tick] if b >= originals}
        numbers = map(self._extraction.number, op.inputs) if copies else [None] * len(op.inputs)
        return [
            self._view(tensor, self._buffers[copies[number]]) if number in copies else tensor
            for tensor, number in zip(op.inputs, numbers, strict=True)
        ]

    def _gated(self, tensor: tf.Tensor, tick: int, gate: Gate) -> tf.Tensor:
        """The buffer waits, and not its view, which XLA would then have to store."""
        number = self._extraction.number(tensor)
        buffer = next(b for b in self._trace.reads[tick] if self._tensor_of[b] == number)
        return self._view(tensor, gate.passed(self._buffers[buffer]))

    def _view(self, tensor: tf.Tensor, buffer: tf.Tensor) -> tf.Tensor:
        """Rebuilds, on another buffer, the views that lead from its original to `tensor`."""
        buffers, views, root = self._extraction.buffers, self._views, key(buffer)
        base = buffers.base(tensor)

        def is_missing(t: tf.Tensor) -> bool:
            return buffers.is_view(t.op) and buffers.base(t) is base and (root, key(t)) not in views

        def rebuilt(t: tf.Tensor) -> tf.Tensor:
            is_own = buffers.base(t) is base
            return views.get((root, key(t)), buffer) if is_own else t

        for op in inputs_first([tensor.op] if is_missing(tensor) else [], is_missing):
            copy = copy_op(op, list(map(rebuilt, op.inputs)), self._graph, op.name)
            self._note_inputs(op, copy)
            self._edits.note_copy(copy.outputs[0], op.outputs[0])
            views[root, key(op.outputs[0])] = self._adopt(op.outputs[0], copy.outputs[0])
        return rebuilt(tensor)

    def _snapshot(self, tensor: tf.Tensor, reader: tf.Operation) -> tf.Tensor:
        """A reference variable's value from before the backward pass, and so before its update."""
        if key(tensor) not in self._snapshots:
            with tf.device(tensor.device), tf.control_dependencies(reader.control_inputs):
                snapshot = tf.raw_ops.Snapshot(input=tensor, name="snapshot")
            formulas.set_gradient_type(snapshot.op, "Identity")
            for seed in self._extraction.step.seeds:
                self._edits.order(snapshot.op, seed.op)
            self._snapshots[key(tensor)] = snapshot
        return self._snapshots[key(tensor)]


def _newest_needed(
    ops: Sequence[tf.Operation], calls: Mapping[tf.Operation, tf.Operation]
) -> dict[tf.Operation, int]:
    """For each op, the highest creation index of all that it needs once `calls` replace shadows.

    An op's own index does not tell, since an earlier rewrite may have pointed it at a newer copy.
    """

    def before(op: tf.Operation) -> list[tf.Operation]:
        return [calls[op]] if op in calls else waited_for(op)

    newest: dict[tf.Operation, int] = {}
    for op in depth_first(ops, before):
        own = 0 if op in calls else graphs.creation_index(op)
        newest[op] = max([own, *(newest.get(parent, 0) for parent in before(op))])
    return newest
