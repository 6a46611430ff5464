"""The two ways to look rows up in a variable: in place, or in a read of the whole table.

A lookup in place is stateful, so it can be neither recomputed nor chunked. A gather from a read
can, and suits a small table that makes a large tensor, as T5's position bias does. But once rows
are scattered into a variable, each read copies it. So a large table is looked up in place.
"""

import tensorflow as tf

from ..._analysis.buffers import copying_reads
from ..._analysis.extract import Reading
from ..._analysis.step import Step, walk_back
from ..._analysis.whole_step import live_ops
from ..._ops import traits
from ..._target import device_name
from ..._tensorflow import graphs
from ..edits import Edits
from .scopes import beside

# The read may copy the table, so that must be this many times smaller than what it spares.
_SMALLER = 16


def read_first(reading: Reading, least_bytes: int, edits: Edits) -> None:
    step = reading.step
    for op in (op for op in step.forward if op.type == "ResourceGather"):
        (handle, ids), (old,) = op.inputs, op.outputs
        table, size = graphs.bytes_behind(handle), reading.shapes.bytes(old)
        is_worth_it = table and size >= max(least_bytes, _SMALLER * table)
        if is_worth_it and not op.get_attr("batch_dims") and _is_at_home(op, handle, step):
            with beside(op):
                with tf.control_dependencies(op.control_inputs):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
                new = tf.raw_ops.GatherV2(params=value, indices=ids, axis=0)
            new.set_shape(old.shape)
            edits.replace(old, new, is_final=True)
            edits.take_over(op, value.op)


def spare_copies(reading: Reading, _: int, edits: Edits) -> None:
    """Looks up in place where a read copies a table for one gather, as in Keras 3's `Embedding`."""
    step = reading.step
    reads = copying_reads(step)
    live = live_ops(step.graph) if reads else {}
    for read in reads:
        (handle,), (table,) = read.inputs, read.outputs
        readers = [op for op in table.consumers() if op in live]
        while (
            len(readers) == 1
            and readers[0].type in traits.IDENTITIES
            and not readers[0].control_inputs
        ):
            (table,) = readers[0].outputs
            readers = [op for op in table.consumers() if op in live]
        if len(readers) != 1 or not _is_lookup(op := readers[0], table):
            continue
        # The indices may wait for a write that follows the read.
        is_free = read not in walk_back([op.inputs[1].op, *op.control_inputs])
        is_smaller = reading.shapes.bytes(op.outputs[0]) < reading.shapes.bytes(table)
        if is_free and is_smaller and _is_at_home(op, handle, step):
            with beside(op), tf.control_dependencies([*read.control_inputs, *op.control_inputs]):
                new = tf.raw_ops.ResourceGather(
                    resource=handle, indices=op.inputs[1], dtype=table.dtype
                )
            new.set_shape(op.outputs[0].shape)
            edits.replace(op.outputs[0], new, is_final=True)
            edits.take_over(read, new.op)
            edits.take_over(op, new.op)


def _is_lookup(op: tf.Operation, table: tf.Tensor) -> bool:
    if op.type != "GatherV2" or op.inputs[0] is not table or op.get_attr("batch_dims"):
        return False
    return op.inputs[1].dtype in (tf.int32, tf.int64) and tf.get_static_value(op.inputs[2]) == 0


def _is_at_home(op: tf.Operation, handle: tf.Tensor, step: Step) -> bool:
    """A lookup in place runs where its variable is, and devices differ on a bad index."""
    home = next((outer.device for outer, inner in step.graph.captures if inner is handle), "")
    return bool(home) and device_name(home) == step.target.on(op).device
