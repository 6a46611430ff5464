"""Train TensorFlow models that do not fit in memory, by recomputing activations.

The names below load on first use, so importing the package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "1.0.0"

MIN_CHECKPOINT_NODE_SIZE = 1024
"""Automatic selection leaves alone the tensors with fewer elements than this."""

DEBUG_LOGGING = False
"""Whether every plan is logged in full."""

if TYPE_CHECKING:
    from . import policies as policies
    from ._frontends.batch_size import largest_batch as largest_batch
    from ._frontends.gradients import gradients as gradients
    from ._frontends.gradients import gradients_collection as gradients_collection
    from ._frontends.gradients import gradients_memory as gradients_memory
    from ._frontends.gradients import gradients_speed as gradients_speed
    from ._frontends.keras import disable as disable
    from ._frontends.keras import enable as enable
    from ._frontends.loops import scan as scan
    from ._frontends.patch import patch as patch
    from ._frontends.regions import checkpoint as checkpoint
    from ._frontends.tape import GradientTape as GradientTape
    from ._graph.checkpoints import mark as mark
    from ._profiler.profile import profile as profile
    from ._profiler.sessions import peak_memory as peak_memory
    from ._report.plan import Plan as Plan
    from ._report.plan import last_plan as last_plan
    from ._report.profile import Profile as Profile
    from .policies import CheckpointPolicy as CheckpointPolicy

_HOMES = {
    "gradients": "_frontends.gradients",
    "gradients_collection": "_frontends.gradients",
    "gradients_memory": "_frontends.gradients",
    "gradients_speed": "_frontends.gradients",
    "patch": "_frontends.patch",
    "GradientTape": "_frontends.tape",
    "enable": "_frontends.keras",
    "disable": "_frontends.keras",
    "checkpoint": "_frontends.regions",
    "scan": "_frontends.loops",
    "mark": "_graph.checkpoints",
    "CheckpointPolicy": "policies",
    "Plan": "_report.plan",
    "last_plan": "_report.plan",
    "Profile": "_report.profile",
    "profile": "_profiler.profile",
    "largest_batch": "_frontends.batch_size",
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
