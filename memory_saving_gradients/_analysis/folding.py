"""What Grappler saves or wastes by itself, which the estimate of the plain step must count.

A share of too high an estimate is too loose a budget. The planner still sees every tensor, so its
plans hold with Grappler off as well.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import tensorflow as tf

from .._planner.problem import Op, Problem
from .._tensorflow import op_types
from . import recomputable
from .extract import Extraction

_PASSED_THROUGH = ("Identity", "PreventGradient", "StopGradient")
# Constants of more elements are taken to differ, which spares copying them.
_LARGEST_COMPARED = 1024


def folded(extraction: Extraction) -> Problem:
    """The problem with each repeated forward op merged into its first, and no filled constants."""
    stand_ins: dict[int, tuple[int, ...]] = {}
    for op, first in _firsts(extraction).items():
        is_constant = op.type == "Fill" and all(t.op.type == "Const" for t in op.inputs)
        for index in range(len(op.outputs)):
            if (number := extraction.numbers.get((op, index))) is not None:
                stand_ins[number] = (
                    () if is_constant else (extraction.numbers.get((first, index), number),)
                )
    problem = extraction.problem
    ops = (
        replace(op, inputs=tuple({s: None for t in op.inputs for s in stand_ins.get(t, (t,))}))
        for op in problem.ops
    )
    overhead = list(problem.overhead)
    for op in _scaled_early(extraction):
        overhead[op.device] += problem.sizes[op.outputs[0]]
    return replace(problem, ops=tuple(ops), overhead=tuple(overhead))


def _scaled_early(extraction: Extraction) -> list[Op]:
    """The gradient ops that Grappler turns into a second, scaled form of a saved tensor.

    It makes `(gradient * activation) * constant` into `gradient * (activation * constant)`.
    """
    problem = extraction.problem
    backward = problem.ops[problem.forward :]
    readers = Counter(tensor for op in backward for tensor in op.inputs)
    return [
        op
        for op in backward
        if op.is_regrouped and op.outputs
        if any(t in problem.saved and readers[t] > 1 for t in op.inputs)
    ]


def _firsts(extraction: Extraction) -> dict[tf.Operation, tf.Operation]:
    """For each pure forward op, the first that computes the same."""
    firsts: dict[tf.Operation, tf.Operation] = {}
    seen: dict[Hashable, tf.Operation] = {}

    def value(tensor: tf.Tensor) -> Hashable:
        while tensor.op.type in _PASSED_THROUGH:
            tensor = tensor.op.inputs[0]
        return firsts.get(tensor.op, tensor.op), tensor.value_index

    for op in extraction.step.forward:
        if op.type == "Const":
            is_compared = extraction.shapes.elements(op.outputs[0]) <= _LARGEST_COMPARED
        else:
            is_compared = op.type not in op_types.SOURCES and not recomputable.obstacle(op)
        if is_compared:
            definition = op.node_def
            definition.ClearField("name")
            definition.ClearField("input")
            kind = definition.SerializeToString(deterministic=True)
            signature = kind, tuple(map(value, op.inputs)), frozenset(op.control_inputs)
            firsts[op] = seen.setdefault(signature, op)
    return firsts
