"""Changes to loops and conditionals that exist, made as TensorFlow's gradients make them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.framework import auto_control_deps_utils, func_graph, ops
from tensorflow.python.ops import (
    cond_v2,
    control_flow_util_v2,
    list_ops,
    resource_variable_ops,
    while_v2,
)

from . import graphs
from .control_flow import BRANCHES, LOOPS, differentiated_bodies

# Gets the forward op, its outputs' gradients, and its stock gradient as a function of those.
GradientHook = Callable[[tf.Operation, Sequence[Any], Callable[..., Any]], Any]

_OWN_OUTPUTS = "_memory_saving_outputs"


@functools.cache
def surround_gradients(hook: GradientHook) -> None:
    """Puts a hook round control flow's gradients for good, since they may be taken at any time."""

    def surrounded(stock: Callable[..., Any], op: Any, *seeds: Any) -> Any:
        # A tape passes a stand-in for the op.
        with _distinct_inputs(real := op.outputs[0].op):
            return hook(real, seeds, functools.partial(stock, op))

    for op_type in (*LOOPS, *BRANCHES):
        entry = ops._gradient_registry._registry[op_type]
        entry["type"] = functools.partial(surrounded, entry["type"])


@contextlib.contextmanager
def _distinct_inputs(op: tf.Operation) -> Iterator[None]:
    """An inlined conditional may be given one tensor twice, and its gradient would lose one."""
    inputs, seen = list(op.inputs)[1:] if op.type in BRANCHES else [], set()
    # For a persistent tape, TensorFlow differentiates again until no new op turns up.
    twins: dict[tuple[int, int], tf.Tensor] = graphs.attached(op.graph, "twin inputs", dict)
    with contextlib.ExitStack() as undo:
        for index, tensor in enumerate(inputs, 1):
            if id(tensor) in seen:
                if (id(tensor), index) not in twins:
                    with op.graph.as_default(), graphs.no_control_dependencies(op.graph):
                        twins[id(tensor), index] = tf.identity(tensor)
                graphs.rewire(op, index, twins[id(tensor), index])
                undo.callback(graphs.rewire, op, index, tensor)
            seen.add(id(tensor))
        yield


def skip_unseeded_lists(loop: tf.Operation, seeds: Sequence[Any]) -> None:
    """A loop's second gradient would carry zeros as large as all that was kept for its first."""
    if not graphs.has_attribute(loop, _OWN_OUTPUTS):
        graphs.set_attribute(loop, _OWN_OUTPUTS, len(loop.outputs))
    elif all(map(is_zero, seeds[loop.get_attr(_OWN_OUTPUTS) :])):
        graphs.set_attribute(loop, "_num_original_outputs", loop.get_attr(_OWN_OUTPUTS))


def is_zero(seed: Any) -> bool:
    if not tf.is_symbolic_tensor(seed):
        return seed is None
    if seed.op.type == "ZerosLike":
        return True
    value = tf.get_static_value(seed)
    return value is not None and not value.any()


def outputs_read(forward: tf.Operation, gradient: tf.Operation) -> list[int]:
    """For each input of a gradient op just built, which output of `forward` it is, or -1."""
    if forward.type in LOOPS:
        outputs, captured = forward._body_graph.outputs, gradient._body_graph.external_captures
    else:
        first = gradient._true_graph if gradient.type.endswith("If") else gradient._branch_graph_0
        outputs, captured = forward.outputs, first.external_captures
    position = {id(tensor): index for index, tensor in enumerate(outputs)}
    found = [position.get(id(tensor), -1) for tensor in captured]
    return [-1] * (len(gradient.inputs) - len(found)) + found


def add_variable(
    loop: tf.Operation, start: tf.Tensor, update: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Gives a loop one more variable, and returns its last value. `redefine` must follow."""
    (body,), condition = differentiated_bodies(loop), _condition(loop)
    condition.capture(start)
    with body.as_default():
        result = update(body.capture(start))
    body.outputs.append(result)
    loop._set_type_list_attr("T", body.output_types)
    loop._set_shape_list_attr("output_shapes", body.output_shapes)
    loop._add_while_inputs([start])
    loop._add_outputs([result.dtype], [result.shape])
    graphs.copy_handle_data(result, loop.outputs[-1])
    graphs.set_attribute(loop, "_num_original_outputs", len(loop.outputs))
    return loop.outputs[-1]


def add_result(branching: tf.Operation, tensor: tf.Tensor, is_compiled: bool) -> tf.Tensor:
    """Has a conditional return a tensor of one branch: in an optional, but for under XLA."""
    sides = differentiated_bodies(branching)
    if is_compiled:
        match = cond_v2._make_intermediates_match_xla
    else:
        match = cond_v2._make_intermediates_match
        (tensor,) = cond_v2._wrap_intermediates(tensor.graph, [tensor])
    padded = match(sides, [[tensor] if side is tensor.graph else [] for side in sides])
    for side, outputs in zip(sides, padded, strict=True):
        side.outputs.extend(outputs)
    branching._set_type_list_attr("Tout", sides[0].output_types)
    shapes = [*(output.shape for output in branching.outputs), tensor.shape]
    branching._set_shape_list_attr("output_shapes", shapes)
    branching._add_outputs([tensor.dtype], [tensor.shape])
    return branching.outputs[-1]


def _condition(loop: tf.Operation) -> tf.Graph:
    loop._cond_graph = while_v2._get_graph(loop, "cond", "_cond_graph")
    return loop._cond_graph


def rename_condition(op: tf.Operation) -> None:
    """A gradient redefines a loop's condition under a name made from its own, so copies clash."""
    if op.type in LOOPS:
        _condition(op).name += f"_copy_{ops.uid()}"


def redefine(op: tf.Operation) -> None:
    """Makes the op run its graphs as they are now."""
    given = list(differentiated_bodies(op))
    if op.type in LOOPS:
        names, given = ["body", "cond"], [*given, _condition(op)]
    else:
        names = ["then_branch", "else_branch"]
    defined = []
    with op.graph.as_default():
        for body in given:
            body.name = f"{body.name.partition('_opened_')[0]}_opened_{ops.uid()}"
            defined.append(control_flow_util_v2.create_new_tf_function(body))
    if op.type.endswith("Case"):
        op._set_func_list_attr("branches", defined)
    else:
        for name, function in zip(names, defined, strict=True):
            op._set_func_attr(name, function)


@contextlib.contextmanager
def new_function(name: str) -> Iterator[tf.Graph]:
    """A function's graph inside the current one, to be filled by hand."""
    graph = func_graph.FuncGraph(f"{name}_{ops.uid()}")
    with graph.as_default():
        yield graph


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    return list(auto_control_deps_utils.get_read_write_resource_inputs(op)[1])


def placeholder_like(tensor: tf.Tensor) -> tf.Tensor:
    placeholder = tf.compat.v1.placeholder(tensor.dtype, tensor.shape)
    graphs.copy_handle_data(tensor, placeholder)
    return placeholder


def loop(
    condition: Callable[..., tf.Tensor],
    body: Callable[..., Sequence[tf.Tensor]],
    start: Sequence[tf.Tensor],
    shapes: Sequence[tf.TensorShape] | None = None,
    most: Any = None,
    at_once: int = 1,
) -> list[tf.Tensor]:
    """`tf.while_loop` as one op, even in a program that has v1 control flow switched on."""
    return list(
        while_v2.while_loop(
            condition,
            lambda *values: list(body(*values)),
            list(start),
            None if shapes is None else list(shapes),
            at_once,
            most,
        )
    )


def branch(
    choice: tf.Tensor, sides: Sequence[Callable[[], list[tf.Tensor]]], is_case: bool
) -> list[tf.Tensor]:
    """`tf.cond` on a flag, or `tf.switch_case` on an index, likewise."""
    if not is_case:
        return list(tf.nest.flatten(cond_v2.cond_v2(choice, *sides)))
    return list(tf.nest.flatten(cond_v2.indexed_case(choice, sides)))


def reserve_list(like: tf.Tensor, size: Any) -> tf.Tensor:
    return list_ops.tensor_list_reserve(like.shape, size, like.dtype)


def unset_like(items: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A list as long, whose items take no memory. Sums and stacks read them as zeros."""
    shape = list_ops.tensor_list_element_shape(items, tf.int32)
    length = list_ops.tensor_list_length(items)
    unset = tf.raw_ops.TensorListReserve(
        element_shape=shape, num_elements=length, element_dtype=dtype
    )
    graphs.copy_handle_data(items, unset)
    return unset


def empty_list(like: tf.Tensor, most: tf.Tensor) -> tf.Tensor:
    return list_ops.empty_tensor_list(like.shape, like.dtype, most)


def push_item(items: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    return list_ops.tensor_list_push_back(items, item)


def get_item(items: tf.Tensor, index: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    item = list_ops.tensor_list_get_item(items, tf.cast(index, tf.int32), like.dtype, like.shape)
    item.set_shape(like.shape)
    return item


def set_item(index: tf.Tensor, items: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    return list_ops.tensor_list_set_item(items, index, item)


def write_rows(
    whole: tf.Tensor, part: tf.Tensor, dim: int, start: Any, size: Any, is_compiled: bool
) -> tf.Tensor:
    """The kernel writes over `whole` if nothing else holds it, as with a loop's own variable."""
    begin = [start if at == dim else 0 for at in range(part.shape.rank)]
    if is_compiled:
        written = gen_xla_ops.xla_dynamic_update_slice(whole, part, tf.stack(begin))
        return tf.ensure_shape(written, whole.shape)
    return tf.raw_ops.TensorStridedSliceUpdate(
        input=whole,
        begin=begin,
        end=[number + size for number in begin],
        strides=[1] * len(begin),
        value=part,
        end_mask=2 ** len(begin) - 1 - 2**dim,
    )


def split_rows(tensor: tf.Tensor) -> tf.Tensor:
    return list_ops.tensor_list_from_tensor(tensor, tensor.shape[1:])


def stack_items(items: tf.Tensor, like: tf.Tensor, count: int | None) -> tf.Tensor:
    return list_ops.tensor_list_stack(items, like.dtype, -1 if count is None else count, like.shape)


def watch_as_read(variable: tf.Variable) -> None:
    """Tapes, and the function being traced, then know of a variable that only a body reads."""
    resource_variable_ops.variable_accessed(variable)


def join_items(items: tf.Tensor, dtype: tf.DType, shape: Sequence[Any]) -> tf.Tensor:
    """Along their first axis, whose size is -1 in `shape`."""
    return tf.raw_ops.TensorListConcatV2(
        input_handle=items,
        element_shape=shape,
        leading_dims=tf.zeros([0], tf.int64),
        element_dtype=dtype,
    )[0]
