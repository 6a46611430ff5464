"""Trains a ResNet with memory-saving gradients, and compares a step with a plain one."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import counting  # isort: skip

import images
import keras
import numpy as np
import tensorflow as tf
from resnet import resnet
from tqdm import trange

import memory_saving_gradients as msg


def make_step(model: keras.Sequential, checkpoints: str) -> Callable[..., Any]:
    @tf.function
    def step(pixels: tf.Tensor, labels: tf.Tensor) -> Any:
        x = scaled(pixels)
        for index, layer in enumerate(model.layers):
            x = layer(x, training=True)
            if checkpoints == "collection" and index % 2 == 0:
                msg.mark(x)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x))
        if checkpoints == "plain":
            return loss, tf.gradients(loss, model.trainable_variables)
        return loss, msg.gradients(loss, model.trainable_variables, checkpoints=checkpoints)

    return step


def scaled(pixels: Any) -> tf.Tensor:
    return tf.cast(pixels, tf.float32) / 127.5 - 1


def train(
    model: keras.Model, step: Callable[..., Any], data: images.Split, size: int, steps: int
) -> None:
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps))
    update = tf.function(lambda gradients: optimizer.apply(gradients, model.trainable_variables))
    rng = np.random.default_rng(0)
    for _ in (bar := trange(steps, desc="training")):
        chosen = rng.integers(len(data[1]), size=size)
        loss, gradients = step(data[0][chosen], data[1][chosen].astype(np.int32))
        update(gradients)
        bar.set_postfix(loss=f"{loss:.3f}")


def compare(steps: dict[str, Callable[..., Any]], *batch: Any) -> None:
    peaks = {name: msg.profile(step, *batch).peak_bytes for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(5):
        for name, step in steps.items():
            start = time.perf_counter()
            step(*batch)[1][0].numpy()
            times[name].append(time.perf_counter() - start)
    print(f"{'gradients':<12}{'peak memory':>14}{'step time':>12}")
    for name in steps:
        print(
            f"{name:<12}{peaks[name] / 2**20:>10.1f} MiB{statistics.median(times[name]):>10.3f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=20, help="6n + 2 (default: 20)")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument(
        "--checkpoints",
        choices=["auto", "memory", "speed", "collection", "plain"],
        default="auto",
        help="the strategy; plain trains with tf.gradients",
    )
    parser.add_argument("--steps", type=int, default=70)
    parser.add_argument(
        "--data", default="digits", help="digits, cifar10 (downloads), or a folder of .bin files"
    )
    options = parser.parse_args()
    if min(options.batch_size, options.steps) < 1:
        parser.error("--batch-size and --steps must be at least 1")

    counting.reserve()
    keras.utils.set_random_seed(0)
    try:
        training, (test_pixels, test_labels) = images.load(options.data)
        model = resnet(options.depth)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")

    ours = "auto" if options.checkpoints == "plain" else options.checkpoints
    steps = {name: make_step(model, name) for name in ("plain", ours)}
    train(model, steps[options.checkpoints], training, options.batch_size, options.steps)
    predicted = model.predict(scaled(test_pixels), options.batch_size, verbose=0).argmax(axis=1)
    print(f"Test accuracy: {np.mean(predicted == test_labels):.1%} on {len(predicted)} images")
    chosen = np.arange(options.batch_size) % len(training[1])
    compare(steps, training[0][chosen], training[1][chosen].astype(np.int32))


if __name__ == "__main__":
    main()
