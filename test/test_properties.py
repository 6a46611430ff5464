"""Random graphs under random options: the same gradients, and every effect once.

PROPERTY_EXAMPLES=2000 runs many more.
"""

import os
import warnings

import numpy as np
import tensorflow as tf
from allocator import working_memory
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import memory_saving_gradients as msg
from benchmarks.measure import gradient_error
from memory_saving_gradients import CheckpointPolicy, policies

ROWS, WIDTH = 1024, 16
RNG = np.random.default_rng(0)
X = tf.constant(RNG.normal(size=(ROWS, WIDTH)), tf.float32)
WEIGHTS = [tf.Variable(RNG.normal(size=(WIDTH, WIDTH)).astype("f4") / 4) for _ in range(3)]
COUNTER = tf.Variable(0.0)
NESTED = tf.function(lambda a, b: tf.sin(a @ WEIGHTS[0]) * tf.cos(b), autograph=False)


def halves(a, b, w):
    left, right = tf.split(a, 2, axis=1)
    return tf.concat([tf.sin(right), left * b[:, : WIDTH // 2]], axis=1)


def loop(a, b, w):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.sin(y) + b / 2), (0, a))[1]


LOOPING = tf.function(lambda a, b: tf.tanh(loop(tf.sin(a), b @ WEIGHTS[1], None)), autograph=False)
OPS = {
    "dense": lambda a, b, w: tf.tanh(a @ w),
    "add": lambda a, b, w: (a + b) / 2,
    "gate": lambda a, b, w: a * tf.sigmoid(b),
    "gelu": lambda a, b, w: tf.nn.gelu(a),
    "swish": lambda a, b, w: tf.nn.silu(a),
    "softmax": lambda a, b, w: tf.nn.softmax(a) + b / 2,
    "halves": halves,
    "sort": lambda a, b, w: tf.math.top_k(a, WIDTH).values,
    "view": lambda a, b, w: tf.reshape(tf.sin(tf.reshape(a, [-1])), tf.shape(a)),
    "centre": lambda a, b, w: a - tf.reduce_mean(a * b, axis=0),
    "double": lambda a, b, w: tf.cast(tf.sin(tf.cast(a, tf.float64)), tf.float32),
    "half": lambda a, b, w: tf.cast(tf.cast(a, tf.bfloat16) * 0.5, tf.float32),
    "stop": lambda a, b, w: a * tf.stop_gradient(tf.cos(b)),
    "dropout": lambda a, b, w: tf.nn.dropout(a, 0.1, seed=1),
    "stateless": lambda a, b, w: a + tf.sin(b) * tf.random.stateless_normal(tf.shape(a), [1, 2]),
    "count": lambda a, b, w: a * tf.cos(COUNTER.assign_add(1.0)),
    "cond": lambda a, b, w: tf.cond(
        tf.reduce_sum(w) > 0, lambda: tf.sin(a @ w), lambda: a * tf.cos(b)
    ),
    "loop": loop,
    "looping call": lambda a, b, w: LOOPING(a, b),
    "call": lambda a, b, w: NESTED(a, b),
    "region": lambda a, b, w: msg.checkpoint(lambda a: tf.sin(tf.tanh(a @ w) + b))(a),
}
POLICIES = [
    None,
    policies.save_products,
    policies.save_nothing,
    lambda op: CheckpointPolicy.MUST_RECOMPUTE if op.type in ("Tanh", "Sin") else None,
    lambda op: [True, False, CheckpointPolicy.PREFER_SAVE, None, None][len(op.name) % 5],
]
nodes = st.tuples(st.sampled_from(sorted(OPS)), st.integers(1, 6), st.integers(0, 2), st.booleans())


@settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 15)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # Each try traces a graph, so shrinking would take minutes.
    suppress_health_check=list(HealthCheck),
)
@given(
    graph=st.lists(nodes, min_size=6, max_size=14),
    strategy=st.sampled_from(["auto", "memory", "speed"]),
    budget=st.sampled_from([None, 0, 0.5, 0.8]),
    policy=st.sampled_from(POLICIES),
    tape=st.booleans(),
    rows=st.sampled_from([ROWS, None]),
)
def test_random_graphs_keep_their_gradients(graph, strategy, budget, policy, tape, rows):
    options = {"checkpoints": strategy, "memory_budget": budget, "policy": policy}

    def step(x, ours):
        recorder = msg.GradientTape(**options) if ours else tf.GradientTape()
        with recorder:
            recorder.watch(x)
            values = [x]
            for kind, back, weight, is_marked in graph:
                values.append(
                    OPS[kind](values[-1], values[-min(back, len(values))], WEIGHTS[weight])
                )
                if is_marked and policy is not POLICIES[3]:
                    msg.mark(values[-1])
            loss = tf.reduce_mean(values[-1] ** 2)
        if tape:
            return recorder.gradient(loss, [x, *WEIGHTS])
        return (
            msg.gradients(loss, [x, *WEIGHTS], **options)
            if ours
            else tf.gradients(loss, [x, *WEIGHTS])
        )

    outcomes = []
    for ours in (False, True):
        tf.random.set_seed(0)
        COUNTER.assign(0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*below this step's floor")
            run = tf.function(step, autograph=False).get_concrete_function(
                tf.TensorSpec((rows, WIDTH)), ours
            )
        outcomes.append(
            (
                run(X, ours),
                COUNTER.numpy(),
                working_memory(lambda run=run, ours=ours: run(X, ours), 1),
            )
        )
    (expected, count, plain_peak), (slopes, our_count, peak) = outcomes
    assert [slope is None for slope in slopes] == [slope is None for slope in expected]
    # A last digit may tip a rounding to bfloat16, or the order of a sort.
    is_coarse = any(kind in ("half", "sort") for kind, *_ in graph)
    assert our_count == count and gradient_error(slopes, expected) < (2e-2 if is_coarse else 1e-4)
    plan = msg.last_plan()
    if plan.peak_bytes < plan.plain_peak_bytes / 2:
        assert peak < plain_peak
