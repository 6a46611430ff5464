"""Keeps Grappler from turning a large sum into a constant of its size, which no plan could free.

Where Grappler estimates that a step takes over 80% of a device, it has each `AddN` of three or more
terms add up in a temporary variable. It then folds that variable's zeros into a constant, which
stays on the device between steps. It also makes such an `AddN` of any run of additions. So large
sums are taken two terms at a time, and each addition is marked as one that is not to be regrouped.
That rounds otherwise than stock does, so a CPU's sums are left alone.
"""

import math

import tensorflow as tf

from .._analysis import effects
from .._analysis.constants import static_bytes
from .._ops import traits
from .._target import Target
from .._tensorflow import formulas, graphs
from .edits import Edits

# Grappler goes over a graph up to 25 times. So many smaller sums take under 3% of a card of 4 GiB.
_LARGE = 2**22


def keep_in_pairs(graph: tf.Graph, target: Target) -> None:
    """Call it once nothing else will be made to read the graph's sums, or to wait for them."""
    # Without Grappler, gradients must equal stock's bit for bit. A Session's setting is not seen.
    is_off = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer")
    if target.may_be_compiled or target.is_session or is_off:
        return
    returned = {tensor.op for tensor in graph.outputs}
    with graph.as_default(), formulas.unrecorded(), graphs.no_control_dependencies(graph):
        sums = filter(_is_large_sum, graph.get_operations())
        for op in (op for op in sums if _is_on_a_card(op, target)):
            graphs.keep_from_regrouping(op)
            if len(op.inputs) > 2 and op.outputs[0].consumers() and op not in returned:
                with graph.device(None), graph.device(op.device), graph.name_scope(f"{op.name}/"):
                    _add_in_pairs(op)


def _is_on_a_card(op: tf.Operation, target: Target) -> bool:
    return target.on(op).is_gpu


def _is_large_sum(op: tf.Operation) -> bool:
    """Grappler leaves a sum of open sizes alone, and so does this."""
    is_sum = op.type in traits.ADDING or op.type in traits.ADDING_MANY
    return is_sum and static_bytes(op.outputs[0]) >= _LARGE and effects.is_orderable(op)


def _add_in_pairs(op: tf.Operation) -> None:
    # `AddN` writes over any term that nothing else holds, so such a term must be in the first pair.
    total, *terms = sorted(op.inputs, key=_holders)
    # The plan makes room for the result only once every term is there.
    with tf.control_dependencies([*op.control_inputs, *terms[1:]]):
        for term in terms:
            total = tf.raw_ops.AddN(inputs=[total, term])
            graphs.keep_from_regrouping(total.op)
    edits = Edits()
    edits.replace(op.outputs[0], total)
    edits.take_over(op, total.op)


def _holders(term: tf.Tensor) -> float:
    """How many ops read the term or the tensor that it is a view of."""
    source = effects.viewed(term)
    if source.op.type in traits.SOURCES:
        return math.inf
    return max(len(term.consumers()), len(source.consumers()))
