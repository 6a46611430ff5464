"""The body of a loop, traced once, which can be run with its effects or replayed without them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..._analysis import effects, recomputable
from ..._analysis.buffers import Key, key
from ..._analysis.effects import is_differentiable
from ..._analysis.step import inputs_first
from ..._tensorflow import formulas
from .. import inline

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")

# A draw is as large as an activation. Its seed is two numbers, so the seed is what is kept.
_SEEDED = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


class LoopBody:
    def __init__(self, fn: Callable[..., list[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> None:
        traced = tf.function(fn).get_concrete_function(*specs)

        def flat(*inputs: tf.Tensor) -> list[tf.Tensor]:
            graph = tf.compat.v1.get_default_graph()
            captures = [graph.capture(tensor) for tensor in traced.captured_inputs]
            return inline.replay(traced.graph, [*inputs, *captures], _with_seed)

        # Nested functions are flattened, so that every effect is an op of this one graph.
        self._traces = traced, tf.function(flat, autograph=False).get_concrete_function(*specs)
        self._body = body = self._traces[1].graph
        self._captures = list(self._traces[1].captured_inputs)
        self.output_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in body.outputs]

        variables = {id(variable.handle): variable for variable in traced.variables}
        self._handles = [variable.handle for variable in traced.variables]
        trained: dict[tf.Operation, str] = {}
        self._constant: set[tf.Operation] = set()
        self.constants: list[tf.Tensor] = []
        """What the body captures, with the variables that it only reads as values."""
        for outer, inner in zip(self._captures, body.inputs[len(specs) :], strict=True):
            variable = variables.get(id(outer))
            if variable is not None and all(op.type in _READS for op in inner.consumers()):
                self._constant.add(inner.op)
                outer = tf.convert_to_tensor(variable)
            elif variable is not None and variable.trainable and is_differentiable(variable):
                trained[inner.op] = variable.name
            self.constants.append(outer)

        needed = inputs_first([t.op for t in body.outputs], lambda t: not self._is_recorded(t.op))
        self._needed = set(needed)
        self._records = list(
            {key(t): t for op in needed for t in op.inputs if self._is_recorded(t.op)}.values()
        )
        self.record_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._records]
        for op in (tensor.op for tensor in self._records if effects.is_stateful(tensor.op.type)):
            if name := next((trained[t.op] for t in op.inputs if t.op in trained), None):
                raise _cannot_replay(
                    f"it changes the trainable {name!r}, or reads it in control flow"
                )
            if any(is_differentiable(t) and t.op.type != "Const" for t in op.inputs) and any(
                map(is_differentiable, op.outputs)
            ):
                raise _cannot_replay(f"gradients would pass through the stateful op {op.name!r}")

    def run(self, inputs: list[Any], constants: list[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the records: the results of effects that a replay needs."""
        made: dict[Key, tf.Tensor] = {}

        def emit(op: tf.Operation, given: list[tf.Tensor], calls: inline.Calls) -> list[tf.Tensor]:
            outputs = self._emit(op, given)
            made.update(zip(map(key, op.outputs), outputs, strict=True))
            return outputs

        outputs = inline.replay(self._body, [*inputs, *constants], emit)
        return outputs, [made[key(tensor)] for tensor in self._records]

    def replay(self, inputs: list[Any], constants: list[Any], records: list[Any]) -> list[Any]:
        recorded = dict(zip(map(key, self._records), records, strict=True))

        def emit(op: tf.Operation, given: list[tf.Tensor], calls: inline.Calls) -> list[Any]:
            if op not in self._needed:
                return [recorded.get(key(tensor)) for tensor in op.outputs]
            outputs = self._emit(op, given)
            if formulas.has_custom_gradient(op) and any(
                self._reads_constant(t.op) for t in op.inputs
            ):
                self._lend_variables(outputs[0].op)
            return outputs

        return inline.replay(self._body, [*inputs, *constants], emit)

    def _lend_variables(self, op: tf.Operation) -> None:
        """A custom gradient may read variables, and a loop's gradient gets only the loop's own."""
        handles = {id(handle): op.graph.capture(handle) for handle in self._handles}
        formulas.redirect_gradient(op, lambda tensor: handles.get(id(tensor), tensor))

    def _reads_constant(self, op: tf.Operation) -> bool:
        return op.type in _READS and op.inputs[0].op in self._constant

    def _is_recorded(self, op: tf.Operation) -> bool:
        return recomputable.is_recorded_in_loops(op) and not self._reads_constant(op)

    def _emit(self, op: tf.Operation, given: list[tf.Tensor]) -> list[tf.Tensor]:
        if not self._reads_constant(op):
            return list(inline.copy(op, given, ()))
        if op.type == "ResourceGather":
            return [tf.gather(*given, batch_dims=op.get_attr("batch_dims"))]
        if op.type == "ResourceGatherNd":
            return [tf.gather_nd(*given)]
        return [
            given[0] if op.type == "ReadVariableOp" else tf.shape(given[0], op.outputs[0].dtype)
        ]


def _with_seed(
    op: tf.Operation, inputs: list[tf.Tensor], calls: inline.Calls
) -> Sequence[tf.Tensor]:
    if op.type not in _SEEDED:
        return inline.copy(op, inputs, calls)
    seeds = {name: op.get_attr(name) for name in ("seed", "seed2")}
    seed = tf.raw_ops.RandomUniformInt(shape=[2], minval=0, maxval=2**31 - 1, **seeds)
    draw = getattr(tf.raw_ops, _SEEDED[op.type])(
        shape=inputs[0], seed=seed, dtype=op.outputs[0].dtype
    )
    draw.set_shape(op.outputs[0].shape)
    return [draw]


def _cannot_replay(reason: str) -> ValueError:
    return ValueError(
        f"scan cannot replay this step: {reason}. Move that out of fn, or use tf.while_loop with "
        "memory_saving_gradients.checkpoint round the rest of the step."
    )
