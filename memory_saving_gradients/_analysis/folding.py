"""What Grappler saves or wastes by itself, which the estimate of the plain step must count.

A share of too high an estimate is too loose a budget. The planner still sees every tensor, so its
plans hold with Grappler off as well.
"""

from collections import Counter
from dataclasses import replace

from .._ops import traits
from .._planner.problem import Op, Problem
from . import recomputable
from .constants import firsts
from .extract import Extraction


def folded(extraction: Extraction) -> Problem:
    """The problem with each repeated forward op merged into its first, and no filled constants."""
    stand_ins: dict[int, tuple[int, ...]] = {}
    pure = [
        op
        for op in extraction.step.forward
        if op.type in traits.CONSTANTS
        or not (op.type in traits.SOURCES or recomputable.obstacle(op))
    ]
    for op, first in firsts(pure).items():
        is_constant = op.type == "Fill" and all(t.op.type in traits.CONSTANTS for t in op.inputs)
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
