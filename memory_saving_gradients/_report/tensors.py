"""The records that plans and profiles share."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_MOST_POINTS = 1500


@dataclass(frozen=True)
class TensorInfo:
    """One tensor that is alive at the peak."""

    op: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    role: str
    """One of "activation", "checkpoint", "copy", "gradient" and "scratch"."""
    line: str = ""
    """The user's file and line that made it, where that is known."""

    @property
    def layer(self) -> str:
        """The name scope that the op was made in."""
        # Grappler puts the ops that it rewrites under names of its own.
        return re.sub(
            r"(^|/)(\w+Optimizer|ConstantFolding)\b", "", self.op.rpartition("/")[0]
        ).lstrip("/")


@dataclass(frozen=True)
class Timeline:
    """Memory over one step."""

    label: str
    seconds: tuple[float, ...]
    bytes: tuple[int, ...]

    @classmethod
    def of(cls, label: str, seconds: ArrayLike, sizes: ArrayLike) -> "Timeline":
        """Thins a long record to its local highs, which keeps the peak."""
        times, heights = np.asarray(seconds, float), np.asarray(sizes, np.int64)
        if len(times) > _MOST_POINTS:
            runs = np.array_split(np.arange(len(times)), _MOST_POINTS)
            picks = [run[heights[run].argmax()] for run in runs]
            times, heights = times[picks], heights[picks]
        return cls(label, tuple(times.tolist()), tuple(heights.tolist()))
