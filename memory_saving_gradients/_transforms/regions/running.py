"""Runs a piece of Python as a region, eagerly or in a graph."""

import contextlib
import logging
from collections.abc import Iterator

import tensorflow as tf

from ..._ops import traits
from ..._tensorflow import concrete, control_flow, eager, formulas, graphs
from ..._tensorflow.differentiation import surround_graph_gradients
from ...policies import Policy
from ..edits import watch_taped_gradients
from ..fallback import surviving
from ..loops.hook import always_open
from .backward import with_regions
from .calls import twins
from .marks import mark_region
from .recording import recorded

logger = logging.getLogger("memory_saving_gradients")


@contextlib.contextmanager
def region(policy: Policy | None) -> Iterator[None]:
    """The ops inside run as they would without it. Their gradients read recomputed tensors."""
    if tf.executing_eagerly() and not formulas.is_recording():
        yield
        return
    if tf.executing_eagerly() and eager.in_forward_mode():
        logger.warning(
            "checkpoint saves nothing under an eager ForwardAccumulator. Use a tf.function."
        )
        yield
        return
    surround_graph_gradients(with_regions)
    inner = recorded(policy) if tf.executing_eagerly() else _marked(policy)
    with inner, concrete.substituting_calls(twins(policy)):
        yield


@contextlib.contextmanager
def _marked(policy: Policy | None) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    watch_taped_gradients(graph)
    start = graphs.operation_count(graph)
    yield
    ops = graph.get_operations()[start:]
    with surviving(graph):
        mark_region(ops, policy)
    for loop in (op for op in ops if op.type in traits.LOOPS):
        always_open(loop)
    if control_flow.has_v1_control_flow(graph) and any(map(control_flow.in_v1_control_flow, ops)):
        logger.warning(
            "checkpoint cannot recompute what is inside v1 control flow. Call "
            "tf.compat.v1.enable_control_flow_v2() before building the graph."
        )
