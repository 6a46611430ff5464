"""Plans again once a function has all its ops: metrics, updates, and every gradient call."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import tensorflow as tf

from .._analysis import effects, whole_step
from .._analysis.checkpoints import Selection
from .._analysis.resident import resident
from .._analysis.shapes import Shape, infer_shapes
from .._analysis.step import GradientCall, ancestry, find_step
from .._analysis.xla import needs_data_gates
from .._options import Options
from .._report.units import format_bytes
from .._tensorflow import control_flow, functions, graphs, op_types
from .._transforms import phases
from .._transforms.edits import Edits
from .._transforms.fallback import surviving
from .._transforms.size_check import warn_when_outgrown, warn_when_unchunked
from .limits import tightest_limit
from .planning import Outcome, plan_or_simplify, plans_of, publish

# Planning again doubles the time to build, so it is skipped where the rest of the function touches
# less than this share of the peak. A budget's margin covers that much.
_NEGLIGIBLE = 0.03

Initializers = Sequence[tuple[tf.Variable, tf.Tensor]]


@dataclass(eq=False)
class PlannedCall:
    call: GradientCall
    selection: Selection
    hints: dict[str, Shape]
    options: Options
    outcome: Outcome
    is_undone: bool = False
    is_replicated: bool = field(default_factory=lambda: _replicas() > 1)

    def undo(self) -> None:
        self.is_undone = True
        self.outcome.edits.undo()


def _replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def finish_later(planned: PlannedCall) -> None:
    """A v1 graph is never finished, so there the call's own plan is final."""
    graph = planned.call.graph
    plans_of(graph).append(planned.outcome.plan)
    if not functions.will_finish(graph):
        with planned.outcome.edits:
            planned.outcome.announce()
        planned.outcome.open_loops()
        return
    calls: list[PlannedCall] = graphs.attached(graph, "calls", list)
    if not calls:
        is_compiled, made = control_flow.compiled_by_xla(graph), functions.new_initializers(graph)
        functions.when_traced(graph, partial(_finish, calls, is_compiled, made))
    calls.append(planned)


def _finish(pending: list[PlannedCall], is_compiled: bool, made: Initializers) -> None:
    calls, graph = list(pending), pending[0].call.graph
    pending.clear()
    if whole_step.is_draft(graph, made):
        return
    with control_flow.compiling(graph, is_compiled):
        outcomes = []
        with surviving(graph):
            outcomes = _replanned(calls)
        if not outcomes:
            # A failure may have come after the calls' own plans were taken back.
            for planned in (planned for planned in calls if planned.is_undone):
                with surviving(graph):
                    outcomes.append(_alone(planned))
        if outcomes or any(planned.is_undone for planned in calls):
            plans_of(graph)[:] = [outcome.plan for outcome in outcomes]
            for outcome in sorted(outcomes, key=lambda outcome: outcome.plan.peak_bytes):
                publish(outcome.plan)
        else:
            outcomes = [planned.outcome for planned in calls]
        for outcome in outcomes:
            outcome.announce()
            outcome.open_loops()
            if outcome.limit and outcome.overflows and not needs_data_gates(graph):
                warn_when_unchunked(outcome.overflows, outcome.limit.asked)
        if not all(planned.options.is_followed for planned in calls):
            _watch_sizes(outcomes)


def _replanned(calls: list[PlannedCall]) -> list[Outcome]:
    """New plans for the calls, or none if their own stand."""
    graph = calls[0].call.graph
    live = whole_step.live_ops(graph)
    running = [c for c in calls if any(tensor.op in live for tensor in c.call.results)]
    by_call = {id(planned.call): planned for planned in running}
    calls = [by_call[id(call)] for call in whole_step.outermost([c.call for c in running])]
    if not calls:
        return []
    every = [planned.options for planned in calls]
    has_chunks = any(planned.outcome.has_chunks for planned in calls)
    if any(planned.call.shadows.calls for planned in calls):
        _check_together(calls, "it calls another tf.function")
        return []
    is_unordered = needs_data_gates(graph) and (
        calls[1:] or not control_flow.compiled_by_xla(graph)
    )
    if is_unordered or any(planned.is_replicated for planned in calls):
        # XLA takes no order of phases from us, and replicas must not wait for each other. What is
        # new for them is the optimizer's state.
        is_new = any(options.device_memory for options in every)
        return [_alone(planned) for planned in calls] if is_new or has_chunks else []
    if len(calls) == 1 and not has_chunks and not _is_worth_it(calls[0], live):
        return []
    grouped = whole_step.groups([planned.call for planned in calls])
    members = [[by_call[id(call)] for call in group] for group in grouped or ()]
    rules = [{(p.selection.strategy, id(p.options.policy)) for p in group} for group in members]
    if grouped is None or any(len(rule) > 1 for rule in rules):
        _check_together(
            calls, "its calls share a forward pass across an update, or differ in rules"
        )
        return [_alone(planned) for planned in calls] if has_chunks else []

    for planned in reversed(calls):
        planned.undo()
    with Edits() as edits:
        return _together(calls, grouped, members, edits)


def _together(
    calls: list[PlannedCall],
    grouped: list[list[GradientCall]],
    members: list[list[PlannedCall]],
    edits: Edits,
) -> list[Outcome]:
    graph, every = calls[0].call.graph, [planned.options for planned in calls]
    phases.bypass_joins(graph, [seed.op for c in calls for seed in c.call.seeds], edits)
    hints = {name: shape for planned in calls for name, shape in planned.hints.items()}
    # No whole step is refused, unless one of its calls would have been by itself.
    limits = [replace(p.options, is_training=not p.outcome.choice.error) for p in calls]
    # All phases are read before any is rewritten, or one's copies would count in the next.
    read = []
    for phase, group in zip(whole_step.phases(grouped), members, strict=True):
        call = GradientCall.joined(phase.calls)
        step = find_step(call, phase.surroundings)
        shapes = infer_shapes(step, hints, all(options.may_grow for options in every))
        options = next((p.options for p in group if p.options.has_limit), group[0].options)
        read.append((step, shapes, group[0].selection.of(call.checkpoints), options))
    outcomes: list[Outcome] = []
    for step, shapes, selection, options in read:
        outcomes.append(plan_or_simplify(step, shapes, selection, options, limits))
        edits.include(outcomes[-1].edits)
        if outcomes[:-1]:
            phases.run_after(outcomes[-2].extraction, outcomes[-1].extraction, edits)
    return outcomes


def _alone(planned: PlannedCall) -> Outcome:
    planned.undo()
    step, shapes = planned.outcome.extraction.step, planned.outcome.extraction.shapes
    outcome = plan_or_simplify(step, shapes, planned.selection, planned.options, [planned.options])
    planned.outcome.edits.include(outcome.edits)
    return outcome


def _is_worth_it(planned: PlannedCall, live: whole_step.Live) -> bool:
    if planned.options.device_memory:
        return True
    step, shapes = planned.outcome.extraction.step, planned.outcome.extraction.shapes
    known = ancestry([*step.losses, *step.results])
    touched = {
        (tensor.op, tensor.value_index): tensor
        for op in live
        if op not in known and op.type not in op_types.VIEWS | op_types.SOURCES | op_types.SHAPES
        for tensor in (*op.inputs, *op.outputs)
        if effects.is_data(tensor.dtype)
    }
    sizes = (
        shapes.bytes(t) if t.op in shapes else (t.shape.num_elements() or 0) * t.dtype.size
        for t in touched.values()
    )
    # An op with an open shape is as large as what it was made from, which a view may hide.
    viewed = (
        shapes.bytes(base)
        for base in map(effects.viewed, touched.values())
        if base.op in shapes and (base.op, base.value_index) not in touched
    )
    return sum(sizes) + sum(viewed) > _NEGLIGIBLE * planned.outcome.plan.peak_bytes


def _check_together(calls: Sequence[PlannedCall], reason: str) -> None:
    """Each call keeps its own plan. Says so if their sum may break a limit in bytes."""
    fullest = max((planned.outcome for planned in calls), key=lambda o: o.plan.peak_bytes)
    extraction, every = fullest.extraction, [planned.options for planned in calls]
    held = resident(extraction.step, extraction.shapes)
    stock_peak, is_compiled = fullest.plan.plain_peak_bytes, extraction.problem.is_serial
    limit = tightest_limit(every, stock_peak, held, extraction.devices, is_compiled)
    total = sum(planned.outcome.plan.peak_bytes for planned in calls)
    if limit and not limit.is_share and total > limit.bytes and not fullest.choice.is_below_floor:
        warnings.warn(
            f"{limit.asked} may be below this step's floor. The step cannot be planned as a whole, "
            f"since {reason}, and its calls' peaks add up to {format_bytes(total)}. Give each call "
            "its part as a memory_budget, or take them in separate tf.functions.",
            stacklevel=2,
        )


def _watch_sizes(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        limit, extraction = outcome.limit, outcome.extraction
        if limit and not limit.is_share and not needs_data_gates(extraction.step.graph):
            room = limit.bytes / max(outcome.plan.peak_bytes, 1)
            warn_when_outgrown(extraction.step.graph, extraction.shapes.assumed, room, limit.asked)
            return
