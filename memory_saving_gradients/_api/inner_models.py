"""Warns where an enabled model is trained by a step that the library never sees."""

import contextlib
import traceback
import warnings
from functools import partial
from typing import Any

import tensorflow as tf

from .._pipeline.whole_step import has_calls
from .._tensorflow import formulas, functions, graphs, keras_classes
from . import switch


class InnerUse:
    def __init__(self, undo: contextlib.ExitStack, model: Any) -> None:
        """Its layers are watched too, since a model is often built on another's outputs."""
        self._name, self._is_said = model.name, False
        for layer in keras_classes.sublayers(model):
            if layer is model or keras_classes.has_own_weights(layer):
                keras_classes.on_call(undo, layer, self._note_call)

    def _note_call(self) -> None:
        if self._is_said or switch.is_on() or not formulas.is_recording():
            return
        if tf.executing_eagerly():
            if outer := _trained_model():
                self._warn([], outer)
        elif around := functions.graphs_around(tf.compat.v1.get_default_graph()):
            # A tape of ours may yet take the gradients, in any of those functions.
            noted: set[InnerUse] = graphs.attached(around[-1], "inner models", set)
            if self not in noted and functions.will_finish(around[-1]):
                noted.add(self)
                functions.when_traced(around[-1], partial(self._warn, around, _trained_model()))

    def _warn(self, around: list[tf.Graph], outer: str | None) -> None:
        if self._is_said or any(map(has_calls, around)):
            return
        self._is_said = True
        way_out = (
            f"Call enable on {outer!r}, whose step that is."
            if outer
            else "Take its gradients with memory_saving_gradients.GradientTape."
        )
        warnings.warn(
            f"enable has no effect where {self._name!r} is trained inside another step, so no "
            f"memory is saved and no limit holds there. {way_out}",
            stacklevel=2,
        )


def _trained_model() -> str | None:
    """The name of the Keras model whose `train_step` is being traced."""
    frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name.endswith("train_step"))
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((own.name for own in owners if own and keras_classes.is_keras(own, "Model")), None)
