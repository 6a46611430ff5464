"""Calls of traced functions, and the graphs inside conditionals and loops."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.ops import cond_v2, resource_variable_ops, while_v2

from .. import _op_types
from .patching import Shared, wrap

# Gets a concrete function. Returns one to call in its place, on all its inputs, or None.
Substitute = Callable[[Any], Any]


class _Thread(threading.local):
    substitute: Substitute | None = None


_thread = _Thread()


@contextlib.contextmanager
def substituting_calls(substitute: Substitute) -> Iterator[None]:
    outer, _thread.substitute = _thread.substitute, substitute
    try:
        with _calls:
            yield
    finally:
        _thread.substitute = outer


def _call(stock: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    def substituted(tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        for variable in function.graph.variables:
            resource_variable_ops.variable_accessed(variable)
        inputs = [*tensor_inputs, *captured_inputs]
        if tf.executing_eagerly() and not record.should_record_backprop(inputs):
            return stock(function, *args, **kwargs)
        twin = substitute(function) if substitute else None
        if twin is None:
            return stock(function, *args, **kwargs)
        return function.function_type.pack_output(stock(twin, inputs, []))

    substitute = _thread.substitute
    return substituted(*args, **kwargs) if substitute else stock(function, *args, **kwargs)


_calls = Shared(lambda undo: wrap(undo, concrete_function.ConcreteFunction, "_call_flat", _call))


def result_count(function: Any) -> int:
    """How many of a concrete function's outputs the caller gets. Gradients add more."""
    return int(function._delayed_rewrite_functions._num_inference_outputs)


def function_attributes(function: Any) -> Any:
    return function.function_def.attr


def enclosing_function(graph: tf.Graph) -> tf.Graph:
    """The graph that holds this branch or loop body, however deeply. Any other graph is its own."""
    while graph.building_function and graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def differentiated_bodies(op: tf.Operation) -> Sequence[tf.Graph]:
    """The graphs that TensorFlow will differentiate for a conditional or a loop.

    It builds them afresh for an op that was copied or loaded, unless they are cached on the op.
    """
    if op.type in _op_types.LOOPS:
        names, bodies = ["_body_graph"], [while_v2._get_graph(op, "body", "_body_graph")]
    elif op.type in _op_types.BRANCHES:
        bodies = list(cond_v2.get_func_graphs(op))
        cases = [f"_branch_graph_{index}" for index in range(len(bodies))]
        names = cases if op.type.endswith("Case") else ["_true_graph", "_false_graph"]
    else:
        return []
    for name, body in zip(names, bodies, strict=True):
        setattr(op, name, body)
    return bodies
