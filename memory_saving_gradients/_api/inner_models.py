"""Warns where an enabled model is trained by a step that the library never sees."""

import contextlib
import logging
import traceback
import warnings
from functools import partial
from typing import Any

import tensorflow as tf

from .._pipeline.whole_step import has_calls
from .._tensorflow import autograph, formulas, functions, graphs, keras_classes
from . import switch

logger = logging.getLogger("memory_saving_gradients")


class InnerUse:
    def __init__(self, undo: contextlib.ExitStack, model: Any) -> None:
        """Watches a model and its layers, since a model is often built on another's outputs."""
        self._name, self._is_said = model.name, False
        for layer in keras_classes.sublayers(model):
            if layer is model or keras_classes.has_own_weights(layer):
                keras_classes.on_call(undo, layer, partial(self._note_call, layer is model))

    @autograph.unconverted
    def _note_call(self, is_whole: bool) -> None:
        if self._is_said or switch.is_on() or not formulas.is_recording():
            return
        if tf.executing_eagerly():
            if outer := _trained_model():
                self._warn(is_whole, [], outer)
        elif around := functions.graphs_around(tf.compat.v1.get_default_graph()):
            # A tape of ours may yet take the gradients, in any of those functions.
            noted: set[InnerUse] = graphs.attached(around[-1], "inner models", set)
            if self not in noted and functions.will_finish(around[-1]):
                noted.add(self)
                warn = partial(self._warn, is_whole, around, _trained_model())
                functions.when_traced(around[-1], warn)

    def _warn(self, is_whole: bool, around: list[tf.Graph], outer: str | None) -> None:
        if self._is_said or any(map(has_calls, around)):
            return
        self._is_said = True
        way_out = (
            f"Call enable on {outer!r}, whose step that is."
            if outer
            else "Take its gradients with memory_saving_gradients.GradientTape."
        )
        text = (
            f"enable has no effect where another step trains {self._name!r}, so no memory is saved "
            f"and no limit holds there. {way_out}"
        )
        if is_whole:
            warnings.warn(text, stacklevel=2)
        else:
            logger.warning("%s", text)  # A model that only shares layers may be meant to be plain.


def _trained_model() -> str | None:
    """The name of the Keras model whose `train_step` is being traced."""
    frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name.endswith("train_step"))
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((own.name for own in owners if own and keras_classes.is_keras(own, "Model")), None)
