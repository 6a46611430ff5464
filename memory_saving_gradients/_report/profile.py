"""What a real step did with memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from . import text
from .tensors import TensorInfo, Timeline
from .units import format_bytes
from .views import Viewable


@dataclass(frozen=True, repr=False)
class Profile(Viewable):
    """One measured call. Its peaks are working memory, by the allocator's count.

    >>> print(msg.profile(loss_fn, x))
    Measured peak: ...
    """

    peak_bytes: int
    """Of the fullest device."""
    devices: Mapping[str, int] = field(hash=False)
    """The peak on each device."""
    tensors: tuple[TensorInfo, ...]
    """Those alive at the peak, largest first."""
    timeline: tuple[tuple[float, int], ...]
    """Seconds and bytes on the fullest device, thinned to the local highs if there are many."""
    _lines: tuple[Timeline, ...]
    _notes: tuple[str, ...]

    def __str__(self) -> str:
        devices = ", ".join(f"{name} {format_bytes(size)}" for name, size in self.devices.items())
        holders = text.by_layer(self.tensors, roles=True)
        return "\n".join(
            [
                f"Measured peak: {format_bytes(self.peak_bytes)} ({devices})",
                *text.paragraphs([f"At the peak: {text.by_role(self.tensors) or 'nothing'}"], 1),
                *text.section("By layer", holders, 12),
                *text.paragraphs(self._notes, 3),
            ]
        )

    def _timelines(self) -> Sequence[Timeline]:
        return self._lines

    def _rows(self) -> Sequence[TensorInfo]:
        return self.tensors
