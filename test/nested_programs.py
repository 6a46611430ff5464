"""Programs that nest control flow, calls and regions in any order, round a few layers."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import memory_saving_gradients as msg

WIDTH = 16
RNG = np.random.default_rng(0)
MATRIX = RNG.normal(size=(WIDTH, WIDTH)).astype("f4") / 4


def traced(fn, *specs):
    return tf.function(fn, autograph=False, input_signature=specs or None)


@tf.custom_gradient
def halved_slope(x):
    """Its gradient is not the true one, and closes over a tensor of the forward pass."""
    y = tf.sin(x)
    return y, lambda dy: dy * tf.sqrt(1.5 - y * y) / 2


def old_function(**options):
    def wave(h):
        return tf.sin(h) * tf.cos(h / 2)

    return Defun(tf.float32, shape_func=lambda op: [op.inputs[0].shape], **options)(wave)


def reading_in_its_gradient(program, h):
    @tf.custom_gradient
    def layer(x):
        y = tf.tanh(x @ program.w)

        def gradient(dy, variables):
            dz = dy * (1 - y * y) / 2
            return dz @ tf.transpose(program.w), [tf.transpose(x) @ dz]

        return y, gradient

    return layer(h)


def ctc(_, h):
    """Its loops are raw ops, with bodies made by `Defun`."""
    logits, labels = tf.reshape(h[:4], (4, 4, 4)), tf.constant([[1, 2], [3, 1], [2, 2], [1, 0]])
    losses = tf.nn.ctc_loss(labels, logits, [2, 2, 2, 1], [4] * 4, logits_time_major=False)
    return h * tf.cos(tf.reduce_mean(losses))


class Program:
    """Each side of a comparison gets its own. `wrap` makes a region."""

    def __init__(self, wrap, turns):
        self.wrap, self.turns = wrap, turns
        self.w, self.counter = tf.Variable(MATRIX), tf.Variable(0.0, trainable=False)
        self.old = old_function()
        self.old_with_gradient = old_function(
            python_grad_func=lambda op, dy: dy * tf.cos(op.inputs[0]) / 3
        )

    def block(self, wrappers, leaf):
        """The first wrapper is the outermost. There is work before and after each."""
        if not wrappers:
            return lambda h: LEAVES[leaf](self, tf.tanh(tf.tanh(h @ self.w) @ self.w)) + h / 2
        inner = WRAPPERS[wrappers[0]](self, self.block(wrappers[1:], leaf))
        return lambda h: tf.sin(inner(tf.tanh(h @ self.w) + h / 2))


def _loop(_, f):
    return lambda h: tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, f(h)), (0, h))[1]


def _long_loop(program, f):
    """Long enough to be replayed in segments."""

    def step(i, h):
        return i + 1, h + f(h) / 8

    return lambda h: tf.while_loop(lambda *_: True, step, (0, h), maximum_iterations=program.turns)[
        1
    ]


def _scan(program, f):
    """On the stock side it is the long loop."""
    if program.wrap is not msg.checkpoint:
        return _long_loop(program, f)
    return lambda h: msg.scan(lambda h, _: (h + f(h) / 8, None), h, tf.zeros(program.turns))[0]


def _is_finite(h):
    return tf.reduce_sum(h) < np.inf


def _twice(_, f):
    once = traced(f)
    return lambda h: once(once(h))


def _stepping(program, f):
    """Its branch changes from one iteration to the next."""

    def step(i, h):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: f(h), lambda: tf.sin(h @ program.w))

    return lambda h: tf.while_loop(lambda i, _: i < 3, step, (0, h))[1]


WRAPPERS = {
    "call": lambda _, f: traced(f),
    "twice": _twice,
    "loop": _loop,
    "long loop": _long_loop,
    "scan": _scan,
    "cond": lambda p, f: lambda h: tf.cond(_is_finite(h), lambda: f(h), lambda: h @ p.w),
    "else": lambda p, f: lambda h: tf.cond(~_is_finite(h), lambda: tf.sin(h @ p.w), lambda: f(h)),
    "case": lambda p, f: (
        lambda h: tf.switch_case(
            tf.cast(_is_finite(h), tf.int32), [lambda: tf.sin(h), lambda: f(h), lambda: h @ p.w]
        )
    ),
    "stepping": _stepping,
    "region": lambda program, f: program.wrap(f),
}
LEAVES = {
    "read": lambda _, h: tf.sin(h),
    "write": lambda program, h: h * tf.cos(program.counter.assign_add(1.0)),
    "silu": lambda _, h: tf.nn.silu(h),
    "custom": lambda _, h: halved_slope(h),
    "custom with variables": reading_in_its_gradient,
    "defun": lambda program, h: program.old(h),
    "defun with gradient": lambda program, h: program.old_with_gradient(h),
    "ctc": ctc,
}
PLANNED = ("gradients", "tape")
WAYS = (*PLANNED, "stock tape", "eager")


def step_of(wrappers, leaf, way, is_ours, rows=None, turns=7, **options):
    """Returns a function of `x` that gives the loss, its gradients and the count of writes."""
    program = Program(msg.checkpoint if is_ours else lambda block: block, turns)
    block, is_planned = program.block(wrappers, leaf), is_ours and way in PLANNED

    def step(x):
        if way == "gradients":
            loss = tf.reduce_sum(block(x) ** 2)
            slopes = (msg.gradients if is_planned else tf.gradients)(
                loss, [x, program.w], **(options if is_planned else {})
            )
        else:
            with msg.GradientTape(**options) if is_planned else tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(block(x) ** 2)
            slopes = tape.gradient(loss, [x, program.w])
        return loss, slopes, program.counter.read_value()

    return step if way == "eager" else traced(step, tf.TensorSpec((rows, WIDTH)))
