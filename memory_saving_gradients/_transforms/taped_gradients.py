"""Lets a tape differentiate `tf.gradients` of a call, a loop or a conditional.

The gradient of `y = f(x)` reads tensors from inside `f`, which a tape has never seen. It would take
them for constants, and lose every term of the second derivative that passes through them. So the
tape is shown the whole gradient as one op, whose inputs are tensors that it does know.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import tensorflow as tf

from .._analysis import contents, effects
from .._analysis.buffers import key
from .._analysis.step import tensors_in
from .._ops import traits
from .._tensorflow import formulas, graphs


def claim(graph: tf.Graph) -> None:
    """Marks a graph as one that uses the library. Only those are mended for tapes."""
    _claims(graph)[:] = [True]


def _claims(graph: tf.Graph) -> list[bool]:
    return graphs.attached(graph, "claimed", list)


def shown_to_tapes(graph: tf.Graph, differentiate: Callable[[], Any]) -> Any:
    """The result of `differentiate`, which is a call of `tf.gradients`."""
    hidden = formulas.hidden_from_tapes(graph)
    if not (formulas.is_recording() and (hidden or _claims(graph))):
        return differentiate()
    first_new = graphs.next_creation_index(graph)
    known = {
        op: list(op.outputs) for op in contents.opaque_in(graph) if any(map(_is_seen, op.outputs))
    }
    slopes = differentiate()
    for op, outputs in known.items():
        if len(op.outputs) > len(outputs) and any(map(formulas.is_watched, outputs)):
            # Its gradient has given the op more outputs, which no longer fit the tapes' record.
            inputs = [_apart(op, at) for at in range(len(op.inputs))]
            _record([*filter(formulas.is_watched, outputs)], inputs)

    def is_new(op: tf.Operation) -> bool:
        return graphs.creation_index(op) >= first_new

    def is_unseen(tensor: tf.Tensor) -> bool:
        is_added = tensor.op in known and not _is_seen(tensor)
        return is_new(tensor.op) or key(tensor) in hidden or is_added

    results = list(filter(effects.is_differentiable, tensors_in(slopes, graph)))
    inside, edges = _walk(results, is_unseen)
    if all(map(is_new, inside)):
        return slopes
    inputs = [_apart(op, at, inside) for op, at in edges]
    with formulas.unrecorded():
        fresh = {key(tensor): tf.identity(tensor) for tensor in results}
    _record([*fresh.values()], inputs)
    return tf.nest.map_structure(
        lambda part: fresh.get(key(part), part) if tf.is_symbolic_tensor(part) else part,
        slopes,
        expand_composites=True,
    )


def _is_seen(tensor: tf.Tensor) -> bool:
    return formulas.is_watched(tensor) or formulas.has_tangent(tensor)


def _record(outputs: Sequence[tf.Tensor], inputs: Iterable[tf.Tensor]) -> None:
    graph, sources = outputs[0].graph, {key(t): t for t in inputs if formulas.may_have_gradient(t)}
    # A call captures its variables while no tape looks.
    for outer, inner in graph.captures if graph.building_function else ():
        if key(inner) in sources and not formulas.is_watched(inner):
            graph.capture(outer)
    formulas.as_one_op(outputs, [*sources.values()])


def _walk(
    results: list[tf.Tensor], is_unseen: Callable[[tf.Tensor], bool]
) -> tuple[dict[tf.Operation, None], list[tuple[tf.Operation, int]]]:
    """The ops behind the results that tapes cannot follow, and their inputs that tapes can."""
    inside = dict.fromkeys(tensor.op for tensor in results)
    edges, pending = [], list(inside)
    for op in pending:
        for at, tensor in enumerate(op.inputs):
            if not formulas.may_have_gradient(tensor):
                continue
            if not is_unseen(tensor):
                edges.append((op, at))
            elif tensor.op not in inside:
                inside[tensor.op] = None
                pending.append(tensor.op)
    return inside, edges


def _apart(op: tf.Operation, at: int, inside: Container[tf.Operation] = ()) -> tf.Tensor:
    """An input of the op, at which `tf.gradients` can stop.

    That stops at all of an op's outputs or at none, and never at a call.
    """
    source = op.inputs[at]
    if formulas.may_have_gradient(source) and (
        source.op in inside or source.op.type in traits.CALLS
    ):
        with graphs.no_control_dependencies(op.graph):
            graphs.rewire(op, at, tf.identity(op.inputs[at]))
    return op.inputs[at]
