"""What a Python callable reads besides its tensors, to tell when its trace is out of date.

Eager code expects a changed closure or attribute to take effect, which `tf.function` alone does
not give.
"""

import functools
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np
import tensorflow as tf

from .._graph import private
from .._keras_classes import is_keras

_LIBRARIES = ("keras", "memory_saving_gradients", "numpy", "tensorflow", "tf_keras")

Names = frozenset[str]


@dataclass
class Fingerprint:
    code: list[CodeType] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    """The layers, variables and other objects that it uses."""
    values: list[Any] = field(default_factory=list)
    """The numbers, strings and tensors that it would read now."""

    @property
    def key(self) -> Hashable:
        return tuple(self.code), tuple(map(id, self.owners))


def fingerprint(*roots: Any) -> Fingerprint:
    found = Fingerprint()
    pending: list[tuple[Any, Names]] = [(root, frozenset()) for root in roots]
    seen: dict[tuple[int, Names], Any] = {}
    while pending:
        item, names = pending.pop()
        if isinstance(
            item, bool | int | float | complex | str | bytes | np.generic | tf.DType | None
        ):
            found.values.append(repr(item))
        elif (id(item), names) not in seen:
            seen[id(item), names] = item
            pending += _visit(item, names, found)
    return found


def _visit(item: Any, names: Names, found: Fingerprint) -> list[tuple[Any, Names]]:
    """Records `item`, and returns what it leads to. `names` are the attributes that are read."""
    if isinstance(item, tf.Tensor):
        found.values.append(item.ref())
    elif isinstance(item, np.ndarray):
        found.values.append((item.shape, item.dtype, hash(item.tobytes())))
    elif isinstance(item, Mapping | list | tuple):
        found.values.append(len(item))
        return [(part, names) for part in (item.values() if isinstance(item, Mapping) else item)]
    elif isinstance(item, functools.partial):
        return [(part, names) for part in (item.func, item.args, item.keywords)]
    elif inspect.ismethod(item):
        return [(item.__func__, names), (item.__self__, names | _names(item.__func__))]
    elif inspect.isfunction(item):
        found.code.append(item.__code__)
        return _surroundings(item)
    elif hasattr(item, "__weakref__") and not inspect.ismodule(item):
        return _attributes(item, names, found)
    return []


def _surroundings(function: Any) -> list[tuple[Any, Names]]:
    names, parts = _names(function), [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            parts.append(cell.cell_contents)
        except ValueError:
            parts.append(None)  # Not assigned yet.
    parts += [function.__globals__.get(name) for name in sorted(names)]
    return [(part, names) for part in parts]


def _attributes(item: Any, names: Names, found: Fingerprint) -> list[tuple[Any, Names]]:
    if is_keras(item, "Layer"):
        layers = private.sublayers(item)
        found.values.append([layer.trainable for layer in layers])
    # What `checkpoint` makes of a layer is a new object each time, over the same state.
    while hasattr(type(item), "_twin_of"):
        item = item._twin_of()
    found.owners.append(item)
    if inspect.isclass(item):
        return []
    methods = [getattr(type(item), name, None) for name in ("__call__", "call", *sorted(names))]
    own = [method for method in methods if _names(method)]
    names = names.union(*map(_names, own))
    state = getattr(item, "__dict__", {})
    return [(part, names) for part in (*own, *(state[n] for n in sorted(names) if n in state))]


def _names(function: Any) -> Names:
    """The globals and attributes that a user's function mentions."""
    if not inspect.isfunction(function):
        return frozenset()
    library = function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES
    return frozenset() if library else _names_in(function.__code__)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> Names:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return frozenset(code.co_names).union(*inner)
