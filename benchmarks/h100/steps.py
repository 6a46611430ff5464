"""A workload's step as StableHLO."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..models import Workload, cross_entropy


def arguments(work: Workload) -> tuple[Any, ...]:
    """Variables are passed as arguments, so that the program's parameters are in a known order."""
    weights, state = (
        [tf.constant(variable.numpy()) for variable in variables]
        for variables in (work.model.trainable_variables, work.model.non_trainable_variables)
    )
    return work.inputs, work.labels, weights, state


def program(work: Workload, gradients: Callable[..., Any], device: str | None = None) -> str:
    """The ops are planned for `device`. XLA itself ignores where they are placed."""

    @tf.function(jit_compile=True, autograph=False)
    def step(inputs: Any, labels: Any, weights: Any, state: Any) -> Any:
        with tf.device(device):
            logits, _ = work.model.stateless_call(weights, state, inputs, training=True)
            slopes = gradients(cross_entropy(labels, logits), weights)
            return [tf.convert_to_tensor(slope) for slope in slopes]

    return str(step.experimental_get_compiler_ir(*arguments(work))(stage="stablehlo"))
