"""Each rule against the unchunked op, forward and backward, along every axis.

Static and open shapes take turns. With PROPERTY_EXAMPLES set, each axis gets both.
"""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from support import assert_same, forced_chunks

import memory_saving_gradients as msg
from memory_saving_gradients._tensorflow import op_types
from memory_saving_gradients._transforms.chunks import labels

IS_THOROUGH = "PROPERTY_EXAMPLES" in os.environ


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
    "bands": (lambda x, w: tf.linalg.band_part(x, 1, 0), "01", "MatrixBandPart"),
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


# An open image's size cannot be told without computing it, nor an axis found again once it has been
# merged with open sizes on both sides.
ONLY_STATIC = {("images", 0), ("volumes", 0), ("cross-entropies", 1), ("gathers", 1), ("top", 1)}
# One row, rows that do not divide, more than were planned for, and none.
FED = [(1, 2, 7, 4), (6, 9, 2, 4), (3, 1, 1, 4), (0, 3, 5, 4)]


def check(fn, shape, dim, size, is_open, jit_compile=False):
    """Returns the types of the ops that ran in chunks."""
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
    with forced_chunks(size, dim) as whole_runs:
        ours = traced(lambda *args: msg.gradients(*args, **options))
    stock = traced(tf.gradients)
    # On an empty batch, stock's own gradient of a depthwise filter is whatever the memory held.
    for sizes in [shape, *(FED[: -1 if fn is images else None] if is_open else ())]:
        x = tf.constant(rng.normal(size=sizes), tf.float32)
        try:
            expected = stock(x)
        except tf.errors.InvalidArgumentError:
            assert sizes != shape
            continue
        # The mean of nothing is NaN.
        marked = partial(tf.nest.map_structure, partial(np.nan_to_num, nan=7))
        assert_same(marked(ours(x)), marked(expected))
        assert not whole_runs or min(sizes) < 2
        whole_runs.clear()
    return {ours.graph.get_operation_by_name(name).type for name in msg.last_plan().chunked}


def check_axis(name, dim, is_open):
    fn, passing, witness = CASES[name]
    rng = np.random.default_rng([dim, *name.encode()])
    shape = (*map(int, rng.integers(4, 8, 3)), 4)
    chunked = check(fn, shape, dim, int(rng.integers(1, 4)), is_open)
    if str(dim) in passing and not (is_open and (name, dim) in ONLY_STATIC):
        assert not set(witness.split()) - chunked


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("name", CASES)
def test_a_chunked_op_gives_what_the_whole_one_does(name, dim):
    turn = (dim + len(name)) % 2 and (name, dim) not in ONLY_STATIC
    for is_open in (False, True) if IS_THOROUGH else [turn]:
        check_axis(name, dim, is_open)


def loosened(rule):
    """The rule with every axis let through, and every missing one summed."""

    def broken(op, sizes):
        if (found := rule(op, sizes)) is None:
            return None
        inputs, outputs = (
            [tuple(("at", n) if label is None else label for n, label in enumerate(r)) for r in rs]
            for rs in (found.inputs, found.outputs)
        )
        return labels.Labels(inputs, outputs, frozenset().union(*inputs))

    return broken


def turned(rule):
    """The rule with its outputs' labels moved along by one."""

    def broken(op, sizes):
        found = rule(op, sizes)
        return found and replace(found, outputs=[(*row[1:], *row[:1]) for row in found.outputs])

    return broken


def withdrawn(rule):
    """For a rule whose labels could only be changed to ones that the sizes refute."""
    return lambda op, sizes: None


# For each rule: one of its op types, a way to break it, and a case and axis that must then fail.
BREAKS = [
    ("Mul", turned, "broadcasts", 0),
    ("BroadcastTo", turned, "broadcasts", 0),
    ("StatelessRandomUniformV2", withdrawn, "dropout", 0),
    ("BiasAddGrad", withdrawn, "broadcasts", 0),
    ("BatchMatMulV2", turned, "products", 0),
    ("Einsum", turned, "einsums", 0),
    ("Transpose", turned, "transposes", 0),
    ("Max", loosened, "extremes", 1),
    ("Softmax", loosened, "softmax", 3),
    ("SparseSoftmaxCrossEntropyWithLogits", loosened, "cross-entropies", 3),
    ("InTopKV2", loosened, "top", 3),
    ("TopKV2", loosened, "top", 3),
    ("Cumsum", loosened, "running", 1),
    ("ReverseV2", loosened, "running", 2),
    ("MatrixBandPart", loosened, "bands", 2),
    ("Pad", turned, "resizing", 0),
    ("ConcatV2", turned, "resizing", 0),
    ("Pack", turned, "stacks", 0),
    ("StridedSlice", turned, "strides", 0),
    ("GatherV2", turned, "gathers", 0),
    ("UnsortedSegmentSum", withdrawn, "gathers", 0),
    ("Conv2D", loosened, "images", 1),
    ("GatherNd", withdrawn, "coordinates", 3),
    ("SpaceToBatchND", withdrawn, "blocks", 3),
]


@pytest.mark.parametrize(("kind", "spoil", "name", "dim"), BREAKS, ids=[row[0] for row in BREAKS])
def test_a_broken_rule_is_found_out(monkeypatch, kind, spoil, name, dim):
    monkeypatch.setitem(labels._RULES, kind, spoil(labels._RULES[kind]))
    with pytest.raises((AssertionError, UserWarning, tf.errors.InvalidArgumentError)):
        check_axis(name, dim, is_open=False)


def test_every_rule_is_broken_once():
    assert {labels._RULES[kind] for kind, *_ in BREAKS} == set(labels._RULES.values())


@pytest.mark.parametrize("is_open", [False, True])
def test_under_xla_chunks_divide_the_axis_and_draw_the_same(is_open):
    def fn(x, w):
        return CASES["dropout"][0](CASES["reshapes"][0](counts(x), w), w)

    chunked = check(fn, (2, 9, 5, 4), 1, 4, is_open, jit_compile=True)
    assert {"Reshape", "StatelessRandomUniformV2"} <= chunked


def test_every_op_with_a_rule_is_a_real_op():
    assert not [
        kind for kind in {*labels._RULES, *op_types.SHAPED_BY} if not hasattr(tf.raw_ops, kind)
    ]
