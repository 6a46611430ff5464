"""Labelled images of CIFAR's shape: CIFAR-10 itself, or scikit-learn's digits."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Split = tuple[NDArray[Any], NDArray[Any]]

_RECORD = 1 + 3 * 32 * 32
_LAYOUT = (
    f"The binary version of CIFAR-10 has records of {_RECORD} bytes: a label, then the pixels."
)


def load(source: str) -> tuple[Split, Split]:
    """The training and test splits, with pixels from 0 to 255."""
    if source == "digits":
        return _digits()
    if source == "cifar10":
        return _download()
    folder = Path(source).expanduser()
    training = sorted(folder.glob("data_batch_*.bin"))
    if not training or not (folder / "test_batch.bin").is_file():
        raise ValueError(
            f"{folder} is not a folder with data_batch_*.bin and test_batch.bin. Pass the unpacked "
            "binary version of CIFAR-10 (cifar-10-batches-bin), or 'cifar10' to download it."
        )
    return _read(training), _read([folder / "test_batch.bin"])


def _read(paths: list[Path]) -> Split:
    parts = []
    for path in paths:
        raw = np.fromfile(path, np.uint8)
        if not raw.size or raw.size % _RECORD:
            raise ValueError(
                f"{path} is cut off or in another format: it has {raw.size} bytes. {_LAYOUT} "
                "Download it again."
            )
        records = raw.reshape(-1, _RECORD)
        if (wrong := np.flatnonzero(records[:, 0] > 9)).size:
            raise ValueError(
                f"{path} is not CIFAR-10: record {wrong[0] + 1} has the label "
                f"{records[wrong[0], 0]}, and labels run from 0 to 9. {_LAYOUT}"
            )
        parts.append(records)
    records = np.concatenate(parts)
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0]


def _download() -> tuple[Split, Split]:
    import keras

    try:
        (train, train_labels), (test, test_labels) = keras.datasets.cifar10.load_data()
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        raise ValueError(
            f"Could not download CIFAR-10 ({error}). Pass its folder instead."
        ) from error
    return (train, train_labels.ravel()), (test, test_labels.ravel())


def _digits() -> tuple[Split, Split]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.kron(digits.images[..., None] * 255 / 16, np.ones((1, 4, 4, 3))).astype(np.uint8)
    test = np.arange(len(images)) % 5 == 0
    return (images[~test], digits.target[~test]), (images[test], digits.target[test])
