"""Offers to run a convolutional network in tiles, at more resolutions and in longer runs."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._planner.menu import Item, Lead
from ..._report import progress
from ..edits import Edits
from ..patterns.stage import FOR_TILES, respelled
from .axes import Rules
from .candidates import levels
from .cuts import Cuts
from .grouping import group_into_loops
from .survey import Priced, Survey

# The convolutions in a run that is computed again for its gradient. A run of 1 is not.
_SPANS = (2, 4, 8, 16)
# A longer run is tried only if the last one left at most this share of the floor before it.
_BETTER = 0.9
# Patterns also swap ops this many times smaller than any candidate, which a run of tiles may pass.
_SMALLER = 16


class _Layout(NamedTuple):
    level: int
    """Which set of tensors is tiled. Most are the highest resolution, and so many more."""
    cuts: frozenset[Key]


class TileOffers:
    def __init__(self, survey: Survey, least_bytes: int, allowed: float) -> None:
        self._given, self._least, self._allowed = survey, least_bytes, allowed
        self._found: dict[_Layout, Priced] = {}
        self._alike: dict[Hashable, Priced] = {}

    def by_rule(self) -> Iterator[Priced]:
        """The two that add least work."""
        for span in (1, _SPANS[0]) if self._levels else ():
            yield self._find(self._layout(0, span, keeps_skips=span > 1))

    def leads(self, seconds: float) -> Iterator[Item]:
        """Yields leads to tiles, ranked at `seconds` or more. A limit met sooner follows none."""
        seen = set[_Layout]()
        for (level, large), keeps_skips in product(enumerate(self._levels), (False, True)):
            left = self._cuts.largest(set(map(key, self._survey.tensors)) - set(map(key, large)))
            # One run through the whole network recomputes nothing, and so may beat shorter ones.
            whole = [span for span in _SPANS if span >= self._cuts.depth][:1]
            for spans in ([] if keeps_skips else [1], whole, _SPANS):
                layouts = dict.fromkeys(self._layout(level, span, keeps_skips) for span in spans)
                if chain := [layout for layout in layouts if layout not in seen]:
                    seen.update(chain)
                    # A whole tensor lives beside its gradient.
                    peak = 2 * max(left, min(self._cuts.largest(own.cuts) for own in chain))
                    yield Lead(seconds, peak, partial(self._longer, chain, seconds, peak, math.inf))

    def _longer(
        self, chain: Sequence[_Layout], seconds: float, peak: int, before: float
    ) -> Iterator[Item]:
        """Longer runs keep fewer tensors whole, and have wider halos."""
        priced = self._find(chain[0])
        rest = [layout for layout in chain if self._found.get(layout) is not priced]
        seconds = max(seconds, priced.seconds)

        def follow() -> Iterator[Item]:
            offers = [
                o if o.rank >= seconds else replace(o, least_rank=seconds) for o in priced.offers()
            ]
            yield from offers
            if rest and (floor := offers[-1].floor) <= _BETTER * before:
                yield Lead(seconds, peak, partial(self._longer, rest, seconds, peak, floor))

        if seconds < math.inf:
            yield Lead(seconds, peak, follow)

    def _layout(self, level: int, span: int, keeps_skips: bool) -> _Layout:
        large = set(map(key, self._levels[level]))
        with self._survey.swapped():
            cuts = self._cuts.every(span, large, keeps_skips)
            if level > 1 and len(large) > len(self._levels[0]):
                # So far down, a whole tensor is cheap and a halo is dear, so runs are the shortest.
                cuts |= self._cuts.every(1, large, False).difference(map(key, self._levels[0]))
            return _Layout(level, self._cuts.that_matter(cuts, large))

    def _find(self, layout: _Layout) -> Priced:
        if layout not in self._found:
            progress.say(f"finding tiles, try {len(self._found) + 1}")
            survey, large = self._survey, self._levels[layout.level]
            with survey.swapped():
                found = group_into_loops(
                    survey.ops, survey.needed, large, self._rules, {}, None, layout.cuts
                )
                form = found and tuple(tuple(loop.splits) for loop in found.loops)
                if form not in self._alike:
                    self._alike[form] = survey.priced(found, self._allowed)
            self._found[layout] = self._alike[form]
        return self._found[layout]

    @cached_property
    def _survey(self) -> Survey:
        """The step as it is while the patterns' swaps hold. The graph is left as it was."""
        given, edits = self._given, Edits()
        try:
            reading = respelled(given.reading, FOR_TILES, self._least // _SMALLER, edits)
        finally:
            edits.undo()
        swaps = edits.replaced
        return replace(given, reading=reading, refusals={}, swaps=swaps) if swaps else given

    @cached_property
    def _levels(self) -> list[list[tf.Tensor]]:
        if not levels(self._given.tensors, self._given.rules.sizes.planned, self._least):
            return []
        with self._survey.swapped():
            find = partial(
                levels, self._survey.tensors, self._survey.rules.sizes.planned, self._least
            )
            nested, padded = find(), find(share=1)[:1]
        # Where padding makes a few tensors the largest, tiling those alone may be enough.
        return nested + [large for large in padded if len(large) < len(nested[0])]

    @cached_property
    def _rules(self) -> Rules:
        return self._survey.rules.with_windows()

    @cached_property
    def _cuts(self) -> Cuts:
        with self._survey.swapped():
            return Cuts(self._survey.reading.step, set(map(key, self._survey.tensors)), self._rules)
