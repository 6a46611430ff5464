"""Reads microscopy volumes and their masks from TIFF files."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from scipy import ndimage

Volume = NDArray[Any]


def read_image(path: Path) -> Volume:
    """With the axes Z, Y, X and channels."""
    try:
        with tifffile.TiffFile(path) as file:
            first, *others = file.series
            volume, axes = first.asarray(), first.axes
    except Exception as error:  # A damaged file makes each codec raise an error of its own.
        raise ValueError(f"Cannot read {path}: {error}. Pass a TIFF file of a volume.") from error
    channels = [at for at, name in enumerate(axes) if name in "CS"]
    if others or volume.ndim - len(channels) != 3 or channels[1:]:
        raise ValueError(
            f"{path} is not one volume: it has {1 + len(others)} series, the first with the axes "
            f"{axes} and the shape {volume.shape}. Save one stack with the axes ZYX or ZCYX."
        )
    if volume.dtype.kind not in "biuf" or not np.isfinite(volume).all():
        raise ValueError(f"{path} has values that are not finite and real. Replace them.")
    return np.moveaxis(volume, channels[0], -1) if channels else volume[..., None]


def read_mask(path: Path, image: Volume) -> Volume:
    """0 is the background, each nucleus has a number of its own, and negative is unlabelled."""
    mask, shape = read_image(path), image.shape[:3]
    if mask.shape != (*shape, 1):
        found = mask.shape if mask.shape[3] > 1 else mask.shape[:3]
        raise ValueError(
            f"{path} has the shape {found}, and its image {shape}. Pass a mask with one label for "
            "each voxel, and the masks in the order of the images."
        )
    labels = mask[..., 0].astype(np.int32)
    if (labels != mask[..., 0]).any() or labels.max() < 1:
        raise ValueError(
            f"{path} has no labels. Number each nucleus with a whole number from 1 up."
        )
    is_binary = len(np.unique(labels[labels > 0])) == 1
    if is_binary and (count := ndimage.label(labels > 0)[1]) > 1:
        raise ValueError(f"{path} has one label for {count} objects. Give each its own number.")
    return labels
