"""Small programs that between them use every rule for labels."""

import tensorflow as tf


def ids(x, below, dims=2):
    return tf.cast(tf.stop_gradient(tf.abs(x[(..., *[0] * (4 - dims))])) * 99, tf.int32) % below


def counts(x):
    ones = tf.ones(tf.shape(x), tf.int32)
    return x * tf.cast(tf.cumsum(ones, 1) >= tf.cumsum(tf.ones_like(x, tf.int32), 2, True), x.dtype)


def rows(x):
    return tf.reshape(x, [-1, 4])


def images(x, w):
    kernel = tf.stack([[w, -w]] * 2)
    x = tf.nn.conv2d(x, kernel, 1, "SAME") + tf.nn.depthwise_conv2d(
        x, kernel[..., :1], [1] * 4, "SAME"
    )
    x = tf.image.resize(tf.nn.avg_pool2d(x, 2, 1, "SAME"), (5, 5))
    return tf.nn.max_pool2d(tf.image.resize(x, (6, 6), "nearest"), 2, 2, "SAME")


def diagonals(x, w):
    """The matrix is wide as planned, and may be fed tall."""
    some, every = tf.reduce_sum(x, [1, 2]), tf.stop_gradient(tf.reduce_sum(x, 2)[:, 0])
    count, ones = tf.shape(x)[0], tf.ones(tf.shape(x)[:1])
    square = tf.matmul(some, every, transpose_b=True) / 9 * tf.linalg.diag(ones * w[0, 0])
    wide = tf.tile(some, [1, 2])
    taken = tf.linalg.diag_part(tf.sin(wide + tf.eye(count, 8)))
    return tf.concat([tf.reduce_sum(square, 1), taken], 0)


def volumes(x, w):
    x = tf.nn.conv3d(x[:, None], w[None, None, None], [1] * 5, "SAME")
    return tf.nn.max_pool3d(tf.nn.avg_pool3d(x, 2, 1, "SAME"), 2, 1, "SAME")


# Each gets a tensor of rank 4 whose last size is 4, and a matrix. With it go the axes that it lets
# pass, and the op types that must then be chunked. The other axes must end the region, or be summed.
CASES = {
    "coordinates": (
        lambda x, w: tf.gather_nd(x, [[0, 0], [0, 0], [0, 0]])[None],
        "3",
        "GatherNd ScatterNd",
    ),
    "blocks": (
        lambda x, w: tf.space_to_batch(x, [1, 1], [[1, 0], [0, 2]]),
        "3",
        "SpaceToBatchND BatchToSpaceND",
    ),
    "broadcasts": (
        lambda x, w: tf.nn.bias_add(x * x[:, :, :1] - tf.broadcast_to(w[0], tf.shape(x)), w[1]),
        "0123",
        "Mul BiasAdd BiasAddGrad BroadcastTo",
    ),
    "selects": (
        lambda x, w: tf.where(x > 0, x, w[0]) + tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, -x),
        "0",
        "Select SelectV2",
    ),
    "products": (lambda x, w: tf.matmul(x @ w, x, transpose_b=True), "01", "BatchMatMulV2"),
    "einsums": (
        lambda x, w: tf.einsum("a...c,ed->ad...", tf.einsum("abcd,de->aecb", x, w), w),
        "012",
        "Einsum",
    ),
    "transposes": (lambda x, w: tf.transpose(x, [2, 0, 3, 1]), "0123", "Transpose"),
    "reshapes": (
        lambda x, w: tf.squeeze(
            tf.reshape(rows(x) @ w, tf.shape(x))[None] + tf.expand_dims(x, 0), 0
        ),
        "012",
        "Reshape",
    ),
    "sums": (
        lambda x, w: tf.reduce_mean(x, [0, 1]) * tf.reduce_sum(x, 0, True),
        "0123",
        "Mean Sum",
    ),
    "extremes": (
        lambda x, w: (
            tf.stop_gradient(tf.reduce_max(tf.sin(x), 1, True)) * tf.reduce_min(x, -1, True)
        ),
        "02",
        "Max",
    ),
    "softmax": (lambda x, w: tf.nn.softmax(x) + tf.nn.log_softmax(x, 1), "02", "Softmax"),
    "cross-entropies": (
        lambda x, w: (
            tf.nn.sparse_softmax_cross_entropy_with_logits(ids(x, 4, 3), x)
            + tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(tf.argmax(x, -1), 4), x @ w)
        ),
        "012",
        "SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits OneHot ArgMax",
    ),
    "top": (
        lambda x, w: (
            rows(x) * tf.stop_gradient(tf.math.top_k(rows(x), 1).values)
            + tf.cast(tf.math.in_top_k(tf.argmin(rows(x) @ w, 1), rows(x), 2), x.dtype)[:, None]
        ),
        "012",
        "TopKV2 InTopKV2",
    ),
    "running": (lambda x, w: tf.reverse(tf.cumsum(x, 1), [2]), "03", "Cumsum ReverseV2"),
    "counts": (lambda x, w: counts(x), "0123", "Cumsum"),
    "fills": (lambda x, w: x * tf.fill(tf.shape(x), w[0, 0]), "0123", "Fill"),
    "bands": (
        lambda x, w: tf.linalg.band_part(x, 1, 0) + tf.linalg.band_part(x, -1, 2),
        "0123",
        "MatrixBandPart",
    ),
    "diagonals": (diagonals, "0", "MatrixDiagV3 MatrixSetDiagV3 MatrixDiagPartV3"),
    "special": (
        lambda x, w: (
            tf.math.erfinv(tf.sin(x) / 2) * tf.math.bessel_i0e(x) + tf.abs(tf.complex(x, w[0]))
        ),
        "0123",
        "Erfinv BesselI0e Complex ComplexAbs",
    ),
    "resizing": (
        lambda x, w: (
            tf.concat([*tf.split(x, 2, -1)[::-1], tf.slice(x, [0, 0, 0, 1], [-1, -1, -1, 2])], -1)
            + tf.pad(tf.tile(x[..., :2], [1, 1, 1, 2]), [[0, 0]] * 3 + [[1, 1]])
        ),
        "012",
        "ConcatV2 Split Slice Pad Tile",
    ),
    "stacks": (lambda x, w: tf.stack(tf.unstack(x, axis=-1)[::-1], 1), "012", "Pack Unpack"),
    "strides": (
        lambda x, w: x[:, 1:, None, ..., ::-2] * x[:, -1, None, None, :, 1:3],
        "02",
        "StridedSlice StridedSliceGrad",
    ),
    "gathers": (
        lambda x, w: tf.gather(x, [3, 0, 0, 1], axis=3) * tf.gather(w * w, ids(x, 4, 3)),
        "012",
        "GatherV2 UnsortedSegmentSum",
    ),
    "dropout": (
        lambda x, w: tf.nn.experimental.stateless_dropout(x[..., :3], 0.3, [1, 2]),
        "012",
        "StatelessRandomUniformV2",
    ),
    "custom gradient": (
        lambda x, w: tf.nn.silu(tf.grad_pass_through(tf.round)(x * w[0])),
        "0123",
        "Round",
    ),
    "images": (images, "0", "Conv2D"),
    "volumes": (volumes, "0", "Conv3D"),
}
