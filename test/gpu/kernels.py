"""One op of each family, with its gradient's ops, and what each takes on the card by itself."""

import tensorflow as tf

from benchmarks.measure import working_memory
from memory_saving_gradients._analysis.shapes import Shapes
from memory_saving_gradients._analysis.step import inputs_first
from memory_saving_gradients._ops import traits
from memory_saving_gradients._tensorflow import graphs
from memory_saving_gradients._tensorflow.copies import copy_op

ROWS, IMAGES, VOLUMES = (4096, 2048), (32, 64, 64, 64), (4, 32, 32, 32, 64)
HEADS = (8, 512, 16, 128)


def ids(*shape):
    return tf.zeros(shape, tf.int64)


def kernel(x, *shape):
    return tf.ones(shape, x.dtype) * tf.reshape(x, [-1])[0]


def convolution(filters, size=3, stride=1, padding="SAME", groups=1, **options):
    def convolve(x):
        weights = kernel(x, *[size] * (x.shape.rank - 2), x.shape[-1] // groups, filters)
        run = tf.nn.conv2d if x.shape.rank == 4 else tf.nn.conv3d
        strides = [1, *[stride] * (x.shape.rank - 2), 1]
        return run(x, weights, strides, padding, **options)

    return convolve


def normalised(x):
    scale = tf.cast(kernel(x, x.shape[-1]), tf.float32)
    return tf.compat.v1.nn.fused_batch_norm(x, scale, scale)[0]


FAMILIES = {
    "elementwise": (ROWS, lambda x: tf.nn.gelu(x) * tf.nn.relu(x[0]) + tf.sqrt(tf.nn.softplus(x))),
    "selects": (ROWS, lambda x: tf.where(x > 0, tf.maximum(x, x[0]), tf.clip_by_value(x, 0, 1))),
    "sums of several": (ROWS, lambda x: tf.add_n([x, -x, x * x])),
    "bias": (IMAGES, lambda x: tf.nn.bias_add(x, kernel(x, 64))),
    "products": (ROWS, lambda x: tf.matmul(x, x, transpose_a=True)),
    "batched products": (HEADS, lambda x: tf.matmul(x, x, transpose_b=True) @ x[0]),
    "einsums": (HEADS, lambda x: tf.einsum("aecd,abcd->acbe", x, x)),
    "projections": (HEADS, lambda x: tf.einsum("abcd,cde->abe", x, kernel(x, 16, 128, 1024))),
    "softmax": (ROWS, tf.nn.softmax),
    "log softmax": (ROWS, tf.nn.log_softmax),
    "cross-entropy": (ROWS, lambda x: tf.nn.softmax_cross_entropy_with_logits(x, x)),
    "sparse cross-entropy": (
        ROWS,
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(ids(ROWS[0]), x),
    ),
    "reductions": (HEADS, lambda x: tf.reduce_sum(x, -1, True) + tf.reduce_max(x, 0)),
    "means": (IMAGES, lambda x: tf.reduce_mean(x, [1, 2], True) + tf.reduce_mean(x, [0, 1, 2])),
    "scattered reductions": (HEADS, lambda x: tf.reduce_sum(x, [0, 2])),
    "indices": (ROWS, lambda x: tf.argmax(x, 1)),
    "top": (ROWS, lambda x: tf.math.top_k(x, 5).values),
    "many top": (ROWS, lambda x: tf.math.top_k(x, 200).values),
    "sorting": (ROWS, lambda x: tf.math.top_k(x, ROWS[1]).values),
    "in top": (ROWS, lambda x: tf.math.in_top_k(ids(ROWS[0]), tf.cast(x, tf.float32), 5)),
    "running sums": (ROWS, lambda x: tf.cumsum(x, 1)),
    "moves": (HEADS, lambda x: tf.reverse(tf.transpose(x, [0, 2, 1, 3]), [1])[:, ::2, 1:]),
    "joins": (HEADS, lambda x: tf.stack(tf.split(tf.concat([x, -x], -1), 4, 2), 1)),
    "padding": (IMAGES, lambda x: tf.pad(tf.tile(x, [1, 1, 2, 1]), [[0, 0], *[[1, 1]] * 3])),
    "mirrors": (IMAGES, lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")),
    "lookups": (ROWS, lambda x: tf.gather(x, ids(8192))),
    "one-hot": (ROWS, lambda x: x * tf.one_hot(ids(ROWS[0]), ROWS[1], dtype=x.dtype)),
    "bands": (HEADS, lambda x: tf.linalg.band_part(x, -1, 0)),
    "dropout": (ROWS, lambda x: tf.nn.experimental.stateless_dropout(x, 0.1, [1, 2])),
    "convolution": (IMAGES, convolution(128)),
    "1x1 convolution": (IMAGES, convolution(128, size=1)),
    "strided convolution": (IMAGES, convolution(128, stride=2)),
    "valid convolution": (IMAGES, convolution(32, padding="VALID")),
    "grouped convolution": (IMAGES, convolution(64, groups=4)),
    "depthwise": (
        IMAGES,
        lambda x: tf.nn.depthwise_conv2d(x, kernel(x, 3, 3, 64, 1), [1] * 4, "SAME"),
    ),
    "3-D convolution": (VOLUMES, convolution(128)),
    "1x1x1 convolution": (VOLUMES, convolution(128, size=1)),
    "strided 3-D convolution": (VOLUMES, convolution(128, stride=2)),
    "pooling": (
        IMAGES,
        lambda x: tf.nn.max_pool2d(x, 2, 2, "SAME") + tf.nn.avg_pool2d(x, 2, 2, "SAME"),
    ),
    "3-D pooling": (
        VOLUMES,
        lambda x: tf.nn.max_pool3d(x, 2, 2, "SAME") + tf.nn.avg_pool3d(x, 2, 2, "SAME"),
    ),
    "fused normalisation": (IMAGES, normalised),
    "resizing": (
        IMAGES,
        lambda x: tf.image.resize(tf.image.resize(x, (96, 96), "nearest"), (128, 128)),
    ),
    "space to depth": (
        IMAGES,
        lambda x: tf.nn.space_to_depth(tf.space_to_batch(x, [2, 2], [[0, 0]] * 2), 2),
    ),
}


def large_ops(name, dtype):
    """The family's ops that touch a large tensor, forward and backward, and their shapes."""
    shape, fn = FAMILIES[name]

    def step(x):
        y = fn(x)
        if not y.dtype.is_floating:
            return y
        return y, [tf.convert_to_tensor(slope) for slope in tf.gradients(y, x, tf.sin(y))]

    traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec(shape, dtype))
    ops = inputs_first([tensor.op for tensor in traced.outputs], lambda _: True)
    shapes = Shapes(ops, {}, 1)
    real = (op for op in ops if op.type not in traits.VIEWS | traits.SOURCES | traits.SHAPES)
    return [op for op in real if max(map(shapes.bytes, (*op.inputs, *op.outputs))) >= 2**21], shapes


def _value(tensor, shapes):
    """Of a shape or an axis, which the mock could not compute."""
    if tensor.op.type in ("Shape", "ShapeN"):
        return shapes.of(tensor.op.inputs[tensor.value_index])
    return graphs.evaluate(tensor) if shapes.elements(tensor) <= 16 else None


def measured_scratch(op, shapes):
    """What the op takes beyond its outputs. Its inputs are held, so it writes over none."""
    known = [_value(tensor, shapes) for tensor in op.inputs]
    fed = [tf.zeros(shapes.of(t), t.dtype) for t, v in zip(op.inputs, known) if v is None]  # noqa: B905

    @tf.function(autograph=False)
    def alone(*fed):
        given = iter(fed)
        inputs = [
            next(given) if value is None else tf.constant(value, tensor.dtype)
            for tensor, value in zip(op.inputs, known, strict=True)
        ]
        return list(copy_op(op, inputs, tf.compat.v1.get_default_graph(), "alone").outputs)

    made = sum(tf.size(t, tf.int64).numpy() * t.dtype.size for t in alone(*fed))

    def run():
        alone(*fed)
        # Or a temporary that is freed late counts as held before the next run, and hides its own.
        tf.test.experimental.sync_devices()

    return max(working_memory(run, 3) - made, 0)
