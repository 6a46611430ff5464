"""Gives a stretch of a graph a gradient that recomputes it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import tensorflow as tf

from .. import _op_types
from ..policies import CheckpointPolicy, Policy
from . import effects, private
from .buffers import Key, key
from .gates import Gate, needs_data_gates
from .rewrite import SCOPE
from .step import inputs_first, tensors_in
from .verdicts import ask_policy, shape_arithmetic

logger = logging.getLogger("memory_saving_gradients")

_SAVED = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


def call_as_region(fn: Callable[[], Any], policy: Policy | None) -> Any:
    """Builds `fn`'s ops in the current graph as usual, and reroutes the gradient of its result."""
    graph = tf.compat.v1.get_default_graph()
    start = private.next_creation_index(graph)
    result = fn()
    leaves = tf.nest.flatten(result, expand_composites=True)
    region = _Region(graph, start, leaves, policy)
    if not region.outputs or not region.inputs:
        return result
    rerouted = private.with_gradient(region.outputs, region.inputs, region.gradient)
    replacements = dict(zip(map(id, region.outputs), rerouted, strict=True))
    for old, new in zip(region.outputs, rerouted, strict=True):
        if hasattr(old, "_keras_mask"):
            new._keras_mask = old._keras_mask
    leaves = [replacements.get(id(leaf), leaf) for leaf in leaves]
    return tf.nest.pack_sequence_as(result, leaves, expand_composites=True)


def is_differentiable(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


class _Region:
    def __init__(
        self, graph: tf.Graph, start: int, results: list[Any], policy: Policy | None
    ) -> None:
        self._graph, self._start = graph, start
        self._captured = {tensor.op for tensor in getattr(graph, "internal_captures", ())}
        inside = [t for t in results if tf.is_symbolic_tensor(t) and not self._is_outside(t)]
        self.outputs = list({key(t): t for t in inside if is_differentiable(t)}.values())
        ops = inputs_first(
            [t.op for t in self.outputs], lambda tensor: not self._is_outside(tensor)
        )
        entering = {key(t): t for op in ops for t in op.inputs if self._is_outside(t)}.values()
        self.inputs = [t for t in entering if is_differentiable(t) or t.dtype == tf.resource]
        self._stops = [_stop(tensor, ops) for tensor in self.inputs]
        self._dropped = _choose_dropped(ops, policy)
        self._loops = [op for op in ops if op.type in _op_types.LOOPS]

    def _is_outside(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        if op.graph is not self._graph or private.creation_index(op) < self._start:
            return True
        if op.type in _op_types.SOURCES:
            return op.type != "Const" or op in self._captured
        # TensorFlow differentiates lookups itself, which keeps them sparse and on their devices.
        return op.type in ("ResourceGather", "ResourceGatherNd")

    def gradient(self, incoming: Sequence[Any]) -> list[Any]:
        pairs = [(y, dy) for y, dy in zip(self.outputs, incoming, strict=True) if dy is not None]
        if not pairs:
            return [None] * len(self.inputs)
        widths = {loop: len(loop.outputs) for loop in self._loops}
        gradients = self._differentiate(*map(list, zip(*pairs, strict=True)))
        # TensorFlow gives a loop one more output for each tensor that it must keep from every step.
        if hoarders := [loop.name for loop, width in widths.items() if len(loop.outputs) > width]:
            logger.warning(
                "checkpoint cannot recompute the loop %r, which keeps what its steps need. Put "
                "checkpoint inside it, as in RNN(checkpoint(cell)), or write it with scan.",
                hoarders[0],
            )
        return _fenced(self.inputs, gradients)

    def _differentiate(self, ys: list[tf.Tensor], seeds: list[Any]) -> list[Any]:
        graph = tf.compat.v1.get_default_graph()
        after = [seed.values if isinstance(seed, tf.IndexedSlices) else seed for seed in seeds]
        replay = _Replay(self._dropped, Gate(after, needs_data_gates(graph)))

        if graph is not self._graph:
            # The backward pass of a function or a loop is a graph of its own. What it captures
            # becomes an output of the forward one for good, so it must capture no original.
            with private.intercepting_captures(graph, replay.of):
                return private.partial_gradients(ys, self._stops, seeds, self._graph)
        start = private.next_creation_index(graph)
        gradients = private.partial_gradients(ys, self._stops, seeds, graph)
        parts = tensors_in(gradients, graph)
        new = [t.op for t in parts if private.creation_index(t.op) >= start]
        for op in inputs_first(new, lambda tensor: private.creation_index(tensor.op) >= start):
            if effects.is_orderable(op) and (op.type not in _op_types.SHAPES or op.control_inputs):
                for index, tensor in enumerate(op.inputs):
                    if (copy := replay.of(tensor)) is not tensor:
                        private.rewire(op, index, copy)
        return gradients


def _fenced(inputs: list[tf.Tensor], gradients: list[Any]) -> list[Any]:
    """Holds back the gradients that flow on until those of the weights are done.

    Nothing else waits for a weight's gradient, so it can fall many regions behind, and all that
    time it holds the copies that it reads.
    """
    graph = tf.compat.v1.get_default_graph()
    if not graph.building_function:
        return gradients
    with graph.control_dependencies(tensors_in(gradients, graph)):
        fence = tf.no_op("fence")
    held = list(gradients)
    for index, (tensor, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        if gradient is not None and tensor.dtype != tf.resource:
            with graph.control_dependencies([fence]), tf.device(gradient.device):
                held[index] = tf.identity(gradient)

    def release_unread() -> None:
        """Waiting for a gradient that nothing reads, such as a frozen layer's, would compute it."""
        is_read = [any(part.consumers() for part in tensors_in(one, graph)) for one in held]
        read = tensors_in(list(compress(gradients, is_read)), graph)
        private.set_control_inputs(fence, [tensor.op for tensor in read])

    private.when_traced(release_unread)
    return held


def _stop(tensor: tf.Tensor, ops: list[tf.Operation]) -> tf.Tensor:
    """Where the region's gradient ends for this input. TensorFlow cannot stop at a call."""
    if not private.is_call(tensor.op):
        return tensor
    passed = tf.identity(tensor)
    private.rewire_readers(tensor, passed, ops)
    return passed


def _choose_dropped(ops: list[tf.Operation], policy: Policy | None) -> set[tf.Operation]:
    verdicts, fixed = ask_policy(policy, ops), shape_arithmetic(ops)
    # A dropout mask is smaller than the stateful draw that it would be recomputed from.
    noise: set[tf.Operation] = set()
    for op in ops:
        varying = [tensor.op for tensor in op.inputs if tensor.op not in fixed]
        is_draw = effects.is_stateful(op.type) and not any(
            is_differentiable(t) for t in op.inputs if t.op not in fixed
        )
        if is_draw or (varying and noise.issuperset(varying)):
            noise.add(op)
    for op in reversed(ops):
        if op.type in _op_types.VIEWS and verdicts.get(op) in _SAVED:
            verdicts.setdefault(op.inputs[0].op, CheckpointPolicy.MUST_SAVE)
    return {
        op
        for op in ops
        if op not in fixed
        and (op not in noise or verdicts.get(op) is CheckpointPolicy.MUST_RECOMPUTE)
        and verdicts.get(op) not in _SAVED
        and not effects.obstacle(op)
        and not any(map(_reads_reference, op.inputs))
    }


def _reads_reference(tensor: tf.Tensor) -> bool:
    """Whether it shares memory with a reference variable, which an update may overwrite."""
    while tensor.op.type in _op_types.VIEWS:
        tensor = tensor.op.inputs[0]
    return private.is_reference(tensor.dtype)


class _Replay:
    """Copies of a region's dropped ops in the current graph, made when first needed."""

    def __init__(self, dropped: set[tf.Operation], gate: Gate) -> None:
        self._dropped, self._gate = dropped, gate
        self._copies: dict[Key, tf.Tensor] = {}

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        if not tf.is_symbolic_tensor(tensor) or tensor.op not in self._dropped:
            return tensor
        if key(tensor) in self._copies:
            return self._copies[key(tensor)]
        graph = tf.compat.v1.get_default_graph()
        missing = inputs_first(
            [tensor.op], lambda t: t.op in self._dropped and key(t) not in self._copies
        )
        # The gradient formula that asked may have control dependencies and a device of its own.
        with (
            private.no_control_dependencies(graph),
            graph.name_scope(None),
            graph.name_scope(SCOPE),
        ):
            for op in missing:
                inputs = [self._copies.get(key(t), t) for t in op.inputs]
                if any(t.op in self._dropped for t in op.inputs):
                    copy = private.copy_op(op, inputs, graph, op.name)
                else:
                    large = [
                        i
                        for i, t in enumerate(inputs)
                        if is_differentiable(t) and t.op.type != "Const"
                    ]
                    copy = self._gate.copy(op, inputs, large[:1], op.name)
                if op.type == "IdentityN" and op.graph is not graph:
                    private.redirect_gradient(copy, partial(self._reachable, graph, op.graph))
                self._copies.update(zip(map(key, op.outputs), copy.outputs, strict=True))
        return self._copies[key(tensor)]

    def _reachable(self, backward: tf.Graph, forward: tf.Graph, tensor: tf.Tensor) -> tf.Tensor:
        """A second derivative can read the backward graph, and not the forward one behind it."""
        if tf.is_symbolic_tensor(tensor) and tensor.graph is forward:
            return backward.capture(self._copies.get(key(tensor), tensor))
        return tensor
