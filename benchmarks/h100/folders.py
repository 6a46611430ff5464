"""Writes the folder that `xla_gpu.py run` reads: programs that take the same arguments."""

from pathlib import Path
from typing import Any

import numpy as np


def save(folder: Path, programs: dict[str, str], arguments: list[Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for label, text in programs.items():
        (folder / f"{label}.mlir").write_text(text, encoding="utf-8")
    np.savez(folder / "arguments.npz", *arguments)
