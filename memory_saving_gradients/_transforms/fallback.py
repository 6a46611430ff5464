"""Keeps a program running where the library fails on a graph that stock TensorFlow runs."""

import contextlib
import logging
import os
import traceback
import warnings
from collections.abc import Iterator
from functools import partial

import tensorflow as tf

from .._analysis.whole_step import is_draft
from .._mistakes import UsageError
from .._tensorflow import functions, graphs

logger = logging.getLogger("memory_saving_gradients")

_PACKAGE = os.path.dirname(os.path.dirname(__file__))


@contextlib.contextmanager
def surviving(graph: tf.Graph) -> Iterator[None]:
    """Goes on after a block that fails, with one warning for each graph.

    Wherever the block stops, it must leave the graph computing what it did.
    """
    try:
        yield
    except (UsageError, Warning):
        raise
    except Exception as error:
        logger.info("The analysis failed.", exc_info=True)
        failures: list[None] = graphs.attached(graph, "failures", list)
        if not failures and functions.will_finish(graph):
            made = functions.new_variables(graph)
            functions.when_traced(graph, partial(_warn, _cause(error), made))
        elif not failures:
            _warn(_cause(error), functions.Made())
        failures.append(None)


def _cause(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if frame.filename.startswith(_PACKAGE)][-1]
    place = f"{os.path.relpath(last.filename, _PACKAGE)}, line {last.lineno}"
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300} ({place})"


def _warn(cause: str, made: functions.Made) -> None:
    if not is_draft(made):
        warnings.warn(
            f"memory_saving_gradients failed on a part of this step, with {cause}. The results are "
            "right, but the step runs with a simpler plan or with none, so a memory limit may not "
            "hold. Please report this.",
            stacklevel=2,
        )
