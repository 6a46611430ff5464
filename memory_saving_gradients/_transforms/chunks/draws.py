"""A chunk of a stateless draw, with the numbers that the whole draw has at those places.

Philox gives four numbers for each value of its counter, in the order of the flat entries.
"""

from functools import partial
from typing import Any

import tensorflow as tf

from ..._tensorflow import loops
from . import philox
from .sizing import is_drawn_at_once
from .spans import maximum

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

    shape = tf.stack([count if is_aligned else count + 3])

    def runs(indices: tf.Tensor) -> tf.Tensor:
        wide = [tf.cast(number, tf.int64) for number in (indices, length, start, after)]
        firsts = (wide[0] * wide[1] + wide[2]) * wide[3]
        lows = words[0] + firsts // 4
        # The words are unsigned, so a carry shows as the top bit going out.
        highs = words[1] + tf.cast((words[0] < 0) & (lows >= 0), tf.int64)
        draw = partial(tf.raw_ops.StatelessRandomUniformV2, shape=shape, key=key, alg=algorithm)
        counters = tf.unstack(tf.bitcast(tf.stack([lows, highs], 1), tf.uint64))
        drawn = [draw(counter=own, dtype=op.outputs[0].dtype) for own in counters]
        if not is_aligned:
            skips = tf.unstack(tf.cast(firsts % 4, tf.int32))
            drawn = [tf.slice(run, [skip], [count]) for run, skip in zip(drawn, skips, strict=True)]
        return tf.concat(drawn, 0)

    if isinstance(before, int) and before <= _UNROLLED:
        return runs(tf.constant(list(range(before))))
    like = tf.TensorSpec([None], op.outputs[0].dtype)
    _, parts = loops.loop(
        lambda index, _: index < before,
        lambda index, parts: [index + 1, loops.set_item(index, parts, runs(index[None]))],
        # The XLA of TensorFlow 2.16 cannot compile a write into an empty list.
        [tf.constant(0), loops.reserve_list(like, maximum(before, 1))],
        at_once=_UNROLLED,
    )
    return tf.raw_ops.TensorListStack(
        input_handle=parts, element_shape=[count], element_dtype=like.dtype
    )[:before]
