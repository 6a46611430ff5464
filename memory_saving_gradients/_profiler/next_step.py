"""Profiles a step of a script that knows nothing of the profiler."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .._report.plan import last_plan
from .._report.profile import Profile
from .._tensorflow import autograph
from .allocations import Recording, recording
from .profile import summarise

_CALLS = 5


class NextStep:
    """Measures the first few graph calls after a plan is made, and keeps the fullest."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.profile: Profile | None = None
        self._left = _CALLS
        self._busy = threading.Lock()
        function_class = type(tf.function(lambda: None))
        for owner, name in ((function_class, "__call__"), (tf.compat.v1.Session.__base__, "run")):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, self._measuring(getattr(owner, name)))

    def _measuring(self, call: Callable[..., Any]) -> Callable[..., Any]:
        @autograph.standing_in_for(call)
        def measuring(*args: Any, **kwargs: Any) -> Any:
            due = self._left and last_plan() and not tf.inside_function()
            if not (due and self._busy.acquire(blocking=False)):
                return call(*args, **kwargs)
            recorded = Recording()
            with contextlib.ExitStack() as stack:
                stack.callback(self._busy.release)
                # The profiler may be on already, for the script or to check a limit.
                with contextlib.suppress(RuntimeError):
                    recorded = stack.enter_context(recording())
                    self._left -= 1
                result = call(*args, **kwargs)
            measured = summarise(recorded)
            if measured.peak_bytes > (self.profile.peak_bytes if self.profile else 0):
                self.profile = measured
            return result

        return measuring
