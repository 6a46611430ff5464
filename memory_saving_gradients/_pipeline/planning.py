"""Plans one step, rewrites it and describes it."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

import memory_saving_gradients as settings

from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction, extract, spared_bytes
from .._analysis.folding import folded
from .._analysis.openings import Opening
from .._analysis.resident import resident
from .._analysis.shapes import Shapes
from .._analysis.step import Step
from .._options import Options
from .._planner import ordering
from .._planner.simulator import simulate
from .._report.plan import Plan, remember
from .._tensorflow import graphs
from .._transforms.edits import Edits
from .._transforms.rewrite import rewrite
from .choice import BelowFloorError, Choice, choose, note_poor_marks
from .describe import describe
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

    def announce(self) -> None:
        """Tells the user what this plan could not do. A plan that is replaced says nothing."""
        choice = self.choice
        if choice.error:
            raise BelowFloorError(choice.error)
        if choice.warning:
            warnings.warn(choice.warning, stacklevel=2)
        for note in choice.complaints:
            logger.warning("%s See print(memory_saving_gradients.last_plan()).", note)


def plan_and_rewrite(
    step: Step, shapes: Shapes, selection: Selection, options: Options, every: Sequence[Options]
) -> Outcome:
    """`every` holds the options of all the step's calls, of which the tightest budget binds."""
    least = settings.MIN_CHECKPOINT_NODE_SIZE
    extraction = extract(step, shapes, selection, options, least)
    plain = _unplanned(extraction)
    held = resident(step, shapes)
    limit = tightest_limit(every, plain.peak + spared_bytes(extraction), held, extraction.devices)
    openings = Openings(step, shapes, options, _plan_body)
    stock, choices = extraction, {}

    def attempt(opened: Sequence[Opening]) -> Trial:
        trial = with_openings(stock, opened)
        unplanned = _unplanned(trial) if opened else plain
        choice = choose(trial, selection, options, unplanned, limit, plain.peak)
        choices[tuple(map(id, opened))] = trial, unplanned, choice
        seconds = choice.schedule.trace.price + sum(opening.seconds for opening in opened)
        return Trial(choice.schedule.peak, seconds, not choice.is_below_floor)

    opened = openings.choose(selection, plain.peak, limit, attempt)
    if tuple(map(id, opened)) not in choices:
        attempt(opened)
    extraction, unplanned, choice = choices[tuple(map(id, opened))]
    if choice.error and choice.is_hopeless:
        raise BelowFloorError(choice.error)
    if options.checkpoints == "auto" and selection.tensors and limit is None:
        unmarked = extract(step, shapes, Selection("memory"), options, least)
        note_poor_marks(choice, unmarked, selection)
    with Edits() as edits:
        if choice.schedule is not unplanned:
            rewrite(extraction, choice.schedule, edits)
        plan = describe(extraction, selection, plain, choice, held)
    return Outcome(plan, extraction, choice, limit, edits, partial(openings.carry_out, opened))


def _unplanned(extraction: Extraction) -> ordering.Schedule:
    return ordering.unordered(simulate(folded(extraction), 0 * extraction.problem.most))


def _plan_body(step: Step, shapes: Shapes, options: Options) -> int:
    outcome = plan_and_rewrite(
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
