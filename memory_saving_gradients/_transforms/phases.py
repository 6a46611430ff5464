"""Orders the parts of a whole step: updates into the backward pass, and phases one by one."""

from collections.abc import Sequence

import tensorflow as tf

from .._analysis import effects
from .._analysis.extract import Extraction
from .._analysis.step import ancestry, descendants
from .._analysis.whole_step import live_ops
from .._tensorflow import graphs
from .edits import Edits
from .gates import end_of


def bypass_joins(graph: tf.Graph, seeds: Sequence[tf.Operation], edits: Edits) -> None:
    """Keras passes all gradients through one `IdentityN`, so that each update waits for them all.

    Grappler removes it anyway. One that leads to an output stays: it may hold a custom gradient.
    """
    live = live_ops(graph)
    returned = ancestry(graph.outputs, controls=False)
    for op in descendants(seeds, live):
        if op.type == "IdentityN" and op not in returned and not op.control_inputs:
            for given, passed in zip(op.inputs, op.outputs, strict=True):
                edits.replace(passed, given)


def run_after(earlier: Extraction, later: Extraction, edits: Edits) -> None:
    """Makes the later phase's first ops wait until the earlier phase's large tensors are done."""
    graph, problem = earlier.step.graph, earlier.problem
    read = {problem.producer[tensor] for op in problem.ops for tensor in op.inputs}
    fence = graphs.create_op(graph, "NoOp", [], [], {}, "phase")
    for index, op in enumerate(earlier.ops):
        if index not in read and index >= problem.forward and effects.is_orderable(op):
            edits.order(end_of(op), fence)
    for op, described in zip(later.ops, later.problem.ops, strict=True):
        if not described.inputs and described.follows < 0 and described.orderable:
            edits.order(fence, op)
