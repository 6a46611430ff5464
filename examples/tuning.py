"""What the training examples share: a text, its windows, the output folder and the errors."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

Ids = NDArray[np.int32]

SCORED_WINDOWS = 4


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Pass a text file.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty. Pass a file with the text to train on.")
    return text


def check_length(length: int, ids: Ids) -> None:
    if len(ids) <= length:
        raise ValueError(
            f"The text is too short: it has {len(ids)} tokens, and --length {length} needs "
            f"{length + 1}. Pass a longer text, or lower --length."
        )


def output_folder(given: Path | None, stem: str, files: Sequence[str]) -> Path:
    """Made before training, so that a bad path costs no work."""
    numbered = (Path(f"{stem}-{number}") for number in itertools.count(1))
    folder = given or next(path for path in numbered if not any(path.glob("*")))
    if taken := [file for file in files if (folder / file).exists()]:
        raise ValueError(f"{folder} already holds a {taken[0]}. Pass another --output.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def windows(ids: Ids, starts: Any, length: int) -> tuple[Ids, Ids]:
    """Runs of tokens, and their successors."""
    rows = ids[np.add.outer(starts, np.arange(length + 1))]
    return rows[:, :-1], rows[:, 1:]


def scored_windows(ids: Ids, length: int) -> tuple[Ids, Ids]:
    return windows(ids, np.linspace(0, len(ids) - length - 1, SCORED_WINDOWS, dtype=int), length)


def run(
    parser: argparse.ArgumentParser, fine_tune: Callable[[argparse.Namespace], None], flags: str
) -> None:
    """`flags` are those that lower the memory."""
    options = parser.parse_args()
    for name in ("steps", "batch_size", "length"):
        if getattr(options, name, 1) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not 0 < options.learning_rate < 1:
        parser.error("--learning-rate must lie between 0 and 1")
    try:
        fine_tune(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    except tf.errors.ResourceExhaustedError:
        parser.exit(1, f"Out of memory. Lower {flags}.\n")
