"""Has a forward loop or conditional keep what a replay needs, and let go of the rest."""

from collections.abc import Sequence
from functools import partial

import tensorflow as tf

from ..._analysis import contents
from ..._analysis.bodies import UNREAD
from ..._analysis.contents import passed_on
from ..._analysis.spacing import EACH, SPACING, Spacing
from ..._analysis.step import walk_back
from ..._ops import traits
from ..._target import Target
from ..._tensorflow import control_flow, graphs, loops
from ..._tensorflow.host import on_host
from ..calls import trim_call

# An attribute of a stock gradient op that has been replaced, and no longer does anything.
IDLE = "_memory_saving_idle"

_SHAPE_ONLY = tf.TensorSpec([0, None, None])


def slot_of(iteration: tf.Tensor, spacing: Spacing) -> tf.Tensor:
    """Every iteration writes its carry here. The last to write to a slot starts a segment."""
    if spacing.density:
        # With no bound on the length, slots follow the root of the iteration. However soon the loop
        # ends, both the kept carries and the longest segment then number about that root.
        with on_host():
            root = tf.math.ceil(spacing.density * tf.sqrt(tf.cast(iteration, tf.float32)))
            return tf.minimum(iteration, tf.cast(root, iteration.dtype))
    span = int(spacing.span)
    return iteration if span == 1 else (iteration + (span - 1)) // span


def keep_in_list(loop: tf.Operation, tensor: tf.Tensor, spacing: Spacing = EACH) -> tf.Tensor:
    """Returns a list of the values that a tensor of the body takes."""
    is_compiled, is_shape = Target.of(loop.graph).is_compiled, _goes_as_shape(loop, tensor)

    def write(items: tf.Tensor) -> tf.Tensor:
        slot = tf.cast(slot_of(tensor.graph.inputs[0], spacing), tf.int32)
        items = tf.raw_ops.TensorListSetItem(
            input_handle=items,
            index=slot,
            item=_as_shape(tensor) if is_shape else tensor,
            resize_if_index_out_of_bounds=not is_compiled,
        )
        spacing.mark(items.op, SPACING)
        return items

    with loop.graph.as_default(), graphs.no_control_dependencies(loop.graph):
        size = tf.cast(slot_of(loop.inputs[1], spacing) + 1, tf.int32) if is_compiled else 0
        empty = loops.reserve_list(_SHAPE_ONLY if is_shape else tensor, size)
    return loops.add_variable(loop, empty, write)


def kept_item(loop: tf.Operation, items: tf.Tensor, slot: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """One value from a list of `keep_in_list`."""
    if not _goes_as_shape(loop, like):
        return loops.get_item(items, slot, like)
    _, above, below = tf.unstack(tf.shape(loops.get_item(items, slot, _SHAPE_ONLY)))
    return above - 1 - below


def _goes_as_shape(loop: tf.Operation, tensor: tf.Tensor) -> bool:
    """A GPU counts on the host, which would wait to read a list's item but knows its shape."""
    is_counter = tensor.dtype == tf.int32 and tensor.shape.rank == 0
    target = Target.of(loop.graph).on(loop)
    return is_counter and target.is_gpu and not target.is_compiled


def _as_shape(number: tf.Tensor) -> tf.Tensor:
    sizes = [0, tf.maximum(number, -1) + 1, -1 - tf.minimum(number, -1)]
    return tf.fill(sizes, 0.0)


def keep_last(loop: tf.Operation, tensor: tf.Tensor) -> tf.Tensor:
    """Returns the last value of a tensor of the body."""
    with loop.graph.as_default(), graphs.no_control_dependencies(loop.graph):
        # Grappler takes the first value's shape for the last one's, so a scalar will not do.
        start = tf.zeros(tensor.shape, tensor.dtype)
    return loops.add_variable(loop, start, lambda _: tf.identity(tensor))


def let_go(
    op: tf.Operation, running: set[tf.Operation] | None = None, captured: Sequence[tf.Tensor] = ()
) -> None:
    """Stops filling the lists and optionals that nothing reads, in nested ops too.

    An op with effects makes all its outputs, read or not. XLA drops them by itself. Another
    graph reads the `captured` ones.
    """
    is_compiled = Target.of(op.graph).is_compiled
    kept = {t.value_index for t in captured if tf.is_symbolic_tensor(t) and t.op is op}
    for body in control_flow.differentiated_bodies(op):
        unread = set()
        for index, output in enumerate(map(passed_on, body.outputs)):
            is_store = output.op.type in traits.STORES
            is_unread = index not in kept and not is_read(running, op.outputs[index])
            if is_store and output is body.outputs[index] and is_unread:
                unread.add(index)
                graphs.set_attribute(output.op, UNREAD, True)
                if not is_compiled:
                    with body.as_default():
                        tf.identity(output)  # A later gradient expects each list to have a reader.
                        is_loop = op.type in traits.LOOPS
                        body.outputs[index] = (
                            body.inputs[index] if is_loop else tf.raw_ops.OptionalNone()
                        )
        results = [t.op for index, t in enumerate(body.outputs) if index not in unread]
        alive = set(walk_back([*results, *body.control_outputs]))
        for inner in contents.opaque_in(body):
            if inner.type not in traits.CALLS:
                let_go(inner, alive)
            elif not is_compiled:
                trim_call(inner, partial(is_read, alive))
    loops.redefine(op)


def is_read(running: set[tf.Operation] | None, tensor: tf.Tensor) -> bool:
    returned = tensor.graph.outputs if tensor.graph.building_function else ()
    readers = [op for op in tensor.consumers() if running is None or op in running]
    # Differentiation makes zeros for every output, whether it goes on to use them or not.
    return any(tensor is output for output in returned) or any(
        is_read(running, op.outputs[0])
        if op.type == "ZerosLike"
        else not graphs.has_attribute(op, IDLE)
        for op in readers
    )
