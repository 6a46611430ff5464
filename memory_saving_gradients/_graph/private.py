"""Every use of TensorFlow's private interface, so that one test can tell when a piece moves."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_def_registry, ops
from tensorflow.python.ops import (
    control_flow_util,
    gradients_impl,
    handle_data_util,
)
from tensorflow.python.util import _pywrap_util_port
from tensorflow.tsl.profiler.protobuf import xplane_pb2

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_NOTES = "_memory_saving_gradients"

# Taken from where they are defined, which no patch touches, so that a patch cannot call itself.
STOCK_GRADIENTS_MODULE = gradients_impl
stock_gradients = gradients_impl.gradients
stock_gradients_v2 = gradients_impl.gradients_v2


def rewire(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def rewire_readers(old: tf.Tensor, new: tf.Tensor, readers: Sequence[tf.Operation]) -> None:
    for op in readers:
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                rewire(op, index, new)


def add_control_input(op: tf.Operation, before: tf.Operation) -> None:
    op._add_control_input(before)


def attached(owner: Any, name: str, make: Callable[[], T]) -> T:
    """The library's own note on a graph or a function. It refers to its owner, and dies with it."""
    if not hasattr(owner, _NOTES):
        setattr(owner, _NOTES, {})
    notes = getattr(owner, _NOTES)
    if name not in notes:
        notes[name] = make()
    note: T = notes[name]
    return note


def operation_count(graph: tf.Graph) -> int:
    return int(graph.num_operations())


def create_op(
    op_type: str, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.DType], attributes: Any
) -> tf.Operation:
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(op_type, list(inputs), list(outputs), attrs=attributes)


def creation_index(op: tf.Operation) -> int:
    return int(op._id)


def next_creation_index(graph: tf.Graph) -> int:
    """No op made so far has this index or a higher one."""
    return creation_index(graph._create_op_internal("NoOp", [], [], name="marker"))


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], graph: tf.Graph, name: str
) -> tf.Operation:
    """A twin of `op` in `graph`, with its device and shapes, and without its control inputs."""
    attrs = dict(op.node_def.attr)
    if graph is not op.graph:
        attrs.pop("_class", None)  # It names ops of the other graph, to colocate with.
    types = [tensor.dtype for tensor in op.outputs]
    copy = graph._create_op_internal(op.type, list(inputs), types, name=name, attrs=attrs)
    if copy.device != op.device and (op.device or graph is op.graph):
        copy._set_device(op.device)
    copy._gradient_function = op._gradient_function
    for original, output in zip(op.outputs, copy.outputs, strict=True):
        output.set_shape(original.shape)
    return copy


def set_gradient_type(op: tf.Operation, op_type: str) -> None:
    op._set_attr("_gradient_op_type", tf.compat.v1.AttrValue(s=op_type.encode()))


def op_definition(op_type: str) -> Any:
    """None for an op that calls a function by its name."""
    return op_def_registry.get(op_type)


def is_reference(dtype: tf.DType) -> bool:
    return bool(dtype._is_ref_dtype)


def in_v1_control_flow(op: tf.Operation) -> bool:
    """Whether `op` is in a v1 `cond` or `while_loop` other than the one being built."""
    owner = op._control_flow_context
    return (
        owner is not None
        and owner is not op.graph._get_control_flow_context()
        and (owner.IsCondContext() or owner.IsWhileContext())
    )


def has_v1_control_flow(graph: tf.Graph) -> bool:
    keys = tf.compat.v1.GraphKeys.COND_CONTEXT, tf.compat.v1.GraphKeys.WHILE_CONTEXT
    return graph._get_control_flow_context() is not None or any(map(graph._collections.get, keys))


def current_pivot(graph: tf.Graph) -> tf.Operation | None:
    """The op that all of the v1 branch being built waits for."""
    owner = graph._get_control_flow_context()
    while owner is not None and not owner.IsCondContext():
        owner = owner.outer_context
    return None if owner is None else owner.pivot.op


def compiled_by_xla(graph: tf.Graph) -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(graph))


def _function(graph: tf.Graph, name: str) -> Any:
    """Under a persistent tape, a branch is defined further out than the op that runs it."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    return graph._get_function(name)


def function_graph(graph: tf.Graph, name: str) -> tf.Graph:
    return _function(graph, name).graph


def share_function(source: tf.Graph, graph: tf.Graph, name: str) -> None:
    graph._add_function_recursive(_function(source, name))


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
    owner = getattr(call._gradient_function, "__self__", None)
    for count, (_, backward) in list(getattr(owner, "_cached_function_pairs", {}).items()):
        owner._cached_function_pairs[count] = function, backward  # type: ignore[union-attr]
    return [call.outputs[positions[id(tensor)]] for tensor in tensors]


def define_function(body: tf.Graph) -> Any:
    """A function of the graph as it is now."""
    return atomic_function.from_func_graph(f"{body.name}_kept_{ops.uid()}", body, {})


def call_function(call: tf.Operation, atomic: Any) -> None:
    call.graph._add_function_recursive(atomic)
    call._set_func_attr("f", atomic.name)


def called_function(call: tf.Operation) -> Any:
    return _function(call.graph, call.get_attr("f").name)


def visible_outputs(call: tf.Operation) -> int:
    """How many of a call's outputs the user holds. The rest are there for its gradient."""
    owner = getattr(call._gradient_function, "__self__", None)
    return int(getattr(owner, "_num_inference_outputs", len(call.outputs)))


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    handle_data_util.copy_handle_data(source, target)


def bytes_behind(handle: tf.Tensor) -> int:
    """The size of a handle's variable, or 0 if the graph does not know it."""
    return sum(
        (tf.TensorShape(part.shape).num_elements() or 0) * tf.as_dtype(part.dtype).size
        for part in handle_data_util.get_resource_handle_data(handle).shape_and_type
    )


def identity_n(tensors: Sequence[tf.Tensor], name: str) -> list[tf.Tensor]:
    """`tf.identity_n`, unseen by tapes."""
    with record.stop_recording():
        passed = tf.identity_n(tensors, name=name)
    for old, new in zip(tensors, passed, strict=True):
        copy_handle_data(old, new)
    return list(passed)


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def unconverted(function: Function) -> Function:
    """Shields `function` from AutoGraph.

    `do_not_convert` would shield the user's functions that it calls too. It would also be peeled
    off if the function were passed to a `tf.function`, as anything with `__wrapped__` is.
    """
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def standing_in_for(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """`functools.wraps` and `unconverted` in one, with nothing to peel off."""

    def decorate(function: Function) -> Function:
        functools.update_wrapper(function, original, updated=())
        with contextlib.suppress(ValueError):  # Some built-ins have no signature.
            vars(function)["__signature__"] = inspect.signature(original)
        del vars(function)["__wrapped__"]
        return unconverted(function)

    return decorate


def exposing(wrapper: Function, original: Callable[..., Any]) -> Function:
    """Gives `wrapper` a `__wrapped__`, which a `tf.function` argument would be replaced by."""
    reference = weakref.ref(wrapper)
    vars(wrapper).update(
        __wrapped__=original, __tf_tracing_type__=lambda _: default_types.Weakref(reference)
    )
    return wrapper


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as AutoGraph would have run it, had the user called it here."""
    autograph = tf.__internal__.autograph
    status = autograph.control_status_ctx()
    result: Callable[..., Any] = autograph.tf_convert(function, status, convert_by_default=False)
    return result


def is_jit_compiled(function: Any) -> bool | None:
    return function._jit_compile


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """No tape sees the ops that are made inside."""
    paused: contextlib.AbstractContextManager[None] = record.stop_recording()
    return paused


def is_recording() -> bool:
    return bool(record.could_possibly_record())


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[list[tf.Tensor], list[tf.Tensor], list[Any]], list[Any]],
) -> list[tf.Tensor]:
    """Passes `outputs` on. `gradient(outputs, inputs, seeds)` takes theirs straight to `inputs`.

    `tf.custom_gradient` would register the function globally and so keep its graph alive. Here,
    a graph that is exported falls back to the stock gradient.
    """
    count = len(outputs)

    def of_op(op: tf.Operation, *seeds: Any) -> list[Any]:
        slopes = gradient(op.outputs[:count], list(op.inputs[count:]), list(seeds[:count]))
        return [None] * count + slopes

    passed = identity_n([*outputs, *inputs], "checkpoint")
    op = passed[0].op
    op._gradient_function = of_op
    record.record_operation(
        "Checkpoint", passed[:count], list(inputs), lambda *seeds: of_op(op, *seeds)[count:]
    )
    return list(passed[:count])


@contextlib.contextmanager
def intercepting_captures(
    graph: tf.Graph, swap: Callable[[tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    """Lets `swap` replace each tensor of another graph that an op of `graph` is about to read."""
    capture = graph.capture
    graph.capture = lambda tensor, *args, **kwargs: capture(swap(tensor), *args, **kwargs)
    try:
        yield
    finally:
        graph.capture = capture


def has_custom_gradient(op: tf.Operation) -> bool:
    return "_gradient_op_type" in op.node_def.attr


def redirect_gradient(copy: tf.Operation, swap: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Makes a custom gradient read `swap(tensor)` for each tensor that it has closed over."""
    gradient = ops.get_gradient_function(copy)

    def redirected(*args: Any) -> Any:
        with intercepting_captures(tf.compat.v1.get_default_graph(), swap):
            return gradient(*args)

    copy._gradient_function = redirected


@contextlib.contextmanager
def no_control_dependencies(graph: tf.Graph) -> Iterator[None]:
    """`tf.control_dependencies(None)` would also leave the current control flow, and XLA."""
    owner = graph._get_control_flow_context()
    with graph.control_dependencies(None):
        graph._set_control_flow_context(owner)
        yield


def sublayers(layer: Any) -> list[Any]:
    """A Keras layer and all those inside it."""
    return list(layer._flatten_layers())


def parse_trace(data: bytes) -> Any:
    return xplane_pb2.XSpace.FromString(data)
