"""One line on a terminal, which says what a slow planner is doing."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("memory_saving_gradients")

QUIET_SECONDS = 3


class _Line(tqdm):
    monitor_interval = 0  # No thread of its own.


# Or tqdm would make a semaphore for sharing its lines between processes.
_Line.set_lock(threading.RLock())


class _Thread(threading.local):
    line: Any = None


_thread = _Thread()


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """The line is wiped at the end, and never written to a file or a pipe."""
    if _thread.line is not None:
        yield
        return
    form = "Planning the step's memory ({elapsed}): {desc}"
    _thread.line = _Line(
        bar_format=form, delay=QUIET_SECONDS, disable=None, leave=False, miniters=1, mininterval=0
    )
    try:
        yield
    finally:
        _thread.line.close()
        _thread.line = None


def say(doing: str) -> None:
    logger.debug("%s", doing)
    if _thread.line is not None:
        _thread.line.set_description_str(doing, refresh=False)
        _thread.line.update()
