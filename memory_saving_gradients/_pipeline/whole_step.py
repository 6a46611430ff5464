"""Holds gradient calls until their function has all its ops, and then plans it as a whole."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import tensorflow as tf

from .._analysis import whole_step
from .._analysis.checkpoints import Selection
from .._analysis.extract import Reading
from .._analysis.resident import resident
from .._analysis.shapes import Shape, infer_shapes
from .._analysis.step import GradientCall, Step, ancestry, find_step
from .._options import Options
from .._planner import search
from .._report import progress
from .._report.plan import Plan, promise
from .._report.units import format_bytes
from .._target import Target
from .._tensorflow import control_flow, differentiation, functions, graphs
from .._transforms import phases
from .._transforms.additions import keep_in_pairs
from .._transforms.edits import Edits, watch_derivatives
from .._transforms.fallback import surviving
from .._transforms.size_check import warn_when_guessed_low, warn_when_outgrown
from .advice import BelowFloorError
from .compiler import seal
from .corrections import corrections_of
from .limits import tightest_limit
from .planning import Outcome, Task, carry_out, decide, plans_of, publish
from .recount import Recount, may_recount, warn_if_unchecked


@dataclass(eq=False)
class Call:
    """A gradient call, on its way to a plan."""

    call: GradientCall
    selection: Selection
    hints: dict[str, Shape]
    options: Options
    is_compiled: bool
    is_replicated: bool = field(
        default_factory=lambda: tf.distribute.get_strategy().num_replicas_in_sync > 1
    )
    may_refuse: bool = False
    """Whether it misses its budget by itself. Only then is the whole step refused for that."""
    outcome: Outcome | None = None
    """If it was rewritten before its function was finished."""
    edits: Edits = field(default_factory=Edits)

    @cached_property
    def step(self) -> Step:
        return find_step(self.call)

    @cached_property
    def task(self) -> Task:
        shapes = infer_shapes(self.step, self.hints, self.options.room)
        return Task(self.step, shapes, self.selection, self.options, [self.options])

    @cached_property
    def preview(self) -> Outcome:
        """The call's plan by itself, with no chunks. Nothing is built."""
        with control_flow.compiling(self.call.graph, self.is_compiled):
            return decide(self.task, Edits(), is_final=False)

    def plan(self) -> Plan | None:
        with surviving(self.call.graph):
            return (self.outcome or self.preview).plan
        return None

    def check(self) -> None:
        """Raises at the call for a policy that cannot be followed, or a hopeless budget."""
        budget, options = self.options.budget, self.options
        is_strict = budget and not (budget.is_share or options.is_training or self.is_compiled)
        if not (is_strict or options.policy):
            return
        problem = Reading(self.step, self.task.shapes, self.selection, options).plain.problem
        if not (is_strict and budget) or search.rough_floor(problem) <= budget.amount:
            return
        self.may_refuse = bool(self.preview.advice.error)
        # What large tensors save in chunks shows only once the function has all its ops.
        is_small = max(problem.sizes, default=0) < self.step.target.rates.least_chunk
        if is_small and self.preview.advice.is_hopeless:
            edits = Edits()
            outcome = decide(self.task, edits, is_final=True)
            edits.undo()
            if outcome.advice.error:
                raise BelowFloorError(outcome.advice.error)

    def rewrite_now(self) -> None:
        (self.outcome,) = carry_out([self.task], self.edits)


def take(call: Call) -> None:
    graph = call.call.graph
    if not functions.will_finish(graph):
        # A v1 graph is never finished, so there the call's own plan is final.
        call.rewrite_now()
        assert call.outcome
        with call.edits:
            publish([call.outcome])
            warn_if_unchecked(call.outcome)
            call.outcome.finish()
        return
    # A nested call's shadows last only as long as this gradient call.
    if call.call.shadows.calls:
        call.rewrite_now()
    else:
        call.check()
    calls: list[Call] = graphs.attached(graph, "calls", list)
    if not calls:
        functions.when_traced(graph, partial(_finish, calls, functions.new_variables(graph)))
        differentiation.before_gradients(graph).append(partial(rewrite_inner_calls, graph))
        watch_derivatives()
    calls.append(call)
    if calls[1:] or _is_apart(calls):
        # They may be planned one by one. The finished function's edges would join their steps.
        _ = [other.step for other in calls]
    promise(call.plan)


def has_calls(graph: tf.Graph) -> bool:
    """Whether gradient calls in it await their plan, or have it."""
    return bool(graphs.attached(graph, "calls", list) or plans_of(graph))


def rewrite_inner_calls(graph: tf.Graph, targets: Sequence[tf.Tensor]) -> None:
    """Rewrites the calls that are about to be differentiated again, which saves in their copies."""
    waiting = [call for call in graphs.attached(graph, "calls", list[Call]) if not call.outcome]
    needed = ancestry(targets, controls=False) if waiting else {}
    for call in waiting:
        if any(seed.op in needed for seed in call.call.seeds):
            with surviving(graph), graphs.no_control_dependencies(graph), progress.showing():
                call.rewrite_now()


def _is_apart(calls: Sequence[Call]) -> bool:
    """XLA takes an order of phases only from pieces, and replicas must not wait for each other."""
    graph, first = calls[0].call.graph, calls[0]
    is_one_program = calls[1:] and not corrections_of(graph, first.options)
    is_unordered = Target.of(graph).may_be_compiled and (is_one_program or not first.is_compiled)
    return bool(is_unordered) or any(call.is_replicated for call in calls)


@contextlib.contextmanager
def planning(graph: tf.Graph, is_compiled: bool) -> Iterator[None]:
    """Back in a finished function, with the progress line on."""
    # Each full pass of the collector walks the whole graph, which took an eighth of the time.
    was_on = gc.isenabled()
    gc.disable()
    try:
        with control_flow.compiling(graph, is_compiled), progress.showing():
            yield
    finally:
        if was_on:
            gc.enable()


def _finish(pending: list[Call], made: functions.Made) -> None:
    every, graph = list(pending), pending[0].call.graph
    pending.clear()
    promise(None)
    if whole_step.is_draft(made):
        return
    with planning(graph, every[0].is_compiled):
        live = whole_step.live_ops(graph)
        running = [c for c in every if any(tensor.op in live for tensor in c.call.results)] or every
        outer = whole_step.outermost([call.call for call in running])
        calls = [call for call in running if any(call.call is other for other in outer)]
        outcomes, recount = None, None
        if every[0].is_compiled and may_recount(graph, [call.options for call in calls]):
            with surviving(graph):
                recount = Recount(graph)
        with surviving(graph):
            outcomes = _together(calls)
        with surviving(graph):
            outcomes = outcomes or _one_by_one(calls)
        conclude(outcomes or [], [c.outcome for c in every if c.outcome and c not in calls])
        if not all(call.options.owner and call.options.owner.is_following for call in calls):
            _watch_sizes(outcomes or [])
        fullest = max(outcomes or [], key=lambda outcome: outcome.plan.peak_bytes, default=None)
        if fullest and not (recount and recount.check(fullest)):
            warn_if_unchecked(fullest)
        if fullest and not fullest.task.options.is_plain:
            with surviving(graph):
                keep_in_pairs(graph, fullest.task.step.target)


def conclude(outcomes: Sequence[Outcome], inner: Sequence[Outcome] = ()) -> None:
    """Ends a function's planning. `inner` are the calls that it differentiates again."""
    for outcome in (*outcomes, *inner):
        outcome.finish()
    publish(seal(outcomes) if outcomes else [])


def _together(calls: list[Call]) -> list[Outcome] | None:
    if _is_apart(calls) or any(call.call.shadows.calls for call in calls):
        return None
    by_call = {id(call.call): call for call in calls}
    grouped = whole_step.groups([call.call for call in calls])
    members = [[by_call[id(call)] for call in group] for group in grouped or ()]
    rules = [{(c.selection.strategy, id(c.options.policy)) for c in group} for group in members]
    if grouped is None or any(len(rule) > 1 for rule in rules):
        return None
    for call in reversed(calls):
        call.edits.undo()
        call.outcome = None
    graph, every = calls[0].call.graph, [_lenient(call) for call in calls]
    hints = {name: shape for call in calls for name, shape in call.hints.items()}
    with Edits() as edits:
        progress.say("reading the graph")
        phases.bypass_joins(graph, [seed.op for c in calls for seed in c.call.seeds], edits)
        is_kept = calls[0].is_compiled or any(options.is_plain for options in every)
        spared = [
            0 if is_kept else phases.put_off_decay(GradientCall.joined(g), edits) for g in grouped
        ]
        tasks = []
        for phase, group, size in zip(whole_step.phases(grouped), members, spared, strict=True):
            joined = GradientCall.joined(phase.calls)
            step = find_step(joined, replace(phase.surroundings, spared=size))
            shapes = infer_shapes(step, hints, min(options.room for options in every))
            options = next((c.options for c in group if c.options.has_limit), group[0].options)
            selection = group[0].selection.of(joined.checkpoints)
            tasks.append(Task(step, shapes, selection, options, every))
        return carry_out(tasks, edits, in_turn=True)


def _lenient(call: Call) -> Options:
    return replace(call.options, is_training=not call.may_refuse)


def _one_by_one(calls: list[Call]) -> list[Outcome]:
    tasks = [replace(c.task, every=[_lenient(c)]) for c in calls if not c.outcome]
    outcomes = [call.outcome for call in calls if call.outcome]
    outcomes += carry_out(tasks, Edits()) if tasks else []
    if any(call.call.shadows.calls for call in calls):
        _check_sum(outcomes, "it calls another tf.function")
    elif not _is_apart(calls):
        _check_sum(outcomes, "its calls share a forward pass across an update, or differ in rules")
    return outcomes


def _check_sum(outcomes: Sequence[Outcome], reason: str) -> None:
    """Warns if calls that were planned apart may together break a limit in bytes."""
    fullest = max(outcomes, key=lambda outcome: outcome.plan.peak_bytes)
    extraction, every = fullest.choice.change.extraction, [o.task.options for o in outcomes]
    held = resident(fullest.task.step, fullest.task.shapes, fullest.task.options)
    stock_peak, is_compiled = fullest.plan.plain_peak_bytes, extraction.step.target.is_compiled
    limit = tightest_limit(every, stock_peak, held, extraction.devices, is_compiled)
    total = sum(outcome.plan.peak_bytes for outcome in outcomes)
    if limit and not limit.is_share and total > limit.bytes and not fullest.advice.is_below_floor:
        fullest.advice.warnings.append(
            f"{limit.asked} may be below this step's floor. The step cannot be planned as a whole, "
            f"since {reason}, and its calls' peaks add up to {format_bytes(total)}. Give each call "
            "its part as a memory_budget, or take them in separate tf.functions."
        )


def _watch_sizes(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        limit, step = outcome.limit, outcome.task.step
        if limit and not limit.is_share and not step.target.may_be_compiled:
            room = limit.bytes / max(outcome.plan.peak_bytes, 1)
            warn_when_guessed_low(outcome.guesses, outcome.task.shapes, room, limit.asked)
            if outcome is outcomes[0]:
                warn_when_outgrown(step.graph, outcome.task.shapes, room, limit.asked)
