"""Plans one step, rewrites it and describes it."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf

import memory_saving_gradients as settings

from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction, extract, spared_bytes
from .._analysis.folding import folded
from .._analysis.openings import Opening
from .._analysis.resident import resident
from .._analysis.shapes import Shapes, ops_of
from .._analysis.step import Step
from .._analysis.whole_step import read_again
from .._options import Options
from .._planner import ordering
from .._planner.simulator import simulate
from .._report.plan import Plan, remember
from .._tensorflow import functions, graphs
from .._transforms.chunks.rewrite import chunk
from .._transforms.edits import Edits
from .._transforms.fallback import surviving
from .._transforms.rewrite import rewrite
from .choice import BelowFloorError, Choice, choose, note_poor_marks
from .chunking import Chunking, may_chunk
from .describe import describe, notes_on_kernels
from .limits import Limit, tightest_limit
from .openings import Openings, Trial, with_openings

logger = logging.getLogger("memory_saving_gradients")


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    extraction: Extraction
    choice: Choice
    limit: Limit | None
    edits: Edits
    open_loops: Callable[[], None]
    """Cannot be undone, and so waits until the plan is final."""
    has_chunks: bool
    """Whether chunks are worth it. They are made only once the function is finished."""
    overflows: Sequence[tf.Tensor]
    """One is set at run time if the sizes fed make a loop over chunks run whole."""

    def announce(self) -> None:
        """Tells the user what this plan could not do. A plan that is replaced says nothing."""
        choice = self.choice
        if choice.error:
            raise BelowFloorError(choice.error)
        if choice.warning and not (self.limit and self.limit.is_checked):
            warnings.warn(choice.warning, stacklevel=2)
        for note in choice.complaints:
            logger.warning("%s See print(memory_saving_gradients.last_plan()).", note)


def plan_or_simplify(
    step: Step, shapes: Shapes, selection: Selection, options: Options, every: Sequence[Options]
) -> Outcome:
    """`every` holds the options of all the step's calls, of which the tightest budget binds."""
    with surviving(step.graph):
        return _plan_and_rewrite(step, shapes, selection, options, every)
    # The user has been told that the limit may not hold, and is not to blame for it.
    lenient = [replace(limits, is_training=True) for limits in every]
    outcome = _plan_and_rewrite(step, shapes, selection, options, lenient, is_simple=True)
    outcome.choice.warning = None
    return outcome


def _plan_and_rewrite(
    step: Step,
    shapes: Shapes,
    selection: Selection,
    options: Options,
    every: Sequence[Options],
    is_simple: bool = False,
) -> Outcome:
    """A simple plan only recomputes: it makes no chunks, and opens no loop."""
    least = settings.MIN_CHECKPOINT_NODE_SIZE
    extraction = extract(step, shapes, selection, options, least)
    plain, held = _unplanned(extraction), resident(step, shapes)
    stock_peak, is_compiled = plain.peak + spared_bytes(extraction), extraction.problem.is_serial
    limit = tightest_limit(every, stock_peak, held, extraction.devices, is_compiled)
    planner = _Planner(selection, options, limit, plain.peak)
    planned = (planner.plan if is_simple else planner.with_loops)(extraction, plain)

    proposal, stops = None, []
    is_finished = functions.is_finished(step.graph)
    # A Session may fetch or feed any tensor, and a nested call's tensors are not in this graph.
    is_ours = (is_finished or functions.will_finish(step.graph)) and not step.shadows.calls
    with Edits() as edits:
        if is_ours and not is_simple and may_chunk(options, selection, limit is not None):
            chunking = Chunking(
                planned.extraction, selection, options, lambda e: planner.plan(e).trial
            )
            proposal, stops = chunking.choose(planned.trial, limit, edits), chunking.stops
        # Until the function is finished, anything may still come to read a large tensor.
        chunked = proposal if is_finished else None
        if chunked:
            overflows = chunk(chunked.regions, chunked.sized, chunked.rules, edits)
            again = read_again(step, edits.replaced)
            sizes = shapes.of_other(ops_of(again), shapes.assumed)
            better = planner.with_loops(extract(again, sizes, selection, options, least))
            if (
                better.trial.fits > planned.trial.fits
                or (limit and better.trial.fits)
                or better.trial.peak < planned.trial.peak
            ):
                planned = better
            else:
                chunked = None
        if not chunked:
            edits.undo()
            overflows = []
        choice = planned.choice
        if choice.error and choice.is_hopeless and not (proposal and not is_finished):
            raise BelowFloorError(choice.error)
        if options.checkpoints == "auto" and selection.tensors and limit is None:
            unmarked = extract(step, shapes, Selection("memory"), options, least)
            note_poor_marks(choice, unmarked, selection)
        if choice.schedule is not planned.unplanned:
            rewrite(planned.extraction, choice.schedule, edits)
        choice.notes += notes_on_kernels(step, options)
        plain = _on_devices(plain, extraction.devices, planned.extraction.devices)
        plan = describe(planned.extraction, selection, plain, choice, held, chunked, stops)
    return Outcome(
        plan,
        planned.extraction,
        choice,
        limit,
        edits,
        planned.open_loops,
        bool(proposal),
        overflows,
    )


@dataclass(frozen=True)
class _Planned:
    extraction: Extraction
    unplanned: ordering.Schedule
    choice: Choice
    open_loops: Callable[[], None] = lambda: None

    @property
    def trial(self) -> Trial:
        schedule = self.choice.schedule
        seconds = schedule.trace.price + sum(o.seconds for o in self.extraction.openings)
        return Trial(
            schedule.peak, seconds, not (self.choice.is_below_floor or self.choice.is_tight)
        )


@dataclass(frozen=True)
class _Planner:
    selection: Selection
    options: Options
    limit: Limit | None
    plain_peak: int

    def plan(self, extraction: Extraction, unplanned: ordering.Schedule | None = None) -> _Planned:
        unplanned = unplanned or _unplanned(extraction)
        choice = choose(
            extraction, self.selection, self.options, unplanned, self.limit, self.plain_peak
        )
        return _Planned(extraction, unplanned, choice)

    def with_loops(
        self, extraction: Extraction, unplanned: ordering.Schedule | None = None
    ) -> _Planned:
        """Also chooses which loops and conditionals to open."""
        openings = Openings(extraction.step, extraction.shapes, self.options, _plan_body)
        tried: dict[tuple[int, ...], _Planned] = {}

        def plan(opened: Sequence[Opening]) -> _Planned:
            if (name := tuple(map(id, opened))) not in tried:
                tried[name] = self.plan(
                    with_openings(extraction, opened), None if opened else unplanned
                )
            return tried[name]

        opened = openings.choose(
            self.selection, self.plain_peak, self.limit, lambda o: plan(o).trial
        )
        return replace(plan(opened), open_loops=partial(openings.carry_out, opened))


def _unplanned(extraction: Extraction) -> ordering.Schedule:
    return ordering.unordered(simulate(folded(extraction), 0 * extraction.problem.most))


def _on_devices(
    schedule: ordering.Schedule, own: Sequence[str], devices: Sequence[str]
) -> ordering.Schedule:
    """A step with chunks may meet its devices in another order, or use fewer."""
    rows = dict(zip(own, schedule.memory, strict=True))
    idle = np.zeros_like(schedule.memory[0])
    return replace(schedule, memory=np.stack([rows.get(name, idle) for name in devices]))


def _plan_body(step: Step, shapes: Shapes, options: Options) -> int:
    outcome = _plan_and_rewrite(
        step, shapes, Selection(str(options.checkpoints)), options, [options]
    )
    outcome.open_loops()
    return outcome.plan.peak_bytes


def plans_of(graph: tf.Graph) -> list[Plan]:
    """The plans that the graph runs by."""
    return graphs.attached(graph, "plans", list)


def publish(plan: Plan) -> None:
    remember(plan)
    # Warnings are the one level that shows without any set-up, which is what the flag promises.
    logger.log(logging.WARNING if settings.DEBUG_LOGGING else logging.INFO, "%s", plan)
