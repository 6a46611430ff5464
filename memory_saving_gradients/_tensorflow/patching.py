"""Changes to TensorFlow's own attributes that last only while someone needs them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from .autograph import standing_in_for

# Never closed: for hooks that a graph or a tape may need at any later time.
for_good = contextlib.ExitStack()


class Shared:
    """A change that lasts from its first user's entry until its last user's exit."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], None]) -> None:
        self._apply, self._undo = apply, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._apply(self._undo)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


def override(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Shadows a method on one object, unseen by Keras's tracking and so by saved models."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


def wrap(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` closes, a call of `owner.name` goes to `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @standing_in_for(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    undo.callback(setattr, owner, name, original)
    setattr(owner, name, wrapped)
