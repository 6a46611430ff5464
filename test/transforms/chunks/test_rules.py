"""Each rule against the unchunked op, forward and backward, on random shapes and axes."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, forced_chunks

import memory_saving_gradients as msg
from memory_saving_gradients._analysis.chunks import labels
from memory_saving_gradients._tensorflow import op_types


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


def volumes(x, w):
    x = tf.nn.conv3d(x[:, None], w[None, None, None], [1] * 5, "SAME")
    return tf.nn.max_pool3d(tf.nn.avg_pool3d(x, 2, 1, "SAME"), 2, 1, "SAME")


# Each gets a tensor of rank 4 whose last size is 4, and a matrix. With it go the axes that it lets
# pass, and an op type that must then be chunked. The other axes must end the region, or be summed.
CASES = {
    "broadcasts": (lambda x, w: tf.nn.bias_add(x * x[:, :, :1] - w[0], w[1]), "0123", "Mul"),
    "selects": (
        lambda x, w: tf.where(x > 0, x, w[0]) + tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, -x),
        "0",
        "Select",
    ),
    "products": (lambda x, w: tf.matmul(x @ w, x, transpose_b=True), "01", "matmul"),
    "einsums": (
        lambda x, w: tf.einsum("a...c,ed->ad...", tf.einsum("abcd,de->aecb", x, w), w),
        "012",
        "Einsum",
    ),
    "transposes": (lambda x, w: tf.transpose(x, [2, 0, 3, 1]), "0123", "transpose"),
    "reshapes": (
        lambda x, w: tf.squeeze(
            tf.reshape(rows(x) @ w, tf.shape(x))[None] + tf.expand_dims(x, 0), 0
        ),
        "012",
        "Reshape",
    ),
    "sums": (lambda x, w: tf.reduce_mean(x, [0, 1]) * tf.reduce_sum(x, 0, True), "0123", "Mean"),
    "extremes": (
        lambda x, w: tf.reduce_max(x, 1, True) * tf.reduce_min(x, -1)[..., None],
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
        "SparseSoftmax",
    ),
    "top": (
        lambda x, w: (
            rows(x) * tf.stop_gradient(tf.math.top_k(rows(x), 1).values)
            + tf.cast(tf.math.in_top_k(tf.argmin(rows(x) @ w, 1), rows(x), 2), x.dtype)[:, None]
        ),
        "012",
        "TopK",
    ),
    "running": (lambda x, w: tf.reverse(tf.cumsum(x, 1), [2]), "03", "Cumsum"),
    "counts": (lambda x, w: counts(x), "0123", "Cumsum"),
    "bands": (lambda x, w: tf.linalg.band_part(x, 1, 0), "01", "MatrixBandPart"),
    "resizing": (
        lambda x, w: (
            tf.concat([*tf.split(x, 2, -1)[::-1], tf.slice(x, [0, 0, 0, 1], [-1, -1, -1, 2])], -1)
            + tf.pad(tf.tile(x[..., :2], [1, 1, 1, 2]), [[0, 0]] * 3 + [[1, 1]])
        ),
        "012",
        "concat",
    ),
    "stacks": (lambda x, w: tf.stack(tf.unstack(x, axis=-1)[::-1], 1), "012", "stack"),
    "strides": (
        lambda x, w: x[:, 1:, None, ..., ::-2] * x[:, -1, None, None, :, 1:3],
        "02",
        "strided_slice",
    ),
    "gathers": (
        lambda x, w: tf.gather(x, [3, 0, 0, 1], axis=3) * tf.gather(w * w, ids(x, 4, 3)),
        "012",
        "GatherV2",
    ),
    "dropout": (
        lambda x, w: tf.nn.experimental.stateless_dropout(x[..., :3], 0.3, [1, 2]),
        "012",
        "StatelessRandom",
    ),
    "custom gradient": (
        lambda x, w: tf.nn.silu(tf.grad_pass_through(tf.round)(x * w[0])),
        "0123",
        "Round",
    ),
    "images": (images, "0", "Conv2D"),
    "volumes": (volumes, "0", "Conv3D"),
}


def check(fn, shape, dim, size, is_open, jit_compile=False):
    rng = np.random.default_rng(0)
    w, spec = tf.Variable(rng.normal(size=(4, 4)) / 2, dtype=tf.float32), (None, None, None, 4)

    def traced(gradients):
        def step(x):
            result = tf.sin(fn(x * w[1] + w[0], w))
            loss = tf.reduce_sum(result * result)
            return loss, result, [tf.convert_to_tensor(g) for g in gradients(loss, [w, x])]

        function = tf.function(step, autograph=False, jit_compile=jit_compile)
        return function.get_concrete_function(tf.TensorSpec(spec if is_open else shape))

    options = {"memory_budget": "1GiB", "shape_hints": {"x": shape}}
    with forced_chunks(size, dim):
        ours = traced(lambda *args: msg.gradients(*args, **options))
    stock = traced(tf.gradients)
    for sizes in [shape, (1, 2, 7, 4), (6, 9, 2, 4)][: 3 if is_open and not jit_compile else 1]:
        x = tf.constant(rng.normal(size=sizes), tf.float32)
        assert_same(ours(x), stock(x))
    return " ".join(msg.last_plan().chunked)


@pytest.mark.parametrize("name", CASES)
def test_a_chunked_op_gives_what_the_whole_one_does(name):
    fn, passing, witness = CASES[name]
    rng = np.random.default_rng(list(name.encode()))
    blocked = sorted(set("0123") - set(passing))
    dims = [rng.choice(list(passing)), rng.choice(blocked or list(passing))]
    for dim, is_open in zip(dims, rng.permutation([False, True]), strict=True):
        shape = (*map(int, rng.integers(4, 8, 3)), 4)
        chunked = check(fn, shape, int(dim), int(rng.integers(1, 4)), is_open)
        # Some sizes cannot be told without computing the tensor, such as an open image's.
        is_untold = is_open and name in ("einsums", "images", "top", "volumes")
        assert dim not in passing or is_untold or witness.lower() in chunked.lower()


@pytest.mark.parametrize("is_open", [False, True])
def test_under_xla_chunks_divide_the_axis_and_draw_the_same(is_open):
    def fn(x, w):
        return CASES["dropout"][0](CASES["reshapes"][0](counts(x), w), w)

    chunked = check(fn, (2, 9, 5, 4), 1, 4, is_open, jit_compile=True)
    assert "Reshape" in chunked and "StatelessRandomUniform" in chunked


def test_every_op_with_a_rule_is_a_real_op():
    assert not [
        kind for kind in {*labels._RULES, *op_types.SHAPED_BY} if not hasattr(tf.raw_ops, kind)
    ]
