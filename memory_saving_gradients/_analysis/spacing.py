"""How a replayed loop is cut into segments, and the attributes by which its ops say so."""

import math
from typing import NamedTuple

import tensorflow as tf

from .._tensorflow import graphs

# On the forward loop's write to a list of carries.
SPACING = "_memory_saving_spacing"
# On the loop over the segments, and on each of the two loops within a segment.
OVER_SEGMENTS = "_memory_saving_over_segments"
IN_SEGMENT = "_memory_saving_in_segment"


class Spacing(NamedTuple):
    """Which iterations start a segment, and so have their carry kept."""

    span: float = 1
    """Every so many."""
    density: float = 0
    """Or else, where there is no bound, `density * sqrt(n)` of the first n.

    The segments then grow as they go. That takes 1.41x the memory of a known length, and unlike
    online checkpointing (Stumm and Walther, 2010) never replays an iteration twice.
    """

    def kept(self, count: int) -> int:
        return math.ceil(self.density * math.sqrt(count) if self.density else count / self.span)

    def longest(self, count: int) -> int:
        return math.ceil(2 * math.sqrt(count) / self.density if self.density else self.span)

    def mark(self, op: tf.Operation, attribute: str) -> None:
        graphs.set_attribute(op, attribute, list(map(float, self)))


EACH = Spacing()


def marked(op: tf.Operation, attribute: str) -> Spacing | None:
    return Spacing(*op.get_attr(attribute)) if graphs.has_attribute(op, attribute) else None
