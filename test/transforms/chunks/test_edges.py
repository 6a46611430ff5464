"""Run-time sizes, bad indices, NaNs and counts beyond int32, in chunks and tiles that the planner picks."""

import re
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from allocator import least_memory
from hypothesis import given
from hypothesis import strategies as st
from outcomes import assert_alike, examples, outcome_of
from support import assert_same, check, compare, forced_chunks, plan_of

import memory_saving_gradients as msg
from memory_saving_gradients._ops.common import spans

RNG = np.random.default_rng(0)


def variables(*shapes, dtype="f4"):
    return [tf.Variable(RNG.normal(size=shape).astype(dtype) / 10) for shape in shapes]


def both(step, *signature, **options):
    """Stock's function and ours, of `step(gradients, *inputs)`."""
    return [
        tf.function(partial(step, way), autograph=False).get_concrete_function(*signature)
        for way in (tf.gradients, partial(msg.gradients, **options))
    ]


def test_a_piece_beside_a_size_of_minus_one_has_its_own_length():
    frozen, head = variables((16, 2048), (2048, 4), dtype="f8")

    def step(gradients, question, answer):
        hidden = tf.nn.relu(tf.concat([question, answer], 1) @ frozen)
        first, _ = tf.split(hidden, [tf.shape(question)[1], -1], 1)
        length = tf.shape(first)[1]
        loss = tf.reduce_mean((tf.reduce_sum(first, 1) / tf.cast(length, tf.float64) @ head) ** 2)
        return length, loss, gradients(loss, [head])

    stock, ours = both(step, *[tf.TensorSpec((None, None, 16), tf.float64)] * 2)
    fed = [tf.constant(RNG.normal(size=(16, length, 16))) for length in (100, 156)]
    assert int(ours(*fed)[0]) == 100
    compare(lambda: stock(*fed), lambda: ours(*fed), tolerance=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["REFLECT", "CONSTANT"])
def test_a_pad_that_is_empty_as_planned_saves_at_other_sizes_too(mode):
    ws = variables((3, 3, 1, 32), (3, 3, 32, 32), (3, 3, 32, 1))

    def step(gradients, x):
        h = tf.tanh(tf.nn.conv2d(x, ws[0], 1, "SAME"))
        h = tf.pad(h, [[0, 0], [0, -tf.shape(h)[1] % 8], [0, -tf.shape(h)[2] % 8], [0, 0]], mode)
        y = tf.nn.conv2d(tf.tanh(tf.nn.conv2d(h, ws[1], 1, "SAME")), ws[2], 1, "SAME")
        return gradients(tf.reduce_mean(y**2), ws)

    options = {"memory_budget": 0.25, "shape_hints": {"x": (1, 512, 256, 1)}}
    stock, ours = both(step, tf.TensorSpec((1, None, None, 1), name="x"), **options)
    for shape in (1, 512, 256, 1), (1, 509, 251, 1):
        x = tf.constant(RNG.normal(size=shape), tf.float32)
        compare(partial(stock, x), partial(ours, x), saves=3, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_pixels_that_no_window_reads_reach_no_gradient(value):
    ws, x = variables((3, 3, 4, 64), (3, 3, 64, 1)), RNG.normal(size=(1, 512, 512, 4)).astype("f4")
    x[:, :, -1] = x[:, -1] = value

    def step(gradients, x):
        h = tf.tanh(tf.nn.conv2d(x, ws[0], 2, "VALID"))
        return gradients(tf.reduce_mean(tf.nn.conv2d(h, ws[1], 1, "SAME") ** 2), ws)

    check(step, x, memory_budget=0.25, saves=4)


def test_a_keypoint_outside_the_tiled_axis_raises_as_in_stock():
    a, b = variables((3, 3, 1, 32), (3, 3, 32, 32))

    def step(gradients, x, points):
        features = tf.nn.conv2d(tf.tanh(tf.nn.conv2d(x, a, 1, "SAME")), b, 1, "SAME")
        return gradients(tf.reduce_sum(tf.gather_nd(features, points) ** 2), [a, b])

    x, points = tf.constant(RNG.normal(size=(1, 512, 128, 1)), tf.float32), [[0, 0, 3], [0, 511, 9]]
    stock, ours = both(step, x, tf.TensorSpec((2, 3), tf.int32))
    compare(lambda: stock(x, points), lambda: ours(x, points), saves=1.4)
    assert "in tiles" in str(msg.last_plan())
    for function in stock, ours:
        for row in -1, 512:
            with pytest.raises(tf.errors.InvalidArgumentError):
                function(x, [[0, 0, 3], [0, row, 9]])


@pytest.mark.parametrize("rows", [[0, 9, -1], [10, 3, 99]])
def test_under_xla_a_bad_index_gives_what_it_does_in_stock(rows):
    (w,), x = variables((3, 3, 2, 2)), tf.constant(RNG.normal(size=(1, 10, 5, 2)), tf.float32)

    def step(gradients, x, rows):
        h = tf.nn.conv2d(x, w, 1, "SAME")
        points = tf.stack([0 * rows, rows, rows % 5], 1)
        picked = tf.reduce_sum(tf.gather(h, rows, axis=1) ** 2), tf.gather_nd(h, points) ** 2
        return picked, gradients(picked, w)

    def run(gradients):
        compiled = tf.function(
            lambda x, y: step(gradients, x, y), jit_compile=True, autograph=False
        )
        return compiled(x, tf.constant(rows))

    with forced_chunks(3, 1, tiles=2):
        ours = run(partial(msg.gradients, memory_budget="1GiB"))
    assert_same(ours, run(tf.gradients))
    assert {"GatherV2", "GatherNd"} <= set(msg.last_plan().chunked)


def test_a_bad_index_raises_where_only_the_shape_of_its_result_is_read():
    (w,) = variables((16, 4096))

    def step(gradients, x, ids):
        return gradients(tf.reduce_mean(tf.gather(tf.nn.log_softmax(x @ w), ids, batch_dims=1)), w)

    specs = tf.TensorSpec((None, 16), name="x"), tf.TensorSpec([None], tf.int32, name="ids")
    stock, ours = both(
        step, *specs, shape_hints={"x": (2048, 16), "ids": (2048,)}, memory_budget=0.3
    )
    x, ids = tf.constant(RNG.normal(size=(2048, 16)), tf.float32), np.zeros(2048, "i4")
    compare(lambda: stock(x, ids), lambda: ours(x, ids), saves=3)
    ids[-1] = -1
    expected = outcome_of(lambda: stock(x, ids))
    assert expected[0]
    assert_alike(outcome_of(lambda: ours(x, ids)), expected)


MASKS = {
    "flags": lambda s, n: tf.where(tf.linalg.band_part(tf.ones((n, n), tf.bool), -1, 0), s, -1e9),
    "floats": lambda s, n: s - 1e9 * (1 - tf.linalg.band_part(tf.ones((n, n)), -1, 0)),
    "a window": lambda s, n: tf.where(tf.linalg.band_part(tf.ones((n, n)), 99, 0) > 0, s, -1e9),
}


@pytest.mark.parametrize(("name", "heads"), [("flags", 1), ("floats", 4), ("a window", 2)])
def test_a_mask_of_band_part_is_made_by_the_chunk(name, heads):
    length = 2048

    def step(gradients, x):
        scores = MASKS[name](tf.matmul(x, x, transpose_b=True), tf.shape(x)[1])
        return gradients(tf.reduce_sum(tf.square(tf.nn.softmax(scores) @ x)), x)

    x = tf.constant(RNG.normal(size=(heads, length, 4)), tf.float32)
    stock, ours = both(step, x, memory_budget=length**2)
    _, peak = compare(lambda: stock(x), lambda: ours(x), is_budget=True)
    assert peak <= length**2


@examples(2, quick=50)
@given(
    length=st.integers(1, spans.MOST_ENTRIES), tiles=st.integers(1, 200_000), is_open=st.booleans()
)
def test_any_number_of_tiles_share_all_the_rows(length, tiles, is_open):
    shares = spans.shares(*(map(tf.constant, (length, tiles)) if is_open else (length, tiles)))
    starts, stops = np.array(shares.start), np.array(shares.stop)
    assert (starts[0], stops[-1]) == (0, length) and np.array_equal(starts[1:], stops[:-1])
    assert set(stops - starts) <= {length // tiles, length // tiles + 1}


@pytest.mark.slow
def test_a_signal_of_fifty_thousand_tiles():
    ws, x = variables((3, 1, 2), (3, 2, 1)), tf.constant(RNG.normal(size=(1, 100_003, 1)))

    def step(gradients, x):
        h = tf.nn.conv1d(
            tf.tanh(tf.nn.conv1d(tf.cast(x, "float32"), ws[0], 1, "SAME")), ws[1], 1, "SAME"
        )
        return gradients(tf.reduce_sum(tf.cast(h, tf.float64) ** 2), ws)

    with forced_chunks(2, 1, tiles=2):
        stock, ours = both(step, tf.TensorSpec(x.shape, x.dtype, "x"), memory_budget="1GiB")
    assert "2 of 100003 rows" in str(msg.last_plan())
    # Fifty thousand terms are added one by one in float32.
    assert_same(ours(x), stock(x), 1e-3)
    assert least_memory(lambda: ours(x), is_warm=True) < least_memory(lambda: stock(x))


@examples(0.05)
@given(rows=st.integers(2**16, 2**19), words=st.integers(2**16, 2**18), share=st.floats(0.2, 0.9))
def test_no_limit_gives_a_chunk_more_entries_than_int32_counts(rows, words, share):
    def step(x):
        logits = x @ tf.ones((1, words))
        return msg.gradients(tf.reduce_logsumexp(logits, 1), x, memory_budget=share)

    text = str(plan_of(step, tf.TensorSpec((rows, 1))))
    chunks = re.findall(r"(\d+) of (\d+) rows", text)
    assert chunks and all(rows * words * int(own) / int(all_) < 2**31 for own, all_ in chunks)


@pytest.mark.slow
def test_a_mean_of_more_entries_than_int32_counts():
    """Stock's own formula for its gradient would divide by a negative count."""

    def step(x, y):
        return msg.gradients(tf.reduce_mean(x * y), x, memory_budget="64MiB", shape_hints=hints)

    count = 48_000
    hints = {"x": (count, 1), "y": (1, count)}
    specs = tf.TensorSpec((None, 1)), tf.TensorSpec((1, None))
    ours = tf.function(step, autograph=False, input_signature=specs)
    run = partial(ours, tf.ones((count, 1)), tf.ones((1, count)))
    assert_same(run(), [tf.fill((count, 1), 1 / count)], 1e-3)
    assert least_memory(run, is_warm=True) <= 2**26
