"""The gradients of a tensor's slices are joined, where that is the same as adding them up."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from outcomes import examples
from support import assert_same, compare, with_patterns

import memory_saving_gradients as msg

RNG = np.random.default_rng(0)


@pytest.mark.slow
def test_a_layer_over_frames_takes_no_memory_in_the_square_of_their_number():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.TimeDistributed(keras.layers.Dense(64, "tanh")) for _ in range(2)]
    model = keras.Sequential([keras.Input((24, 1024, 64)), *layers])
    x = tf.constant(RNG.normal(size=(1, 24, 1024, 64)), tf.float32)

    def step_of(tape_type):
        @tf.function(autograph=False)
        def step(x):
            with tape_type() as tape:
                loss = tf.reduce_mean(model(x) ** 2)
            return tape.gradient(loss, model.trainable_variables)

        return lambda: step(x)

    compare(step_of(tf.GradientTape), step_of(msg.GradientTape), saves=3)


def joins(indices, batch=4):
    """Whether a plan joins these slices' gradients. They must be stock's in any case."""

    def traced(gradients):
        def step(x):
            h = tf.sin(x)
            parts = (tf.reduce_sum(tf.cos(h[index] * n)) for n, index in enumerate(indices, 1))
            return gradients(sum(parts) + tf.reduce_sum(h * h), x)

        spec = tf.TensorSpec((batch, 4, 4))
        return tf.function(step, autograph=False).get_concrete_function(spec)

    ours = traced(with_patterns)
    x = tf.constant(RNG.normal(size=(4, 4, 4)), tf.float32)
    assert_same(ours(x), traced(tf.gradients)(x))
    return any(op.type == "ConcatV2" for op in ours.graph.get_operations())


S = np.s_


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("indices", "is_joined"),
    [
        ([2, 0, -1, 1], True),
        ([S[:, :1], S[:, 1], S[:, 2:99, :]], True),
        ([S[..., -1], S[..., :1], S[..., 1:-1]], True),
        ([S[..., 0, :], S[:, 1, ...], S[:, 2:]], True),
        ([0, 1, 2], False),
        ([0, 1, 1, S[2:]], False),
        ([0, 1, S[:, 2:]], False),
        ([0, 1, S[:1:-1]], False),
        ([0, 1, S[2:, 1:]], False),
        ([0, 1, S[2:, None]], False),
    ],
    ids=str,
)
def test_slices_are_joined_only_if_they_cover_one_axis_once(indices, is_joined):
    assert joins(indices) == is_joined


def test_an_axis_of_open_length_is_left_alone():
    assert not joins([0, 1, S[2:4]], batch=None)
    assert joins([S[:, 0], S[:, 1], S[:, 2:]], batch=None)


bounds = st.none() | st.integers(-5, 5)


@examples(0.3, quick=5)
@given(
    lead=st.sampled_from([(), (S[:],), (...,)]),
    rest=st.lists(st.integers(-4, 3) | st.builds(slice, bounds, bounds), min_size=1, max_size=3),
)
def test_any_slices_give_stocks_gradient(lead, rest):
    joins([(*lead, index) for index in (0, 1, *rest)])
