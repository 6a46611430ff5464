"""Carries out a schedule: copies the forward ops, and points the backward ops at the copies."""

import tensorflow as tf

from .. import _op_types
from .._planner.ordering import Schedule
from . import private
from .buffers import Key, key
from .extract import Extraction
from .gates import Gate, needs_data_gates

SCOPE = "recompute"


def rewrite(extraction: Extraction, schedule: Schedule) -> None:
    graph = extraction.step.graph
    with graph.as_default(), graph.name_scope(None), graph.name_scope(SCOPE):
        with graph.colocate_with(None, ignore_existing=True), graph.device(None):
            _Rewriter(extraction, schedule).run()


class _Rewriter:
    def __init__(self, extraction: Extraction, schedule: Schedule) -> None:
        self._extraction, self._schedule, self._trace = extraction, schedule, schedule.trace
        self._graph = extraction.step.graph
        self._by_data = needs_data_gates(self._graph)
        self._tensor_of = self._trace.tensor.tolist()
        self._ops: list[tf.Operation] = []
        self._buffers = list(extraction.tensors)
        self._views: dict[tuple[int, Key], tf.Tensor] = {}
        self._snapshots: dict[Key, tf.Tensor] = {}
        self._gates: dict[int, Gate] = {}

    def run(self) -> None:
        forward = self._trace.problem.forward
        for step, number in enumerate(self._trace.steps.tolist()):
            op = self._extraction.ops[number]
            if step >= forward > number:
                op = self._copy(step, op)
            elif step >= forward:
                for index, tensor in enumerate(self._inputs(step, op)):
                    if tensor is not op.inputs[index]:
                        private.rewire(op, index, tensor)
            self._ops.append(op)
        self._order()

    def _order(self) -> None:
        steps, forward = self._trace.steps, self._trace.problem.forward
        gates = self._schedule.gates.items()
        waits = [(gate, step) for step, gate in gates if not step >= forward > steps[step]]
        shadows = self._extraction.step.shadows.calls
        for earlier, step in (*waits, *self._schedule.fences):
            before, op = self._ops[earlier], self._ops[step]
            # A Session may have run the forward ops already, and then they cannot be changed.
            may_change = step >= forward or self._graph.building_function
            if not may_change or before in shadows or op in shadows:
                continue
            if not self._by_data:
                private.add_control_input(op, before)
            elif op.type in _op_types.DRAWS and step < forward:
                # XLA would draw every dropout's noise at the start, and hold it.
                self._gate(earlier).hold(op)

    def _copy(self, step: int, op: tf.Operation) -> tf.Operation:
        extraction = self._extraction
        inputs = [
            self._snapshot(tensor, op) if extraction.buffers.is_mutable(tensor) else tensor
            for tensor in self._inputs(step, op)
        ]
        if step in self._schedule.gates:
            large = [i for i, t in enumerate(op.inputs) if extraction.number(t) is not None]
            copy = self._gate(self._schedule.gates[step]).copy(op, inputs, large, op.name)
        else:
            copy = private.copy_op(op, inputs, self._graph, op.name)
        for original, output in zip(op.outputs, copy.outputs, strict=True):
            if key(original) in extraction.numbers:
                self._buffers.append(self._adopt(original, output))
        return copy

    def _adopt(self, original: tf.Tensor, copy: tf.Tensor) -> tf.Tensor:
        if not self._graph.building_function:
            # A value fed for it would reach the loss and not the gradients.
            self._graph.prevent_feeding(original)
        return copy

    def _gate(self, step: int) -> Gate:
        if step not in self._gates:
            losses, calls = self._extraction.step.losses, self._extraction.step.shadows.calls
            after = [self._ops[step]] if step >= 0 else [calls.get(t.op, t.op) for t in losses]
            if self._by_data:
                after += self._loose_ends(step)
            self._gates[step] = Gate(after, self._by_data)
        return self._gates[step]

    def _loose_ends(self, step: int) -> list[tf.Operation]:
        """The ops since the last gate that lead to no later one: mostly weights' gradients.

        XLA may put them off to the end of the step, and hold all that they read until then.
        """
        trace = self._trace
        start = max([trace.problem.forward - 1, *(gate for gate in self._gates if gate < step)])
        read = {trace.birth[b] for reads in trace.reads[start + 1 : step + 1] for b in reads}
        is_backward = trace.steps >= trace.problem.forward
        return [self._ops[s] for s in range(start + 1, step) if is_backward[s] and s not in read]

    def _inputs(self, step: int, op: tf.Operation) -> list[tf.Tensor]:
        """The op's inputs, each as the schedule has it read at this step."""
        originals = len(self._extraction.tensors)
        copies = {self._tensor_of[b]: b for b in self._trace.reads[step] if b >= originals}
        numbers = map(self._extraction.number, op.inputs) if copies else [None] * len(op.inputs)
        return [
            self._view(tensor, copies[number]) if number in copies else tensor
            for tensor, number in zip(op.inputs, numbers, strict=True)
        ]

    def _view(self, tensor: tf.Tensor, buffer: int) -> tf.Tensor:
        """Rebuilds, on a copied buffer, the reshapes that lead from its original to `tensor`."""
        chain = []
        while self._extraction.buffers.is_view(tensor.op):
            chain.append(tensor)
            tensor = tensor.op.inputs[0]
        result = self._buffers[buffer]
        for view in reversed(chain):
            if (buffer, key(view)) not in self._views:
                inputs = [result, *view.op.inputs[1:]]
                copy = private.copy_op(view.op, inputs, self._graph, view.op.name)
                self._views[buffer, key(view)] = self._adopt(view, copy.outputs[0])
            result = self._views[buffer, key(view)]
        return result

    def _snapshot(self, tensor: tf.Tensor, reader: tf.Operation) -> tf.Tensor:
        """A reference variable's value from before the backward pass, and so before its update."""
        if key(tensor) not in self._snapshots:
            with tf.device(tensor.device), tf.control_dependencies(reader.control_inputs):
                snapshot = tf.raw_ops.Snapshot(input=tensor, name="snapshot")
            private.set_gradient_type(snapshot.op, "Identity")
            for seed in self._extraction.step.seeds:
                private.add_control_input(seed.op, snapshot.op)
            self._snapshots[key(tensor)] = snapshot
        return self._snapshots[key(tensor)]
