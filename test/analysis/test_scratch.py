"""The planner's figures for the scratch space of a CPU's kernels, against the kernels."""

import pytest
import tensorflow as tf
from allocator import least_memory
from support import assert_same, without_grappler

import memory_saving_gradients as msg
from benchmarks.measure import MIB
from memory_saving_gradients._analysis.scratch import scratch_bytes
from memory_saving_gradients._analysis.shapes import Shapes
from memory_saving_gradients._target import Target

IMAGES, MATRIX = (2, 256, 128, 16), (1024, 1024)
SCALE = {"scale": [0.5, 1.5], "translation": [0.0, 0.0]}
raw = tf.raw_ops

# Each op, with the type and the shapes of its large inputs.
KERNELS = {
    "antialiased resize": (
        lambda x: raw.ScaleAndTranslate(images=x, size=[128, 192], **SCALE),
        *("float32", IMAGES),
    ),
    "its gradient": (
        lambda g, x: raw.ScaleAndTranslateGrad(grads=g, original_image=x, **SCALE),
        *("float32", (2, 128, 192, 16), IMAGES),
    ),
    "a resize's gradient in half precision": (
        lambda x: raw.ResizeBilinearGrad(grads=tf.ones((2, 4, 4, 16)), original_image=x),
        *("float16", IMAGES),
    ),
    "a mirror's gradient": (
        lambda g: raw.MirrorPadGrad(input=g, paddings=[[0, 0], *[[2, 2]] * 3], mode="REFLECT"),
        *("float32", IMAGES),
    ),
    "bfloat16 product": (tf.matmul, "bfloat16", (256, 1024), MATRIX),
    "float16 products": (tf.matmul, "float16", (4, 128, 512), (4, 512, 512)),
    "int8 product": (
        lambda a, b: tf.matmul(a, b, output_type=tf.int32),
        *("int8", (64, 1024), MATRIX),
    ),
    "float32 product": (tf.matmul, "float32", (256, 1024), MATRIX),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_takes_the_scratch_space_that_is_planned(name):
    kernel, dtype, *sizes = KERNELS[name]
    given = [tf.ones(size, dtype) for size in sizes]
    function = tf.function(kernel, autograph=False).get_concrete_function(*given)
    op, shapes = function.outputs[0].op.inputs[0].op, Shapes(function.graph.get_operations(), {}, 1)
    with without_grappler():
        measured = least_memory(lambda: function(*given)) - shapes.bytes(op.outputs[0])
    assert measured == pytest.approx(scratch_bytes(op, shapes, Target.current()).size, abs=MIB / 2)


def test_the_wide_copy_of_a_weight_does_not_shrink_with_the_chunks():
    x, weight = (
        tf.fill(size, tf.constant(0.01, tf.bfloat16)) for size in ((2048, 256), (256, 8192))
    )

    @tf.function(autograph=False)
    def step(gradients, x, weight):
        return gradients(tf.reduce_sum(tf.tanh(tf.cast(x @ weight, tf.float32))), [x])

    def ours(*given):
        return msg.gradients(*given, memory_budget=24 * MIB)

    assert_same(step(ours, x, weight), step(tf.gradients, x, weight), 1e-2)
    plain, peak = (least_memory(lambda g=g: step(g, x, weight)) for g in (tf.gradients, ours))
    assert 8 * MIB < peak <= 24 * MIB < plain / 3
