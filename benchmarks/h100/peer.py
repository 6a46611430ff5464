"""Prints a model's step under `jax.checkpoint` as StableHLO. Run it with KERAS_BACKEND=jax."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from .. import models


def program(name: str, dtype: str, blocks: int) -> str:
    """With each run of so many blocks in a checkpoint. A U-Net's blocks are taken singly."""
    keras.config.set_dtype_policy(dtype)
    work = models.by_name(name)
    model = work.model
    inner = [layer for layer in model.layers if isinstance(layer, keras.Model)]
    calls = [block.call for block in inner]
    for block in inner if blocks > 1 else ():
        block.input_spec = None  # A run's later blocks pass its result on, whatever its shape.

    def loss(weights: Any, state: Any, inputs: Any, labels: Any) -> Any:
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        values = list(zip(variables, [*weights, *state], strict=True))

        def region(parts: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
            def run(x: Any) -> Any:
                # New statistics and seeds stay inside, as they do in the TensorFlow steps.
                with keras.StatelessScope(values):
                    for part in parts:
                        x = part(x, training=True)
                return x

            return lambda x, **_: jax.checkpoint(run)(x) if parts else x

        for at, block in enumerate(inner):
            block.call = region([] if at % blocks else calls[at : at + blocks])
        logits, _ = model.stateless_call(weights, state, inputs, training=True)
        losses = keras.ops.sparse_categorical_crossentropy(labels, logits.astype("f4"), True)
        return losses.mean()

    weights, state = (
        [variable.value for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    )
    traced = jax.jit(jax.grad(loss)).trace(weights, state, work.inputs.numpy(), work.labels.numpy())
    return str(traced.lower(lowering_platforms=("cuda",)).as_text())


if __name__ == "__main__":
    print(program(sys.argv[1], sys.argv[2], int(sys.argv[3])))
