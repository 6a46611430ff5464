"""Auto-clustering, which gives XLA parts of a graph, and chooses anew at each new shape."""

import pytest
from support import script

pytestmark = pytest.mark.slow


def test_it_still_saves():
    script(
        """
        from benchmarks.measure import device
        from support import *
        device()
        ws, x = weights(), tf.constant(data())
        steps = [
            tf.function(lambda x, g=g: g(loss_of(chain(x, ws)), ws), autograph=False)
            for g in (tf.gradients, msg.gradients)
        ]
        for step in steps * 3:  # A cluster is compiled once it has run a few times.
            step(x)
        compare(lambda: steps[0](x), lambda: steps[1](x))
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    )


def test_a_copy_does_not_draw_other_numbers_than_its_original():
    """At a new shape the first cluster falls back on TensorFlow's kernels, and the second not."""
    script(
        """
        from benchmarks.measure import device
        from functools import partial
        from support import *
        device()
        ws = weights()

        @tf.custom_gradient
        def wall(h):
            same = lambda t: tf.numpy_function(lambda a: a, [t], tf.float32, stateful=False)
            through = lambda t: tf.ensure_shape(same(t), t.shape)
            return through(h), through

        def layers(h, seed, *kernels):
            return chain(tf.where(tf.random.stateless_uniform(h.shape, seed) > 0.1, h, 0), kernels)

        def step(block, gradients, x, seed):
            h = tf.reduce_mean(x, 1)
            for first in range(0, len(ws), 4):
                h = block(h, seed + first, *ws[first : first + 4])
            return gradients(loss_of(wall(h)), ws)

        x, seed = tf.constant(data())[:, None], tf.constant([1, 2])
        specs = [tf.TensorSpec((x.shape[0], None, x.shape[2])), tf.TensorSpec([2], tf.int32)]
        ways = (layers, tf.gradients), (layers, msg.gradients), (msg.checkpoint(layers), tf.gradients)
        stock, *ours = (tf.function(partial(step, *way), specs, autograph=False) for way in ways)
        for length in (1, 1, 2):
            expected = stock(tf.repeat(x, length, 1), seed)
            for own in ours:
                assert_same(own(tf.repeat(x, length, 1), seed), expected, 1e-4)
        for own in ours:
            compare(lambda: stock(x, seed), lambda: own(x, seed), saves=1.3, tolerance=1e-4)
        """,
        TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit",
    )


def test_a_session_that_asks_for_it_unseen_saves_and_draws_as_stock():
    script(
        """
        from benchmarks.measure import device
        from functools import partial
        from support import *
        device()
        v1, config = tf.compat.v1, tf.compat.v1.ConfigProto()
        config.graph_options.optimizer_options.global_jit_level = 1
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            x, seed, ws = v1.placeholder("float32", data().shape), v1.placeholder("int32", 2), weights()
            noisy = lambda i, h: tf.where(tf.random.stateless_uniform(h.shape, seed + i) > 0.1, h, 0)
            loss, fed = loss_of(chain(x, ws, noisy)), {x: data(), seed: [1, 2]}
            steps = [partial(session.run, g(loss, ws), fed) for g in (tf.gradients, msg.gradients)]
            session.run(v1.global_variables_initializer())
            compare(*steps, saves=1.5, tolerance=1e-4)
        """,
        TF_XLA_FLAGS="--tf_xla_cpu_global_jit",
    )
