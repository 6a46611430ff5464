"""Plans and profiles as one screen of text."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .tensors import TensorInfo
from .units import format_bytes

_WIDTH = 100
_NAME_WIDTH = 60


def section(title: str, rows: Sequence[str], most: int) -> list[str]:
    """A title over its first rows. Nothing, if there are no rows."""
    more = f" (first {most} of {len(rows)})" if len(rows) > most else ""
    return [f"{title}{more}:", *(f"  {row}"[:_WIDTH] for row in rows[:most])] if rows else []


def paragraphs(notes: Sequence[str], most: int) -> list[str]:
    shown = [*notes[:most], *([f"And {len(notes) - most} more notes."] if notes[most:] else [])]
    return [line for note in shown for line in textwrap.wrap(note, _WIDTH, max_lines=3)]


def in_full(notes: Sequence[str]) -> list[str]:
    """A reason that is cut short is of no use. Op names stay in one piece, to be searched for."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [line for note in notes for line in wrapper.wrap(note)]


def by_layer(tensors: Iterable[TensorInfo], roles: bool) -> list[str]:
    """One row for each run of like layers, such as dense_1 and dense_2, largest first."""
    groups: dict[tuple[str, str], list[TensorInfo]] = defaultdict(list)
    for tensor in tensors:
        groups[_pattern(tensor.layer or tensor.op), tensor.role].append(tensor)
    rows = []
    for (pattern, role), group in sorted(groups.items(), key=lambda item: -_total(item[1])):
        names = {tensor.layer or tensor.op for tensor in group}
        line = shortened(f"  {group[0].line}", _NAME_WIDTH // 2).rstrip()
        name = names.pop() if len(names) == 1 else pattern + "*"
        name = shortened(name, _NAME_WIDTH + 6 - max(len(line), 6)) + line
        kind = f"{role:<11}" if roles else ""
        rows.append(f"{format_bytes(_total(group)):>10}  {len(group):>4} x  {kind}{name}")
    return rows


def by_role(tensors: Iterable[TensorInfo]) -> str:
    totals: dict[str, int] = defaultdict(int)
    for tensor in tensors:
        totals[tensor.role] += tensor.bytes
    largest = sorted(totals.items(), key=lambda item: -item[1])
    return ", ".join(f"{role} {format_bytes(size)}" for role, size in largest)


def _pattern(name: str) -> str:
    return re.sub(r"_?\d+(?=/|$)", "", name)


def _total(tensors: Iterable[TensorInfo]) -> int:
    return sum(tensor.bytes for tensor in tensors)


def shortened(name: str, width: int = _NAME_WIDTH) -> str:
    return name if len(name) <= width else "..." + name[3 - width :]
