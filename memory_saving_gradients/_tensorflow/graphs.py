"""Ops, edges and handles of a graph."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import op_def_registry, tensor_util
from tensorflow.python.ops import (
    handle_data_util,
)
from tensorflow.python.util import nest

T = TypeVar("T")

_NOTES = "_memory_saving_gradients"
_LIBRARIES = re.compile(
    r"[/\\](tensorflow[/\\]python|(tf_)?keras[/\\]src|memory_saving_gradients[/\\]_|contextlib\.py)"
)


def rewire(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def rewire_readers(old: tf.Tensor, new: tf.Tensor, readers: Sequence[tf.Operation]) -> None:
    for op in readers:
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                rewire(op, index, new)


def add_control_input(op: tf.Operation, before: tf.Operation) -> None:
    op._add_control_input(before)


def remove_control_input(op: tf.Operation, before: tf.Operation) -> None:
    others = [other for other in op.control_inputs if other is not before]
    op._remove_all_control_inputs()
    op._add_control_inputs(others)


def control_readers(op: tf.Operation) -> list[tf.Operation]:
    return list(op._control_outputs)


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


def newest_op(graph: tf.Graph) -> tf.Operation:
    return graph.operations[-1]


def create_op(
    graph: tf.Graph,
    op_type: str,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    attributes: dict[str, Any],
    name: str | None = None,
) -> tf.Operation:
    """An op that no tape sees, whose outputs have the types and shapes of `outputs`."""
    types = [tensor.dtype for tensor in outputs]
    op = graph._create_op_internal(op_type, list(inputs), types, name=name, attrs=attributes)
    for model, output in zip(outputs, op.outputs, strict=True):
        output.set_shape(model.shape)
    return op


def source_line(op: tf.Operation) -> str:
    """The innermost line that made the op, outside TensorFlow, Keras and this library."""
    own = [frame for frame in op.traceback or () if not _LIBRARIES.search(frame.filename)]
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""


def creation_index(op: tf.Operation) -> int:
    return int(op._id)


def next_creation_index(graph: tf.Graph) -> int:
    """No op made so far has this index or a higher one."""
    return creation_index(graph._create_op_internal("NoOp", [], [], name="marker"))


def signature(op: tf.Operation) -> bytes:
    """An op's type, device and attributes, as bytes."""
    definition = op.node_def
    definition.ClearField("name")
    definition.ClearField("input")
    return bytes(definition.SerializeToString(deterministic=True))


def attributes_of(op: tf.Operation, graph: tf.Graph) -> dict[str, Any]:
    """The attributes that a twin of `op` in `graph` would have."""
    attributes = dict(op.node_def.attr)
    if graph is not op.graph:
        attributes.pop("_class", None)  # It names ops of the other graph, to colocate with.
    return attributes


def set_attribute(op: tf.Operation, name: str, value: int | list[int] | list[float]) -> None:
    """A name that starts with an underscore needs no definition, and passes to the op's copies."""
    attribute = tf.compat.v1.AttrValue()
    if isinstance(value, list):
        (attribute.list.f if isinstance(value[0], float) else attribute.list.i).extend(value)
    else:
        setattr(attribute, "b" if isinstance(value, bool) else "i", value)
    op._set_attr(name, attribute)


def has_attribute(op: tf.Operation, name: str) -> bool:
    try:
        op.get_attr(name)
    except ValueError:
        return False
    return True


def evaluate(tensor: tf.Tensor) -> Any:
    """The value of a tensor that follows from constants and static shapes, or else None."""
    return tensor_util.try_evaluate_constant(tensor)


def shield_from_grappler(op: tf.Operation) -> None:
    """Grappler then neither removes the op nor changes what it computes."""
    set_attribute(op, "_grappler_do_not_remove", True)


def expose_to_grappler(op: tf.Operation) -> None:
    op._clear_attr("_grappler_do_not_remove")


def keep_from_regrouping(op: tf.Operation) -> None:
    """Gives an addition the mark by which Grappler knows those that it has merged already."""
    set_attribute(op, "_grappler_ArithmeticOptimizer_AddOpsRewriteStage", True)


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


def op_definition(op_type: str) -> Any:
    """The registry's entry for a type, or None for an op that calls a function by its name."""
    return op_def_registry.get(op_type)


@functools.cache
def takes_attribute(op_type: str, name: str) -> bool:
    definition = op_definition(op_type)
    return definition is not None and any(attribute.name == name for attribute in definition.attr)


def is_reference(dtype: tf.DType) -> bool:
    return bool(dtype._is_ref_dtype)


def copy_handle_data(source: tf.Tensor, target: tf.Tensor) -> None:
    handle_data_util.copy_handle_data(source, target)


def bytes_behind(handle: tf.Tensor) -> int:
    """The size of a handle's variable, or 0 if the graph does not know it."""
    return sum(
        (tf.TensorShape(part.shape).num_elements() or 0) * tf.as_dtype(part.dtype).size
        for part in handle_data_util.get_resource_handle_data(handle).shape_and_type
    )


def handle_kind(tensor: tf.Tensor) -> bytes:
    """The shape and type of what a handle stands for."""
    return bytes(handle_data_util.get_resource_handle_data(tensor).SerializeToString())


def share_notes(source: Any, other: Any) -> None:
    setattr(other, _NOTES, getattr(source, _NOTES))


def identity_n(tensors: Sequence[tf.Tensor], name: str) -> list[tf.Tensor]:
    """`tf.identity_n`, unseen by tapes."""
    with record.stop_recording():
        passed = tf.identity_n(tensors, name=name)
    for old, new in zip(tensors, passed, strict=True):
        copy_handle_data(old, new)
    return list(passed)


@contextlib.contextmanager
def intercepting_captures(
    graph: tf.Graph, swap: Callable[[tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    """Lets `swap` replace each tensor of another graph that an op of `graph` is about to read."""
    capture = graph.capture

    def swapping(tensor: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        # In a loop's gradient a capture is an op, which must not wait as its first reader does.
        with no_control_dependencies(graph):
            return capture(swap(tensor), *args, **kwargs)

    graph.capture = swapping
    try:
        yield
    finally:
        graph.capture = capture


@contextlib.contextmanager
def no_control_dependencies(graph: tf.Graph) -> Iterator[None]:
    """`tf.control_dependencies(None)` would also leave the current control flow, and XLA."""
    owner = graph._get_control_flow_context()
    with graph.control_dependencies(None):
        graph._set_control_flow_context(owner)
        yield


def leaf_keys(structure: Any, expand_composites: bool = False) -> list[tuple[Any, Any]]:
    """Each leaf, in `tf.nest.flatten`'s order, after the key or index that it stands under."""
    parts = nest.flatten_with_tuple_paths(structure, expand_composites)
    return [(path[-1] if path else None, leaf) for path, leaf in parts]
