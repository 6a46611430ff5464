"""Networks for images and volumes, at a batch of one."""

from typing import Any

import keras
from keras import layers


def _normalised(x: Any, norm: str | None) -> Any:
    if norm == "batch":
        return layers.BatchNormalization()(x)
    return layers.GroupNormalization(-1)(x) if norm == "instance" else x


def unet(side: int | None, rank: int = 2, norm: str | None = None, width: int = 0) -> keras.Model:
    """Four levels of two convolutions, over one channel, into 10 classes."""
    convolve, pool, enlarge = (
        getattr(layers, name.format(rank))
        for name in ("Conv{}D", "MaxPooling{}D", "Conv{}DTranspose")
    )
    widths = [(width or 16 * (rank - 1)) << level for level in range(4)]

    def block(x: Any, channels: int) -> Any:
        y = given = keras.Input(x.shape[1:], dtype=x.dtype)
        for _ in range(2):
            y = convolve(channels, 3, padding="same", use_bias=not norm)(y)
            y = layers.ReLU()(_normalised(y, norm))
        return keras.Model(given, y)(x)

    x = inputs = keras.Input((*[side] * rank, 1))
    skips = []
    for channels in widths[:-1]:
        skips.append(block(x, channels))
        x = pool()(skips[-1])
    x = block(x, widths[-1])
    for channels in widths[-2::-1]:
        x = block(layers.Concatenate()([skips.pop(), enlarge(channels, 2, 2)(x)]), channels)
    return keras.Model(inputs, convolve(10, 1)(x))


def upscaler(side: int | None, blocks: int = 16, width: int = 32) -> keras.Model:
    """Residual blocks at one resolution, a skip round them all, and a doubling at the end."""
    inputs = keras.Input((side, side, 3))
    x = first = layers.Conv2D(width, 3, padding="same")(inputs)
    for _ in range(blocks):
        given = keras.Input(x.shape[1:])
        inner = layers.Conv2D(width, 3, padding="same", activation="relu")(given)
        x = keras.Model(given, given + 0.1 * layers.Conv2D(width, 3, padding="same")(inner))(x)
    x = layers.Conv2D(12, 3, padding="same")(x + first)
    return keras.Model(inputs, layers.Conv2DTranspose(3, 2, 2)(x))
