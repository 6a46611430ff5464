"""Bounds how many of a loop's iterations TensorFlow runs side by side."""

from collections.abc import Iterable

import tensorflow as tf

from ..._analysis.scratch import running_bytes
from ..._analysis.shapes import Shapes
from ..._ops import traits
from ..._target import Target
from ..._tensorflow import graphs


def pace_loops(ops: Iterable[tf.Operation], shapes: Shapes, spare: float) -> None:
    """A plan counts one iteration's temporaries. Each further one must fit in the `spare` bytes.

    What needs no carry runs ahead, as an LSTM's product with its input does by 32 steps in Keras.
    """
    for loop in (op for op in ops if op.type in traits.LOOPS):
        most = 1 + int(max(spare, 0) // max(running_bytes(loop, shapes, Target.of(loop.graph)), 1))
        if most < loop.get_attr("parallel_iterations"):
            graphs.set_attribute(loop, "parallel_iterations", most)
