"""Compiles a Keras model's step on the side, so that a limit in bytes holds under XLA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from .._analysis.shapes import Shape
from .._options import Checked, Options
from .._pipeline.compiler import check_with_compiler
from .._pipeline.planning import plans_of
from .._report.plan import Plan
from .._target import Target
from .._tensorflow import formulas, runtime


def needs_rehearsal() -> bool:
    """Whether the step now being traced is compiled, and can be compiled by itself."""
    return (
        tf.inside_function()
        and Target.current().is_compiled
        and tf.compat.v1.executing_eagerly_outside_functions()
        and tf.distribute.get_strategy().num_replicas_in_sync == 1
    )


def rehearse(
    step: Callable[[Any, Checked], Any],
    data: Any,
    hints: Sequence[tuple[Any, Shape]],
    options: Options,
) -> Checked | None:
    """Traces `step` on batches like `data`, and compiles it at the hinted sizes. Nothing runs."""
    parts = tf.nest.flatten(data, expand_composites=True)
    fed = {at: part for at, part in enumerate(parts) if tf.is_symbolic_tensor(part)}
    hinted = {id(tensor): shape for tensor, shape in hints}
    shapes = [tf.TensorShape(hinted.get(id(part), part.shape)) for part in fed.values()]
    if not options.may_be_passed or not all(shape.is_fully_defined() for shape in shapes):
        return None
    signature = [tf.TensorSpec(part.shape, part.dtype) for part in fed.values()]

    def trace(checked: Checked) -> tuple[Plan | None, Callable[[], int]]:
        @tf.function(input_signature=signature, jit_compile=True, autograph=False)
        def rehearsal(*tensors: tf.Tensor) -> Any:
            given = dict(zip(fed, tensors, strict=True))
            flat = [given.get(at, part) for at, part in enumerate(parts)]
            return step(tf.nest.pack_sequence_as(data, flat, expand_composites=True), checked)

        plans = plans_of(rehearsal.get_concrete_function().graph)
        fullest = max(plans, key=lambda plan: plan.peak_bytes, default=None)
        return fullest, partial(runtime.compiled_bytes, rehearsal, *batch)

    with formulas.outside_the_trace():
        batch = [tf.zeros(shape, spec.dtype) for shape, spec in zip(shapes, signature, strict=True)]
        return check_with_compiler(options, trace)
