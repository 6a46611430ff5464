"""A workload's step as StableHLO."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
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

    text = str(step.experimental_get_compiler_ir(*arguments(work))(stage="stablehlo"))
    # TensorFlow's export holds this op, which StableHLO lacks.
    return text.replace(" mhlo.copy ", " stablehlo.convert ")


def save_peer(name: str, dtype: str, folder: Path) -> None:
    """In a process of its own, since Keras has one backend in each."""
    subprocess.run(
        [sys.executable, "-m", f"{__package__}.peer", name, dtype, folder.absolute()],
        env={**os.environ, "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
