"""Acts on a module once the user has imported it, so that their settings for it still hold."""

import contextlib
import importlib
import importlib.abc
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Each may import the others, as may any module of this package. An action needs them all whole, so
# it waits until the outermost of their imports has ended.
_ENTANGLED = ("keras", "tensorflow", "tf_keras")
_OWN = f"{__name__.partition('.')[0]}."


class _Thread(threading.local):
    depth = 0
    is_due = False


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._thread = name, action, _Thread()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _ENTANGLED and not name.startswith(_OWN):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._execute)
        return spec

    def _execute(self, loader: Any, module: ModuleType) -> None:
        thread, name = self._thread, module.__name__
        thread.depth += 1
        try:
            loader.exec_module(module)
            thread.is_due |= name == self._name
        except BaseException:
            sys.modules.pop(name, None)  # Python would drop it only after the action had seen it.
            raise
        finally:
            thread.depth -= 1
            if thread.is_due and not thread.depth:
                thread.is_due = False
                self._action()


class _Loader(importlib.abc.Loader):
    """Stands in for a module's own loader, until the module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def when_imported(undo: contextlib.ExitStack, name: str, action: Callable[[], None]) -> None:
    """Acts now if the module is there, and after each later import of it."""
    sys.meta_path.insert(0, finder := _Finder(name, action))
    undo.callback(sys.meta_path.remove, finder)
    if sys.modules.get(name) is not None:
        importlib.import_module(name)  # It waits, if another thread is still importing it.
        action()
