"""Random programs on images of open sizes, and inputs at the edge of what they accept.

At the planned size their pads are empty and their splits even. Other feeds have odd sizes, NaN or
infinity in a last row or column, and indices out of range.
"""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

SIDE, WIDTH = 12, 2
KERNEL = np.random.default_rng(0).normal(size=(3, 3, WIDTH, WIDTH)) / 3
SIGNATURE = {
    "x": tf.TensorSpec((None, None, None, WIDTH), tf.float64),
    "y": tf.TensorSpec((None, None)),  # Only its sizes are used, to split and to slice by.
    "ids": tf.TensorSpec((None, None, None), tf.int32),
    "rows": tf.TensorSpec((None,), tf.int32),
}


def to_a_multiple(mode):
    def pad(h, **_):
        sizes = tf.shape(h)
        return tf.pad(h, [[0, 0], [0, -sizes[1] % 4], [-sizes[2] % 3, 0], [0, 0]], mode)

    return pad


def split(axis, is_first):
    def op(h, y, **_):
        sizes = [tf.shape(y)[1], -1][:: 1 if is_first else -1]
        head, tail = tf.split(tf.sin(h), sizes, axis)
        count = tf.cast(tf.shape(head)[axis] + 1, h.dtype)
        return tf.concat([tail, head / count], axis)

    return op


def widened(h):
    """For an empty result, stock's kernels crash, or leave a gradient as the memory had it."""
    return tf.pad(h, [[0, 0], [4, 0], [4, 0], [0, 0]])


def points_of(rows):
    return tf.stack([0 * rows, rows, tf.reverse(rows, [0]) // 2], 1)


def scattered(h, w, rows, **_):
    updates = tf.broadcast_to(w[0, 0, 0], [tf.size(rows), WIDTH])
    return h + tf.scatter_nd(points_of(rows), updates, tf.shape(h))


def pooled_by_row(h, rows, **_):
    """Its result has the rows of the image again."""
    picked = tf.transpose(tf.gather(h, tf.abs(rows) % tf.shape(h)[1], axis=1), [1, 0, 2, 3])
    summed = tf.math.unsorted_segment_sum(picked, rows, tf.shape(h)[1])
    return h + tf.transpose(summed, [1, 0, 2, 3])


def banded(widths):
    def op(h, y, **_):
        matrices = tf.transpose(h, [0, 3, 1, 2])
        return tf.transpose(tf.linalg.band_part(matrices, *widths(tf.shape(y))), [0, 2, 3, 1]) + h

    return op


KINDS = {
    "same": lambda h, w, **_: tf.nn.conv2d(h, w, 1, "SAME"),
    "valid": lambda h, w, **_: tf.nn.conv2d(widened(h), w, 1, "VALID"),
    "strided": lambda h, w, **_: tf.nn.conv2d(widened(h), w, 2, "VALID"),
    "pooled": lambda h, **_: tf.nn.avg_pool2d(widened(h), 2, 2, "VALID"),
    "cropped": lambda h, **_: h[:, :-1, :-1],
    "masked": lambda h, **_: tf.where(tf.math.is_finite(h), h, tf.constant(0, h.dtype)),
    **{mode.lower(): to_a_multiple(mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")},
    "shrunk": lambda h, y, **_: tf.pad(
        h, [[0, 0], [tf.shape(y)[1] - 2, 1], [0, 0], [0, 0]], constant_values=1
    ),
    "split": split(1, is_first=True),
    "split from the end": split(2, is_first=False),
    "halved": lambda h, **_: tf.concat(tf.split(tf.sin(h), 2, 1)[::-1], 1),
    "sliced": lambda h, y, **_: tf.slice(h, [0, tf.shape(y)[0], 0, 0], [-1, 3, -1, -1]),
    "ensured": lambda h, **_: tf.ensure_shape(h, (None, SIDE, None, WIDTH)),
    "gathered": lambda h, rows, **_: h + tf.reduce_mean(tf.sin(tf.gather(h, rows, axis=1))),
    "points": lambda h, rows, **_: h * tf.reduce_mean(tf.cos(tf.gather_nd(h, points_of(rows)))),
    "scattered": scattered,
    "by row": pooled_by_row,
    "causal": banded(lambda _: (-1, 0)),
    "window": banded(lambda sizes: (sizes[1], 1)),
}
# Each makes the first tensor. The last two look `ids` up.
STARTS = {
    "plain": lambda x, w, ids: x * w[1, 1, 0],
    "embedded": lambda x, w, ids: x * tf.gather(w[1, 1], ids),
    "classified": lambda x, w, ids: (
        x + tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x * w[0, 0, 0])[..., None]
    ),
}


def forward(start, kinds, w, x, ids, **others):
    h = STARTS[start](x, w, ids)
    for kind in kinds:
        h = KINDS[kind](h=h, w=w, **others)
    return h


def feed(rows=SIDE, columns=SIDE, cut=(1, 2), poison=None, bad=None):
    """`poison` is a value and its place. `bad` says which input gets which index."""
    rng = np.random.default_rng([rows, columns])
    arrays = {
        "x": rng.normal(size=(2, rows, columns, WIDTH)),
        "y": np.zeros(cut),
        "ids": rng.integers(WIDTH, size=(2, rows, columns)),
        "rows": np.array([0, 1, 0]),
    }
    if poison:
        arrays["x"][_PLACES[poison[1]]] = poison[0]
    if bad:
        arrays[bad[0]].flat[-1] = bad[1]
    return {name: tf.cast(array, SIGNATURE[name].dtype) for name, array in arrays.items()}


_PLACES = {"row": np.s_[:, -1], "column": np.s_[:, :, -1], "corner": np.s_[-1, -1, -1, 0]}
_SIZES = st.sampled_from([1, 2, 5, 8, 11, 12, 12, 13, 16])
programs = st.tuples(
    st.sampled_from(sorted(STARTS)),
    st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=3),
)
feeds = st.tuples(
    _SIZES,
    _SIZES,
    st.tuples(st.sampled_from([0, 1, 1, 10]), st.sampled_from([0, 1, 2, 2, 3, 5, 14])),
    st.none() | st.tuples(st.sampled_from([np.nan, np.inf]), st.sampled_from(sorted(_PLACES))),
    st.none()
    | st.none()
    | st.tuples(st.sampled_from(["ids", "rows"]), st.sampled_from([-1, 7, 12, 99])),
)
