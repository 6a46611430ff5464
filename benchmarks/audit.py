"""Holds plans and byte budgets against the allocator, on many models."""

import warnings
from collections.abc import Iterator

from . import measure  # isort: skip

import keras
import tensorflow as tf

import memory_saving_gradients as msg
from memory_saving_gradients._pipeline.advice import BELOW_FLOOR

from . import apart, models, varied
from .candidates import Row

_SHARES = (0.75, 0.5, 0.35)


def audit(_: int) -> Iterator[Row]:
    """Each model has an open batch, and budgets in bytes of 0.75, 0.5 and 0.35 of its plain peak.

    Each peak is the worst of five steps. "floor" is a budget below the step's floor.
    """
    return apart.each(_audit, varied.TUNED | varied.UNSEEN, 0)


def _audit(name: str, _: int) -> Iterator[Row]:
    measure.device()
    keras.utils.set_random_seed(0)
    work = (varied.TUNED | varied.UNSEEN)[name]()
    yield {"model": name, "tuned on": "yes" if name in varied.TUNED else "no", **row(work)}


def row(work: models.Workload) -> Row:
    """Each budget is a share of the measured plain peak, given in bytes."""
    plain, planned, _ = run(work, memory_budget=1)
    estimates, used = [planned / plain], []
    for share in _SHARES:
        budget = int(share * plain)
        peak, planned, is_below_floor = run(work, memory_budget=budget)
        estimates += [planned / peak] if peak else []
        used.append("floor" if is_below_floor else f"{peak / budget:.2f}")
    return {
        "plain MiB": round(plain / measure.MIB, 1),
        "plan over peak, lowest": round(min(estimates), 2),
        "highest": round(max(estimates), 2),
        "peak over budget": ", ".join(used),
    }


def run(work: models.Workload, **options: object) -> tuple[int, int, bool]:
    """The worst of five peaks with an open batch, the plan's, and whether a floor was given."""
    specs = [tf.TensorSpec((None, *t.shape[1:]), t.dtype) for t in (work.inputs, work.labels)]

    @tf.function(input_signature=specs, autograph=False)
    def step(inputs: tf.Tensor, labels: tf.Tensor) -> object:
        hints = [(inputs, work.inputs.shape), (labels, work.labels.shape)]
        with msg.GradientTape(shape_hints=hints, **options) as tape:  # type: ignore[arg-type]
            loss = work.loss(inputs, labels)
        return tape.gradient(loss, work.model.trainable_variables)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            peak = measure.working_memory(lambda: step(work.inputs, work.labels), runs=5)
        except ValueError as error:
            if "floor" not in str(error):
                raise
            return 0, 0, True
    plan = msg.last_plan()
    assert plan
    return peak, plan.peak_bytes, any(BELOW_FLOOR in str(warning.message) for warning in said)
