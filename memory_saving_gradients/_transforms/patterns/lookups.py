"""Reads a small table whole, where a lookup in it makes a large tensor, as T5's position bias does.

A lookup in a variable is stateful, so it can be neither recomputed nor chunked. A read of the
variable at the same point, and a gather from that value, give the same rows, and that gather can.
"""

import tensorflow as tf

from ..._analysis.extract import Reading
from ..._target import device_name
from ..._tensorflow import graphs
from ..edits import Edits
from .scopes import beside

# The read may copy the table, so that must be this many times smaller than what it spares.
_SMALLER = 16


def read_first(reading: Reading, least_bytes: int, edits: Edits) -> None:
    step = reading.step
    homes = {inner.op: outer.device for outer, inner in step.graph.captures}
    for op in (op for op in step.forward if op.type == "ResourceGather"):
        (handle, ids), (old,) = op.inputs, op.outputs
        table, size = graphs.bytes_behind(handle), reading.shapes.bytes(old)
        is_worth_it = table and size >= max(least_bytes, _SMALLER * table)
        # A lookup runs where its variable is, and devices differ in what they do for a bad index.
        home = homes.get(handle.op)
        is_at_home = home and device_name(home) == step.target.on(op).device
        if is_worth_it and is_at_home and not op.get_attr("batch_dims"):
            with beside(op):
                with tf.control_dependencies(op.control_inputs):
                    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=old.dtype)
                new = tf.raw_ops.GatherV2(params=value, indices=ids, axis=0)
            new.set_shape(old.shape)
            edits.replace(old, new, is_final=True)
            edits.take_over(op, value.op)
