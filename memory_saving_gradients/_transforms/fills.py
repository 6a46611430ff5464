"""Keeps large tensors of one value from becoming constants, which no plan could free.

Grappler folds a `Fill` or a `ZerosLike` of any size, and then whatever is computed from it alone.
Constants that wait for different ops are not merged, so each layer would hold its own mask, or its
own zeros for the gradient of `maximum`, between steps too. Grappler cannot fold a value that hangs
on one of the step's inputs, or on a gradient.
"""

from collections.abc import Iterable

import tensorflow as tf

from .._analysis import effects
from .._analysis.extract import Extraction
from .._ops import record_of, traits
from .._target import Target
from .._tensorflow import formulas, graphs
from .edits import Edits
from .gates import Gate

# Those that every device can cast and select.
_REAL = (tf.bool, tf.int32, tf.int64, tf.bfloat16, tf.float16, tf.float32, tf.float64)
_DTYPES = (*_REAL, tf.complex64, tf.complex128)


def make_in_every_step(extraction: Extraction, ops: Iterable[tf.Operation], edits: Edits) -> None:
    """Guards a planned step's fills. `ops` are those of the problem, and any copies of them."""
    target = extraction.step.target
    # A Session may have run the forward ops already, and then they cannot be changed.
    fixed = set(extraction.step.forward if target.is_session else ())
    if (source := _least_input(extraction)) is not None:
        free = (op for op in ops if op not in fixed and fixed.isdisjoint(_readers(op)))
        hang_on(source, free, target, edits)


def hang_on(source: tf.Tensor, ops: Iterable[tf.Operation], target: Target, edits: Edits) -> None:
    """Makes the value of each fill among `ops` depend on `source`. XLA has no need of that."""
    if target.may_be_compiled:
        return
    graph, gate = source.graph, Gate([source], by_data=True)
    with graph.as_default(), formulas.unrecorded(), graph.name_scope(None):
        for op in [op for op in ops if _is_fill(op, target)]:
            with graph.device(op.device), graph.name_scope("unfolded"):
                if op.type == "Fill":
                    edits.redirect(op, 1, gate.passed(op.inputs[1]))
                else:
                    _replace(op, gate, edits)


def _readers(op: tf.Operation) -> list[tf.Operation]:
    """The ops that guarding a fill would change, beside the fill itself."""
    return op.outputs[0].consumers() if op.type in traits.FILLED_LIKE else []


def _is_fill(op: tf.Operation, target: Target) -> bool:
    is_filled = op.type == "Fill" and op.inputs[1].op.type in traits.CONSTANTS
    is_filled |= op.type in traits.FILLED_LIKE
    if not is_filled:
        return False
    # A GPU's int32 is filled on the host, which would have to wait for the value.
    is_on_host = op.outputs[0].dtype == tf.int32 and target.on(op).is_gpu
    return not is_on_host and op.outputs[0].dtype in _DTYPES and effects.is_orderable(op)


def _least_input(extraction: Extraction) -> tf.Tensor | None:
    """A tensor that is there when the step starts. A Session need not be fed every placeholder."""
    step = extraction.step
    kinds = ("ReadVariableOp", "VariableV2" if step.target.is_session else "Placeholder")
    found = [
        op.outputs[0]
        for op in step.forward
        if op.type in kinds and not op.control_inputs and effects.is_orderable(op)
        if op.outputs[0].dtype.base_dtype in _DTYPES
    ]
    return min(found, key=extraction.shapes.bytes, default=None)


def _replace(like: tf.Operation, gate: Gate, edits: Edits) -> None:
    (old,) = like.outputs
    value = gate.passed(tf.cast(record_of(like).value, old.dtype))
    with tf.control_dependencies([like.inputs[0], *like.control_inputs]):
        new = tf.fill(tf.shape(like.inputs[0], tf.int64), value)
    new.set_shape(old.shape)
    edits.replace(old, new)
    for reader in graphs.control_readers(like):
        edits.release(like, reader)
        edits.order(new.op, reader)
