"""The self-contained HTML page. Every name goes in escaped."""

from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from .tensors import TensorInfo, Timeline
from .units import format_bytes

# From the last timeline, which is the subject, back to those it is compared with.
COLOURS = ("#0b6bcb", "#c2570c", "#2e7d32", "#7b1fa2", "#5d4037", "#00838f", "#ad1457", "#616161")

_LEFT, _TOP, _WIDTH, _HEIGHT = 84, 34, 860, 220
_MOST_ROWS = 5000


def render_page(
    kind: str, summary: str, timelines: Sequence[Timeline], tensors: Sequence[TensorInfo]
) -> str:
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    shown = f"the {_MOST_ROWS} largest of {len(tensors)}" if tensors[_MOST_ROWS:] else len(tensors)
    return Template(template).substitute(
        title=f"Memory {kind.lower()}",
        summary=escape(summary),
        chart=_chart(timelines),
        count=shown,
        rows="\n".join(map(_row, tensors[:_MOST_ROWS])),
    )


def _row(tensor: TensorInfo) -> str:
    shape = " x ".join(map(str, tensor.shape))
    cells = (tensor.layer, tensor.op.rpartition("/")[2], tensor.role, shape, tensor.dtype)
    size = f'<td data-value="{tensor.bytes}">{format_bytes(tensor.bytes)}</td>'
    return f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}{size}</tr>"


def _chart(timelines: Sequence[Timeline]) -> str:
    longest = max((second for line in timelines for second in line.seconds), default=0) or 1
    highest = max((size for line in timelines for size in line.bytes), default=0) or 1
    parts = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = _LEFT + share * _WIDTH, _TOP + (1 - share) * _HEIGHT
        size_label, time_label = format_bytes(share * highest), f"{share * longest:.3g} s"
        parts += [
            f'<line x1="{_LEFT}" x2="{_LEFT + _WIDTH}" y1="{y}" y2="{y}"/>',
            f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{size_label}</text>',
            f'<text x="{x}" y="{_TOP + _HEIGHT + 20}" text-anchor="middle">{time_label}</text>',
        ]
    for index, (line, colour) in enumerate(zip(reversed(timelines), COLOURS, strict=False)):
        points = " ".join(
            f"{_LEFT + second / longest * _WIDTH:.1f},{_TOP + (1 - size / highest) * _HEIGHT:.1f}"
            for second, size in zip(line.seconds, line.bytes, strict=True)
        )
        label = f"{line.label}: peak {format_bytes(max(line.bytes, default=0))}"
        parts += [
            f'<polyline points="{points}" stroke="{colour}"/>',
            f'<text x="{_LEFT + 300 * index}" y="16" style="fill: {colour}">{escape(label)}</text>',
        ]
    return "\n".join(parts)
