"""Saves memory in `model.fit`, with one line."""

import images
import keras
from resnet import resnet

import memory_saving_gradients as msg

(pixels, labels), _ = images.load("digits")
model = resnet(depth=14)
model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

msg.enable(model)

model.fit(pixels[:256] / 255, labels[:256], batch_size=128)
print(msg.last_plan())
