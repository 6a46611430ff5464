"""What is known of the ops that chunking adds, which cannot be read from the ops themselves."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from .._tensorflow import graphs


class StandIn(NamedTuple):
    place: int
    """The creation index of the op that it stands for."""
    shapes: Sequence[tuple[int, ...]] = ()
    """For a loop over chunks: those of its outputs, at the planned sizes."""
    scratch: int = 0
    seconds: float = 0.0


def stand_ins_of(graph: tf.Graph) -> dict[tf.Operation, StandIn]:
    return graphs.attached(graph, "stand_ins", dict)


def chunk_loop(op: tf.Operation) -> StandIn | None:
    found = stand_ins_of(op.graph).get(op)
    return found if found and found.shapes else None
