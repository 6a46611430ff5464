"""Runs of a uniform draw that lie apart, made by one compiled kernel.

TensorFlow's own kernel makes one run a launch, which is one for each head in a chunk of attention.
This is its generator, Philox 4x32-10 (Salmon et al., 2011), and its way from bits to floats.
"""

import math
from typing import Any

import tensorflow as tf

from .._tensorflow.host import on_host

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
# For each type: the integers of its width, the bits of 1.0, and how many bits its fraction has.
_FLOATS = {
    tf.float32: (tf.uint32, 0x3F800000, 23),
    tf.float16: (tf.uint16, 0x3C00, 10),
    tf.bfloat16: (tf.uint16, 0x3F80, 7),
}
# XLA compiles anew for each shape, so an open count is rounded up to one of so many in an octave.
_SIZES_IN_AN_OCTAVE = 4


def runs(
    key: tf.Tensor,
    counter: tf.Tensor,
    dtype: tf.DType,
    before: Any,
    length: Any,
    after: Any,
    start: Any,
    rows: Any,
) -> tf.Tensor:
    """The draw is `before` x `length` x `after`. Returns these rows of each run, in order."""
    count = rows * after
    with on_host():
        step = tf.cast(length, tf.int64) * tf.cast(after, tf.int64)
        first = tf.cast(start, tf.int64) * tf.cast(after, tf.int64)
        places, shape = tf.stack([first, step]), tf.stack([_rounded(before), _rounded(count)])
    # Traced for each use, so that no graph outlives its step in a cache.
    kernel = tf.function(_drawn, jit_compile=True, autograph=False)
    return tf.slice(kernel(key, counter, places, shape, dtype), [0, 0], [before, count])


def _rounded(size: Any) -> Any:
    if isinstance(size, int):
        return size
    octave = tf.floor(tf.math.log(tf.cast(tf.maximum(size, 1), tf.float32)) / math.log(2))
    unit = tf.maximum(tf.cast(2**octave, tf.int32) // _SIZES_IN_AN_OCTAVE, 1)
    return -(-size // unit) * unit


def _drawn(
    key: tf.Tensor, counter: tf.Tensor, places: tf.Tensor, shape: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """Entry (i, j) is number `first + i * step + j` of the draw."""
    first, step = tf.unstack(places)
    runs, entries = (tf.cast(tf.range(size), tf.int64) for size in tf.unstack(shape))
    place = tf.cast(first + runs[:, None] * step + entries, tf.uint64)
    # Each value of the counter gives four numbers. To make all four for each entry costs arithmetic
    # that a GPU has to spare, and lets a run start anywhere with nothing stored in between.
    low = counter[0] + _shifted(place, 2)
    high = counter[1] + tf.cast(low < counter[0], tf.uint64)
    words = [*_halves(low), *_halves(high)]
    # All rounds' keys come from one sum. The XLA of TensorFlow 2.16 gives each sum a launch.
    steps = [[turn * step % 2**32 for step in _KEY_STEPS] for turn in range(_ROUNDS)]
    schedule = tf.stack(_halves(key[0])) + tf.constant(steps, tf.uint32)
    for keys in map(tf.unstack, tf.unstack(schedule)):
        (low_0, high_0), (low_1, high_1) = (
            _halves(tf.cast(word, tf.uint64) * tf.constant(factor, tf.uint64))
            for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [high_1 ^ words[1] ^ keys[0], low_1, high_0 ^ words[3] ^ keys[1], low_0]
    lane = tf.cast(place, tf.uint32) & 3
    pairs = (
        tf.where(tf.equal(lane, 0), words[0], words[1]),
        tf.where(tf.equal(lane, 2), words[2], words[3]),
    )
    integers, one, fraction = _FLOATS[dtype]
    bits = tf.where(lane < 2, *pairs) & (2**fraction - 1) | one
    return tf.bitcast(tf.cast(bits, integers), dtype) - 1


def _shifted(number: tf.Tensor, bits: int) -> tf.Tensor:
    return tf.bitwise.right_shift(number, tf.constant(bits, number.dtype))


def _halves(number: tf.Tensor) -> list[tf.Tensor]:
    """The low word, and the high one."""
    return [tf.cast(number, tf.uint32), tf.cast(_shifted(number, 32), tf.uint32)]
