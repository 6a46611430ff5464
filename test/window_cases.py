"""Small programs that between them use every window, at random kernels, strides and sizes."""

import numpy as np
import tensorflow as tf
from support import assert_same, forced_chunks

import memory_saving_gradients as msg

CASES = {}
# A CPU's own kernels lack these, or their gradients.
ONLY_COMPILED = ("channels_first", "dilated", "grouped")


def case(witness, rank=4, has_xla=True):
    """A case draws an op on `x`, with the weights that `new` makes. `witness` must be tiled."""

    def register(draw):
        CASES[draw.__name__] = draw, witness.split(), rank, has_xla
        return draw

    return register


def ints(rng, low, high, count=None):
    return rng.integers(low, high + 1, count).tolist()


def padding(rng):
    return str(rng.choice(["SAME", "VALID"]))


@case("Conv2D Conv2DBackpropInput Conv2DBackpropFilter")
def convolution(rng, new):
    w, strides = new(*ints(rng, 1, 4, 2), 2, 3), ints(rng, 1, 3, 2)
    explicit = [[0, 0], ints(rng, 0, 3, 2), ints(rng, 0, 2, 2), [0, 0]]
    pads = explicit if rng.random() < 0.3 else padding(rng)
    return lambda x: tf.nn.conv2d(x, w, strides, pads)


@case("Conv2D Conv2DBackpropInput", rank=3)
def along_a_line(rng, new):
    w, stride, pads = new(ints(rng, 1, 5), 2, 3), ints(rng, 1, 3), padding(rng)
    return lambda x: tf.nn.conv1d(x, w, stride, pads)


@case("Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2", rank=5)
def of_a_volume(rng, new):
    w, strides, pads = new(*ints(rng, 1, 3, 3), 2, 2), ints(rng, 1, 2, 3), padding(rng)
    return lambda x: tf.nn.conv3d(x, w, [1, *strides, 1], pads)


@case("Conv2D Conv2DBackpropInput")
def dilated(rng, new):
    w, rates, pads = new(*ints(rng, 2, 3, 2), 2, 2), ints(rng, 2, 3, 2), padding(rng)
    return lambda x: tf.nn.conv2d(x, w, 1, pads, dilations=rates)


@case("SpaceToBatchND BatchToSpaceND DepthwiseConv2dNative")
def dilated_in_blocks(rng, new):
    w, rate, pads = new(*ints(rng, 2, 3, 2), 2, 1), ints(rng, 2, 3), padding(rng)
    return lambda x: tf.nn.depthwise_conv2d(x, w, [1] * 4, pads, dilations=[rate] * 2)


@case("DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter")
def depthwise(rng, new):
    w, stride, pads = new(*ints(rng, 1, 4, 2), 2, 2), ints(rng, 1, 3), padding(rng)
    return lambda x: tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], pads)


@case("Conv2DBackpropInput Conv2D")
def transposed(rng, new):
    width, stride, is_same = ints(rng, 1, 4), ints(rng, 1, 3), rng.random() < 0.5
    w, more = new(width, width, 3, 2), 0 if is_same else max(width - stride, 0)

    def op(x):
        n, rows, columns, _ = tf.unstack(tf.shape(x))
        shape = [n, rows * stride + more, columns * stride + more, 3]
        return tf.nn.conv2d_transpose(x, w, shape, stride, "SAME" if is_same else "VALID")

    return op


@case("MaxPool MaxPoolGrad AvgPool AvgPoolGrad")
def pooling(rng, new):
    first, second = ((ints(rng, 1, 3, 2), ints(rng, 1, 2, 2), padding(rng)) for _ in range(2))
    return lambda x: tf.nn.avg_pool2d(tf.nn.max_pool2d(x, *first), *second)


@case("MaxPool3D MaxPool3DGrad AvgPool3DGrad", rank=5)
def pooling_a_volume(rng, new):
    first, second = ((ints(rng, 2, 3), ints(rng, 1, 2), padding(rng)) for _ in range(2))
    return lambda x: tf.nn.avg_pool3d(tf.nn.max_pool3d(x, *first), *second)


def resized(rng, *methods):
    factor, method = ints(rng, 2, 4), str(rng.choice(methods))
    resize = tf.image.resize if rng.random() < 0.7 else tf.compat.v1.image.resize

    def op(x):
        large = resize(x, tf.shape(x)[1:3] * factor, method)
        return resize(tf.sin(large), tf.shape(x)[1:3], method)

    return op


@case("ResizeBilinear ResizeBilinearGrad")
def bilinear(rng, new):
    return resized(rng, "bilinear")


@case("ResizeNearestNeighbor ResizeNearestNeighborGrad", has_xla=False)
def nearest(rng, new):
    return resized(rng, "nearest")


@case("ResizeBicubic ResizeBicubicGrad", has_xla=False)
def bicubic(rng, new):
    return resized(rng, "bicubic")


@case("Tile Reshape Conv2D")
def repeated(rng, new):
    w, times = new(3, 3, 2, 2), ints(rng, 2, 3)
    return lambda x: tf.nn.conv2d(tf.repeat(tf.repeat(x, times, 1), 2, 2), w, 1, "SAME")


@case("DepthToSpace SpaceToDepth")
def shuffled(rng, new):
    block = ints(rng, 2, 3)
    w, v = new(3, 3, 2, block**2), new(3, 3, 1, 1)
    return lambda x: tf.nn.conv2d(
        tf.nn.depth_to_space(tf.nn.conv2d(x, w, 1, "SAME"), block), v, 1, "SAME"
    )


@case("MirrorPad MirrorPadGrad")
def mirrored_edges(rng, new):
    pads = [[0, 0], ints(rng, 1, 3, 2), ints(rng, 1, 3, 2), [0, 0]]
    mode = str(rng.choice(["REFLECT", "SYMMETRIC"]))
    return lambda x: tf.pad(x, pads, mode)


@case("Slice")
def padded(rng, new):
    pads = [[0, 0], ints(rng, 1, 9, 2), ints(rng, 1, 3, 2), [0, 1]]
    value = float(ints(rng, 0, 1))
    return lambda x: tf.pad(x, pads, constant_values=value)


@case("Slice Pad", has_xla=False)
def cropped(rng, new):
    begin, size = [0, *ints(rng, 1, 3, 2), 0], [-1, int(rng.choice([-1, 3])), -1, 1]
    return lambda x: tf.slice(x, begin, size)


@case("StridedSlice StridedSliceGrad")
def strided(rng, new):
    rows, columns = (
        slice(rng.choice([None, 1, 2, -7]), rng.choice([-1, -2, 15, 99]), ints(rng, 1, 2))
        for _ in range(2)
    )
    ways = [np.s_[:, rows, columns], np.s_[None, :, rows, columns, 0], np.s_[..., rows, columns, :]]
    way = ways[ints(rng, 0, 2)]
    return lambda x: x[way]


@case("ConcatV2 SplitV")
def joined_and_split(rng, new):
    first = ints(rng, 1, 4)

    def op(x):
        for axis in (1, 2):
            head, tail = tf.split(x, [first, -1], axis)
            x = tf.concat([tail, tf.sin(x), head], axis)
            x = tf.multiply(*tf.split(x, 2, axis))
        return x

    return op


@case("GatherV2 GatherNd ScatterNd")
def gathered(rng, new):
    rows, points = ints(rng, 0, 6, 3), np.c_[np.zeros(5, int), rng.integers(0, 7, (5, 2))]

    def op(x):
        scattered = tf.scatter_nd(points, tf.ones((5, 2)), tf.shape(x, tf.int64))
        picked = [tf.gather(x, rows, axis=1), tf.gather(x, rows, axis=2), tf.gather_nd(x, points)]
        return x * scattered + sum(map(tf.reduce_mean, picked))

    return op


@case("StridedSlice LogSoftmax GatherV2 UnsortedSegmentSum", rank=3)
def shifted_log_probabilities(rng, new):
    w = new(2, 5)

    def op(x):
        ids = tf.cast(tf.stop_gradient(tf.abs(x[:, 1:, 0])) * 99, tf.int32) % 5
        return tf.gather(tf.nn.log_softmax((x @ w)[:, :-1]), ids, batch_dims=2)

    return op


@case("Conv2D StatelessRandomUniformV2 Mean")
def normalised(rng, new):
    ws, axes = [new(3, 3, 2, 2) for _ in range(2)], [[0, 1, 2], [1, 2]][ints(rng, 0, 1)]

    def op(x):
        for w in ws:
            x = tf.nn.conv2d(x, w, 1, "SAME")
            x = tf.nn.batch_normalization(x, *tf.nn.moments(x, axes, keepdims=True), 0.5, 1, 1e-3)
            x = tf.nn.experimental.stateless_dropout(tf.tanh(x), 0.2, (1, 2))
        return x

    return op


@case("Conv2D Mean Sum")
def fused_normalisation(rng, new):
    w, is_training = new(3, 3, 2, 2), rng.random() < 0.8
    scale, offset, moving = new(2), new(2), [tf.constant([0.3, -1]), tf.constant([2, 0.5])]

    def op(x):
        x = tf.nn.conv2d(x, w, 1, "SAME")
        y, *moved = tf.compat.v1.nn.fused_batch_norm(
            x, scale, offset, *moving, is_training=is_training, exponential_avg_factor=0.25
        )
        return x + y + tf.stop_gradient(sum(moved)) * is_training

    return op


@case("Conv2D BiasAdd BiasAddGrad MaxPoolGrad DepthToSpace")
def channels_first(rng, new):
    w, bias, strides, pads = new(3, 2, 2, 4), new(4), ints(rng, 1, 2, 2), padding(rng)

    def op(x):
        x = tf.nn.conv2d(tf.transpose(x, [0, 3, 1, 2]), w, strides, pads, "NCHW")
        x = tf.nn.max_pool2d(tf.nn.bias_add(x, bias, "NCHW"), 2, 1, "SAME", "NCHW")
        return tf.nn.depth_to_space(x, 2, data_format="NCHW")

    return op


@case("Conv2D Conv2DBackpropInput Conv2DBackpropFilter")
def grouped(rng, new):
    w, strides, pads = new(3, 3, 1, 4), ints(rng, 1, 2, 2), padding(rng)
    return lambda x: tf.nn.conv2d(x, w, strides, pads)


@case("Conv2D")
def random_network(rng, new):
    """A few of the cases in a row, each held to two channels, with a Dice loss at the end."""
    names = ["convolution", "transposed", "bilinear", "mirrored_edges", "normalised", "depthwise"]
    ops = [CASES[name][0](rng, new) for name in ["normalised", *rng.choice(names, 2)]]

    def op(x):
        for layer in ops:
            x = tf.pad(tf.tanh(layer(x)[..., :2] / 4), [[0, 0], [2, 2], [2, 2], [0, 0]])
        p = tf.sigmoid(x)
        return p * 2 * tf.reduce_sum(p * p) / tf.reduce_sum(p + 1)

    return op


def drawn(name, seed):
    """A generator, the op, its weights, and a function that draws its input's shape."""
    draw, _, rank, _ = CASES[name]
    rng, ws = np.random.default_rng([seed, *name.encode()]), []

    def new(*shape):
        ws.append(tf.Variable(rng.normal(size=shape) / 2, dtype=tf.float32))
        return ws[-1]

    def sizes():
        return (ints(rng, 1, 2), *ints(rng, 9, 19, rank - 2), 2)

    op, scale = draw(rng, new), new(2)
    return rng, lambda x: op(tf.sin(x * scale)), ws, sizes


def check(name, seed, is_open, jit_compile=False, tolerance=1e-5):
    """Returns the types of the ops that ran in tiles."""
    rng, op, ws, sizes = drawn(name, seed)
    rank = len(shape := sizes())

    def traced(gradients):
        def step(x):
            result = tf.sin(op(x))
            loss = tf.reduce_mean(tf.cast(result * result, tf.float64))
            return loss, result, [tf.convert_to_tensor(g) for g in gradients(loss, [*ws, x])]

        spec = tf.TensorSpec((*[None] * (rank - 1), 2) if is_open else shape)
        function = tf.function(step, autograph=False, jit_compile=jit_compile)
        return function.get_concrete_function(spec)

    options = {"memory_budget": "1GiB", "shape_hints": {"x": shape}}
    dim, span = ints(rng, 1, rank - 2), ints(rng, 1, 3)
    with forced_chunks(ints(rng, 1, 4), dim, span) as whole_runs:
        ours = traced(lambda *args: msg.gradients(*args, **options))
    chunked = {ours.graph.get_operation_by_name(name).type for name in msg.last_plan().chunked}
    stock = traced(tf.gradients)
    for fed in [shape, *[sizes() for _ in range(2 * (is_open and not jit_compile))]]:
        x = tf.constant(rng.normal(size=fed), tf.float32)
        assert_same(ours(x), stock(x), tolerance)
        assert not whole_runs
    return chunked
