"""Turns the `checkpoints` option into a strategy and the tensors that the user wants kept."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from .._ops import traits
from .._options import Options
from .._tensorflow.keras_classes import is_keras
from .contents import COLLECTION, graphs_inside, marked_ops
from .step import ancestry

_WHAT_TO_PASS = (
    "Pass tensors computed in the same tf.function or graph as the loss, or their names."
)


@dataclass(frozen=True)
class Selection:
    strategy: str
    """"list", "collection", "memory" or "speed"."""
    tensors: Sequence[tf.Tensor] = ()
    notes: Sequence[str] = ()

    def of(self, tensors: Sequence[tf.Tensor]) -> "Selection":
        return replace(self, tensors=tensors)

    @property
    def is_automatic(self) -> bool:
        return self.strategy in ("memory", "speed")


def select(options: Options, losses: Sequence[tf.Tensor]) -> Selection:
    graph, wanted = losses[0].graph, options.checkpoints
    if wanted in ("memory", "speed"):
        return Selection(str(wanted))
    # A tf.function starts with a copy of its outer graph's collections.
    marks = [
        item
        for item in tf.nest.flatten(graph.get_collection(COLLECTION))
        if isinstance(item, str) or (tf.is_symbolic_tensor(item) and item.graph is graph)
    ]
    if wanted == "collection" and not (marks or options.has_limit or _has_inner_marks(graph)):
        raise ValueError(
            'checkpoints="collection" found no marked tensors in this graph. Call mark(tensor) in '
            'the forward pass, set a memory_budget, or use checkpoints="memory".'
        )
    items = marks if isinstance(wanted, str) else wanted
    forward = ancestry(losses) if items else {}
    named = {t.name: t for item in items for t in _resolve(item, graph, forward)}
    used = [tensor for tensor in named.values() if tensor.op in forward]
    unused = ", ".join(name for name, tensor in named.items() if tensor.op not in forward)
    notes = [f"The loss does not depend on these checkpoints: {unused}."] if unused else []
    if isinstance(wanted, str):
        return Selection("memory" if wanted == "auto" and not used else "collection", used, notes)
    if unused:
        warnings.warn(f"{notes[0]} Remove them from the list.", stacklevel=2)
    return Selection("list", used, notes)


def _has_inner_marks(graph: tf.Graph) -> bool:
    bodies = (op for op in graph.get_operations() if op.type not in traits.CALLS)
    return any(map(marked_ops, graphs_inside(bodies).values()))


def _resolve(item: Any, graph: tf.Graph, forward: Collection[tf.Operation]) -> list[tf.Tensor]:
    if isinstance(item, re.Pattern):
        found = [
            t for op in forward for t in op.outputs if item.search(op.name) or item.search(t.name)
        ]
        if not found:
            raise ValueError(
                f"The checkpoint pattern {item.pattern!r} matches no op that the loss depends on. "
                f"{_examples(forward)}"
            )
        return sorted(found, key=lambda tensor: tensor.name)
    if isinstance(item, str):
        try:
            item = graph.as_graph_element(item)
        except (KeyError, ValueError):
            raise ValueError(
                f"The checkpoint {item!r} names no tensor or op in the graph. {_examples(forward)}"
            ) from None
    reject_keras_tensor(item)
    if not (isinstance(item, tf.Operation) or tf.is_symbolic_tensor(item)):
        label = "an eager tensor" if isinstance(item, tf.Tensor) else f"a {type(item).__name__}"
        raise TypeError(f"The checkpoint {item!r:.80} is {label}. {_WHAT_TO_PASS}")
    if item.graph is not graph:
        raise ValueError(f"The checkpoint {item.name!r} is from another graph. {_WHAT_TO_PASS}")
    return list(item.outputs) if isinstance(item, tf.Operation) else [item]


def _examples(forward: Collection[tf.Operation]) -> str:
    names = [op.name for op in forward if op.inputs]
    return f"Pass full op names, such as {names[len(names) // 2 :][:3]}, or a re.compile pattern."


def reject_keras_tensor(item: Any) -> None:
    if is_keras(item, "KerasTensor"):
        raise TypeError(
            f"The checkpoint {item.name!r} is a symbolic Keras tensor, which is in no graph. "
            f"{_WHAT_TO_PASS} With enable(model), pass the layer that makes it."
        )
