"""Attention that stays in chunks reads only the keys that its mask leaves."""

import attention_cases as cases
import attention_stand_in
import numpy as np
import pytest
import tensorflow as tf
from attention_cases import Sizes, assert_close, inputs, program, traced
from support import IS_OLD, compare

import memory_saving_gradients as msg
from memory_saving_gradients._transforms.attention import plain, skipping

LONG = Sizes(2, 1024, 1024, 4, 2)


@pytest.fixture(autouse=True)
def short_enough(monkeypatch):
    monkeypatch.setattr(skipping, "LEAST_KEYS", 1024)


def dropped(s, seen):
    return tf.nn.experimental.stateless_dropout(cases.zeroed(s, seen), 0.2, (0, 1))


def compared(attend, given, saves=3, **how):
    stock, ours = traced(attend, given, **how)
    is_skipping = any("scores" in name for name in msg.last_plan().chunked)
    assert is_skipping != (IS_OLD and how.get("jit_compile", False))
    compare(lambda: stock(*given), lambda: ours(*given), saves)
    return stock, ours


@pytest.mark.parametrize(
    ("mask", "kind", "share"),
    [(cases.by_sums, dropped, 0.6), (cases.by_window, cases.added, 0.2)],
)
def test_hidden_keys_are_skipped(mask, kind, share, monkeypatch):
    attend, given, run = (
        program(cases.einsum, mask, kind),
        inputs(LONG, dtype=tf.float32),
        plain.by_own_ops,
    )
    compared(attend, given)
    attention_stand_in.forget()
    monkeypatch.setattr(plain, "by_own_ops", lambda *args: with_lengths(run(*args), args[1]))
    assert np.mean(traced(attend, given)[1](*given)[0]) <= share * LONG.keys


def with_lengths(results, given):
    """Each row's result is the number of keys that its chunk read."""
    length = tf.cast(tf.shape(given["k"])[2], tf.float32)
    return {name: tensor * 0 + length for name, tensor in results.items()}


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("open_dims", [(), (0, 1)])
def test_padded_rows_and_other_sizes_give_stocks_results(open_dims, jit_compile):
    attend, given = (
        program(cases.matmul, cases.window_by_key, cases.added),
        inputs(LONG, "start", tf.float32),
    )
    stock, ours = compared(attend, given, 2, open_dims=open_dims, jit_compile=jit_compile)
    other = inputs(Sizes(1, 301, 333, 4, 2) if open_dims else LONG, "none", tf.float32)
    assert_close(ours(*other), stock(*other), tf.float32)


@pytest.mark.slow
def test_turns_that_overlap_count_each_row_once():
    compared(
        program(cases.einsum, cases.by_ranges),
        inputs(Sizes(2, 1031, 1031), dtype=tf.float32),
        2,
        jit_compile=True,
    )


@pytest.mark.slow
def test_a_large_batch_and_a_trained_bias():
    table = tf.Variable(np.random.default_rng(0).normal(size=(4, 64)).astype("f4"))

    def weigh(s):
        distance = tf.minimum(tf.abs(tf.range(1024)[:, None] - tf.range(1024)), 63)
        return cases.selected(s + tf.gather(table * 1, distance, axis=1), cases.by_band(s, None))

    given = inputs(Sizes(16, 1024, 1024), dtype=tf.float32)
    stock, ours = traced(lambda q, k, v, _: cases.einsum(q, k, v, weigh), given, weights=[table])
    compare(lambda: stock(*given), lambda: ours(*given), 3, tolerance=1e-4)


def test_a_nan_in_a_hidden_value_spreads_as_in_stock():
    q, k, v, tokens = given = inputs(LONG, dtype=tf.float32)
    stock, ours = compared(program(cases.einsum, cases.by_ranges), given)
    v = tf.tensor_scatter_nd_update(v, [[0, 1000, 0, 0]], [np.nan])
    assert_close(ours(q, k, v, tokens), stock(q, k, v, tokens), tf.float32)


def test_a_function_that_skips_keys_is_saved_and_loaded(tmp_path):
    module, given = tf.Module(), inputs(LONG, dtype=tf.float32)
    stock, module.step = compared(program(cases.einsum, cases.by_ranges), given)
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.step(*given), stock(*given), tf.float32)
