"""Takes apart a sum of large tensors whose terms can only be chunked along different axes.

A loss over both the rows and the columns of one matrix has such a gradient. What reads a gradient
is linear in it, so each term can go its own way, and the small results are added instead.
"""

from collections.abc import Callable

import tensorflow as tf

from ..._analysis import effects
from ..._analysis.buffers import Key, key
from ..._analysis.extract import Reading
from ..._ops import traits
from ..._tensorflow import formulas, graphs
from ..._tensorflow.copies import copy_op
from ..edits import Edits


def take_apart(reading: Reading, least_bytes: int, edits: Edits) -> None:
    largest = max([0, *reading.plain.problem.sizes])

    def is_large(tensor: tf.Tensor) -> bool:
        return 2 * reading.shapes.bytes(tensor) >= largest

    among = dict.fromkeys(reading.step.backward)
    for op in (op for op in among if op.type == "AddN" and is_large(op.outputs[0])):
        is_turned = {effects.viewed(term).op.type in traits.TRANSPOSES for term in op.inputs}
        if len(is_turned) > 1 and (readers := _linear_readers(op, among, is_large)):
            with op.graph.as_default(), formulas.unrecorded(), op.graph.name_scope(None):
                _distribute(op, readers, is_large, edits)


def _linear_readers(
    total: tf.Operation, among: dict[tf.Operation, None], is_large: Callable[[tf.Tensor], bool]
) -> list[tf.Operation]:
    """A sum's readers in order, as far as the first small results. Empty if one is not linear."""
    found = [total]
    for op in found:
        if op.outputs and is_large(op.outputs[0]):
            readers = [
                r for r in op.outputs[0].consumers() if r in among and r.type not in traits.SHAPES
            ]
            if not readers:
                return []
            found += readers
    for op in found[1:]:
        at = [index for index, tensor in enumerate(op.inputs) if tensor.op in found]
        is_linear = op.type in traits.DISTRIBUTIVE or (op.type == "RealDiv" and at == [0])
        if len(at) > 1 or not is_linear or not op.outputs[0].dtype.is_floating:
            return []
    return found[1:]


def _distribute(
    total: tf.Operation,
    readers: list[tf.Operation],
    is_large: Callable[[tf.Tensor], bool],
    edits: Edits,
) -> None:
    parts: dict[Key, list[tf.Tensor]] = {key(total.outputs[0]): list(total.inputs)}
    for op in readers:
        result = op.outputs[0]
        parts[key(result)] = [
            copy_op(
                op,
                [parts[key(t)][at] if key(t) in parts else t for t in op.inputs],
                op.graph,
                op.name,
            ).outputs[0]
            for at in range(len(total.inputs))
        ]
        if not is_large(result):
            with graphs.no_control_dependencies(op.graph), op.graph.device(op.device):
                edits.replace(result, tf.add_n(parts[key(result)], op.name))
