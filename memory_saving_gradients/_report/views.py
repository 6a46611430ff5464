"""The pictures that plans and profiles share: a plot, a page and a notebook view."""

import abc
import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .page import COLOURS, render_page
from .tensors import TensorInfo, Timeline


class Viewable(abc.ABC):
    @abc.abstractmethod
    def _timelines(self) -> Sequence[Timeline]: ...

    @abc.abstractmethod
    def _rows(self) -> Sequence[TensorInfo]: ...

    def plot(self, ax: Any = None) -> Any:
        """Draws memory over the step on `ax`, or on a new figure, and returns the figure."""
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError("plot needs Matplotlib: pip install matplotlib") from error
            _, ax = pyplot.subplots(figsize=(8, 3.5), layout="constrained")
        for timeline, colour in zip(reversed(self._timelines()), COLOURS, strict=False):
            mebibytes = [size / 2**20 for size in timeline.bytes]
            ax.plot(timeline.seconds, mebibytes, label=timeline.label, color=colour, linewidth=1)
        ax.set(xlabel="seconds into the step", ylabel="working memory (MiB)", ylim=0)
        ax.legend()
        return ax.figure

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained page, with the timeline and a sortable table of tensors."""
        Path(path).write_text(self._page(), encoding="utf-8")

    def _page(self) -> str:
        return render_page(type(self).__name__, str(self), self._timelines(), self._rows())

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self._page())}" '
            'style="width: 100%; height: 640px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return str(self)
