"""What tiles take beyond their own rows, at the planned sizes."""

import math
from collections import defaultdict

from ..._ops.common.spans import Span, are_same
from ..._ops.common.windows import Placed
from .axes import Place, Rules, Split, tensor_at
from .cover import planned_cover
from .grouping import Loop

# A halo depends on how a tile's ends fall among the strides. Tiles of these rows meet every case.
_TRIED_ROWS = (1, 2.3, 5.7)
_MOST_TILES = 512


class Halos:
    def __init__(self, loop: Loop, rules: Rules) -> None:
        self._shapes, self._target = rules.sizes.planned, rules.target
        self._shares = defaultdict[tuple[Split, int], float](float)
        self._places = {split: split.places() for split in loop.splits}
        self.rows = 0
        """The most that a tile overlaps its neighbours, both sides together."""
        for rows in _TRIED_ROWS:
            tiles = math.ceil(min(loop.length, _MOST_TILES) / rows)
            self._cover = planned_cover(loop, rules, tiles)
            for split, frames in self._cover.frames.items():
                for at, span in frames.items():
                    share = span.size / self._places[split][at][1].length[0] - 1 / tiles
                    self._shares[split, at] = max(self._shares[split, at], share)
                    self.rows = max(self.rows, round(share * loop.length) * bool(split.window))
        self._made: dict[Place, Span] = {
            self._places[split][at]: span
            for split, frames in self._cover.frames.items()
            for at, span in frames.items()
            if at >= len(split.inputs)
        }

    def share(self, split: Split, at: int) -> float:
        """The halo's share of the rows at one of an op's places."""
        return self._shares[split, at]

    def copies(self, split: Split) -> list[tuple[int, int]]:
        """The places that are cropped, masked or spread for the op, with their whole bytes."""
        frames, places, found = self._cover.frames[split], self._places[split], []
        for at, span in frames.items():
            tensor, axis = tensor_at(places[at]), places[at][1]
            made, is_gpu = self._made.get(places[at]), self._target.on(tensor.op).is_gpu
            runs = math.prod(self._shapes.of(tensor)[: axis.dim + 1]) // axis.length[0]
            is_view = runs == 1 and not is_gpu
            count = int(made is not None and not are_same(made, span) and not is_view)
            # A mask takes a result, and on a CPU zeros too.
            is_masked = split in self._cover.owned and at == max(frames)
            count += is_masked * (1 if is_gpu else 2)
            count += isinstance(split.window, Placed) and at == split.window.whole >= len(
                split.inputs
            )
            # XLA fuses these into an op, unless that is a library's kernel.
            is_fused = self._target.is_compiled and not split.window
            found += (
                [(at, self._shapes.bytes(tensor))]
                * (min(count, 1) if self._target.is_compiled else count)
                * (not is_fused)
            )
        return found
