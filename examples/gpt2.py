"""GPT-2 (Radford et al., 2019) in Keras, read from and written to its published files."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import safetensors.numpy
import tensorflow as tf
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from keras import layers

CONFIG, TOKENIZER, WEIGHTS = FILES = "config.json", "tokenizer.json", "model.safetensors"

# Settings of the format that this model does not vary. Absent ones have these values.
_FIXED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_WAY_OUT = (
    "Pass distilbert/distilgpt2, openai-community/gpt2, or a folder with a GPT-2 model's "
    f"{', '.join(FILES)}."
)


class Block(layers.Layer):
    def __init__(self, config: dict[str, Any], name: str) -> None:
        super().__init__(name=name)
        width, self.heads = config["n_embd"], config["n_head"]
        hidden = config.get("n_inner") or 4 * width
        self.parts = {
            "ln_1": _normalisation(config),
            "attn.c_attn": _dense(width, 3 * width),
            "attn.c_proj": _dense(width, width),
            "ln_2": _normalisation(config),
            "mlp.c_fc": _dense(width, hidden),
            "mlp.c_proj": _dense(hidden, width),
        }
        self.drop_attention = layers.Dropout(config["attn_pdrop"])
        self.drop_residual = layers.Dropout(config["resid_pdrop"])
        self.built = True

    def call(self, x: tf.Tensor, future: tf.Tensor) -> tf.Tensor:
        parts, size = self.parts, x.shape[-1] // self.heads
        split = [tf.shape(x)[0], tf.shape(x)[1], self.heads, size]
        query, key, value = (
            tf.transpose(tf.reshape(part, split), [0, 2, 1, 3])
            for part in tf.split(parts["attn.c_attn"](parts["ln_1"](x)), 3, axis=-1)
        )
        attention = tf.nn.softmax(tf.matmul(query * size**-0.5, key, transpose_b=True) + future)
        mixed = tf.transpose(self.drop_attention(attention) @ value, [0, 2, 1, 3])
        x += self.drop_residual(parts["attn.c_proj"](tf.reshape(mixed, tf.shape(x))))
        hidden = tf.nn.gelu(parts["mlp.c_fc"](parts["ln_2"](x)), approximate=True)
        return x + self.drop_residual(parts["mlp.c_proj"](hidden))


class GPT2(keras.Model):
    """Maps tokens to the logits of each one's successor."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(name="gpt2")
        self.tokens = self.add_weight((config["vocab_size"], config["n_embd"]), "zeros")
        self.positions = self.add_weight((config["n_positions"], config["n_embd"]), "zeros")
        self.drop = layers.Dropout(config["embd_pdrop"])
        self.blocks = [Block(config, f"block_{index}") for index in range(config["n_layer"])]
        self.last = _normalisation(config)
        self.built = True

    def call(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Keras hands `training` on to the dropout layers, if this method takes it."""
        steps = tf.range(tf.shape(ids)[1])
        future = tf.where(steps[None, :] > steps[:, None], -1e9, 0.0)
        table = tf.convert_to_tensor(self.tokens)
        x = self.drop(tf.gather(table, ids) + self.positions[: tf.size(steps)])
        for block in self.blocks:
            x = block(x, future)
        return tf.matmul(self.last(x), table, transpose_b=True)

    def published_weights(self) -> Iterator[tuple[str, Any]]:
        """Each variable, under its name in the published files."""
        yield from (("wte.weight", self.tokens), ("wpe.weight", self.positions))
        named = {f"h.{i}.{n}": p for i, b in enumerate(self.blocks) for n, p in b.parts.items()}
        for name, layer in {**named, "ln_f": self.last}.items():
            yield from zip((f"{name}.weight", f"{name}.bias"), layer.weights, strict=True)


def _dense(inputs: int, outputs: int) -> layers.Layer:
    layer = layers.Dense(outputs, kernel_initializer="zeros")
    layer.build((None, None, inputs))
    return layer


def _normalisation(config: dict[str, Any]) -> layers.Layer:
    layer = layers.LayerNormalization(epsilon=config["layer_norm_epsilon"])
    layer.build((None, None, config["n_embd"]))
    return layer


def fetch(source: str, file: str) -> Path:
    """One of a model's files, from a folder or else from Hugging Face."""
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise ValueError(f"The folder {folder} has no {file}. {_WAY_OUT}")
        return folder / file
    try:
        return Path(hf_hub_download(source, file))
    except (HfHubHTTPError, OSError, ValueError) as error:
        raise ValueError(
            f"{source!r} is not a folder, and Hugging Face gave no {file} for it "
            f"({type(error).__name__}). {_WAY_OUT}"
        ) from error


def read_config(source: str) -> dict[str, Any]:
    path = fetch(source, CONFIG)
    try:
        config: dict[str, Any] = dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not JSON settings ({error}). Download it again.") from error
    for name, value in {"model_type": "gpt2", **_FIXED}.items():
        if (given := config.get(name, _FIXED.get(name))) != value:
            raise ValueError(f"{source} has {name}={given!r}, not GPT-2's {value!r}. {_WAY_OUT}")
    return config


def load(source: str) -> GPT2:
    config, path = read_config(source), fetch(source, WEIGHTS)
    try:
        model = GPT2(config)
    except KeyError as error:
        raise ValueError(f"The {CONFIG} of {source} lacks {error}. {_WAY_OUT}") from error
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            prefix = "transformer." if "transformer.wte.weight" in list(stored.keys()) else ""
            for name, variable in model.published_weights():
                variable.assign(stored.get_tensor(prefix + name).astype("float32"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(
            f"{path} is cut off, or does not match its {CONFIG} ({error}). Download it again."
        ) from error
    return model


def save(model: GPT2, source: str, folder: Path) -> None:
    """Writes a folder that `load` and the transformers library both read."""
    arrays = {f"transformer.{name}": v.numpy() for name, v in model.published_weights()}
    safetensors.numpy.save_file(arrays, folder / WEIGHTS, metadata={"format": "pt"})
    for file in (CONFIG, TOKENIZER):
        shutil.copyfile(fetch(source, file), folder / file)
