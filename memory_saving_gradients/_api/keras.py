"""`enable` and `disable`: the rewrite for one Keras model's training step."""

import contextlib
import dataclasses
import functools
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from .._analysis.checkpoints import reject_keras_tensor
from .._options import (
    Checked,
    Checkpoints,
    DeviceMemory,
    MemoryBudget,
    Options,
    ShapeHints,
    parse_options,
)
from .._tensorflow import autograph, functions, keras_classes
from .._tensorflow.keras_classes import is_keras, keras_package
from .._tensorflow.keras_metrics import named_metrics
from .._tensorflow.patching import Shared, wrap
from ..policies import Policy
from . import switch
from .fed_sizes import FedSizes
from .imports import when_imported
from .rehearsal import needs_rehearsal, rehearse

Model = TypeVar("Model")


@autograph.unconverted
def enable(
    model: Model,
    checkpoints: Checkpoints = "auto",
    *,
    memory_budget: MemoryBudget = None,
    policy: Policy | None = None,
    shape_hints: ShapeHints = None,
    device_memory: DeviceMemory = None,
    chunking: bool | None = None,
) -> Model:
    """Makes the model's `fit` and `train_on_batch` save memory from the next step, and returns it.

    The options are those of `gradients`. A list of checkpoints may also hold layers or their
    names, whose outputs are then kept. `shape_hints` may name the model's inputs.

    >>> history = msg.enable(model).fit(x, x, batch_size=4096, verbose=0)
    """
    options = parse_options(
        checkpoints, memory_budget, policy, shape_hints, device_memory, chunking
    )
    _check(model)
    for item in options.checkpoints:
        reject_keras_tensor(item)
    disable(model)
    _Enabled(model, lambda: options).attach()
    return model


@autograph.unconverted
def disable(model: Model) -> Model:
    """Undoes `enable`, and returns the model.

    >>> msg.disable(msg.enable(model)) is model
    True
    """
    _check(model)
    enabled = getattr(vars(model).get("train_step"), "enabled", None)
    if enabled:
        enabled.detach()
    return model


def follow_every_model(undo: contextlib.ExitStack) -> None:
    """Gives each model that trains under `patch` what `enable` would: plans for its real sizes."""
    followed: weakref.WeakSet[_Enabled] = weakref.WeakSet()

    def make_train_function(make: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(model.train_step, "enabled") or model.train_function:
            return make(model, *args, **kwargs)
        followed.add(enabled := _Enabled(model, switch.current_options, is_patch=True))
        enabled.attach(functools.partial(make, model))
        return model.make_train_function(*args, **kwargs)

    def hook(package: str) -> None:
        module = sys.modules[package]
        if module.backend.backend() != "tensorflow":
            return
        kinds = module.Model.__mro__
        owner = next(kind for kind in kinds if "make_train_function" in vars(kind))
        wrap(undo, owner, "make_train_function", make_train_function)

    for package in ("keras", "tf_keras"):
        when_imported(undo, package, functools.partial(hook, package))

    @undo.callback
    def release() -> None:
        for enabled in list(followed):
            enabled.release()


def _check(model: Any) -> None:
    if not is_keras(model, "Model"):
        raise TypeError(
            f"Expected a Keras model, not a {type(model).__name__}. In a training loop of your "
            "own, use memory_saving_gradients.GradientTape."
        )
    if (
        keras_package(model) == "keras"
        and (name := sys.modules["keras"].backend.backend()) != "tensorflow"
    ):
        raise RuntimeError(
            f"Keras is running on {name}, and only TensorFlow graphs can be rewritten. Set "
            "KERAS_BACKEND=tensorflow before importing Keras."
        )


def _override(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Shadows a method on one object, unseen by Keras's tracking and so by saved models."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


class _Enabled:
    def __init__(self, model: Any, source: Callable[[], Options], is_patch: bool = False) -> None:
        self._model, self._source, self._is_patch = model, source, is_patch
        # A patch's checkpoints are tensors and their names, and never layers.
        self._options = Options() if is_patch else source()
        self._is_attached = False
        self._undo = contextlib.ExitStack()
        self._sizes = FedSizes(model)
        self._items: list[Any] = []
        self._traced: Any = None
        # MirroredStrategy traces each replica in a thread of its own, and interleaves them.
        self._thread = threading.local()
        self._watching = Shared(self._watch_layers)

    def attach(self, stock_make: Callable[..., Any] | None = None) -> None:
        model, self._is_attached = self._model, True
        step = self._train_step(model.train_step)
        step.enabled = self  # type: ignore[attr-defined]
        _override(self._undo, model, "train_step", step)
        make = self._make_train_function(stock_make or model.make_train_function)
        _override(self._undo, model, "make_train_function", make)
        self._retrace()

    def release(self) -> None:
        """What has been traced stays as it is."""
        self._is_attached = False
        self._undo.close()

    def detach(self) -> None:
        self.release()
        self._retrace()

    @property
    def _is_training(self) -> bool:
        return self._is_patch or self._sizes.has_trained

    def _retrace(self) -> None:
        # A callback may be switching in the middle of `fit`, which would not make it again.
        if self._model.train_function is not None:
            self._model.make_train_function(force=True)

    def _make_train_function(self, make: Callable[..., Any]) -> Callable[..., Any]:
        def make_train_function(*args: Any, **kwargs: Any) -> Any:
            before = self._model.train_function
            make(*args, **kwargs)
            if self._model.train_function is not before:
                self._model.train_function = self._sizes.watch(self._model.train_function, remake)
            return self._model.train_function

        def remake() -> Any:
            if not self._is_attached:
                return None
            watching = self._model.train_function
            self._traced = None
            make(force=True)
            fresh, self._model.train_function = self._model.train_function, watching
            return fresh

        return make_train_function

    def _train_step(self, step: Any) -> Callable[..., Any]:
        if isinstance(step, tf.types.experimental.GenericFunction):
            # Its own traces are cached, with or without the rewrite, and whatever their sizes.
            inner, is_compiled = (
                self._train_step(step.python_function),
                functions.is_jit_compiled(step),
            )

            @autograph.unconverted
            def traced(*args: Any, **kwargs: Any) -> Any:
                if self._traced is None:
                    self._traced = tf.function(
                        inner, jit_compile=is_compiled, reduce_retracing=True
                    )
                return self._traced(*args, **kwargs)

            return traced

        @autograph.unconverted
        def train_step(data: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_patch and not self._is_attached:
                return autograph.converted(step)(data, *args, **kwargs)
            checked = None
            if needs_rehearsal():
                options = dataclasses.replace(self._source(), is_training=self._is_training)
                hints = self._sizes.hints(data, options.shape_hints)
                checked = rehearse(
                    lambda d, c: planned(c, d, *args, **kwargs), data, hints, options
                )
            return planned(checked, data, *args, **kwargs)

        def planned(checked: Checked | None, data: Any, *args: Any, **kwargs: Any) -> Any:
            self._thread.outputs, asked = [], []

            def source() -> Options:
                asked.append(True)
                options = self._source()
                return dataclasses.replace(
                    options,
                    checkpoints=options.checkpoints if self._is_patch else self._checkpoints(),
                    shape_hints=self._sizes.hints(data, options.shape_hints),
                    is_training=self._is_training,
                    is_followed=self._sizes.is_following,
                    checked=checked,
                )

            try:
                with self._watching, named_metrics, switch.in_this_thread(source):
                    result = autograph.converted(step)(data, *args, **kwargs)
            finally:
                del self._thread.outputs
            if not asked and not self._is_patch:
                warnings.warn(
                    f"enable had no effect on {self._model.name!r}: tracing its train_step called "
                    "neither tf.GradientTape nor tf.gradients. If a tf.function traced earlier "
                    "does, call enable before the first step.",
                    stacklevel=2,
                )
            return result

        return train_step

    def _watch_layers(self, undo: contextlib.ExitStack) -> None:
        if isinstance(self._options.checkpoints, str):
            return
        named = {layer.name: layer for layer in keras_classes.sublayers(self._model)}
        self._items = [
            named.get(i, i) if isinstance(i, str) else i for i in self._options.checkpoints
        ]
        for layer in {id(item): item for item in self._items if is_keras(item, "Layer")}.values():
            _override(undo, layer, "call", self._recording(layer))

    def _recording(self, layer: Any) -> Callable[..., Any]:
        call = layer.call

        @autograph.standing_in_for(call)
        def recording(*args: Any, **kwargs: Any) -> Any:
            result = autograph.converted(call)(*args, **kwargs)
            getattr(self._thread, "outputs", []).append((layer, result))
            return result

        return recording

    def _checkpoints(self) -> str | tuple[Any, ...]:
        """The checkpoints, with each layer replaced by what it returned in this trace."""
        if isinstance(self._options.checkpoints, str) or tf.executing_eagerly():
            return self._options.checkpoints
        graph, resolved = tf.compat.v1.get_default_graph(), []
        for item in self._items:
            if not is_keras(item, "Layer"):
                resolved.append(item)
                continue
            results = [result for layer, result in self._thread.outputs if layer is item]
            parts = tf.nest.flatten(results, expand_composites=True)
            tensors = [t for t in parts if tf.is_symbolic_tensor(t) and t.graph is graph]
            if not tensors:
                warnings.warn(
                    f"The checkpoint layer {item.name!r} is not called by the training step, or "
                    "only inside a loop or a nested function. Remove it from the list.",
                    stacklevel=2,
                )
            resolved += tensors
        return tuple(resolved)
