"""Random forward passes, for the property tests."""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

import memory_saving_gradients as msg

ROWS, WIDTH = 1024, 16
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, WIDTH)).astype("f4")
MATRICES = [RNG.normal(size=(WIDTH, WIDTH)).astype("f4") / 4 for _ in range(3)]


class World:
    """What a forward pass reads besides its input. Each side of a comparison gets its own."""

    def __init__(self, wrap=lambda block: block, dtype="float32"):
        self.wrap, self.scale, self.flag = wrap, 1.0, None
        self.rng = np.random.default_rng(1)
        self.weights = [tf.Variable(matrix.astype(dtype)) for matrix in MATRICES]
        self.counter = tf.Variable(0.0, trainable=False, dtype=dtype)
        self.call = traced(lambda a, b: tf.sin(a @ self.weights[0]) * tf.cos(b))
        self.looping_call = traced(lambda a, b: tf.tanh(loop(tf.sin(a), b @ self.weights[1])))

    def forward(self, nodes, x, marks=False):
        """Every node's value, after `x`."""
        values = [x]

        for kind, back, weight, is_marked in nodes:
            earlier = values[-min(back, len(values))]
            values.append(OPS[kind](self, values[-1], earlier, self.weights[weight]))
            if is_marked and marks:
                msg.mark(values[-1])
        return values

    def in_regions(self, nodes, x, span):
        """The last value and a middle one, with a region round each `span` nodes."""
        middle = None
        for start in range(0, len(nodes), span):
            part = nodes[start : start + span]
            inner, x = self.wrap(lambda x, part=part: self.forward(part, x)[-2:])(x)
            middle = inner if middle is None else middle
        return x, middle


def traced(fn):
    return tf.function(fn, autograph=False)


def halves(_, a, b, w):
    left, right = tf.split(a, 2, axis=1)
    return tf.concat([tf.sin(right), left * b[:, : WIDTH // 2]], axis=1)


def loop(a, b):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y) + b / 2), (0, a))[1]


def long_loop(_, a, b, w):
    """Long enough to be replayed in segments, with a last one that is short."""

    def step(i, y):
        return i + 1, y + tf.tanh(y @ w) * tf.cos(b + y) / 8

    return tf.while_loop(lambda i, _: i < 11, step, (0, a))[1]


def cond(world, a, b, w):
    flag = tf.reduce_sum(w) > 0 if world.flag is None else world.flag
    return tf.cond(flag, lambda: tf.sin(a @ w), lambda: a * tf.cos(b))


def less_its_maximum(_, a, b, w):
    product = a @ w
    return tf.tanh(product - tf.reduce_max(product, 0))


SMOOTH = {
    "dense": lambda _, a, b, w: tf.tanh(a @ w),
    "add": lambda _, a, b, w: (a + b) / 2,
    "gate": lambda _, a, b, w: a * tf.sigmoid(b),
    "gelu": lambda _, a, b, w: tf.nn.gelu(a),
    "swish": lambda _, a, b, w: tf.nn.silu(a),
    "softmax": lambda _, a, b, w: tf.nn.softmax(a) + b / 2,
    "halves": halves,
    "view": lambda _, a, b, w: tf.reshape(tf.sin(tf.reshape(a, [-1])), tf.shape(a)),
    "centre": lambda _, a, b, w: a - tf.reduce_mean(a * b, axis=0),
    "double": lambda _, a, b, w: tf.cast(tf.sin(tf.cast(a, tf.float64)), a.dtype),
    "stop": lambda _, a, b, w: a * tf.stop_gradient(tf.cos(b)),
    "stateless": lambda _, a, b, w: (
        a + tf.sin(b) * tf.random.stateless_normal(tf.shape(a), [1, 2], dtype=a.dtype)
    ),
    "python": lambda world, a, b, w: tf.sin(a * world.scale + world.rng.random()),
    "max": less_its_maximum,
    "region": lambda world, a, b, w: world.wrap(lambda a: tf.sin(tf.tanh(a @ w) + b))(a),
}
EFFECTS = {
    "dropout": lambda _, a, b, w: tf.nn.dropout(a, 0.1, seed=1),
    "count": lambda world, a, b, w: a * tf.cos(world.counter.assign_add(1.0)),
}
FLOW = {"cond": cond, "loop": lambda _, a, b, w: loop(a, b), "long loop": long_loop}
CALLS = {
    "looping call": lambda world, a, b, w: world.looping_call(a, b),
    "call": lambda world, a, b, w: world.call(a, b),
}
# A last digit may tip a rounding to bfloat16, or the order of a sort.
COARSE = {
    "sort": lambda _, a, b, w: tf.math.top_k(a, WIDTH).values,
    "half": lambda _, a, b, w: tf.cast(tf.cast(a, tf.bfloat16) * 0.5, tf.float32),
}
OPS = SMOOTH | EFFECTS | FLOW | CALLS | COARSE


def graphs(kinds=OPS, least=6, most=14):
    """Each node is a kind, how far back its second input is, a weight, and whether it is marked."""
    kind = st.sampled_from(sorted(kinds))
    node = st.tuples(kind, st.integers(1, 6), st.integers(0, 2), st.booleans())
    return st.lists(node, min_size=least, max_size=most)
