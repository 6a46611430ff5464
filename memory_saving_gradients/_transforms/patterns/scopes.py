"""Where a pattern's new ops are made."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from ..._tensorflow import formulas, graphs


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """New ops get this op's device and name, wait for nothing, and are hidden from tapes."""
    graph = op.graph
    with graph.as_default(), formulas.unrecorded(), graphs.no_control_dependencies(graph):
        with graph.device(op.device), graph.name_scope(None), graph.name_scope(op.name):
            yield
