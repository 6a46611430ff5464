"""Random programs on inputs whose sizes are all open, for the property tests of chunks."""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

WIDTH = 4
MATRIX = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("f4") / 2
# x and y are batches of sequences, with lengths of their own. The mask is between their places.
SIGNATURE = {
    "x": tf.TensorSpec((None, None, WIDTH)),
    "y": tf.TensorSpec((None, None, WIDTH)),
    "mask": tf.TensorSpec((None, None, None), tf.bool),
    "scale": tf.TensorSpec((None, None)),
    "ids": tf.TensorSpec((None, None), tf.int32),
}


def attend(h, w, y, mask, **_):
    scores = tf.where(mask, tf.matmul(h @ w, y, transpose_b=True), -9.0)
    return h + tf.nn.softmax(scores) @ y


def attend_causally(h, w, **_):
    scores = tf.einsum("bqd,bkd->bqk", h @ w, h)
    ones = tf.ones(tf.shape(scores), tf.int32)
    is_seen = tf.cumsum(ones, 1) >= tf.cumsum(ones, 2)
    return h + tf.nn.softmax(scores - 9 * tf.cast(~is_seen, h.dtype)) @ h


def classify(h, w, scale, ids, **_):
    return h * (scale * tf.nn.sparse_softmax_cross_entropy_with_logits(ids, h @ w))[..., None]


def learnt_scale(h, w, scale, **_):
    """The gradient sums over whatever the scale is broadcast along."""
    return h * tf.tanh(scale * w[0, 0])[..., None]


def cropped(h, y, **_):
    """To the shorter length, and back."""
    length, kept = tf.shape(h)[1], tf.minimum(tf.shape(h)[1], tf.shape(y)[1])
    part = tf.sin(tf.slice(h, [0, 0, 0], [-1, kept, -1]))
    return h + tf.pad(part, [[0, 0], [0, length - kept], [0, 0]])


def tiled(h, y, **_):
    times = tf.shape(y)[1] // tf.maximum(tf.shape(h)[1], 1)
    return h + tf.reduce_sum(tf.sin(tf.tile(h, [1, times, 1])), 1, True) / 8


def reshaped(h, y, **_):
    """Through a shape that has the other length in it, and so only looks the same."""
    sizes = tf.shape(h)
    rows = tf.where(tf.equal(sizes[1] % tf.maximum(tf.shape(y)[1], 1), 0), tf.shape(y)[1], sizes[1])
    turned = tf.reshape(h, [-1, tf.maximum(rows, 1), WIDTH])
    return tf.reshape(tf.sin(turned - tf.reduce_sum(turned, 1, True) / 8), sizes)


def rounded_mean(h, **_):
    levels = tf.cast(tf.fill(tf.shape(h), 5), tf.int32) + tf.cast(h > 0, tf.int32) * 3
    return (
        h * tf.cast(tf.reduce_mean(tf.pad(levels, [[0, 1], [0, 1], [0, 0]]), [0, 1]), h.dtype) / 4
    )


KINDS = {
    "dense": lambda h, w, **_: tf.tanh(h @ w),
    "flat": lambda h, w, **_: tf.reshape(tf.sin(tf.reshape(h, [-1, WIDTH]) @ w), tf.shape(h)),
    "wildcard": lambda h, **_: tf.reshape(tf.sin(tf.reshape(h, [tf.shape(h)[0], -1])), tf.shape(h)),
    "scaled": lambda h, scale, **_: tf.sin(tf.expand_dims(scale, -1) * h),
    "centred": lambda h, **_: h - tf.reduce_sum(tf.sin(h), 1, True) / 8,
    "squeezed": lambda h, w, **_: h * tf.squeeze(tf.sin(h @ w[:, :1]), -1)[..., None],
    "flags": lambda h, mask, **_: h * tf.cast(tf.reduce_any(~mask, 2, True), h.dtype) + h / 2,
    "looked up": lambda h, w, ids, **_: h * tf.gather(w, ids),
    "dropout": lambda h, **_: tf.nn.experimental.stateless_dropout(h, 0.3, [1, 2]),
    "silu": lambda h, **_: tf.nn.silu(h),
    "largest": lambda h, scale, **_: tf.maximum(h, scale[..., None]),
    **{
        fn.__name__: fn
        for fn in (
            *(attend, attend_causally, classify, learnt_scale),
            *(cropped, tiled, reshaped, rounded_mean),
        )
    },
}


def forward(kinds, w, x, **others):
    h = tf.tanh(x @ w) * tf.sin(x)
    for kind in kinds:
        h = KINDS[kind](h=h, w=w, **others)
    return h


def feed(batch, length, other, ones=()):
    """`ones` names the sizes of the mask (0 to 2) and of the scale (3, 4) that are fed as 1."""
    rng = np.random.default_rng([batch, length, other])
    sizes = [1 if at in ones else n for at, n in enumerate((batch, length, other, batch, length))]
    arrays = {
        "x": rng.normal(size=(batch, length, WIDTH)),
        "y": rng.normal(size=(batch, other, WIDTH)),
        "mask": rng.random(sizes[:3]) < 0.7,
        "scale": rng.normal(size=sizes[3:]),
        "ids": rng.integers(WIDTH, size=(batch, length)),
    }
    return {name: tf.cast(array, SIGNATURE[name].dtype) for name, array in arrays.items()}


programs = st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4)
_SIZES = st.sampled_from([0, 1, 1, 2, 3, 5, 6, 7, 12, 13])
feeds = st.tuples(_SIZES, _SIZES, _SIZES, st.sets(st.integers(0, 4)))
