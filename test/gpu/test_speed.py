"""Our loops make the host wait no more than the plain step does, and launch few kernels."""

import math
import re
from functools import partial

import pytest
import tensorflow as tf
from allocator import working_memory
from support import IS_2_16, ROWS, chain, compare, data, loss_of, weights

import memory_saving_gradients as msg
from benchmarks import gpu, models
from benchmarks.measure import is_mock, launches_and_waits
from memory_saving_gradients._transforms.chunks import compiling, sizing


def attention(rate, gradients, signature=None, **options):
    def step(q, k, v, seed):
        weights = tf.nn.softmax(tf.matmul(q, k, transpose_b=True))
        weights = tf.nn.experimental.stateless_dropout(weights, rate, seed) if rate else weights
        return gradients(tf.reduce_sum(tf.square(weights @ v)), [q, k, v], **options)

    inputs = [tf.random.stateless_normal((1, 32, 2048, 64), (n, 0)) / 4 for n in range(3)]
    return partial(tf.function(step, signature, autograph=False), *inputs, tf.constant([1, 2]))


@pytest.mark.mock
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_mock_counts_a_kernel_whoever_launches_it(is_compiled):
    step = tf.function(tf.sin, jit_compile=is_compiled, autograph=False)
    assert launches_and_waits(partial(step, tf.ones(2**10))) == (1, 0)


@pytest.mark.slow
@pytest.mark.mock
def test_a_chunks_dropout_takes_few_launches_however_many_heads_it_has():
    counts, turns = [], []
    for rate in (0, 0.1):
        counts.append(launches_and_waits(attention(rate, msg.gradients, memory_budget="500MiB")))
        rows = re.findall(r"(\d+) of 2048 rows", str(msg.last_plan()))
        turns.append(sum(math.ceil(2048 / int(count)) for count in rows))
    assert counts[1][0] / turns[1] <= 2 * counts[0][0] / turns[0]
    assert counts[1][1] == launches_and_waits(attention(0.1, tf.gradients))[1]


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True])
def test_attention_with_dropout_saves_by_default_and_keeps_to_a_budget(is_open):
    signature = [*[tf.TensorSpec((None, 32, None, 64))] * 3, tf.TensorSpec([2], tf.int32)]
    hints = dict.fromkeys("qkv", (1, 32, 2048, 64))
    ours = partial(attention, 0.1, msg.gradients, signature if is_open else None, shape_hints=hints)
    stock = attention(0.1, tf.gradients)
    # The default takes the smallest chunks whose turns add at most 15% to a loop's time. Each turn
    # adds up the gradients of all keys and values, so with open sizes that is four or five. Their
    # ops run in no fixed order, and the plan covers the worst.
    compare(stock, default := ours(), saves=2.5, tolerance=1e-2)
    assert working_memory(default, 5, is_warm=True) <= msg.last_plan().peak_bytes
    _, peak = compare(stock, ours(memory_budget="400MiB"), tolerance=1e-2, is_budget=True)
    assert peak <= 400 * 2**20
    if is_mock():
        assert launches_and_waits(ours(memory_budget="400MiB"))[1] <= launches_and_waits(stock)[1]


@pytest.mark.slow
@pytest.mark.mock
def test_a_chunked_language_model_adds_no_wait():
    work = models.workload(models.gpt(1, length=4096, words=32768), 1)
    ways = tf.gradients, partial(msg.gradients, memory_budget="400MiB")
    plain, ours = (launches_and_waits(gpu.gradient_step(work, work.loss, way)) for way in ways)
    assert ours[1] <= plain[1] and msg.last_plan().chunked


@pytest.mark.mock
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_replayed_loop_adds_no_wait(is_bounded):
    w, x, count = tf.Variable(tf.ones((256, 256))), tf.ones((4096, 256)), tf.constant(100)

    def loss(x, count):
        body = lambda i, h: (i + 1, tf.tanh(h @ w))  # noqa: E731
        is_under_way = lambda i, _: i < 100 if is_bounded else tf.not_equal(i, count)  # noqa: E731
        return tf.reduce_sum(tf.while_loop(is_under_way, body, (0, x))[1])

    def step(gradients):
        return partial(tf.function(lambda *xs: gradients(loss(*xs), w), autograph=False), x, count)

    stock, ours = step(tf.gradients), step(msg.gradients)
    compare(stock, ours, saves=3)
    assert launches_and_waits(ours)[1] <= launches_and_waits(stock)[1]


@pytest.mark.slow
@pytest.mark.mock
def test_recomputing_a_resnet_takes_fewer_launches_than_recompute_grad():
    work = models.by_name("resnet-20x64")
    by_hand = gpu.candidates.segmented(work, 2, tf.recompute_grad)
    plain, ours, peer = (
        launches_and_waits(gpu.gradient_step(work, *way))
        for way in ((work.loss, tf.gradients), (work.loss, msg.gradients), (by_hand, tf.gradients))
    )
    assert plain[0] < ours[0] < peer[0] and ours[1] == plain[1]


@pytest.mark.slow
@pytest.mark.mock
def test_loops_of_fixed_sizes_are_compiled_in_a_step_that_is_not(monkeypatch):
    def ours():
        return attention(0.1, msg.gradients, memory_budget="400MiB")

    _, peak = compare(attention(0.1, tf.gradients), ours(), is_budget=True)
    compiled = launches_and_waits(ours())
    monkeypatch.setattr(compiling, "_ALIKE", set())
    share = 0.6 if IS_2_16 else 0.5  # TensorFlow 2.16's XLA makes more kernels of a turn.
    assert peak <= 400 * 2**20 and compiled[0] < share * launches_and_waits(ours())[0]


@pytest.mark.slow
@pytest.mark.mock
def test_a_compiled_loop_keeps_to_its_share_where_xla_merges_like_ops_or_else_warns(monkeypatch):
    ws, x = weights(16), tf.constant(data(512 * ROWS))

    def step(gradients):
        def run(x):
            return gradients(loss_of(chain(x, ws, lambda _, h: tf.sin(h) + tf.cos(h) + h)), ws)

        return partial(tf.function(run, autograph=False), x)

    ours = partial(msg.gradients, memory_budget=0.1)
    _, peak = compare(step(tf.gradients), step(ours), saves=8, is_budget=True)
    assert peak <= 0.1 * msg.last_plan().plain_peak_bytes
    monkeypatch.setattr(sizing, "firsts", lambda *_, **__: {})
    with pytest.warns(UserWarning, match="is passed in a loop over chunks that XLA compiles"):
        step(ours)()
