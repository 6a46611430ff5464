"""Random draws. A chunk of a stateless one has the numbers that the whole has at those places.

Philox gives four numbers for each value of its counter, in the order of the flat entries.
"""

from functools import partial
from typing import Any

import tensorflow as tf

from .._target import Target
from .._tensorflow import cards, loops
from . import philox
from .common import traits as t
from .common.emitting import Chunk
from .common.labels import Labels, from_left
from .common.readings import Planned, Probed
from .common.record import describe, others
from .common.spans import maximum

# A chunk of these draws can be made by advancing the counter, which gives four numbers at a time.
_DRAWN_IN_FOURS = (tf.bfloat16, tf.float16, tf.float32)
# On a CPU or a GPU, leaving the choice to the device means Philox too.
_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
# More runs than this are drawn in a loop.
_UNROLLED = 16


def is_drawn_at_once(target: Target) -> bool:
    """Whether one compiled kernel makes all the runs of a chunk, in a step that is not compiled."""
    return not target.is_compiled and cards.can_compile(target.device)


def _labels(op: tf.Operation, sizes: Probed) -> Labels | None:
    is_philox = tf.get_static_value(op.inputs[3]) in _PHILOX
    if not (is_philox and op.outputs[0].dtype in _DRAWN_IN_FOURS):
        return None
    row = from_left(op.outputs[0], sizes)
    return Labels([], [row], placed=frozenset(row))


def _chunk(chunk: Chunk) -> list[tf.Tensor]:
    shape = chunk.shape_like(chunk.inputs[0])
    return [tf.ensure_shape(tf.reshape(_entries(chunk, *chunk.runs()), shape), chunk.static[0])]


def _entries(chunk: Chunk, before: Any, length: Any, after: Any) -> tf.Tensor:
    """The draw is seen as `before` x `length` x `after`. Returns the chunk's entries in order."""
    op, start, rows = chunk.op, chunk.start, chunk.size
    _, key, counter, algorithm = chunk.inputs
    is_one_run = isinstance(before, int) and before == 1
    if chunk.target.is_island or (is_drawn_at_once(chunk.target) and not is_one_run):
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


def _flops(op: tf.Operation, shapes: Planned, target: Target) -> float:
    return shapes.elements(op.outputs[0]) * target.rates.flops_per_draw


describe(
    "StatelessRandomUniformV2", t.DRAWS, labels=_labels, shaped_by=0, chunk=_chunk, flops=_flops
)
describe(others("^Stateless(RandomUniform|RandomNormal|TruncatedNormal)"), t.DRAWS, flops=_flops)
describe(others("^Stateless(?!Case|If|While)"), t.SEEDED, flops=_flops)
describe("RandomStandardNormal", stateless="StatelessRandomNormal")
describe("RandomUniform", stateless="StatelessRandomUniform")
describe("RandomUniformInt", stateless="StatelessRandomUniformInt")
describe("TruncatedNormal", stateless="StatelessTruncatedNormal")
