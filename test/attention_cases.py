"""Ways of spelling attention and its masks, and the check that each gets."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from support import IS_OLD

import memory_saving_gradients as msg
from memory_saving_gradients._report.plan import details_of

# Each tensor's error, as a share of its norm. Half precision rounds every product and every sum.
TOLERANCE = {tf.bfloat16: 0.025, tf.float16: 0.004, tf.float32: 1e-5}


class Sizes(NamedTuple):
    batch: int = 3
    queries: int = 24
    keys: int = 24
    heads: int = 4
    groups: int = 4
    width: int = 8


def size(tensor, dim):
    return tf.shape(tensor)[dim] if tensor.shape[dim] is None else tensor.shape[dim]


def repeated(x, q):
    return tf.repeat(x, q.shape[2] // x.shape[2], 2) if x.shape[2] < q.shape[2] else x


# Layouts. Each takes [batch, rows, heads, width], and weights of [batch, heads, queries, keys].


def einsum(q, k, v, weigh):
    k, v = repeated(k, q), repeated(v, q)
    return tf.einsum("bhts,bshd->bthd", weigh(tf.einsum("bthd,bshd->bhts", q, k) * 0.35), v)


def matmul(q, k, v, weigh):
    q, k, v = (tf.transpose(repeated(x, q), [0, 2, 1, 3]) for x in (q, k, v))
    scale = tf.cast(tf.sqrt(tf.cast(tf.shape(k)[3], tf.float32)), q.dtype)
    return weigh(tf.matmul(q, k, transpose_b=True) / scale) @ v


def keys_first(q, k, v, weigh):
    k, v = (tf.transpose(repeated(x, q), [0, 2, 3, 1]) for x in (k, v))
    scores = tf.matmul(k, tf.transpose(q * 0.35, [0, 2, 3, 1]), transpose_a=True)
    return tf.matmul(v, weigh(tf.transpose(scores, [0, 1, 3, 2])), transpose_b=True)


def merged(q, k, v, weigh):
    batch, queries, heads, width = (size(q, dim) for dim in range(4))
    flat = lambda x: tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [batch * heads, size(x, 1), width])  # noqa: E731
    scores = tf.matmul(flat(q * 0.35), flat(repeated(k, q)), transpose_b=True)
    weights = weigh(tf.reshape(scores, [batch, heads, queries, size(k, 1)]))
    return tf.reshape(weights, [-1, queries, size(k, 1)]) @ flat(repeated(v, q))


def grouped(q, k, v, weigh):
    batch, queries, heads, width = (size(q, dim) for dim in range(4))
    q = tf.reshape(q, [batch, queries, k.shape[2], heads // k.shape[2], width])
    scores = tf.einsum("btkgd,bskd->bkgts", q, k) * 0.35
    weights = weigh(tf.reshape(scores, [batch, heads, queries, size(k, 1)]))
    dims = [batch, *q.shape[2:4], queries, size(k, 1)]
    return tf.einsum("bkgts,bskd->btkgd", tf.reshape(weights, dims), v)


def folded(q, k, v, weigh):
    """As Keras spells a grouped einsum, where sizes are static."""
    if None in q.shape[1:]:
        return grouped(q, k, v, weigh)
    (_, queries, heads, width), (_, keys, groups, _) = q.shape, k.shape
    q, k, v = (tf.transpose(x, [0, 2, 1, 3]) for x in (q, k, v))
    scores = tf.matmul(
        tf.reshape(q, [-1, groups, heads // groups * queries, width]), k, False, True
    )
    weights = weigh(tf.reshape(scores * 0.35, [-1, heads, queries, keys]))
    return tf.reshape(weights, [-1, *scores.shape[1:]]) @ v


def tiled(q, k, v, weigh):
    k, v = (tf.tile(x, [1, 1, q.shape[2] // x.shape[2], 1]) for x in (k, v))
    return einsum(q, k, v, weigh)


def in_float32(q, k, v, weigh):
    return einsum(q, k, v, lambda s: tf.cast(weigh(tf.cast(s, tf.float32)), q.dtype))


LAYOUTS = [einsum, matmul, keys_first, merged, grouped, folded, tiled, in_float32]

# Masks. Each takes the scores and the tokens' mask of [batch, keys], and says what is seen.


def by_ranges(s, tokens):
    return tf.range(size(s, 2))[:, None] >= tf.range(size(s, 3))


def by_sums(s, tokens):
    ones = tf.ones([1, size(s, 2), size(s, 3)], tf.int32)
    return tf.cumsum(ones, 1) >= tf.cumsum(ones, 2)


def by_band(s, tokens):
    return tf.ones_like(s, tf.bool) & tf.linalg.band_part(tf.ones(tf.shape(s)[2:], tf.bool), -1, 0)


def by_window(s, tokens):
    rows, columns = tf.range(size(s, 2))[:, None], tf.range(size(s, 3))
    return (tf.abs(rows - columns) < 5) & (rows >= columns)


def by_key(s, tokens):
    return tokens[:, None, None]


def causal_by_key(s, tokens):
    causal = tf.cast(by_ranges(s, tokens), tf.int32)
    return tf.cast(tf.minimum(tf.cast(tokens, tf.int32)[:, None], causal), tf.bool)[:, None]


def window_by_key(s, tokens):
    return by_window(s, tokens) & by_key(s, tokens)


def by_key_and_query(s, tokens):
    rows = tf.gather(tokens, tf.range(size(s, 2)) % size(s, 3), axis=1)
    return (rows[:, :, None] & tokens[:, None] & by_sums(s, tokens))[:, None]


def both_ways(s, tokens):
    return tf.abs(tf.range(size(s, 2))[:, None] - tf.range(size(s, 3))) < 4


def by_segment(s, tokens):
    segments = tf.cumsum(tf.cast(tokens, tf.int32), 1) // 5
    rows = tf.gather(segments, tf.range(size(s, 2)) % size(s, 3), axis=1)
    return tf.equal(rows[:, None, :, None], segments[:, None, None])


def scattered(s, tokens):
    noise = tf.random.stateless_uniform(tf.shape(s), (1, 2))
    return tf.sort(noise, 0) < 0.2


MASKS = [by_ranges, by_sums, by_band, by_window, by_key, causal_by_key, window_by_key]
MASKS += [by_key_and_query, both_ways, by_segment, scattered]

# What a mask does. Each gives the weights.


def low(s):
    return tf.constant(-3e4 if s.dtype == tf.float16 else -1e9, s.dtype)


def selected(s, seen):
    return tf.nn.softmax(tf.where(seen, s, low(s)))


def zeroed(s, seen):
    return tf.where(seen, selected(s, seen), tf.zeros([], s.dtype))


def added(s, seen):
    return tf.nn.softmax(s + (1 - tf.cast(seen, s.dtype)) * low(s))


def multiplied(s, seen):
    seen = tf.cast(seen, s.dtype)
    return tf.nn.softmax(s * seen - 1e4 * (1 - seen))


def infinite(s, seen):
    return tf.nn.softmax(tf.where(seen, s, tf.constant(-np.inf, s.dtype)))


KINDS = [selected, zeroed, added, multiplied, infinite]


def program(layout=einsum, mask=None, kind=selected):
    def attend(q, k, v, tokens):
        return layout(q, k, v, lambda s: kind(s, mask(s, tokens)) if mask else tf.nn.softmax(s))

    return attend


PADDINGS = ("none", "end", "start", "holes", "empty")


def inputs(sizes=Sizes(), padding="end", dtype=tf.bfloat16, seed=0):  # noqa: B008
    rng, (batch, queries, keys, heads, groups, width) = np.random.default_rng(seed), sizes
    shapes = (queries, heads), (keys, groups), (keys, groups)
    tensors = [tf.cast(rng.normal(size=(batch, *shape, width)), dtype) for shape in shapes]
    lengths = rng.integers(1, keys + 1, (batch, 1))
    lengths[:1] = {"empty": 0}.get(padding, keys // 2)
    tokens = {
        "none": np.ones((batch, keys), bool),
        "start": np.arange(keys)[::-1] < lengths,
        "holes": rng.random((batch, keys)) < 0.7,
    }.get(padding, np.arange(keys) < lengths)
    return [*tensors, tf.constant(tokens)]


def traced(attend, given, open_dims=(), jit_compile=False, weights=(), **options):
    """Stock's step and ours. Each gives the result, and the gradients of the float inputs."""
    specs = [[None if dim in open_dims else n for dim, n in enumerate(t.shape)] for t in given]
    specs = [tf.TensorSpec(shape, t.dtype) for shape, t in zip(specs, given, strict=True)]

    def step(is_ours, *tensors):
        hints = {t.ref(): own.shape for t, own in zip(tensors, given, strict=True)}
        own = {"shape_hints": hints} | options
        with msg.GradientTape(**own) if is_ours else tf.GradientTape() as tape:
            tape.watch(sources := [t for t in tensors if t.dtype.is_floating])
            out = attend(*tensors)
            wide = tf.cast(out, tf.float32)
            loss = tf.reduce_sum(wide * tf.random.stateless_normal(tf.shape(wide), (3, 4)))
        return [out, *tape.gradient(loss, [*sources, *weights], unconnected_gradients="zero")]

    steps = (functools.partial(step, is_ours) for is_ours in (False, True))
    functions = (tf.function(s, autograph=False, jit_compile=jit_compile) for s in steps)
    return [function.get_concrete_function(*specs) for function in functions]


def assert_close(ours, stock, dtype):
    for at, (own, theirs) in enumerate(zip(ours, stock, strict=True)):
        own, theirs = (np.asarray(tf.convert_to_tensor(t)).astype("f8") for t in (own, theirs))
        assert own.shape == theirs.shape
        np.testing.assert_array_equal(np.isnan(own), np.isnan(theirs), f"tensor {at}")
        error, norm = (np.linalg.norm(np.nan_to_num(t)) for t in (own - theirs, theirs))
        # A gradient that cancels, as with one key, is left with the rounding of its terms.
        least = 0.05 * np.sqrt(own.size)
        assert error <= TOLERANCE[dtype] * max(norm, least), (at, error, norm)


def said(plan=None):
    """The plan's lines on attention."""
    notes = details_of(plan or msg.last_plan()).notes
    return " ".join(note for note in notes if note.startswith(("Fused attention", "Not fused")))


def check(attend, given, *others, says="Fused attention", **how):
    """Plans for `given`, and compares on those and the `others`."""
    if IS_OLD and how.get("jit_compile"):
        pytest.skip("This XLA refuses proxies, so the stand-in cannot be put where the kernel is.")
    stock, ours = traced(attend, given, **how)
    assert says in said(), said()
    for tensors in (given, *others):
        assert_close(ours(*tensors), stock(*tensors), given[0].dtype)
    return ours
