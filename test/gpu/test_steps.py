"""Whole models on a GPU, with and without XLA."""

from functools import partial
from unittest import mock

import keras
import pytest
import tensorflow as tf
import tf_keras
from allocator import working_memory
from support import (
    IS_2_16,
    WIDTH,
    chain,
    compare,
    loss_of,
    pieces_of,
    same_bytes,
    weights,
    without_grappler,
)

import memory_saving_gradients as msg
from benchmarks import candidates, gpu, images, models, pieces
from benchmarks.measure import MIB
from memory_saving_gradients._transforms.pieces import entry, parts

# Products on tensor cores round to 10 bits, and two steps may pick other algorithms.
TOLERANCE = 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "saves"),
    [
        # TensorFlow 2.16's plain step is smaller. Ours may take the same bytes there, and no more.
        ({}, same_bytes(3.5, 899, 615)),
        ({"checkpoints": "speed"}, same_bytes(2, 899, 615)),
        ({"memory_budget": 0.5}, 2),
    ],
    ids=["memory", "speed", "budget"],
)
def test_a_resnet_saves(options, saves):
    work = models.by_name("resnet-32x256")
    ways = tf.gradients, partial(msg.gradients, **options)
    steps = (gpu.gradient_step(work, work.loss, gradients) for gradients in ways)
    compare(*steps, saves, tolerance=TOLERANCE, is_budget=True)


@pytest.mark.slow
@pytest.mark.mock(TF_GPU_ALLOCATOR="cuda_malloc_async")
def test_a_resnets_plans_are_near_what_an_allocator_counts_that_does_not_round():
    work = models.by_name("resnet-32x256")
    plain = working_memory(gpu.gradient_step(work, work.loss, tf.gradients))
    for options in ({}, {"checkpoints": "speed"}, {"memory_budget": 0.5}):
        ours = gpu.gradient_step(work, work.loss, partial(msg.gradients, **options))
        peak, plan = working_memory(ours), msg.last_plan()
        assert (plan.plain_peak_bytes, plan.peak_bytes) == pytest.approx((plain, peak), rel=0.1)


@pytest.mark.slow
def test_a_resnet_saves_with_marks():
    work = models.by_name("resnet-32x256")
    marked = candidates.segmented(work, 2, lambda segment: lambda x: msg.mark(segment(x)))
    ways = (work.loss, tf.gradients), (marked, msg.gradients_collection)
    compare(*(gpu.gradient_step(work, *way) for way in ways), saves=2.5, tolerance=TOLERANCE)


@pytest.mark.slow
def test_a_resnet_trains_on_a_card_that_plain_gradients_overflow():
    # The plain step takes 899 MiB, or 615 under TensorFlow 2.16.
    small = [tf.config.LogicalDeviceConfiguration(memory_limit=500)]
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], small)
    work = models.by_name("resnet-32x256")
    gpu.gradient_step(work, work.loss, partial(msg.gradients, device_memory="auto"))()
    assert msg.last_plan().plain_peak_bytes > 500 * MIB
    # The Grappler of TensorFlow 2.16 would swap activations out to the host.
    with pytest.raises(tf.errors.ResourceExhaustedError), without_grappler():
        gpu.gradient_step(work, work.loss, tf.gradients)()


@pytest.mark.slow
@pytest.mark.mock(TF_GPU_ALLOCATOR="cuda_malloc_async")
@pytest.mark.parametrize("name", ["squeeze and excite", "WaveNet"])
def test_limits_hold_where_grappler_turns_the_layout(name):
    row = gpu.audited(name, "float32", is_compiled=False)
    assert row["peak over memory_budget"] <= 1 and row["peak over device_memory"] <= 1


@pytest.mark.slow
@pytest.mark.mock(TF_GPU_ALLOCATOR="cuda_malloc_async")
def test_a_plan_counts_the_broadcasts_that_a_turn_of_chunks_starts_with():
    work = models.by_name("resnet-20x1024")
    ways = tf.gradients, partial(msg.gradients, memory_budget=0.15)
    steps = (gpu.gradient_step(work, work.loss, gradients) for gradients in ways)
    _, peak = compare(*steps, 1 / 0.15, tolerance=TOLERANCE, is_budget=True)
    assert msg.last_plan().peak_bytes == pytest.approx(peak, rel=0.075)


def dense_stack(width, rows):
    layers = [keras.layers.Dense(width, "tanh") for _ in range(10)]
    model = keras.Sequential([keras.Input((width,)), *layers])
    model.compile("adam", "mse", jit_compile=True)
    x = tf.ones((rows, width))
    return model, lambda: model.train_on_batch(x, x)


@pytest.mark.slow
def test_under_xla_a_budget_that_the_plain_step_meets_is_not_refused():
    model, step = dense_stack(4096, 512)
    budget = working_memory(step, 1) + MIB
    msg.enable(model, memory_budget=budget)
    assert working_memory(step, 1) <= budget
    # Newer compilers apply each gradient as it comes, and so hold less than all of them.
    assert IS_2_16 or budget < sum(4 * w.numpy().size for w in model.weights)


@pytest.mark.slow
@pytest.mark.parametrize(("least", "share"), [(0.3, 0.6), (0.5, 0.7)])
def test_under_xla_a_share_is_one_of_the_compilers_count(least, share):
    model, step = dense_stack(256, 2**16)
    plain = working_memory(step, 1)
    msg.enable(model, memory_budget=share)
    assert (peak := working_memory(step, 1)) <= share * plain
    if share == 0.6 and IS_2_16:
        pytest.xfail("Of the few plans that its XLA compiles, the fullest that fits takes 0.29.")
    assert least * plain < peak
    assert "compiler gives" in str(msg.last_plan())


@pytest.mark.slow
def test_a_compiled_function_of_ones_own_keeps_to_its_budget_and_gives_the_compilers_count():
    work = models.workload(models.unet(levels=3, nested=True), 32)
    plain = gpu.gradient_step(work, work.loss, tf.gradients, is_compiled=True)
    budget = int(0.7 * working_memory(plain, 1))
    ours = gpu.gradient_step(work, work.loss, partial(msg.gradients, memory_budget=budget), True)
    compare(plain, ours, saves=1 / 0.7, tolerance=TOLERANCE, is_budget=True)
    assert "compiler gives" in " ".join(str(msg.last_plan()).split())


@pytest.mark.slow
@pytest.mark.mock(MOCK_GPUS=2)
def test_each_of_two_replicas_keeps_to_the_budget():
    # The mock has no NCCL.
    strategy = tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        ws, optimizer = weights(), keras.optimizers.Adam()
        optimizer.build(ws)
    xs = strategy.experimental_distribute_values_from_function(lambda _: tf.ones((2**18, WIDTH)))
    cards, memory = ("GPU:0", "GPU:1"), tf.config.experimental

    def peaks(**options):
        def replica(x):
            with msg.GradientTape(**options) as tape:
                loss = loss_of(chain(x, ws))
            optimizer.apply(tape.gradient(loss, ws), ws)

        step = tf.function(lambda xs: strategy.run(replica, [xs]), autograph=False)
        step(xs)
        for card in cards:
            memory.reset_memory_stats(card)
        held = [memory.get_memory_info(card)["current"] for card in cards]
        step(xs)
        return [memory.get_memory_info(c)["peak"] - n for c, n in zip(cards, held, strict=True)]

    for limit in {"memory_budget": "600MiB"}, {"device_memory": "632MiB"}:
        assert all(200 * MIB < peak <= 600 * MIB for peak in peaks(**limit))
    assert min(peaks(memory_budget=1)) > 1000 * MIB


@pytest.mark.slow
def test_under_xla_each_loop_over_chunks_makes_its_buffers_when_it_starts():
    def step(gradients, x):
        h = x
        for _ in range(12):
            h = h + tf.nn.softmax(h @ tf.transpose(h) / 64) @ h
        return gradients(loss_of(h), x)

    x = tf.random.stateless_normal((8192, 512), (1, 2)) / 8
    stock, ours = (
        tf.function(partial(step, gradients, x), autograph=False, jit_compile=True)
        for gradients in (tf.gradients, msg.gradients)
    )
    _, peak = compare(stock, ours, saves=6, tolerance=TOLERANCE)
    assert peak <= 1.1 * msg.last_plan().peak_bytes


@pytest.mark.slow
def test_a_replica_of_tf_keras_is_cut_and_counted():
    with tf.distribute.MirroredStrategy(["GPU:0"]).scope():
        layers = [tf_keras.layers.Dense(256, "tanh") for _ in range(24)]
        model = tf_keras.Sequential([tf_keras.Input((256,)), *layers])
        model.compile("sgd", "mse", jit_compile=True)
    x = tf.ones((2**16, 256))
    # A thread that fetched ahead would put up to three batches on the card during the count.
    in_turn = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    batches = iter(
        model.distribute_strategy.experimental_distribute_dataset(
            tf.data.Dataset.from_tensors((x, x)).repeat(), in_turn
        )
    )
    msg.enable(model, memory_budget="1000MiB", chunking=False).make_train_function()
    peak = working_memory(lambda: model.train_function(batches))
    plan = msg.last_plan()
    assert pieces_of(plan)[0] > 2 and "compiler gives" in str(plan)
    assert plan.peak_bytes <= peak <= 1000 * MIB < plan.plain_peak_bytes


@pytest.mark.slow
def test_volumes_cross_cuts_in_the_layout_that_xla_convolves_them_in(monkeypatch):
    def moved():
        model = images.unet(64, 3, "batch")
        work = models.workload(model, 4)
        model.compile("sgd", models.cross_entropy, jit_compile=True)
        with mock.patch.object(entry, "run_in_turn", wraps=entry.run_in_turn) as built:
            msg.enable(model).train_on_batch(work.inputs, work.labels)
        return pieces.work_of_pieces(*built.call_args.args[:3])["GiB moved"]

    ours = moved()
    monkeypatch.setattr(parts, "turns_of", lambda _: {})
    assert ours < 0.9 * moved()


@pytest.mark.slow
def test_a_looser_plan_that_cannot_be_counted_gives_way_to_the_one_that_was():
    small = [tf.config.LogicalDeviceConfiguration(memory_limit=2048)]
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], small)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(2**15)])
    model.compile("sgd", models.cross_entropy, jit_compile=True)
    x, y = tf.ones((2**15, 64)), tf.zeros(2**15, tf.int32)
    msg.enable(model, memory_budget="1GiB")
    assert working_memory(lambda: model.train_on_batch(x, y)) <= 1024 * MIB
    assert msg.last_plan().peak_bytes <= 1024 * MIB and "compiler gives" in str(msg.last_plan())
