"""Train TensorFlow models that do not fit in memory, by recomputing activations.

The names below load on first use, so importing the package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _settings

__version__ = "1.0.0"

MIN_CHECKPOINT_NODE_SIZE = 1024
"""Automatic selection leaves alone the tensors with fewer elements than this."""

DEBUG_LOGGING = False
"""Whether every plan is logged in full."""

_settings.values = globals()

if TYPE_CHECKING:
    from . import policies as policies
    from ._api.batch_size import largest_batch as largest_batch
    from ._api.gradients import gradients as gradients
    from ._api.gradients import gradients_collection as gradients_collection
    from ._api.gradients import gradients_memory as gradients_memory
    from ._api.gradients import gradients_speed as gradients_speed
    from ._api.keras import disable as disable
    from ._api.keras import enable as enable
    from ._api.loops import scan as scan
    from ._api.mark import mark as mark
    from ._api.patch import patch as patch
    from ._api.regions import checkpoint as checkpoint
    from ._api.tape import GradientTape as GradientTape
    from ._profiler.profile import profile as profile
    from ._profiler.sessions import peak_memory as peak_memory
    from ._report.plan import Plan as Plan
    from ._report.plan import last_plan as last_plan
    from ._report.profile import Profile as Profile
    from .policies import CheckpointPolicy as CheckpointPolicy

_HOMES = {
    "gradients": "_api.gradients",
    "gradients_collection": "_api.gradients",
    "gradients_memory": "_api.gradients",
    "gradients_speed": "_api.gradients",
    "patch": "_api.patch",
    "GradientTape": "_api.tape",
    "enable": "_api.keras",
    "disable": "_api.keras",
    "checkpoint": "_api.regions",
    "scan": "_api.loops",
    "mark": "_api.mark",
    "CheckpointPolicy": "policies",
    "Plan": "_report.plan",
    "last_plan": "_report.plan",
    "Profile": "_report.profile",
    "profile": "_profiler.profile",
    "largest_batch": "_api.batch_size",
    "peak_memory": "_profiler.sessions",
}

__all__ = [*_HOMES, "policies"]


def __getattr__(name: str) -> Any:
    if name == "policies":
        return importlib.import_module(".policies", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
