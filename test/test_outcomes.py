"""Random programs at the edge of what they accept: values, errors and writes, against stock's.

`test_properties.py` says how to run more of them.
"""

import contextlib
from functools import partial

import edge_programs
import keras_runs
import numpy as np
import old_programs
import pytest
import tensorflow as tf
from hypothesis import assume, example, given, reject
from hypothesis import strategies as st
from outcomes import assert_alike, examples, outcome_of
from support import as_on_a_gpu, forced_chunks

import memory_saving_gradients as msg

pytestmark = pytest.mark.filterwarnings("ignore:.*below this step's floor")


def at_the_edge(start, kinds, axis, *feeds, is_frozen=False):
    return example(
        program=(start, kinds), way=(2, axis, 2), feeds=feeds, is_frozen=is_frozen, is_gpu=False
    )


@examples(0.3, quick=4)
@at_the_edge("plain", ["split"], 1, (13, 12, (1, 5)), (12, 12, (1, 14)), is_frozen=True)
@at_the_edge("plain", ["reflect", "same"], 1, (13, 11))
@at_the_edge("plain", ["strided"], 1, (12, 12, (1, 2), (np.nan, "column")))
@at_the_edge("embedded", ["cropped"], 1, (12, 12, (1, 2), None, ("ids", 7)), is_frozen=True)
@at_the_edge("plain", ["causal", "shrunk"], 1, (12, 12, (1, 1)), is_frozen=True)
@at_the_edge(
    "plain", ["points"], 1, *[(12, 12, (1, 2), None, ("rows", n)) for n in (12, -1)], is_frozen=True
)
@at_the_edge("plain", ["scattered"], 1, (12, 12, (1, 2), None, ("rows", 12)), is_frozen=True)
@at_the_edge("plain", ["by row"], 1, (12, 12, (1, 2), None, ("rows", 12)), is_frozen=True)
@given(
    program=edge_programs.programs,
    way=st.tuples(st.integers(1, 4), st.integers(1, 2), st.sampled_from([None, 1, 2, 2])),
    feeds=st.lists(edge_programs.feeds, min_size=12, max_size=12),
    is_frozen=st.booleans(),
    is_gpu=st.booleans(),
)
def test_tiles_fed_odd_sizes_nans_and_bad_indices(program, way, feeds, is_frozen, is_gpu):
    """`way` is the rows in a chunk, its axis, and the convolutions in a run of tiles."""
    planned = edge_programs.feed()
    options = {"memory_budget": "1GiB", "shape_hints": {n: t.shape for n, t in planned.items()}}

    def traced(gradients):
        w, head = tf.Variable(edge_programs.KERNEL), tf.Variable(np.ones(edge_programs.WIDTH))

        def step(x, y, ids, rows):
            result = edge_programs.forward(*program, w, x, ids, y=y, rows=rows)
            loss = tf.reduce_sum(tf.sin(result * head))
            slopes = gradients(loss, [head] if is_frozen else [head, w, x])
            head.assign_add(tf.ones_like(head) / 8 + tf.math.divide_no_nan(slopes[0], 0))
            return loss, tf.shape(result), slopes

        function = tf.function(step, autograph=False)
        return function.get_concrete_function(**edge_programs.SIGNATURE), [head]

    try:
        stock, state = traced(tf.gradients)
    except ValueError:
        reject()  # The program's fixed sizes contradict each other.
    assume(not outcome_of(partial(stock, **planned))[0])
    state[0].assign(np.ones(edge_programs.WIDTH))
    with forced_chunks(*way), as_on_a_gpu() if is_gpu else contextlib.nullcontext():
        ours, own = traced(partial(msg.gradients, **options))
    is_chunked = bool(msg.last_plan().chunked)
    for fed in [planned, *(edge_programs.feed(*sizes) for sizes in feeds)]:
        expected = outcome_of(partial(stock, **fed), state)
        assert_alike(outcome_of(partial(ours, **fed), own), expected, 1e-9)
    assume(is_chunked)


@examples(0.3, quick=5)
@example(kinds=["scale", "assert"], form=old_programs.loaded, way="predict")
@example(kinds=["unfetched update"], form=old_programs.wrapped, way="tape")
@example(kinds=["loop"], form=old_programs.loaded, way="test")
@given(
    kinds=old_programs.programs,
    form=st.sampled_from([old_programs.loaded, old_programs.wrapped]),
    way=st.sampled_from(sorted(old_programs.WAYS)),
)
def test_functions_of_tensorflow_1(kinds, form, way):
    def outcomes(is_ours):
        old, variables = form(kinds)
        step, weights = old_programs.WAYS[way](old, is_ours)
        return [outcome_of(partial(step, x), [*variables, *weights]) for x in old_programs.FEEDS]

    for ours, stock in zip(outcomes(True), outcomes(False), strict=True):
        assert_alike(ours, stock)


def of_keras(package, draws, actions, **others):
    usual = {"is_decorated": False, "steps": 1, "lengths": [4, 4, 16, 64, 4], "replans": {1}}
    return example(
        settings={"package": package, "draws": draws, "actions": actions, **usual, **others}
    )


@pytest.mark.filterwarnings("ignore:.*would restart the random numbers")
@examples(0.2, quick=2)
@of_keras("tf_keras", ["seeded dropout"], ["by batch", "fit", "seed", "fit"])
@of_keras("keras", [], ["predict"], lengths=[64], is_decorated=True, is_wide=True)
@of_keras("keras", ["normal"], ["by batch", "predict"], lengths=[4, 16, 4])
@of_keras("tf_keras", ["gamma"], ["fit"], steps=2, lengths=[64] * 2, is_wide=True)
@given(settings=keras_runs.runs)
def test_keras_runs_under_a_seed_with_new_buckets_and_plans(settings):
    # There stock's steps overlap, and take their draws in any order.
    is_racing = settings["package"] == "tf_keras" and settings["is_decorated"]
    assume(not (is_racing and settings["steps"] > 1 and "predict" in settings["actions"]))
    ours, stock = (outcome_of(partial(keras_runs.run, side, **settings)) for side in (True, False))
    assert_alike(ours, stock)
    assume(not stock[0])
