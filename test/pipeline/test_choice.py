"""Every option picks from one frontier."""

import itertools
import re
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import compare

import memory_saving_gradients as msg
from benchmarks import images, models
from memory_saving_gradients._pipeline import choice
from memory_saving_gradients._transforms.protocol import Aim

pytestmark = pytest.mark.filterwarnings("ignore:.*(below this step's floor|more than doubles)")


def plan_for(work, **options):
    gradients = partial(msg.gradients, **options)
    step = lambda x, y: gradients(work.loss(x, y), work.model.trainable_variables)  # noqa: E731
    tf.function(step, autograph=False).get_concrete_function(work.inputs, work.labels)
    return msg.last_plan()


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [lambda: models.workload(models.gpt(2, 512, 32), 8), lambda: models.by_name("resnet-8x64")],
    ids=["gpt", "resnet"],
)
def test_no_budget_beats_the_default_or_another_budget_and_none_passes_the_plain_peak(work):
    work = work()
    plans = [plan_for(work, memory_budget=share) for share in (0, 0.1, 0.25, 0.5, 0.95)]
    peaks = [plan.peak_bytes for plan in plans]
    assert peaks == sorted(peaks) and peaks[0] < peaks[-1] <= plans[0].plain_peak_bytes
    points = [(p.peak_bytes, p._details.extra_compute) for p in (*plans, plan_for(work))]
    pairs = itertools.permutations(points, 2)
    assert not [(a, b) for a, b in pairs if a[0] < b[0] and a[1] < b[1]]


@pytest.mark.slow
def test_the_default_is_quicker_than_its_rule_and_no_higher(monkeypatch):
    choosers, choose = [], choice.Chooser.choose
    monkeypatch.setattr(choice.Chooser, "choose", lambda c, n: choosers.append(c) or choose(c, n))
    plan = plan_for(models.by_name("gpt-4x16"))
    rule = choosers[-1]._offers(Aim.DEFAULT).rule()
    assert plan.peak_bytes <= rule.peak
    assert plan._details.extra_compute < rule.seconds / choosers[-1].step_seconds


def test_at_a_batch_of_one_the_floor_is_one_number_and_no_higher_than_the_plain_peak():
    def block(h, width):
        h = keras.layers.Conv3D(width, 3, padding="same")(h)
        return keras.layers.LeakyReLU()(keras.layers.GroupNormalization(-1)(h))

    start = keras.Input((16, 16, 16, 1))
    skip = block(start, 8)
    low = keras.layers.UpSampling3D()(block(keras.layers.MaxPooling3D()(skip), 16))
    model = keras.Model(start, block(keras.layers.Concatenate()([low, skip]), 1))
    model.compile("adam", "mse")
    x = np.ones((1, 16, 16, 16, 1), "f4")
    with pytest.warns(UserWarning, match="smaller or shorter inputs") as said:
        msg.enable(model, memory_budget=0.1).train_on_batch(x, x)
    (warning,), plan = said, msg.last_plan()
    assert int(re.search(r"\((\d+) bytes", str(warning.message))[1]) == plan.peak_bytes
    assert plan.peak_bytes <= plan.plain_peak_bytes


@pytest.mark.slow
def test_a_default_of_tiles_and_no_copies_keeps_its_order():
    """Left to run side by side, the gradients' loops take half of the plain peak."""
    work = models.workload(images.unet(512), 1)

    def step(gradients):
        own = lambda x, y: gradients(work.loss(x, y), work.model.trainable_variables)  # noqa: E731
        return partial(tf.function(own, autograph=False), work.inputs, work.labels)

    compare(step(tf.gradients), step(msg.gradients), saves=2.5, tolerance=1e-4)
