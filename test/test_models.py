"""Whole models, by the allocator's count."""

import functools

import keras
import pytest
import tensorflow as tf
from allocator import working_memory
from support import check, check_workload, compare, in_float64, same_bytes, script

import memory_saving_gradients as msg
from benchmarks import candidates, models


@functools.cache
def resnet():
    work = models.by_name("resnet-32x64")
    return work, step_of(work, work.loss, tf.gradients)


def step_of(work, loss, gradients):
    variables = work.model.trainable_variables
    step = tf.function(lambda x, y: gradients(loss(x, y), variables), autograph=False)
    return lambda: step(work.inputs, work.labels)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "saves"),
    [
        ({"checkpoints": "memory"}, same_bytes(2.7, 250, 178)),
        ({"checkpoints": "speed"}, same_bytes(1.9, 250, 178)),
        ({"memory_budget": 0.5}, 1.9),
    ],
    ids=["memory", "speed", "budget"],
)
def test_a_resnet_saves(options, saves):
    work, plain = resnet()
    ours = step_of(work, work.loss, functools.partial(msg.gradients, **options))
    plain_peak, _ = compare(
        plain, ours, saves, tolerance=1e-4, is_budget="memory_budget" in options
    )
    # A plan foretells the worst peak. A step whose convolutions never overlap takes a fifth less.
    plan, peaks = msg.last_plan(), (plain_peak, working_memory(ours, 5, is_warm=True))
    assert (plan.plain_peak_bytes, plan.peak_bytes) == pytest.approx(peaks, rel=0.2)


@pytest.mark.slow
def test_a_resnet_saves_with_marks():
    work, plain = resnet()
    marked = candidates.segmented(work, 2, lambda segment: lambda x: msg.mark(segment(x)))
    compare(plain, step_of(work, marked, msg.gradients_collection), saves=2.2, tolerance=1e-4)


@pytest.mark.slow
def test_a_resnets_memory_grows_as_the_square_root_of_its_depth():
    """Small images' convolutions need tens of MiB of scratch space, so 1x1 products stand in."""

    def peaks(blocks):
        kernels = [
            tf.Variable(tf.random.stateless_normal((16, 16), (i, 0)) / 8) for i in range(blocks)
        ]

        def step(gradients, x):
            for kernel in kernels:
                x = x + tf.nn.relu(x) @ kernel @ kernel / blocks
            return gradients(tf.reduce_mean(x * x), kernels)

        return check(step, tf.random.stateless_normal((8, 32, 32, 16), (0, 1)), saves=1.5)

    (plain_small, small), (_, middle), (plain_large, large) = map(peaks, (6, 24, 96))
    assert plain_large > 10 * plain_small
    assert middle < 2.2 * small and large < 2.2 * middle


@pytest.mark.slow
def test_a_cifar_resnet_four_times_as_deep_needs_under_twice_the_memory():
    peaks = [check_workload(models.by_name(f"resnet-{depth}x32"), saves=1.1) for depth in (14, 50)]
    (plain_small, small), (plain_large, large) = peaks
    assert plain_large - plain_small > 2.5 * (large - small) and large < 2 * small


@pytest.mark.slow
def test_a_resnet_trains_under_a_cap_that_kills_plain_gradients():
    output = script(
        """
        from benchmarks import measure, models
        import keras, tensorflow as tf, memory_saving_gradients as msg
        measure.device()
        work, optimizer = models.by_name("resnet-32x64"), keras.optimizers.SGD(0.05)
        variables = work.model.trainable_variables
        for gradients in (msg.gradients, tf.gradients):
            @tf.function(autograph=False)
            def step(x, y):
                loss = work.loss(x, y)
                return loss, gradients(loss, variables)
            try:
                losses = []
                for _ in range(2):
                    loss, slopes = step(work.inputs, work.labels)
                    optimizer.apply(slopes, variables)
                    losses.append(loss)
                print("trained" if losses[-1] < losses[0] else "stuck")
            except tf.errors.ResourceExhaustedError:
                print("exhausted")
        """,
        TF_CPU_BFC_MEM_LIMIT_IN_MB="170",
    )
    assert output.split() == ["trained", "exhausted"]


OTHERS = {
    "masked transformer": (lambda: models.by_name("gpt-4x4"), 3.0),
    "U-Net": (lambda: models.workload(models.unet(levels=3), 8), same_bytes(1.9, 219, 190)),
    "nested U-Net": (
        lambda: models.workload(models.unet(levels=3, nested=True), 8),
        same_bytes(1.9, 321, 273),
    ),
    "unrolled LSTM": (lambda: models.workload(models.unrolled_lstm(32, 64), 1024), 2.5),
    "DenseNet": (lambda: models.workload(models.densenet(), 32), same_bytes(2.0, 217, 168)),
    "VGG": (lambda: models.workload(models.vgg(), 64), 1.3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures_save_without_hints(name):
    build, saves = OTHERS[name]
    keras.utils.set_random_seed(0)
    # Stock's longest sums in these are further from float64 than the tolerance.
    work, is_inexact = build(), name in ("VGG", "U-Net", "nested U-Net")
    check_workload(work, saves=saves, exact=is_inexact and (lambda: in_float64(work)))
