"""Saves a model's steps as StableHLO, plain and under `jax.checkpoint`. Needs KERAS_BACKEND=jax."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import keras

from .. import models
from . import folders


def arguments(work: models.Workload) -> tuple[Any, ...]:
    weights, state = (
        [variable.value for variable in variables]
        for variables in (work.model.trainable_variables, work.model.non_trainable_variables)
    )
    return weights, state, work.inputs.numpy(), work.labels.numpy()


def blocks_of(model: keras.Model) -> list[keras.Model]:
    return [layer for layer in model.layers if isinstance(layer, keras.Model)]


def program(work: models.Workload, blocks: int) -> str:
    """With each run of so many blocks in a checkpoint, or none for 0. It changes the model."""
    model = work.model
    inner = blocks_of(model) if blocks else []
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

    traced = jax.jit(jax.grad(loss), keep_unused=True).trace(*arguments(work))
    return str(traced.lower(lowering_platforms=("cuda",)).as_text())


def main(name: str, dtype: str, folder: str) -> None:
    keras.config.set_dtype_policy(dtype)
    work = models.by_name(name)
    # A U-Net's blocks are not a chain, so they are taken singly.
    lengths = (1, 2) if isinstance(work.model, keras.Sequential) else (1,)
    programs = {"plain": program(work, 0)}
    for blocks in lengths if blocks_of(work.model) else ():
        programs[f"jax.checkpoint, every {blocks}"] = program(models.by_name(name), blocks)
    folders.save(Path(folder), programs, jax.tree.leaves(arguments(work)))


if __name__ == "__main__":
    main(*sys.argv[1:])
