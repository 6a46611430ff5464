"""Other people's packages, unchanged but for the one line. They need the `packages` extra."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from . import measure  # isort: skip

import keras
import numpy as np
import tensorflow as tf

import memory_saving_gradients as msg

from . import apart, candidates, fitted
from .candidates import Row

Step = Callable[[], Any]
# Gets the options for the one line, or None to leave it out.
Program = Callable[..., Step]


def _stardist(shape: tuple[int, ...], options: dict[str, Any] | None, grid: int = 1) -> Any:
    """Its default model, and its own volume and mask mirrored out to this shape."""
    from csbdeep.utils import normalize
    from stardist.data import test_image_nuclei_3d
    from stardist.models import Config3D, StarDist3D

    image, mask = test_image_nuclei_3d(return_mask=True)
    pads = [(0, wanted - side) for wanted, side in zip(shape, image.shape, strict=True)]
    model = StarDist3D(Config3D(train_patch_size=shape, grid=(grid,) * 3), basedir=None)
    model.prepare_for_training()
    if options is not None:
        msg.enable(model.keras_model, **options)
    return model, normalize(np.pad(image, pads, "reflect")), np.pad(mask, pads, "reflect")


def stardist_training(options: dict[str, Any] | None) -> Step:
    from stardist.models.model3d import StarDistData3D
    from stardist.rays3d import rays_from_json

    model, image, mask = _stardist(shape := (48, 64, 64), options)
    rays, network = rays_from_json(model.config.rays_json), model.keras_model
    batch = StarDistData3D([image], [mask], 1, rays, length=1, patch_size=shape)[0]
    network.optimizer.learning_rate = 0.0

    def step() -> Any:
        network.train_on_batch(*batch)
        return measure.moments(network.optimizer)

    return step


def stardist_prediction(
    shape: tuple[int, ...], grid: int, options: dict[str, Any] | None, **settings: Any
) -> Step:
    """It predicts 97 numbers at every `grid`th voxel of each axis, which no plan can shrink."""
    model, image, _ = _stardist(shape, options, grid)
    return partial(model.predict, image, show_tile_progress=False, **settings)


def deepxde(options: dict[str, Any] | None) -> Step:
    """Burgers' equation at 100,000 points in one batch, with six layers of 64."""
    os.environ["DDE_BACKEND"] = "tensorflow"
    import deepxde as dde

    def residual(x: Any, u: Any) -> Any:
        along, in_time = (dde.grad.jacobian(u, x, i=0, j=axis) for axis in (0, 1))
        return in_time + u * along - 0.01 / np.pi * dde.grad.hessian(u, x, i=0, j=0)

    place = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    conditions = [
        dde.icbc.DirichletBC(place, lambda _: 0, lambda _, is_there: is_there),
        dde.icbc.IC(place, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, is_there: is_there),
    ]
    data = dde.data.TimePDE(place, residual, conditions, 100_000, 80, 160)
    model = dde.Model(data, dde.nn.FNN([2, *[64] * 6, 1], "tanh", "Glorot normal"))
    optimizer = keras.optimizers.Adam(0.0)

    def step() -> Any:
        model.train_step(data.train_x, None, None)
        return measure.moments(optimizer)

    line = None if options is None else msg.patch(**options)
    model.compile(optimizer, verbose=0)
    model.train(iterations=1, verbose=0)
    if line:
        line.undo()
    return step


def _taped(model: Any, inputs: dict[str, Any], options: dict[str, Any] | None) -> Step:
    model(inputs)
    return candidates.taped(
        model, lambda given: tf.reduce_mean(model(given, training=True).loss), inputs, options
    )


def _tokens(*shape: int) -> tf.Tensor:
    return tf.random.stateless_uniform(shape, (0, 0), 3, 4000, tf.int32)


def whisper(options: dict[str, Any] | None) -> Step:
    """Four layers and two, of width 128, on two clips of 30 s."""
    import transformers

    sizes = {
        f"{side}coder_{name}": size
        for side in ("en", "de")
        for name, size in (("attention_heads", 4), ("ffn_dim", 512))
    }
    marks = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        4000, d_model=128, encoder_layers=4, decoder_layers=2, **sizes, **marks
    )
    sound = tf.random.stateless_uniform((2, 80, 3000), (0, 0))
    inputs = {"input_features": sound, "labels": _tokens(2, 64)}
    return _taped(transformers.TFWhisperForConditionalGeneration(config), inputs, options)


def t5(options: dict[str, Any] | None) -> Step:
    """Six layers and six, of width 128, with dropout, from 1,024 tokens to 256."""
    import transformers

    config = transformers.T5Config(4000, 128, 32, 512, 6, num_heads=4, decoder_start_token_id=0)
    inputs = {"input_ids": _tokens(2, 1024), "labels": _tokens(2, 256)}
    return _taped(transformers.TFT5ForConditionalGeneration(config), inputs, options)


# Each has the share of the plain step's measured peak that is its limit, in bytes.
_PROGRAMS: dict[str, tuple[Program, float]] = {
    "StarDist training": (stardist_training, 0.22),
    "StarDist prediction": (partial(stardist_prediction, (48, 64, 64), 1), 0.8),
    "StarDist prediction at grid 2": (partial(stardist_prediction, (48, 256, 128), 2), 0.4),
    "StarDist prediction of a long volume": (
        partial(stardist_prediction, (32, 4096, 64), 2),
        0.275,
    ),
    "DeepXDE": (deepxde, 0.1),
    "Whisper": (whisper, 0.15),
    "T5": (t5, 0.25),
    "VoxelMorph at 64": (partial(fitted.voxelmorph, (64, 64, 64)), 0.3),
    "VoxelMorph": (partial(fitted.voxelmorph, (160, 192, 224)), 0.3),
    "Recommenders": (fitted.retrieval, 0.1),
    "VAEBackbone": (fitted.autoencoder, 0.25),
    "keras-tcn": (fitted.temporal, 0.25),
    "segmentation-models": (fitted.pyramid, 0.3),
}


# TensorFlow must know as it is imported that `tf.keras` is to be tf-keras.
_ON_TF_KERAS = ("VoxelMorph", "Recommenders", "segmentation-models")
# A CPU takes many minutes for each step of these.
_FOR_A_CARD = ("VoxelMorph",)


def packages(rounds: int) -> Iterator[Row]:
    """StarDist's default 3-D model runs on 48 x 64 x 64 voxels, and at grid 2 on 48 x 256 x 128.

    The long volume is 32 x 4,096 x 64, at grid 2.

    DeepXDE solves Burgers' equation at 100,000 points. Whisper and T5 have width 128.
    `benchmarks/fitted.py` describes the rest. The errors are those of gradients, or of predictions.

    StarDist's prediction is itself much of its peak, which bounds the saving: it passes 4x only on
    the long volume, where its own `n_tiles` is quicker. That joins the result outside TensorFlow,
    and so scales further, but recomputes the whole network's overlap and must be chosen by hand.
    T5's floor is set by its stateful dropout and the sparse gradient of its position bias, which
    stay whole.

    Errors above 1e-5 are float32's. StarDist's gradients are no further from float64 than stock's
    are. T5's equal stock's bit for bit with Grappler off. In segmentation-models, stock's own
    gradients change as much when the input moves by 1e-6, since some ReLUs then fall otherwise.
    """
    names = (name for name in _PROGRAMS if name not in _FOR_A_CARD)
    return apart.each(_package, names, rounds, _keras_for)


def on_a_card(_: int) -> Iterator[Row]:
    """VoxelMorph at its usual size of 160 x 192 x 224, without XLA."""
    return apart.each(_package, _FOR_A_CARD, 0, _keras_for)


def _keras_for(name: str) -> dict[str, str]:
    return {"TF_USE_LEGACY_KERAS": "1"} if name.startswith(_ON_TF_KERAS) else {}


def _package(name: str, rounds: int) -> list[Row]:
    def measured(label: str, program: Program, options: dict[str, Any] | None) -> Any:
        keras.utils.set_random_seed(0)
        return candidates.measured(label, program(options))

    measure.device()
    program, share = _PROGRAMS[name]
    field = [measured("plain", program, None), measured("default", program, {})]
    limit = round(share * field[0].peak / measure.MIB)
    field.append(measured(f"budget {limit} MiB", program, {"memory_budget": limit * measure.MIB}))
    if "prediction" in name:
        if "long" not in name:  # Its floor, in tiles of one row, takes minutes a step.
            field.append(measured("budget 0", program, {"memory_budget": 0}))
        field.append(measured("`n_tiles=(1, 4, 4)`", partial(program, n_tiles=(1, 4, 4)), None))
    return candidates.compare(name, field, [], rounds)
