"""The edges that rewrites have moved, which are put back while a graph is differentiated again.

A later derivative then sees the graph that stock TensorFlow would have. Otherwise it would pass
through the copies, which no tape has recorded, and miss the originals, which may be its sources.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensorflow as tf

from .._graph import private
from .._tensorflow.differentiation import surround_graph_gradients

Originals = dict[tuple[tf.Operation, int], tf.Tensor]


def redirect(op: tf.Operation, index: int, copy: tf.Tensor) -> None:
    """Makes `op` read `copy`, which has the value of its present input."""
    note(op, index, op.inputs[index])
    private.rewire(op, index, copy)


def note(op: tf.Operation, index: int, original: tf.Tensor) -> None:
    """Records that this input of `op` stands for `original`."""
    surround_graph_gradients(_on_stock_edges)
    _originals(op.graph).setdefault((op, index), original)


def rename(graph: tf.Graph, real: Callable[[tf.Tensor], tf.Tensor | None]) -> None:
    """Replaces each original by `real(original)`. None leaves the copy in place for good."""
    originals = _originals(graph)
    for edge, original in list(originals.items()):
        if (tensor := real(original)) is None:
            del originals[edge]
        else:
            originals[edge] = tensor


def _originals(graph: tf.Graph) -> Originals:
    return private.attached(graph, "originals", dict)


def _on_stock_edges(forward: tf.Graph, seeds: Any, differentiate: Callable[[], Any]) -> Any:
    with _restored(forward):
        return differentiate()


@contextlib.contextmanager
def _restored(graph: tf.Graph) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for (op, index), original in _originals(graph).items():
            if (present := op.inputs[index]) is not original:
                undo.callback(partial(private.rewire, op, index, present))
                private.rewire(op, index, original)
        yield
