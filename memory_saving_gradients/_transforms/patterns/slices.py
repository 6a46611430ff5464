"""Joins the gradients of a tensor's slices, where TensorFlow pads each to full size and adds them.

A loop over `x[t]`, as in `TimeDistributed`, so takes memory and time that grow with the square of
its length. If the slices cover the tensor and do not overlap, their sum is their concatenation.
"""

import tensorflow as tf

from ..._analysis.extract import Reading
from ..._ops.slices import filled_rows
from ..._tensorflow import graphs
from ..edits import Edits
from .scopes import beside

# Two padded slices take no more than their join does.
_LEAST_SLICES = 3


def join(reading: Reading, least_bytes: int, edits: Edits) -> None:
    for op in reading.step.backward:
        if (
            op.type != "AddN"
            or _is_partial(op)
            or reading.shapes.bytes(op.outputs[0]) < least_bytes
        ):
            continue
        found = [(term, filled_rows(term.op, op.outputs[0].shape)) for term in _terms(op)]
        runs = sorted((run for _, run in found if run), key=lambda run: run.rows.start)
        if len(runs) < _LEAST_SLICES or op.control_inputs:
            continue
        dim, ends = runs[0].dim, [0, *(run.rows.stop for run in runs)]
        starts = [*(run.rows.start for run in runs), op.outputs[0].shape[dim]]
        if ends == starts and all(run.dim == dim for run in runs):
            with beside(op):
                parts = [tf.expand_dims(r.part, dim) if r.is_dropped else r.part for r in runs]
                joined = tf.concat(parts, dim)
                others = [term for term, run in found if not run]
                total = tf.add_n([joined, *others]) if others else joined
            total.set_shape(op.outputs[0].shape)
            edits.replace(op.outputs[0], total, is_final=True)
            edits.take_over(op, total.op)


def _is_partial(op: tf.Operation) -> bool:
    """Whether it only feeds a larger sum. A tape adds up its terms whenever they take 128 MiB."""
    readers = op.outputs[0].consumers()
    is_free = not (op.control_inputs or graphs.control_readers(op))
    return op.type == "AddN" and [reader.type for reader in readers] == [op.type] and is_free


def _terms(total: tf.Operation) -> list[tf.Tensor]:
    found = list(total.inputs)
    for term in found:
        found += term.op.inputs if _is_partial(term.op) else ()
    return [term for term in found if not _is_partial(term.op)]
