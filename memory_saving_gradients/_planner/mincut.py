"""What to keep and what to recompute at a given price of memory, as a minimum cut."""

from collections.abc import Set

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from .problem import Drops, Problem, Recompute

# SciPy's capacities are 32-bit. The largest tensor gets _UNIT, which leaves room above it.
_UNIT = 2**20
_INFINITE = 2**30
_SOURCE, _SINK = 0, 1


class MinCut:
    """Minimises the time spent recomputing plus a price for each byte kept.

    A tensor's node is on the source's side if the backward pass needs it, and an op's node if it
    is recomputed. Cutting the edge between the two keeps the tensor.
    """

    def __init__(self, problem: Problem, free: Set[int]) -> None:
        """`free` holds tensors that are kept whatever the cut."""
        self._problem = problem
        self._free = free | problem.pinned | problem.results
        ops = problem.ops[: problem.forward]
        node = 2 + len(ops)
        self._nodes = node + len(problem.sizes)
        tensors = [t for op in ops for t in op.outputs if t not in self._free]
        owners = [problem.producer[t] for t in tensors]
        edges = [(node + t, 2 + op) for t, op in zip(tensors, owners, strict=True)]
        edges += [(2 + op, _SINK) for op in range(len(ops))]
        edges += [(2 + i, node + t) for i, op in enumerate(ops) for t in dict.fromkeys(op.inputs)]
        edges += [(_SOURCE, node + t) for t in sorted(problem.saved)]
        self._edges = np.array(edges, np.int32).reshape(-1, 2)
        self._sizes = problem.columns.sizes[tensors]
        self._forced = np.array([ops[op].recompute is Recompute.MUST for op in owners], bool)

    def solve(self, price: float) -> Drops:
        """The best drops when keeping a byte is as bad as `price` seconds of recomputing."""
        problem, tensors = self._problem, len(self._sizes)
        scale = _UNIT / self._sizes.max(initial=1)
        rerun = np.minimum(problem.prices[: problem.forward] * scale / price, _INFINITE / 4)
        capacity = np.full(len(self._edges), _INFINITE, np.int32)
        capacity[:tensors] = np.where(self._forced, _INFINITE, np.ceil(self._sizes * scale))
        capacity[tensors : tensors + problem.forward] = np.where(
            problem.most, np.ceil(rerun), _INFINITE
        )
        network = csr_matrix((capacity, tuple(self._edges.T)), (self._nodes, self._nodes))
        residual = network - maximum_flow(network, _SOURCE, _SINK).flow
        reached = np.zeros(self._nodes, np.int8)
        reached[breadth_first_order(residual > 0, _SOURCE, return_predecessors=False)] = 1
        return (reached[2 : 2 + problem.forward] & problem.most) | problem.least

    def leanest(self) -> Drops:
        """The drops that keep the fewest bytes, whatever the time."""
        problem = self._problem
        return self.solve(max(problem.prices.max(initial=0), 1e-9) * _UNIT / 16 / self._largest)

    @property
    def _largest(self) -> int:
        return int(self._sizes.max(initial=1))

    def ladder(self, rungs: int) -> list[Drops]:
        """Solutions for prices that rise from recomputing nothing to keeping the least."""
        problem = self._problem
        ratios = [
            problem.prices[op] / size
            for op, outputs in enumerate(problem.droppable)
            if problem.prices[op] > 0 and (size := sum(problem.sizes[t] for t in outputs))
        ]
        prices = np.geomspace(min(ratios) / 2, max(ratios) * 2, rungs).tolist() if ratios else []
        return [*(self.solve(price) for price in prices), self.leanest()]
