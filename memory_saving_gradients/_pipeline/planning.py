"""The driver: reads each step once, picks its plan, and only then edits the graph."""

import logging
import warnings
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from .. import _settings
from .._analysis.checkpoints import Selection
from .._analysis.extract import Reading
from .._analysis.guesses import Guesses
from .._analysis.resident import resident
from .._analysis.shapes import Shapes
from .._analysis.step import Step
from .._options import Options
from .._report import progress
from .._report.plan import Plan, remember
from .._tensorflow import functions, graphs
from .._transforms import fills, phases
from .._transforms.chunks.build import Built, check_order
from .._transforms.edits import Edits
from .._transforms.fallback import surviving
from .._transforms.loops.offers import Openings
from .._transforms.loops.pace import pace_loops
from .._transforms.recompute.build import rewrite
from .advice import Advice, BelowFloorError, advise
from .choice import Choice, Chooser
from .describe import describe
from .limits import Limit, tightest_limit

logger = logging.getLogger("memory_saving_gradients")

# With no limit, a loop's iterations may overlap by this share of the peak.
_OVERLAP = 0.15


@dataclass(frozen=True)
class Task:
    step: Step
    shapes: Shapes
    selection: Selection
    options: Options
    every: Sequence[Options]
    """The options of all the step's calls, of which the tightest limit binds."""


@dataclass(frozen=True)
class Outcome:
    task: Task
    plan: Plan
    choice: Choice
    advice: Advice
    limit: Limit | None
    open_loops: Callable[[], None]
    """Cannot be undone, and so waits until the plan is final."""
    guesses: Guesses
    overflows: Sequence[tf.Tensor] = ()
    """One is set at run time if the sizes fed make a loop over chunks run whole."""


def decide(
    task: Task,
    edits: Edits,
    may_chunk: bool,
    is_simple: bool = False,
    taken: Container[tf.Operation] = (),
) -> Outcome:
    """A simple plan only recomputes. `edits` gets the rare one that chunks need beforehand."""
    reading = Reading(task.step, task.shapes, task.selection, task.options)
    openings = Openings(reading, _plan_body, is_off=is_simple)
    chooser = Chooser(reading, openings, may_chunk and not is_simple, taken)
    held, plain = resident(task.step, task.shapes, _sized(task)), reading.plain
    limit = tightest_limit(
        task.every, chooser.stock_peak, held, plain.devices, task.step.target.is_compiled
    )
    edits.include(chooser.edits)
    choice = chooser.choose(limit)
    advice = advise(reading, chooser, choice, limit)
    if choice.change.chunked:
        chooser.edits.replace_all(choice.change.chunked.swaps)
    elif not choice.change.is_respelled:
        chooser.edits.undo()
    plan = describe(reading, chooser, choice, advice, held)

    def open_loops() -> None:
        peak, opened = choice.schedule.peak, choice.change.openings
        if opened or (limit and not task.options.is_plain and not task.step.target.is_session):
            spare = (limit.bytes - peak) / 2 if limit else _OVERLAP * peak
            pace_loops([*task.step.forward, *task.step.backward], task.shapes, spare)
        openings.carry_out(opened)

    return Outcome(task, plan, choice, advice, limit, open_loops, reading.guesses)


def _sized(task: Task) -> Options:
    return next((o for o in task.every if o.device_memory is not None), task.options)


def carry_out(tasks: Sequence[Task], edits: Edits, in_turn: bool = False) -> list[Outcome]:
    """Plans and rewrites the steps of one graph. `in_turn` makes each wait for the one before."""
    with surviving(tasks[0].step.graph), Edits() as own:
        edits.include(own)
        return _carry_out(tasks, own, in_turn, is_simple=False)
    # The user has been told that the limit may not hold, and is not to blame for it.
    tasks = [replace(t, every=[replace(o, is_training=True) for o in t.every]) for t in tasks]
    with Edits() as own:
        edits.include(own)
        outcomes = _carry_out(tasks, own, in_turn, is_simple=True)
    return [replace(outcome, advice=replace(outcome.advice, warnings=[])) for outcome in outcomes]


def _carry_out(
    tasks: Sequence[Task], edits: Edits, in_turn: bool, is_simple: bool
) -> list[Outcome]:
    graph, outcomes, taken = tasks[0].step.graph, [], set[tf.Operation]()
    # Until the function is finished, anything may still come to read a large tensor.
    is_finished = functions.is_finished(graph)
    for task in tasks:
        outcomes.append(outcome := decide(task, edits, is_finished, is_simple, taken))
        if outcome.advice.error:
            raise BelowFloorError(outcome.advice.error)
        if chunked := outcome.choice.change.chunked:
            taken.update(member for op in chunked.ops for member in op.members)

    built = Built()
    outcomes = [replace(outcome, overflows=_build(outcome.choice, built)) for outcome in outcomes]
    if built.calls:
        built.stand_in(graph, edits)
    progress.say("rewriting the graph")
    extractions = [o.choice.change.extraction.built(built.calls, built.results) for o in outcomes]
    for at, (outcome, extraction) in enumerate(zip(outcomes, extractions, strict=True)):
        ops = extraction.ops
        if outcome.choice.is_ordered:
            if outcome.choice.change.chunked:
                check_order(extraction.ops)
            ops = rewrite(extraction, outcome.choice.schedule, edits)
        if in_turn and at:
            phases.run_after(extractions[at - 1], extraction, edits)
        if not outcome.task.options.is_plain:
            fills.make_in_every_step(extraction, ops, edits)
    return outcomes


def _build(choice: Choice, built: Built) -> list[tf.Tensor]:
    chunked = choice.change.chunked
    return built.add(chunked, choice.rows) if chunked else []


def _plan_body(step: Step, shapes: Shapes, options: Options) -> int:
    task = Task(step, shapes, Selection(str(options.checkpoints)), options, [options])
    with Edits() as edits:
        (outcome,) = _carry_out([task], edits, in_turn=False, is_simple=False)
    outcome.open_loops()
    return outcome.plan.peak_bytes


def plans_of(graph: tf.Graph) -> list[Plan]:
    """The plans that the graph runs by."""
    return graphs.attached(graph, "plans", list)


def publish(outcomes: Sequence[Outcome]) -> None:
    """The fullest step's plan comes last, and so is the one that `last_plan` gives."""
    said = set[str]()
    for outcome in sorted(outcomes, key=lambda outcome: outcome.plan.peak_bytes):
        options, advice = outcome.task.options, outcome.advice
        is_trial = options.checked and not options.checked.peak
        if options.owner:
            options.owner.on_plan(outcome.plan)
        plans_of(outcome.task.step.graph).append(outcome.plan)
        remember(outcome.plan)
        # Warnings are the one level that shows without any set-up, which is what the flag promises.
        level = logging.WARNING if _settings.values["DEBUG_LOGGING"] else logging.INFO
        logger.log(level, "%s", outcome.plan)
        for text in () if is_trial else (*advice.complaints, *advice.warnings):
            # The rest may name ops, whose names differ from one replica to the next.
            if (gist := text.partition(". ")[0]) in said or gist in options.said:
                continue
            said.add(gist)
            options.said.add(gist)
            if text in advice.warnings:
                warnings.warn(text, stacklevel=2)
            else:
                logger.warning("%s See print(memory_saving_gradients.last_plan()).", text)
