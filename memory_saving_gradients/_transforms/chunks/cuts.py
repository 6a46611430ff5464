"""Where runs of tiles end: the tensors that stay whole, so that halos start again from nothing.

A tensor's *depth* is the most convolutions with a halo on any way to it. Between two depths, the
cut is the fewest bytes that all deeper ops can be computed from. In a residual network that is the
trunk, and in a U-Net the small side of a pooling. The backward pass is cut at the same places.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache

import networkx as nx
import tensorflow as tf

from ..._analysis.buffers import Key, key
from ..._analysis.shapes import Shapes
from ..._analysis.step import Step
from ..._ops import traits
from ..._ops.common.windows import Stencil
from .axes import Rules, operands

# A skip connection passes by a lower resolution, or by more convolutions than a residual block has.
_BLOCK = 3


class Cuts:
    def __init__(self, step: Step, among: Container[Key], rules: Rules) -> None:
        """Only the tensors `among` those can be cut."""

        def has_halo(op: tf.Operation) -> bool:
            windows = rules.windows(op) if op.type in traits.ALL_CONVOLUTIONS else ()
            is_wide = any(isinstance(w, Stencil) and w.extent > (w.stride or 1) for w in windows)
            return is_wide and op.type not in traits.FILTER_GRADIENTS

        self._bytes = rules.sizes.planned.bytes
        forward = [op for op in step.forward if op not in step.early]
        self._forward, self._backward = (
            _Depths(ops, among, has_halo, rules.sizes.planned)
            for ops in (forward, _from_seeds(step))
        )
        self.depth = self._forward.deepest

    @staticmethod
    def that_matter(cuts: frozenset[Key], large: Container[Key]) -> frozenset[Key]:
        """The cuts at or beside a `large` tensor. Choices that agree on these give like loops."""

        def is_near(op: tf.Operation, index: int) -> bool:
            made = (t for reader in op.outputs[index].consumers() for t in reader.outputs)
            return any(key(t) in large for t in (op.outputs[index], *operands(op), *made))

        return frozenset(cut for cut in cuts if is_near(*cut))

    def largest(self, cuts: Iterable[Key]) -> int:
        return max((self._bytes(op.outputs[index]) for op, index in cuts), default=0)

    def every(self, span: int, large: Container[Key], keeps_skips: bool) -> frozenset[Key]:
        """The cuts with the fewest `large` bytes that lie at most `span` convolutions apart."""
        best: list[tuple[int, list[int]]] = [(0, [])]
        for depth in range(1, self.depth + 1):
            cut = self._forward.cut(depth) if depth < self.depth else ()
            size = sum(self._bytes(tensor) for tensor in cut if key(tensor) in large)
            total, depths = min(best[-span:], key=lambda pair: pair[0])
            best.append((total + size, [*depths, depth]))
        depths = best[-1][1][:-1]
        found = [tensor for depth in depths for tensor in self._forward.cut(depth)]
        found += [tensor for depth in depths for tensor in self._backward.cut(self.depth - depth)]
        # A statistic of a convolution's result then takes no further convolution.
        found += self._forward.convolved if span == 1 else []
        # A skip is cheap to make again. Its gradient takes both passes of a decoder.
        found += self._backward.skips if keeps_skips else []
        return frozenset(map(key, found))


def _from_seeds(step: Step) -> list[tf.Operation]:
    """The ops that a gradient flows through. The `2 * x` of a square's only waits for one."""
    found = dict.fromkeys(seed.op for seed in step.seeds)
    for op in step.backward:
        if any(tensor.op in found for tensor in op.inputs):
            found[op] = None
    return list(found)


class _Depths:
    """How many convolutions lie before each op of the forward or of the backward pass."""

    def __init__(
        self,
        ops: Sequence[tf.Operation],
        among: Container[Key],
        has_halo: Callable[[tf.Operation], bool],
        shapes: Shapes,
    ) -> None:
        self._size, self.cut = shapes.bytes, cache(self._cut)
        self._depths: dict[tf.Operation, int] = {}
        self._reads = defaultdict[int, list[tuple[tf.Tensor, tf.Operation]]](list)
        """By depth, those that lie there or pass by it."""
        self._among, self.skips, self.convolved = among, list[tf.Tensor](), list[tf.Tensor]()
        widths = defaultdict[int, tuple[int, ...]](tuple)
        for op in ops:
            given = [t for t in operands(op) if t.op in self._depths]
            if op.type in traits.SHAPES:
                continue
            is_deeper = has_halo(op)
            depth = self._depths[op] = (
                max((self._depths[t.op] for t in given), default=0) + is_deeper
            )
            if is_deeper:
                self.convolved += op.outputs
                widths[depth] = max(widths[depth], shapes.of(op.outputs[0])[-2:-1])
            for tensor in (tensor for tensor in given if key(tensor) in among):
                passed = [widths[at] for at in range(self._depths[tensor.op] + 1, depth + 1)]
                own = shapes.of(tensor)[-2:-1]
                is_back = bool(op.outputs) and shapes.of(op.outputs[0])[-2:-1] == own
                if len(passed) > _BLOCK or (is_back and max(passed, default=own) < own):
                    self.skips.append(tensor)
                    continue
                for at in range(self._depths[tensor.op], depth + 1):
                    self._reads[at].append((tensor, op))
        self._order = {op: at for at, op in enumerate(self._depths)}
        self.deepest = max(self._depths.values(), default=0)

    def _cut(self, depth: int) -> list[tf.Tensor]:
        graph: nx.DiGraph[object] = nx.DiGraph()
        graph.add_nodes_from(["source", "sink"])
        starts = {tensor.op for tensor in self.convolved}
        for tensor, reader in self._reads[depth]:
            if reader in starts and self._depths[reader] == depth:
                continue
            # Of like tensors the first is kept, and so a normalisation's input.
            capacity = self._size(tensor) + self._order[tensor.op]
            graph.add_edge(key(tensor), (key(tensor), "read"), capacity=capacity)
            if self._depths[tensor.op] < depth or tensor.op in starts:
                graph.add_edge("source", key(tensor))
            ends = ["sink"] if self._depths[reader] > depth else map(key, reader.outputs)
            graph.add_edges_from(((key(tensor), "read"), end) for end in ends)
        size, (near, _) = nx.minimum_cut(graph, "source", "sink")
        tensors = {key(tensor): tensor for tensor, _ in self._reads[depth]}
        cut = (t for k, t in tensors.items() if k in near and (k, "read") in graph.nodes - near)
        return list(cut) if size < math.inf else []
