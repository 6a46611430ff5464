"""Saves memory in a training loop of your own, within a budget."""

import images
import keras
import tensorflow as tf
from resnet import resnet

import memory_saving_gradients as msg

(pixels, labels), _ = images.load("digits")
model, optimizer = resnet(depth=14), keras.optimizers.Adam()
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with msg.GradientTape(memory_budget=0.6) as tape:
        loss = cross_entropy(y, model(x / 255, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


for x, y in tf.data.Dataset.from_tensor_slices((pixels.astype("f4"), labels)).batch(128).take(4):
    print(f"loss {train_step(x, y):.3f}")
print(msg.last_plan())
