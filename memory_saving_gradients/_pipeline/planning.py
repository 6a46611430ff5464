"""Plans one step, rewrites it and describes it."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

import memory_saving_gradients as settings

from .._analysis.checkpoints import Selection
from .._analysis.extract import Extraction, extract
from .._analysis.folding import folded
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

logger = logging.getLogger("memory_saving_gradients")


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    extraction: Extraction
    choice: Choice
    limit: Limit | None
    edits: Edits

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
    plain = ordering.unordered(simulate(folded(extraction), 0 * extraction.problem.most))
    held = resident(step, shapes)
    limit = tightest_limit(every, plain.peak, held, extraction.devices)
    choice = choose(extraction, selection, options, plain, limit)
    if options.checkpoints == "auto" and selection.tensors and limit is None:
        unmarked = extract(step, shapes, Selection("memory"), options, least)
        note_poor_marks(choice, unmarked, selection)
    with Edits() as edits:
        if choice.schedule is not plain:
            rewrite(extraction, choice.schedule, edits)
        plan = describe(extraction, selection, plain, choice, held)
    return Outcome(plan, extraction, choice, limit, edits)


def plans_of(graph: tf.Graph) -> list[Plan]:
    """The plans that the graph runs by."""
    return graphs.attached(graph, "plans", list)


def publish(plan: Plan) -> None:
    remember(plan)
    # Warnings are the one level that shows without any set-up, which is what the flag promises.
    logger.log(logging.WARNING if settings.DEBUG_LOGGING else logging.INFO, "%s", plan)
