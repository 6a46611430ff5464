"""Small models of many kinds, for holding plans against the allocator.

The estimates were tuned on `TUNED`. `UNSEEN` was measured only afterwards.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from . import models
from .recurrent import Skippable

Block = Callable[[Any], Any]
Builder = Callable[[], models.Workload]


def _stack(shape: tuple[int, ...], batch: int, count: int, block: Block) -> Builder:
    def build() -> models.Workload:
        x = inputs = keras.Input(shape)
        for _ in range(count):
            x = block(x)
        pooled = ops.mean(x, axis=tuple(range(1, len(x.shape) - 1))) if x.shape[2:] else x
        return models.workload(keras.Model(inputs, layers.Dense(10)(pooled)), batch)

    return build


def _mlp(activation: Any, count: int = 20) -> Builder:
    return _stack((64,), 8192, count, lambda x: layers.Dense(64, activation)(x))


def _attention(x: Any) -> Any:
    normed = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(4, 16)(normed, normed)
    return x + layers.Dense(64)(layers.Dense(256, "gelu")(x))


def _grouped_attention(x: Any) -> Any:
    normed = layers.RMSNormalization()(x)
    x = x + layers.GroupQueryAttention(16, 4, 2)(normed, normed, use_causal_mask=True)
    return x + layers.Dense(64)(layers.Dense(128, "silu")(x) * layers.Dense(128)(x))


def _row_slices(x: Any) -> Any:
    def swap(x: Any) -> Any:
        return tf.concat([tf.sin(x[4096:]), tf.sin(x[:4096])], 0)

    return layers.Lambda(swap, lambda shape: shape)(layers.Dense(64)(x))


def _separable(x: Any) -> Any:
    x = layers.ReLU(6)(layers.DepthwiseConv2D(3, padding="same")(x))
    return layers.Conv2D(32, 1, activation="relu")(x)


def _fused_normalisation(x: Any) -> Any:
    def normalise(x: Any) -> Any:
        return tf.compat.v1.nn.fused_batch_norm(x, tf.ones(16), tf.zeros(16))[0]

    return layers.ReLU()(layers.Lambda(normalise, lambda shape: shape)(layers.Conv2D(16, 1)(x)))


def _pooled(x: Any) -> Any:
    x = layers.MaxPooling2D(3, 1, "same")(layers.Conv2D(16, 1)(x))
    return layers.Activation("tanh")(x)


def _mixer(x: Any) -> Any:
    tokens = layers.Permute((2, 1))(layers.LayerNormalization()(x))
    x = x + layers.Permute((2, 1))(layers.Dense(64, "gelu")(tokens))
    return x + layers.Dense(64, "gelu")(layers.LayerNormalization()(x))


def _wavenet(x: Any) -> Any:
    filters, gates = (
        layers.Conv1D(32, 2, padding="causal", dilation_rate=4, activation=activation)(x)
        for activation in ("tanh", "sigmoid")
    )
    return x + layers.Conv1D(32, 1)(filters * gates)


def _excited(x: Any) -> Any:
    y = layers.Conv2D(32, 1, activation="hard_silu")(x)
    return x + y * layers.Dense(32, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))


def _convnext(x: Any) -> Any:
    y = layers.LayerNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
    return x + layers.Dense(32)(layers.Dense(128, "gelu")(y))


def _resampled(x: Any) -> Any:
    small = layers.Conv2D(16, 1, activation="elu")(layers.AveragePooling2D(2)(x))
    return x + layers.GroupNormalization(4)(layers.UpSampling2D(interpolation="bilinear")(small))


def _highway(x: Any) -> Any:
    gate = layers.Dense(64, "sigmoid")(x)
    return gate * layers.Dense(64, "relu")(x) + (1 - gate) * x


def _experts(x: Any) -> Any:
    experts = layers.EinsumDense("bd,edh->beh", (4, 64), "relu")(x)
    return x + ops.einsum("be,beh->bh", layers.Dense(4, "softmax")(x), experts)


TUNED: dict[str, Builder] = {
    "tanh": _mlp("tanh"),
    "selu": _mlp("selu"),
    "silu": _mlp("silu"),
    "GLU": _stack(
        (64,), 8192, 12, lambda x: x + layers.Lambda(keras.activations.glu)(layers.Dense(128)(x))
    ),
    "row slices": _stack((64,), 8192, 16, _row_slices),
    "attention": _stack((256, 64), 4, 8, _attention),
    "Conv3D": _stack(
        (16, 16, 16, 16), 8, 6, lambda x: layers.Conv3D(16, 3, 1, "same", activation="tanh")(x)
    ),
    "depthwise": _stack((32, 32, 32), 32, 10, _separable),
    "fused normalisation": _stack((32, 32, 16), 64, 12, _fused_normalisation),
    "max pooling": _stack((32, 32, 16), 64, 10, _pooled),
    "wide layers": _stack((512,), 512, 16, lambda x: layers.Dense(512, "gelu")(x)),
    "ResNet-20": lambda: models.by_name("resnet-20x64"),
    "GPT-4": lambda: models.by_name("gpt-4x4"),
    "U-Net": lambda: models.workload(models.unet(levels=3), 8),
    "unrolled LSTM": lambda: models.workload(models.unrolled_lstm(32, 64), 1024),
}
UNSEEN: dict[str, Builder] = {
    "mish": _mlp("mish", 12),
    "softplus": _mlp("softplus"),
    "PReLU and dropout": _stack(
        (64,), 8192, 10, lambda x: layers.Dropout(0.1)(layers.PReLU()(layers.Dense(64)(x)))
    ),
    "highway": _stack((64,), 8192, 10, _highway),
    "experts": _stack((64,), 4096, 10, _experts),
    "mixer": _stack((64, 64), 64, 6, _mixer),
    "WaveNet": _stack((1024, 32), 16, 8, _wavenet),
    "squeeze and excite": _stack((32, 32, 32), 16, 10, _excited),
    "ConvNeXt": _stack((32, 32, 32), 8, 8, _convnext),
    "resampling": _stack((32, 32, 16), 32, 8, _resampled),
    "grouped attention": _stack((256, 64), 4, 6, _grouped_attention),
    "DenseNet": lambda: models.workload(models.densenet(), 32),
    "stacked GRUs": _stack((100, 32), 128, 3, lambda x: layers.GRU(32, return_sequences=True)(x)),
    "conds": _stack((64,), 2048, 8, lambda x: Skippable()(x)),
}
