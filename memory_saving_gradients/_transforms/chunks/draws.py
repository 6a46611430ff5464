"""A chunk of a stateless draw, with the numbers that the whole draw has at those places.

Philox gives four numbers for each value of its counter, in the order of the flat entries.
"""

from typing import Any

import tensorflow as tf

from ..._analysis.chunks.sizing import is_drawn_at_once
from ..._tensorflow import loops
from . import philox

# More runs than this are drawn in a loop.
_UNROLLED = 16


def draw_chunk(
    op: tf.Operation, inputs: list[Any], before: Any, length: Any, after: Any, start: Any, rows: Any
) -> tf.Tensor:
    """The draw is seen as `before` x `length` x `after`. Returns the chunk's entries in order."""
    _, key, counter, algorithm = inputs
    if is_drawn_at_once(op) and not (isinstance(before, int) and before == 1):
        return philox.runs(key, counter, op.outputs[0].dtype, before, length, after, start, rows)
    words = tf.bitcast(counter, tf.int64)
    is_aligned = isinstance(after, int) and not after % 4
    count = rows * after

    def run(index: Any) -> tf.Tensor:
        wide = [tf.cast(number, tf.int64) for number in (index, length, start, after)]
        first = (wide[0] * wide[1] + wide[2]) * wide[3]
        low = words[0] + first // 4
        # The words are unsigned, so a carry shows as the top bit going out.
        carry = tf.cast((words[0] < 0) & (low >= 0), tf.int64)
        drawn = tf.raw_ops.StatelessRandomUniformV2(
            shape=[count if is_aligned else count + 3],
            key=key,
            counter=tf.bitcast(tf.stack([low, words[1] + carry]), tf.uint64),
            alg=algorithm,
            dtype=op.outputs[0].dtype,
        )
        return drawn if is_aligned else tf.slice(drawn, [tf.cast(first % 4, tf.int32)], [count])

    if isinstance(before, int) and before <= _UNROLLED:
        return tf.concat([run(index) for index in range(before)], 0)
    like = tf.TensorSpec([None], op.outputs[0].dtype)
    _, runs = loops.loop(
        lambda index, _: index < before,
        lambda index, runs: [index + 1, loops.set_item(index, runs, run(index))],
        [tf.constant(0), loops.reserve_list(like, before)],
        at_once=_UNROLLED,
    )
    return tf.raw_ops.TensorListStack(
        input_handle=runs, element_shape=[count], element_dtype=like.dtype
    )
