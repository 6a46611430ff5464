"""Notes each stock gradient of a loop or a conditional, and opens those that cannot wait."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ..._analysis.bodies import EARLY
from ..._analysis.shapes import Shapes
from ..._ops import traits
from ..._tensorflow import formulas, graphs, loops
from ..._tensorflow.control_flow import differentiated_bodies, enclosing_function
from ..fallback import surviving
from . import openings, rows
from .backward import open_pair
from .pairs import READS, IsKept, Pair, is_like

# An attribute of a loop that is opened under stock tapes too: a scan, or one in a region. Its value
# says whether the loop's gradients are made dense, as those of `scan` are.
ALWAYS = "_memory_saving_always"

# Keras's default batch. Only ratios of sizes matter here.
_BATCH = 32


class _Thread(threading.local):
    planned: tf.Graph | None = None
    is_kept: IsKept | None = None
    depth = 0


_thread = _Thread()


def always_open(loop: tf.Operation, is_dense: bool = False) -> None:
    loops.surround_gradients(_differentiate)
    graphs.set_attribute(loop, ALWAYS, is_dense)


@contextlib.contextmanager
def noting_pairs(graph: tf.Graph, is_kept: IsKept | None) -> Iterator[None]:
    """The planner will decide for `graph`. What it calls is opened at once, given an `is_kept`."""
    loops.surround_gradients(_differentiate)
    outer = _thread.planned, _thread.is_kept, _thread.depth
    _thread.planned, _thread.is_kept, _thread.depth = graph, is_kept, 0
    try:
        yield
    finally:
        _thread.planned, _thread.is_kept, _thread.depth = outer


def _differentiate(op: tf.Operation, seeds: Sequence[Any], stock: Callable[..., Any]) -> Any:
    if graphs.has_attribute(op, READS):
        # Its own gradient will read its iterations as they are.
        graphs.set_attribute(op, READS, [-1] * len(op.inputs))
    is_always = graphs.has_attribute(op, ALWAYS)
    if not (is_always or _thread.planned):
        return stock(*seeds)
    graph = tf.compat.v1.get_default_graph()
    start, beside = graphs.operation_count(graph), graphs.operation_count(op.graph)
    differentiated_bodies(op)  # TensorFlow would not keep those that it builds for a copied op.
    if op.type in traits.LOOPS:
        loops.skip_unseeded_lists(op, seeds)
        seeds = [rows.lean_seed(op, index, seed) for index, seed in enumerate(seeds)]
    _thread.depth += 1
    try:
        gradients = stock(*seeds)
    finally:
        _thread.depth -= 1
    if is_always and op.get_attr(ALWAYS):
        gradients = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
    built = [new for new in graph.get_operations()[start:] if is_like(op, new)]
    # A tape that records the gradient op will differentiate it as it is.
    if len(built) != 1 or (formulas.is_recording() and graph is op.graph):
        return gradients
    graphs.set_attribute(built[0], READS, loops.outputs_read(op, built[0]))
    is_early = _thread.is_kept and _cannot_wait(op)
    if is_always or is_early:
        is_kept = _thread.is_kept if _thread.is_kept and not is_always else lambda _: False
        with surviving(_thread.planned or graph):
            opening = openings.leanest(Pair(op, built[0], is_kept), Shapes([], {}, _BATCH))
            if opening.saved > 0:
                if not is_always:
                    graphs.set_attribute(op, EARLY, True)
                added = [] if op.graph is graph else op.graph.get_operations()[beside:]
                open_pair(opening, added=added)
    return gradients


def _cannot_wait(op: tf.Operation) -> bool:
    """Whether neither the planner nor the replay of a body round the op will see to it."""
    if not _thread.depth:
        return op.graph is not _thread.planned
    # A function's gradient may run after an update, so no replay there runs what reads a variable.
    is_called = enclosing_function(op.graph) is not enclosing_function(_thread.planned)
    return is_called and any(tensor.dtype == tf.resource for tensor in op.inputs)
