"""`checkpoint` under an eager tape: the user's Python runs as it would without it."""

import gc
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import WIDTH, assert_same, chain, compare, data, loss_of, weights

import memory_saving_gradients as msg
from memory_saving_gradients import CheckpointPolicy, policies
from memory_saving_gradients._tensorflow.eager import EagerOp


def value_and_slope(fn, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
    return y, tape.gradient(y, x)


class Scale(keras.layers.Layer):
    factor = 1.0

    def call(self, x):
        return tf.sin(x * self.factor)


def test_any_state_that_has_changed_takes_effect():
    inner, settings, module = Scale(), types.SimpleNamespace(factor=1.0), types.ModuleType("config")
    module.factor, kind = 1.0, type("Config", (), {"factor": 1.0})
    model, x = keras.Sequential([inner]), tf.constant(data(8))

    def block(x):
        return tf.sin(model(x) * settings.factor * module.factor * kind.factor)

    region, seen = msg.checkpoint(block), set()
    for owner in (inner, settings, module, kind):
        owner.factor = 2.0
        assert_same(result := value_and_slope(region, x), value_and_slope(block, x), tolerance=0)
        seen.add(result[0].numpy().tobytes())
    assert len(seen) == 4


def test_state_that_changes_before_the_backward_pass_does_not_reach_it():
    (w,), x, factor = weights(1), tf.constant(data(8)), [2.0]
    slopes = []
    for wrap in (lambda block: block, msg.checkpoint):
        w.assign(tf.eye(WIDTH))
        factor[0] = 2.0
        with tf.GradientTape() as tape:
            y = wrap(lambda x: tf.sin(tf.sin(tf.matmul(x, w) * factor[0])))(x)
        w.assign(w * 3)
        factor[0] = 5.0
        slopes.append(tape.gradient(y, w))
    assert_same(*slopes, tolerance=0)


def test_draws_are_those_of_the_unwrapped_code():
    def draws(wrap):
        tf.random.set_seed(0)
        rng, x = np.random.default_rng(0), tf.ones((8, WIDTH))
        first, second = (wrap(lambda x: tf.nn.dropout(x * rng.random(), 0.5)) for _ in range(2))
        return [value_and_slope(block, x) for block in (first, first, second)]

    ours = draws(msg.checkpoint)
    assert_same(ours, draws(lambda block: block), tolerance=0)
    assert len({(y.numpy() > 0).tobytes() for y, _ in ours}) == 3


def test_a_region_may_read_values_and_branch_on_them():
    def block(x):
        y = tf.sin(x)
        return tf.cos(y * y.numpy().max()) if y[0, 0] > 0 else y

    x = tf.constant(data(8))
    assert_same(value_and_slope(msg.checkpoint(block), x), value_and_slope(block, x), tolerance=0)


def test_keras_scopes_reach_a_region():
    layer, x = keras.layers.Dense(WIDTH, "tanh"), tf.constant(data(8))
    region = msg.checkpoint(layer)
    value_and_slope(region, x)
    with keras.StatelessScope([(layer.kernel, tf.eye(WIDTH))]):
        assert_same(value_and_slope(region, x), value_and_slope(tf.tanh, x))


def test_a_region_follows_the_outer_layers_training_flag_and_mask():
    class Outer(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.embed = keras.layers.Embedding(5, 64, mask_zero=True)
            self.drop = keras.layers.Dropout(0.5)

        def call(self, ids, training=None):
            return msg.checkpoint(lambda x: self.drop(x))(self.embed(ids))

    outer, ids = Outer(), tf.constant([[1, 2, 0]])
    with tf.GradientTape():
        results = [outer(ids, training=training) for training in (True, False, True)]
    assert [bool(tf.reduce_any(y == 0)) for y in results] == [True, False, True]
    assert results[0]._keras_mask.numpy().tolist() == [[True, True, False]]


def test_variables_may_be_made_on_the_first_call():
    made = []

    @msg.checkpoint()
    def scale(x):
        if not made:
            made.append(tf.Variable(3.0))
        return tf.sin(x) * made[0]

    x = tf.constant(data(4))
    for _ in range(2):
        with tf.GradientTape() as tape:
            y = scale(x)
        assert tape.gradient(y, made[0]).numpy() == pytest.approx(np.sin(x).sum(), rel=1e-5)


def test_many_shapes_leave_nothing_behind_and_a_layer_can_die():
    def objects_after(lengths):
        for length in lengths:
            value_and_slope(msg.checkpoint(layer), tf.ones((2, length, 32)))
        gc.collect()
        return len(gc.get_objects())

    layer = keras.layers.Dense(32, "silu")
    assert objects_after(range(5, 10)) + 100 > objects_after(range(10, 110))
    alive, layer = weakref.ref(layer.kernel.value), None
    gc.collect()
    assert alive() is None


LAYERS = {
    "convolutions": lambda: [
        keras.layers.Conv2D(4, 3, padding="same", dilation_rate=2),
        keras.layers.BatchNormalization(),
        keras.layers.DepthwiseConv2D(3, activation="hard_silu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Conv2DTranspose(4, 2, 2, activation="mish"),
        keras.layers.UpSampling2D(interpolation="bilinear"),
        keras.layers.ZeroPadding2D(),
        keras.layers.AveragePooling2D(2),
        keras.layers.GroupNormalization(2),
    ],
    "sequences": lambda: [
        keras.layers.ConvLSTM1D(2, 3),
        keras.layers.Bidirectional(keras.layers.GRU(8, return_sequences=True)),
        keras.layers.EinsumDense("abc,cd->abd", (None, 8), "softmax"),
        keras.layers.Lambda(lambda x: tf.abs(tf.signal.rfft(tf.cumsum(x[:, ::-1], 1)))),
        keras.layers.GlobalMaxPooling1D(),
    ],
}


@pytest.mark.parametrize("kind", LAYERS)
def test_ops_of_many_kinds_are_replayed_exactly(kind):
    model, x = keras.Sequential(LAYERS[kind]()), tf.reshape(data(32), (4, 8, 8, 4))
    model(x)

    def slopes(block):
        with tf.GradientTape() as tape:
            loss = loss_of(tf.sin(block(x, training=True)))
        return tape.gradient(loss, model.trainable_variables)

    assert_same(slopes(msg.checkpoint(model)), slopes(model), tolerance=0)


def test_a_policy_sees_names_attributes_and_neighbours():
    ws, x, seen = weights(2), tf.constant(data(8)), []

    def policy(op):
        if op.type == "MatMul":
            seen.append((op.name, op.get_attr("transpose_a"), op.inputs[0].op.type))
            assert op.get_attr("T") == op.outputs[0].dtype and op.outputs[0].shape == x.shape

    value_and_slope(msg.checkpoint(lambda x: chain(x, ws), policy=policy), x)
    assert seen == [("layer0/MatMul", False, "Placeholder"), ("layer1/MatMul", False, "Tanh")]
    with pytest.warns(UserWarning, match="'Softmax' matches no op"):
        value_and_slope(msg.checkpoint(tf.sin, policy=policies.by_op_type("Softmax")), x)
    demand = policies.by_op_type("RandomUniform", verdict=CheckpointPolicy.MUST_RECOMPUTE)
    with pytest.raises(ValueError, match="stateful"):
        value_and_slope(msg.checkpoint(lambda x: tf.nn.dropout(x, 0.5), policy=demand), x)


def test_an_error_inside_a_region_leaves_later_ones_saving():
    ws, x = weights(), tf.constant(data())
    with pytest.raises(ZeroDivisionError):
        value_and_slope(msg.checkpoint(lambda x: [tf.sin(x), 1 / 0]), x)

    def forward(wrap, x):
        for start in range(0, len(ws), 6):
            x = wrap(chain)(x, ws[start : start + 6])
        return x

    compare(
        lambda: value_and_slope(lambda x: forward(lambda block: block, x), x),
        lambda: value_and_slope(lambda x: forward(msg.checkpoint, x), x),
    )


def test_parallel_towers_are_each_replayed_about_once(monkeypatch):
    """A tape takes their ops in turns."""
    ws, x, replayed, run = weights(8), tf.constant(data(8)), [], EagerOp.run
    monkeypatch.setattr(EagerOp, "run", lambda op, inputs: replayed.append(op) or run(op, inputs))
    for towers, most in ((3, 1), (64, 2)):
        replayed.clear()
        value_and_slope(
            lambda x, n=towers: tf.add_n([msg.checkpoint(chain)(x, ws) for _ in range(n)]), x
        )
        assert towers * 14 <= len(replayed) <= most * towers * 16


def test_forward_mode_is_right_and_says_that_it_saves_nothing(caplog):
    x, tangents = tf.constant(data(8)), []
    for block in (tf.nn.gelu, msg.checkpoint(tf.nn.gelu)):
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            _, slope = value_and_slope(block, x)
        tangents.append(accumulator.jvp(slope))
    assert_same(*tangents)
    assert "ForwardAccumulator" in caplog.text
