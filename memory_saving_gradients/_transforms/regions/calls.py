"""A `tf.function` that a region calls is swapped for a twin whose whole body is a region.

Its own graph cannot be marked: other callers share it, and its gradient may be built already.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..._analysis import contents, effects
from ..._analysis.recomputable import effect_among
from ..._target import Target
from ..._tensorflow import concrete, control_flow, functions, graphs
from ...policies import Policy
from .. import inline
from ..fallback import surviving
from .marks import mark_region

# A policy that is written out anew at each step would otherwise add a twin each time.
_MOST_TWINS = 4


def twins(policy: Policy | None) -> Callable[[Any], Any]:
    """Picks what runs in place of each function that is called from the current graph."""
    home = _home()

    def twin_of(function: Any) -> Any:
        is_compiled = functions.is_compiled(concrete.function_attributes(function))
        if (
            _home() is not home
            or not concrete.result_count(function)
            or not inline.may_inline(function, is_compiled_here=True)
            or not function.graph.saveable
        ):
            return None
        # In a graph, a call without effects is recomputed like any other op.
        if home is not None and not _has_effects(function, home):
            return None
        known: dict[tuple[int, bool], tuple[Any, Any]] = graphs.attached(function, "twins", dict)
        name = id(policy), Target.current().may_be_compiled
        if name not in known:
            if len(known) == _MOST_TWINS:
                del known[next(iter(known))]
            twin = None
            with surviving(function.graph):
                twin = _trace(function, policy, is_compiled)
            known[name] = twin, policy
        return known[name][0]

    return twin_of


def _has_effects(function: Any, caller: tf.Graph) -> bool:
    is_declared = function.function_def.signature.is_stateful
    return bool(is_declared or effect_among(contents.kinds_in(function.graph), caller))


def _home() -> tf.Graph | None:
    """A function that is traced inside the region is not part of it: others may call it too."""
    if tf.executing_eagerly():
        return None
    return control_flow.enclosing_function(tf.compat.v1.get_default_graph())


def _trace(function: Any, policy: Policy | None, is_compiled: bool) -> Any:
    body = function.graph

    def checkpointed(*inputs: tf.Tensor) -> list[tf.Tensor]:
        for original, tensor in zip(body.inputs, inputs, strict=True):
            if not effects.is_data(tensor.dtype):
                graphs.copy_handle_data(original, tensor)
        outputs = inline.replay(body, inputs)[: concrete.result_count(function)]
        mark_region(tf.compat.v1.get_default_graph().get_operations(), policy, warn=False)
        return outputs

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in body.inputs]
    twin = tf.function(checkpointed, autograph=False, jit_compile=is_compiled or None)
    return twin.get_concrete_function(*specs)
