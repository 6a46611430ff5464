"""The exact optimum for a chain, written without the planner or its simulator.

Op i makes tensor i from tensor i - 1. Its gradient op reads `reads[i]` and the gradient of op
i + 1. Between two kept tensors lies a segment whose memory depends on the rest of the plan only
through the bytes kept before it, so a dynamic programme over those bytes is exact.
"""

from functools import cache


class ChainOptimum:
    def __init__(self, sizes, costs, reads):
        self._sizes, self._costs, self._reads = sizes, costs, reads
        self._segment = cache(self._play)

    def cheapest(self, budget):
        """The least price of a plan that fits, with the tensors that it keeps, or None."""
        count = len(self._sizes)
        best = {-1: {0: (0.0, ())}}
        for last in range(count + 1):
            best[last] = {}
            for first in range(-1, last):
                peak, price = self._segment(first, last)
                for held, (paid, kept) in best[first].items():
                    if held + peak <= budget:
                        total = held + (self._sizes[last] if last < count else 0)
                        plan = paid + price, (*kept, last)
                        best[last][total] = min(plan, best[last].get(total, plan))
        return min(best[count].values(), default=None)

    def _play(self, first, last):
        """The peak and price of dropping all between two kept tensors. `last` may be the end."""
        sizes, reads = self._sizes, self._reads
        ops = range(first + 1, min(last, len(sizes) - 1) + 1)

        def size(tensor):
            return sizes[tensor] if first < tensor < len(sizes) else 0

        if not ops:
            return 0, 0.0
        peak = max(size(op - 1) + size(op) for op in ops)
        price, alive = 0.0, {t for op in ops for t in reads[op] if t == last}
        for op in reversed(ops):
            wanted = {
                t for earlier in range(first + 1, op + 1) for t in reads[earlier] if t > first
            }
            gradient = size(op + 1)
            # The segment's first tensor goes once its last reader, copy or not, has run.
            is_read = first >= 0 and (first in reads[first] or first in reads[first + 1])
            freed = sizes[first] if first >= 0 and not is_read else 0
            missing = [t for t in reads[op] if t > first and t not in alive]
            for tensor in range(first + 1, max(missing, default=first) + 1):
                price += self._costs[tensor]
                held = sum(map(size, alive | {tensor - 1, tensor}))
                peak = max(peak, gradient + held - freed * (tensor > first + 1))
                alive |= {tensor} & wanted
            peak = max(peak, gradient + sum(map(size, alive)) + size(op) - freed * (price > 0))
            alive &= {t for earlier in range(first + 1, op) for t in reads[earlier]}
        return peak, price
