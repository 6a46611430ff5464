"""Each model gets a process of its own, so that none meets the gaps that another left in memory."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


def alone(function: Callable[..., T], *args: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def listed(rows: Callable[..., Iterable[T]], *args: Any) -> list[T]:
    return list(rows(*args))


def chosen(names: Iterable[str]) -> list[str]:
    """BENCHMARK_MODELS names others, with commas between."""
    given = os.environ.get("BENCHMARK_MODELS")
    return given.split(",") if given else list(names)


def each(
    rows: Callable[[str, int], Iterable[T]],
    names: Iterable[str],
    rounds: int,
    environment: Callable[[str], dict[str, str]] = lambda _: {},
) -> Iterator[T]:
    for name in chosen(names):
        with mock.patch.dict(os.environ, environment(name)):
            found = alone(listed, rows, name, rounds)
        print(*found, sep="\n", file=sys.stderr, flush=True)
        yield from found
