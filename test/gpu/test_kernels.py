"""The planner's figures for TensorFlow's GPU kernels, against the kernels themselves."""

import keras
import pytest
import tensorflow as tf
import tf_keras
from gpu import kernels
from support import without_grappler

import memory_saving_gradients as msg
from benchmarks.measure import MIB
from memory_saving_gradients._analysis.scratch import scratch_bytes
from memory_saving_gradients._ops import traits
from memory_saving_gradients._target import Target

# CUDA's own pool does not round, so it counts exactly.
EXACT = {"TF_GPU_ALLOCATOR": "cuda_malloc_async"}


def misses(names, dtype):
    found = []
    for name in names:
        ops, shapes = kernels.large_ops(name, dtype)
        for op in ops:
            with without_grappler():
                measured = kernels.measured_scratch(op, shapes)
            # The rewrite pools again for a maximum's gradient, which the plan counts as scratch.
            measured += shapes.bytes(op.inputs[1]) if op.type in traits.POOLING_GRADIENTS else 0
            if abs((planned := scratch_bytes(op, shapes, Target.current()).size) - measured) > MIB:
                found.append((name, op.type, planned // MIB, measured // MIB))
    return found


@pytest.mark.slow
@pytest.mark.mock(**EXACT)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_family_takes_the_scratch_space_that_is_planned(dtype):
    assert not misses(kernels.FAMILIES, dtype)


@pytest.mark.mock(MOCK_CC=70, **EXACT)
def test_so_do_convolutions_on_an_older_card():
    names = [name for name in kernels.FAMILIES if "convolution" in name]
    assert not misses(names, "float32") + misses(names, "float16")


@pytest.mark.parametrize("is_time_major", [False, True])
def test_cudnns_recurrent_kernel_is_planned_with_its_reserve_and_workspace(is_time_major):
    batch, steps, units = 256, 1000, 512
    model = keras.Sequential([keras.Input((steps, 64)), keras.layers.LSTM(units)])

    def step(x):
        if not is_time_major:
            return msg.gradients(tf.reduce_sum(model(x, training=True)), x)
        state, weights = tf.zeros((1, batch, units)), tf.zeros(4 * units * (64 + units + 2))
        y = tf.raw_ops.CudnnRNN(input=x, input_h=state, input_c=state, params=weights)[0]
        return msg.gradients(tf.reduce_sum(y), x)

    shape = (steps, batch, 64) if is_time_major else (batch, steps, 64)
    graph = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec(shape)).graph
    assert any(op.type.startswith("CudnnRNN") for op in graph.get_operations())
    # An H100 took 11.2 states a step.
    assert 11.2 < msg.last_plan().peak_bytes / (batch * steps * units * 4) < 15


def test_a_limit_warns_that_tf_keras_swaps_in_cudnns_recurrent_kernel():
    layer = tf_keras.layers.LSTM(64)
    layer.build(shape := (8, 100, 16))

    @tf.function(autograph=False)
    def step(x):
        return msg.gradients(tf.reduce_sum(layer(x)), layer.weights, memory_budget="1GiB")

    with pytest.warns(UserWarning, match="may swap lstm.* for a cuDNN kernel"):
        step.get_concrete_function(tf.TensorSpec(shape))
