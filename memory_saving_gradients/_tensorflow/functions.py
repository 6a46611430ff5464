"""A graph's library of functions, and the ops that call them."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import auto_control_deps, func_graph, function_def_to_graph, ops

from .graphs import attached, copy_handle_data, newest_op, op_definition

# The priority at which tf.function watches variables being made.
_OWN_SCOPE = 50
# A function's attributes that say where it came from, or that its ops carry too.
_MERE_NOTES = frozenset(
    "_construction_context _disable_call_shape_inference _input_shapes _original_func_name "
    "_XlaCompile _XlaScope _XlaSeparateCompiledGradients backward_function_name "
    "forward_function_name".split()
)
# An op's attributes that do not change what XLA makes of it.
_MERE_NAMES = frozenset({"_class", "_gradient_op_type", "seed", "seed2"})


def _function(graph: tf.Graph, name: str) -> Any:
    """Finds a function. Under a persistent tape, a branch is defined further out than its op."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def function_graph(graph: tf.Graph, name: str) -> tf.Graph:
    """One made by `Defun`, or imported with a graph, has only a definition to build it from."""
    function = _function(graph, name)
    if getattr(function, "graph", None) is not None:
        return function.graph

    def build() -> tf.Graph:
        with graph.as_default():
            return function_def_to_graph.function_def_to_graph(function.cached_definition)

    return attached(function, "graph", build)


def is_traced(call: tf.Operation) -> bool:
    """Whether a `tf.function` made what the call runs. Only that can be defined anew."""
    return getattr(called_function(call), "graph", None) is not None


def functions_used(op: tf.Operation) -> list[str]:
    """The functions that an op's attributes name, or its type, as with a `Defun`."""
    named = [f for value in op.node_def.attr.values() for f in (value.func, *value.list.func)]
    own = [op.type] if op_definition(op.type) is None else []
    return sorted([*own, *(function.name for function in named if function.name)])


def share_function(source: tf.Graph, graph: tf.Graph, name: str) -> None:
    if op_definition(name) is not None:
        return  # A `SymbolicGradient` may name a plain op.
    function = _function(source, name)
    if isinstance(function, atomic_function.AtomicFunction):
        graph._add_function_recursive(function)
    else:
        with graph.as_default():
            function.add_to_graph(graph)


def add_call_outputs(call: tf.Operation, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Makes a call return more tensors of its function, as TensorFlow does to differentiate it."""
    body = called_function(call).graph
    positions = {id(tensor): index for index, tensor in reversed(list(enumerate(body.outputs)))}
    for tensor in tensors:
        if id(tensor) not in positions:
            positions[id(tensor)] = len(body.outputs)
            body.outputs.append(tensor)
    # Made anew even with no new outputs, since a call inside it may have changed.
    function = define_function(body)
    call_function(call, function)
    call._set_type_list_attr("Tout", [tensor.dtype.as_datatype_enum for tensor in body.outputs])
    added = body.outputs[len(call.outputs) :]
    call._add_outputs([t.dtype.as_datatype_enum for t in added], [t.shape for t in added])
    for inner, outer in zip(body.outputs, call.outputs, strict=True):
        copy_handle_data(inner, outer)
    # A persistent tape puts a cached function back on the call each time it differentiates.
    if owner := _traced_function(call):
        for count, (_, backward) in list(owner._cached_function_pairs.items()):
            owner._cached_function_pairs[count] = function, backward
    return [call.outputs[positions[id(tensor)]] for tensor in tensors]


def define_function(body: tf.Graph, is_compiled: bool = False, function_type: Any = None) -> Any:
    """A function of the graph as it is now."""
    name = f"{body.name}_kept_{ops.uid()}"
    attributes = dict.fromkeys(["_XlaMustCompile", "_noinline"] if is_compiled else [], True)
    return atomic_function.from_func_graph(name, body, attributes, function_type)


def empty_function(graph: tf.Graph) -> str:
    """The name of a function in the graph's library that does nothing."""

    def define() -> str:
        atomic = define_function(func_graph.FuncGraph("nothing"))
        graph._add_function_recursive(atomic)
        return str(tf.compat.as_str(atomic.name))

    return attached(graph, "empty function", define)


def call(atomic: Any, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    atomic.call_flat(*inputs)
    return newest_op(graph)


def captured_values(graph: tf.Graph) -> list[Any]:
    """What a call would give a function's last inputs. A replica's variables are looked up then."""
    with tf.init_scope():
        late = [find() for find in graph.deferred_external_captures]
    return [*graph.external_captures, *tf.nest.flatten(late, expand_composites=True)]


def meaning(op: tf.Operation) -> bytes:
    """An op's type, device and attributes, where a function counts by its ops and not its name."""
    return _meaning(op.node_def, op.graph)


def _meaning(node: Any, graph: tf.Graph) -> bytes:
    """XLA ignores a stateful draw's seeds."""
    own = type(node)(op=node.op, device=node.device)
    for name in node.attr.keys() - _MERE_NAMES:
        own.attr[name].CopyFrom(node.attr[name])
        for function in (own.attr[name].func, *own.attr[name].list.func):
            if function.name and op_definition(function.name) is None:
                defined = _function(graph, function.name)
                function.name = attached(defined, "digest", partial(_digest, defined, graph))
    return bytes(own.SerializeToString(deterministic=True))


def _digest(function: Any, graph: tf.Graph) -> str:
    definition, digest = function.cached_definition, hashlib.sha256()
    signature, nodes = definition.signature, definition.node_def
    numbers = {part.name: at for at, part in enumerate([*signature.input_arg, *nodes])}

    def numbered(names: Iterable[str]) -> list[Any]:
        parts = ((*name.removeprefix("^").partition(":"), name[0] == "^") for name in names)
        return [(numbers[name], *rest) for name, *rest in parts]

    for node in nodes:
        digest.update(_meaning(node, graph) + repr(numbered(node.input)).encode())
    results = [definition.ret[result.name] for result in signature.output_arg]
    results += [definition.control_ret[name] for name in signature.control_output]
    digest.update(repr([[given.type for given in signature.input_arg], numbered(results)]).encode())
    return digest.hexdigest()


def call_function(call: tf.Operation, atomic: Any) -> None:
    call.graph._add_function_recursive(atomic)
    call._set_func_attr("f", atomic.name)


def called_function(call: tf.Operation) -> Any:
    return _function(call.graph, call.get_attr("f").name)


def visible_outputs(call: tf.Operation) -> int:
    """How many of a call's outputs the user holds. The rest are there for its gradient."""
    owner = _traced_function(call)
    return int(owner._num_inference_outputs) if owner else len(call.outputs)


def _traced_function(call: tf.Operation) -> Any:
    """What builds the call's gradient. A call that was made as a raw op has none."""
    gradient = call._gradient_function
    return gradient.__self__ if inspect.ismethod(gradient) else None


def will_finish(graph: tf.Graph) -> bool:
    """Whether the graph is a function that is being traced, with its effects put in order."""
    is_ordered = graph.building_function and graph._add_control_dependencies
    return bool(is_ordered and not is_finished(graph))


class Made(NamedTuple):
    variables: Sequence[Any] = ()
    initializers: Sequence[tuple[tf.Variable, tf.Tensor]] = ()
    """The first values of those that were not made eagerly."""


def new_variables(graph: tf.Graph) -> Made:
    """The variables that this graph's `tf.function` makes. None for a body or a gradient's graph.

    Ask while it is being traced. The answer grows until the trace ends.
    """
    stack, outer = graph._variable_creator_stack, graph.outer_graph._variable_creator_stack
    own = [entry[1] for entry in stack if entry[0] == _OWN_SCOPE and entry not in outer]
    if not own or own[-1].__name__ == "invalid_creator_scope":
        return Made()
    found = inspect.getclosurevars(own[-1]).nonlocals
    first_values = found["add_initializers_to"]
    return Made(found["created_variables"], () if first_values is None else first_values)


def is_finished(graph: tf.Graph) -> bool:
    return bool(_finished(graph))


def _finished(graph: tf.Graph) -> list[bool]:
    return attached(graph, "finished", list)


def when_traced(graph: tf.Graph, callback: Callable[[], None]) -> None:
    """Calls back once such a function has all its ops and edges, unless tracing fails.

    Listing its effects is the last thing that tracing does. TensorFlow's own exit callbacks also
    fire on errors, and whenever a replica's thread lets go of the graph.
    """

    class Effects(list[tf.Operation]):
        def extend(self, effects: Iterable[tf.Operation]) -> None:
            graph.control_outputs = [*self, *effects]
            _finished(graph).append(True)
            while callbacks:
                callbacks.pop(0)()

    callbacks: list[Callable[[], None]] = attached(graph, "when traced", list)
    callbacks.append(callback)
    graph.control_outputs = Effects(graph.control_outputs)


def capture_late(graph: tf.Graph, tensor: tf.Tensor) -> tf.Tensor:
    """Captures a tensor in a finished function. The inputs worked out at each call stay last."""
    captured, deferred = graph.capture(tensor), set(map(id, graph.deferred_internal_captures))
    graph.inputs.sort(key=lambda placeholder: id(placeholder) in deferred)
    return captured


def is_compiled(attributes: Any) -> bool:
    return _has_flag(attributes, "_XlaMustCompile")


def unknown_attribute(attributes: Any) -> str | None:
    """One that may make a call do more than run its ops, as when Grappler swaps the function."""
    known = _MERE_NOTES | ({"_XlaMustCompile", "_noinline"} if is_compiled(attributes) else set())
    return min(
        (name for name in {*attributes} - known if _has_flag(attributes, name)), default=None
    )


def may_be_swapped(op: tf.Operation) -> bool:
    """Whether it calls a function for which Grappler may put another, such as a cuDNN kernel."""
    used = (_function(op.graph, name).cached_definition for name in functions_used(op))
    return any("api_implements" in definition.attr for definition in used)


def must_run(op: tf.Operation) -> bool:
    """Whether a `tf.function` runs such an op even if nothing reads it. It does not run a draw."""
    return op_definition(op.type) is None or auto_control_deps.op_is_stateful(op)


def run_out_of_turn(op: tf.Operation) -> None:
    """The function being traced then runs the op, but makes no other effect wait for it."""
    if manager := op.graph.experimental_acd_manager:
        manager.run_independently(op)


def _has_flag(attributes: Any, name: str) -> bool:
    return name in attributes and bool(attributes[name].b or not attributes[name].HasField("b"))


def traced_like(model: Any, function: Callable[..., Any]) -> Any:
    """A `tf.function` of `function`, with the options of another."""
    return tf.function(
        function,
        input_signature=model.input_signature,
        autograph=model._autograph,
        jit_compile=model._jit_compile,
        reduce_retracing=True,
    )


def graphs_around(graph: tf.Graph) -> list[tf.Graph]:
    """The functions, branches and loops that its ops lie in, from the graph itself outwards."""
    return [graph, *graphs_around(graph.outer_graph)] if graph.building_function else []
