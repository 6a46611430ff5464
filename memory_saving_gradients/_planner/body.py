"""Puts a body to the simulator: one turn of a loop, or a branch. Each of its ops runs once."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from . import ordering
from .problem import Op, Problem
from .simulator import simulate


class Body:
    """Is told the ops in an order that they can run in. Any hashable value names a tensor."""

    def __init__(self, is_serial: bool, is_queued: bool) -> None:
        """`is_serial` is as a `Problem` has it, and `is_queued` as an `Op` does."""
        self._is_serial, self._is_queued = is_serial, is_queued and not is_serial
        self._ops: list[Op] = []
        self._sizes: list[int] = []
        self._makers: list[int] = []
        self._numbers: dict[Hashable, int] = {}

    def add(
        self,
        reads: Iterable[Hashable],
        makes: Mapping[Any, int],
        scratch: int = 0,
        in_place: bool = False,
        after: Hashable = None,
    ) -> None:
        """Adds an op that `makes` tensors of these bytes.

        What no op has made is free to read. The op also waits for the maker of `after`, if any.
        """
        inputs = tuple({self._numbers[name]: None for name in reads if name in self._numbers})
        outputs = range(len(self._sizes), len(self._sizes) + len(makes))
        follows = self._makers[self._numbers[after]] if after in self._numbers else -1
        self._numbers.update(zip(makes, outputs, strict=True))
        self._sizes += makes.values()
        self._makers += [len(self._ops) for _ in makes]
        self._ops.append(
            Op(inputs, tuple(outputs), scratch=scratch, in_place=in_place, follows=follows)
        )

    def view(self, name: Hashable, of: Hashable) -> None:
        """Gives a tensor's buffer another name."""
        if of in self._numbers:
            self._numbers[name] = self._numbers[of]

    def peak(self, more_lagging: int = 0) -> int:
        """The most bytes in use when TensorFlow is left alone.

        As in a step, one op may lag on a CPU and none on a GPU. `more_lagging` adds to that.
        """
        ops = self._breadth_first() if self._is_queued else tuple(self._ops)
        problem = Problem(ops, len(ops), tuple(self._sizes), is_serial=self._is_serial)
        lagging = more_lagging + (0 if self._is_queued else 1)
        return ordering.unordered(simulate(problem, problem.least), lagging).peak

    def _breadth_first(self) -> tuple[Op, ...]:
        """The ops in a GPU's order. Each joins the one queue as soon as its inputs are there.

        So a broadcast that reads nothing large runs at the start, however late it is needed.
        """
        ops, depths = self._ops, {-1: 0}
        for at, op in enumerate(ops):
            parents = op.follows, *(self._makers[tensor] for tensor in op.inputs)
            depths[at] = 1 + max(depths[parent] for parent in parents)
        places = {at: place for place, at in enumerate(sorted(depths, key=depths.__getitem__), -1)}
        return tuple(replace(ops[at], follows=places[ops[at].follows]) for at in places if at >= 0)
