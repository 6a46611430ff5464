"""A pre-activation ResNet for images of CIFAR's shape."""

import keras
from keras import layers


def residual_block(shape: tuple[int, ...], width: int, stride: int) -> keras.Model:
    """Two 3x3 convolutions and a shortcut, projected where the shape changes."""
    x = keras.Input(shape)
    active = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    y = layers.Conv2D(width, 3, stride, "same", use_bias=False)(active)
    y = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(y))
    y = layers.Conv2D(width, 3, 1, "same", use_bias=False)(y)
    shortcut = x if stride == 1 else layers.Conv2D(width, 1, stride, use_bias=False)(active)
    return keras.Model(x, y + shortcut)


def resnet(depth: int, classes: int = 10) -> keras.Sequential:
    """Three stages of widths 16, 32 and 64, each of (depth - 2) / 6 blocks."""
    if depth < 8 or (depth - 2) % 6:
        raise ValueError(f"The depth must be 6n + 2, such as 20, 32, 56 or 110, not {depth}.")
    stack = [layers.Conv2D(16, 3, padding="same", use_bias=False)]
    shape: tuple[int, ...] = (32, 32, 16)
    for width in (16, 32, 64):
        for _ in range((depth - 2) // 6):
            stack.append(residual_block(shape, width, stride=1 if shape[-1] == width else 2))
            shape = stack[-1].output_shape[1:]
    stack += [
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.GlobalAveragePooling2D(),
        layers.Dense(classes),
    ]
    return keras.Sequential([keras.Input((32, 32, 3)), *stack])
