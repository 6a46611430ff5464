"""What only a card can show: that results stay stock's. On the mock these run, and judge shapes."""

import attention_cases as cases
import keras
import numpy as np
import pytest
import tensorflow as tf
from hosted import values_of
from support import assert_same, needs_the_kernel, pieces_of, small_pieces

import memory_saving_gradients as msg
from benchmarks import models
from benchmarks.measure import is_mock, moments
from memory_saving_gradients._report.plan import details_of
from memory_saving_gradients._tensorflow import places

pytestmark = [pytest.mark.slow, pytest.mark.values]
RNG = np.random.default_rng(0)


def twins(build, optimizer, loss, **options):
    """Stock's model and ours. TF32 would hide small errors under its own."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for switch in (lambda model: model, lambda model: msg.enable(model, **options)):
        keras.utils.set_random_seed(0)
        model = build()
        model.compile(optimizer(), loss, jit_compile=True)
        yield switch(model)


def smooth_images():
    """A ReLU or a maximum would turn the last bit into a large difference."""
    parts = [keras.Input((32, 32, 3))]
    for _ in range(6):
        parts += [keras.layers.Conv2D(16, 3, padding="same", use_bias=False)]
        parts += [keras.layers.BatchNormalization(), keras.layers.Activation("tanh")]
    return keras.Sequential([*parts, keras.layers.Conv2D(4, 1)])


@pytest.mark.parametrize("build", [smooth_images, lambda: models.gpt(3)], ids=["images", "dropout"])
def test_pieces_give_stocks_gradients_and_state(build):
    found, adam = [], lambda: keras.optimizers.Adam(0.0)
    for model in twins(build, adam, models.cross_entropy):
        work = models.workload(model, 32)
        with small_pieces(16):
            for _ in range(3):
                model.train_on_batch(work.inputs, work.labels)
        found.append((moments(model.optimizer), [v.numpy() for v in model.non_trainable_weights]))
    assert pieces_of(msg.last_plan())[0] > 2
    for ours, stock in zip(found[1], found[0], strict=True):
        assert_same(ours, stock, 1e-3)


ROUTES = {
    "no mask": (None, [cases.selected]),
    "a causal window": (cases.by_window, [cases.selected]),
    "lengths": (cases.by_key, [cases.added]),
    "a causal mask and lengths": (cases.causal_by_key, [cases.selected, cases.zeroed, cases.added]),
    "a bias": (cases.both_ways, [cases.added]),
}


@needs_the_kernel
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_of_attention_gives_the_plain_ops_rows_under_any_padding(route):
    mask, kinds = ROUTES[route]
    sizes = cases.Sizes(3, 192, 192, 4, 2, 64)
    # The mock computes no flag, so it has no side of a run-time test to take.
    for kind in kinds[:1] if is_mock() else kinds:
        for dtype in [tf.bfloat16] if is_mock() else [tf.bfloat16, tf.float16]:
            given = [cases.inputs(sizes, padding, dtype) for padding in cases.PADDINGS]
            stock, ours = cases.traced(cases.program(cases.einsum, mask, kind), given[0])
            assert route in cases.said() and "Not fused" not in cases.said()
            for tensors in given:
                results, expected = ours(*tensors), stock(*tensors)
                if not is_mock():
                    cases.assert_close(results, expected, dtype)


def wide():
    layers = [keras.layers.Dense(1024, "tanh", kernel_initializer="orthogonal") for _ in range(16)]
    return keras.Sequential([keras.Input((1024,)), *layers])


def table():
    layers = [keras.layers.Embedding(2**17, 128), keras.layers.Flatten()]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *layers])


def adamw(**options):
    return keras.optimizers.AdamW(epsilon=1e-3, **options)


HOSTED = {
    "state": (wide, adamw, 170),
    "weights too": (wide, adamw, 64),
    "gradients": (wide, lambda: adamw(global_clipnorm=0.1), 80),
    "rows": (table, adamw, 160),
}


@pytest.mark.parametrize("name", HOSTED)
def test_training_with_the_host_stays_stocks_over_many_steps(name):
    """A copy that raced with an update would show as a lost or a repeated step."""
    build, optimizer, room = HOSTED[name]
    y = RNG.normal(size=(40 * 64, 1024)).astype("f4")
    x = -y if build is wide else RNG.integers(2**17, size=(len(y), 8))
    found = []
    for model in twins(build, optimizer, "mse", device_memory=f"{room}MiB"):
        model.fit(x, y, batch_size=64, shuffle=False, verbose=0)
        found.append(values_of(model))
        # Or stock's variables would count against our limit.
        for variable in (*model.variables, *model.optimizer.variables):
            places.empty(variable.value.handle)
    assert details_of(msg.last_plan()).host.state
    assert_same(found[1], found[0], 1e-3)
