"""Takes a region's tensors out of the closure of a custom gradient, such as `silu`'s."""

import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

# TensorFlow's wrapper, the user's formula and a helper of it.
_DEPTH = 3

Supplier = Callable[[], Any]


class Hollowed:
    """Calls a function. After `hollow`, it calls a twin whose tensors are fetched each time."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._supply: Supplier = lambda: function

    def __call__(self, *args: Any) -> Any:
        return self._supply()(*args)

    def hollow(self, supplier_of: Callable[[Any], Supplier | None]) -> None:
        self._supply = _hollow(self._supply(), supplier_of, _DEPTH) or self._supply


def _hollow(item: Any, supplier_of: Callable[[Any], Supplier | None], depth: int) -> Any:
    if not isinstance(item, FunctionType):
        return supplier_of(item)
    cells, suppliers = item.__closure__ or (), {}
    for index in range(len(cells) if depth else 0):
        # Whoever shares a cell could assign to it later, and the twin would not see that.
        if _holders(cells, index) != _ALONE or cells[index] == _EMPTY:
            continue
        if supplier := _hollow(cells[index].cell_contents, supplier_of, depth - 1):
            suppliers[index] = supplier
    if not suppliers:
        return None
    kept = [None if index in suppliers else cell for index, cell in enumerate(cells)]
    head = item.__code__, item.__globals__, item.__name__, item.__defaults__
    keywords = item.__kwdefaults__

    def twin() -> FunctionType:
        filled = (CellType(suppliers[i]()) if c is None else c for i, c in enumerate(kept))
        function = FunctionType(*head, tuple(filled))
        function.__kwdefaults__ = keywords
        return function

    return twin


def _holders(cells: tuple[CellType, ...], index: int) -> int:
    return sys.getrefcount(cells[index])


_EMPTY = CellType()
_ALONE = _holders((CellType(),), 0)
