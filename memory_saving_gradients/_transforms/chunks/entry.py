"""The pass that computes large tensors in chunks and tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import tensorflow as tf

from ..._analysis import effects
from ..._analysis.buffers import key
from ..._analysis.extract import Extraction, Reading
from ..._analysis.step import Merged
from ..._ops import traits
from ..._planner.menu import Item
from ..._report.text import shortened
from ..._report.units import format_bytes
from ..._tensorflow import functions, runtime
from ..edits import Edits
from ..protocol import Account, Aim, Building, Choice, Context, Offers, Pass
from ..size_check import is_any_set, warn_when_unchunked
from .build import Built, check_order
from .counting import warn_if_passed
from .grouping import NO_RULE
from .merging import Chunked
from .offers import Chunking, least_bytes

# A tensor that is not chunked is named if this many of it would make up the peak.
_NOTABLE = 10
# A limit that is named leaves a plan its margin, as far as that keeps it below the present peak.
_ROOM = 1.25


class ChunksPass(Pass):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.search: Chunking | None = None
        """Set once the planner has asked for offers."""
        self._is_limited = False

    @property
    def may_chunk(self) -> bool:
        context, plain = self.context, self.context.reading.plain
        is_large = max(plain.problem.sizes, default=0) >= least_bytes(plain)
        is_allowed = context.is_final and not (context.is_simple or _why_off(context.reading))
        return is_large and is_allowed

    def offer(self, aim: Aim, before: Offers) -> Offers:
        self._is_limited = aim in (Aim.SHARE, Aim.BYTES)
        if not self.may_chunk:
            return before
        taken = {
            op for other in self.context.earlier for loop in _rows(other) for op in loop.members
        }
        search = Chunking(self.context, before, taken)

        def items() -> list[Item]:
            self.search = search
            return [*before.items(), search.lead()]

        return replace(before, items=items, rule=lambda: search.by_rule)

    @staticmethod
    def build(steps: Sequence[Building], edits: Edits) -> None:
        built, graph = Built(), steps[0].extraction.step.graph
        for step in steps:
            if chunked := step.choice.change.part(Chunked):
                overflows = built.add(chunked, _rows(step.choice))
                if overflows and step.limit is not None:
                    step.finishers.append(partial(_watch, step, overflows))
                step.finishers.append(partial(warn_if_passed, step, built.islands))
        if built.calls:
            built.stand_in(graph, edits)
        for step in steps if built.calls else ():
            step.extraction = step.extraction.built(built.calls, built.results)
            if step.choice.is_ordered and step.choice.change.part(Chunked) is not None:
                check_order(step.extraction.ops)

    def describe(self, choice: Choice) -> Account:
        rows, size, lines = _rows(choice), choice.change.extraction.shapes.bytes, []
        for op, count in rows.items():
            largest = max((member.outputs[0] for member in op.members), key=size)
            overlap = f" in tiles that overlap by {op.chunks.overlap}" if op.chunks.overlap else ""
            line = f"{count} of {op.chunks.length} rows{overlap}  {shortened(largest.op.name)}"
            lines.append((size(largest), line))
        is_needless = self._is_limited and choice.has_room and not self.search
        note = (
            "" if is_needless else self._why_whole(choice.change.extraction, choice.schedule.peak)
        )
        return Account(
            notes=[note] if note else [],
            obstacle=note if NO_RULE in note else "",
            chunked=list({member.name: None for op in rows for member in op.members}),
            loops=[f"{format_bytes(n):>10}  {line}" for n, line in sorted(lines, reverse=True)],
            launches=sum(op.chunks.launches * op.chunks.length // n for op, n in rows.items()),
        )

    def _why_whole(self, extraction: Extraction, peak: int) -> str:
        """A note on the largest tensor that is not chunked, if that is much of the peak."""
        reading, step = self.context.reading, extraction.step
        size, refusals = reading.shapes.bytes, self.search.refusals if self.search else {}
        least = max(peak / _NOTABLE, least_bytes(extraction))
        ops = (op for op in (*step.forward, *step.backward) if op.type not in traits.SOURCES)
        large = [t for op in ops for t in op.outputs if size(t) >= least]
        large = [t for t in large if effects.viewed(t).op.type not in traits.SOURCES]
        exits = {key(t) for op in extraction.ops if isinstance(op, Merged) for t in op.outputs}
        if not (large := [tensor for tensor in large if key(tensor) not in exits]):
            return ""

        def weight(tensor: tf.Tensor) -> tuple[bool, int, bool]:
            # An op with no rule is a first cause. Its neighbours' reasons are only effects.
            return key(tensor) in refusals, size(tensor), NO_RULE in refusals.get(key(tensor), "")

        tensor = max(large, key=weight)
        if off := _why_off(reading):
            why = f"stays whole, as {off}"
        elif (
            self.search and not self._is_limited and (lower := self.search.tiled_peak(tensor, peak))
        ):
            option = (
                f'memory_budget="{math.ceil(min(_ROOM * lower, (lower + peak) / 2) / 2**20)}MiB"'
            )
            why = f"goes in tiles under a limit such as {option}, which takes more time"
        elif self.search:
            why = refusals.get(
                key(tensor), "would cost more time in chunks than the saving is worth"
            )
        else:
            return ""
        return f"Not chunked: {tensor.op.name} ({format_bytes(size(tensor))}) {why}."


def _watch(step: Building, overflows: Sequence[tf.Tensor]) -> None:
    """Sees to inputs at which a loop must run whole. A compiled step cannot call Python to warn."""
    if not step.extraction.step.target.may_be_compiled:
        warn_when_unchunked(overflows, step.asked)
    elif step.options.owner:
        step.options.owner.on_loops(partial(is_any_set, overflows, step.extraction.shapes))


def _rows(choice: Choice) -> dict[Merged, int]:
    """The rows in a chunk of each loop. One that only serves a metric is no op of the problem."""
    ops, chunked = choice.change.extraction.ops, choice.change.part(Chunked)
    rows = {op: op.chunks.rows for op in (chunked.ops if chunked else ())}
    return rows | {ops[at]: c.rows for at, c in choice.schedule.trace.problem.chunks.items()}


def _why_off(reading: Reading) -> str | None:
    options, selection, step = reading.options, reading.selection, reading.step
    if options.chunking is False:
        return "chunking=False"
    if options.chunking is None and runtime.is_deterministic():
        return "op determinism is on, and chunks add up in another order. Pass chunking=True"
    if selection.strategy == "speed":
        return 'checkpoints="speed" recomputes no product'
    if not (options.has_limit or selection.is_automatic):
        return "checkpoints are given, with no limit"
    if step.shadows.calls:
        return "the step calls another tf.function. Call its Python function instead"
    if not (functions.is_finished(step.graph) or functions.will_finish(step.graph)):
        return "a Session may fetch or feed any tensor"
    return None
