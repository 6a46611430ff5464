"""What the planner tells the user, and when."""

import io
import logging
import re
import sys

import keras
import pytest
import tensorflow as tf
from support import WIDTH, chain, chain_plan, data, loss_of, plan_of

import memory_saving_gradients as msg
from memory_saving_gradients._report import progress

SPEC = tf.TensorSpec((1024, WIDTH))


def logits_plan(finish=tf.nn.softmax, **options):
    w = tf.Variable(tf.ones((WIDTH, 8192)))
    step = lambda x: msg.gradients(loss_of(finish(tf.matmul(x, w, name="logits"))), w, **options)  # noqa: E731
    return plan_of(step, SPEC)


def words(plan):
    return " ".join(str(plan).split())


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet", "is_shown"),
    [(Terminal, 1e-6, True), (Terminal, 600, False), (io.StringIO, 1e-6, False)],
    ids=["slow", "quick", "piped"],
)
def test_slow_planning_shows_one_line_on_a_terminal(monkeypatch, stream, quiet, is_shown):
    monkeypatch.setattr(sys, "stderr", written := stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    logits_plan()
    assert ("Planning the step's memory" in written.getvalue()) == is_shown
    assert "\n" not in written.getvalue()


def test_the_search_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "memory_saving_gradients"):
        logits_plan()
    assert "finding chunks of 32.0 MiB" in caplog.text and "offer's floor" in caplog.text


@pytest.mark.parametrize("option", ["memory_budget", "device_memory"])
@pytest.mark.usefixtures("empty_device")
def test_a_plan_that_doubles_the_work_names_the_nearest_limit_that_does_not(option):
    tight = {"memory_budget": "3.6MiB", "device_memory": "5MiB"}[option]
    with pytest.warns(UserWarning, match="more than doubles") as said:
        slow = logits_plan(**{option: tight})
    (warning,) = said
    nearest = float(re.search(f'{option}="([\\d.]+)MiB"', str(warning.message))[1])
    quick = logits_plan(**{option: f"{nearest}MiB"})
    assert quick._details.extra_compute <= 1 < slow._details.extra_compute
    with pytest.warns(UserWarning, match="more than doubles"):
        logits_plan(**{option: f"{0.98 * nearest}MiB"})


@pytest.mark.parametrize(
    ("finish", "options", "reason"),
    [
        (tf.nn.softmax, {"chunking": False}, "stays whole, as chunking=False."),
        (tf.nn.softmax, {"checkpoints": "speed"}, 'checkpoints="speed" recomputes no product.'),
        (lambda z: tf.linalg.trace(z, "n" * 300), {}, "n" * 300),
        (lambda z: tf.roll(z, [1, 1], [0, 1]), {}, "Roll"),
        (tf.function(tf.nn.softmax), {}, "Call its Python function instead."),
    ],
    ids=["off", "speed", "a long name", "no rule", "a call"],
)
def test_a_large_tensor_that_stays_whole_has_its_reason_in_full(finish, options, reason):
    text = words(logits_plan(finish, **options)).partition("Not chunked: ")[2]
    assert reason in text


def test_kept_tensors_name_their_layer_and_the_users_line():
    line = chain.__code__.co_firstlineno + 4
    assert re.search(rf"x  layer\*  support.py:{line}\n", str(chain_plan()))


@pytest.mark.usefixtures("empty_device")
def test_where_the_variables_fill_the_device_no_smaller_batch_is_advised():
    model = keras.Sequential([keras.layers.Dense(512) for _ in range(3)])
    model.compile("adam", "mse")
    with pytest.warns(UserWarning, match="variables alone fill the device") as said:
        msg.enable(model, device_memory="4MiB").train_on_batch(data(64), tf.ones((64, 512)))
    (warning,) = said
    assert "batch" not in str(warning.message)


@pytest.mark.slow
def test_replicas_and_second_traces_repeat_no_warning(mirrored):
    with mirrored.scope():
        model = keras.Sequential([keras.layers.Dense(WIDTH, "tanh") for _ in range(4)])
        model.compile("adam", "mse")
    msg.enable(model, memory_budget=0.01, policy=msg.policies.by_op_type("Softmax"))
    with pytest.warns(UserWarning) as said:
        model.fit(data(), data(), batch_size=2048, verbose=0)
    assert ["floor" in str(warning.message) for warning in said] == [False, True]


@pytest.mark.usefixtures("empty_device")
def test_where_weights_gradients_pass_the_limit_no_smaller_batch_is_advised():
    model = keras.Sequential([keras.layers.Dense(2048), keras.layers.Dense(2048)])
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="at any batch size") as said:
        msg.enable(model, memory_budget="8MiB").train_on_batch(data(64), tf.ones((64, 2048)))
    assert "smaller" not in str(said.value)


def test_activations_that_have_a_weights_shape_are_not_blamed_on_the_weights():
    kernel = tf.Variable(tf.eye(512))

    @tf.function(autograph=False)
    def step(x):
        return msg.gradients(loss_of(chain(x, [kernel] * 8)), kernel, memory_budget="1MiB")

    with pytest.raises(ValueError, match="a smaller batch"):
        step(tf.ones((512, 512)))
