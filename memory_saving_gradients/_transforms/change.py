"""What an offer changes in a step, beside recomputing."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._analysis.extract import Extraction
from .._planner.menu import Offer
from .chunks.merging import Chunked
from .loops.openings import Opening


@dataclass(frozen=True)
class Change:
    extraction: Extraction
    """The step as it will be."""
    chunked: Chunked | None = None
    openings: Sequence[Opening] = ()
    is_respelled: bool = False
    """Whether it rests on the patterns' swaps even without chunks."""

    def offer(self, seconds: float) -> "Offer[Change]":
        return Offer(self.extraction.problem, seconds, self)
