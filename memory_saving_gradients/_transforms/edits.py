"""The edges that rewrites have moved, which are put back while a graph is differentiated again.

A later derivative then sees the graph that stock TensorFlow would have. Otherwise it would pass
through the copies, which no tape has recorded, and miss the originals, which may be its sources.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tensorflow as tf

from .._tensorflow import graphs
from .._tensorflow.differentiation import surround_graph_gradients

Originals = dict[tuple[tf.Operation, int], tf.Tensor]


class Edits:
    """Changes to a graph's edges that can be taken back, as they are if their block fails."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Edits":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            self.undo()

    def undo(self) -> None:
        self._undo.close()

    def redirect(self, op: tf.Operation, index: int, copy: tf.Tensor) -> None:
        """Makes `op` read `copy`, which has the value of its present input."""
        self.note(op, index, op.inputs[index])
        self._undo.callback(graphs.rewire, op, index, op.inputs[index])
        graphs.rewire(op, index, copy)

    def note(self, op: tf.Operation, index: int, original: tf.Tensor) -> None:
        """Records that this input of `op` stands for `original`."""
        surround_graph_gradients(_on_stock_edges)
        if (op, index) not in (originals := _originals(op.graph)):
            originals[op, index] = original
            self._undo.callback(originals.pop, (op, index), None)

    def order(self, first: tf.Operation, second: tf.Operation) -> None:
        if first not in second.control_inputs:
            self._undo.callback(graphs.remove_control_input, second, first)
            graphs.add_control_input(second, first)


def rename(graph: tf.Graph, real: Callable[[tf.Tensor], tf.Tensor | None]) -> None:
    """Replaces each original by `real(original)`. None leaves the copy in place for good."""
    originals = _originals(graph)
    for edge, original in list(originals.items()):
        if (tensor := real(original)) is None:
            del originals[edge]
        else:
            originals[edge] = tensor


def _originals(graph: tf.Graph) -> Originals:
    return graphs.attached(graph, "originals", dict)


def _on_stock_edges(forward: tf.Graph, seeds: Any, differentiate: Callable[[], Any]) -> Any:
    with _restored(forward):
        return differentiate()


@contextlib.contextmanager
def _restored(graph: tf.Graph) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for (op, index), original in _originals(graph).items():
            if (present := op.inputs[index]) is not original:
                undo.callback(partial(graphs.rewire, op, index, present))
                graphs.rewire(op, index, original)
        yield
