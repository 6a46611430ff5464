"""Random runs of small Keras models with seeded draws, on batches of changing sizes."""

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from hypothesis import strategies as st

import memory_saving_gradients as msg

WIDTH = 4
_shape = tf.shape


def _in_a_branch(h):
    return tf.cond(tf.size(h) > 0, lambda: h + tf.random.normal(_shape(h)), lambda: h)


DRAWS = {
    "normal": lambda h: h + tf.random.normal(_shape(h)) / 2,
    "uniform": lambda h: tf.nn.dropout(h, 0.25, seed=3),
    "truncated": lambda h: h + tf.random.truncated_normal(_shape(h)[-1:]),
    "integers": lambda h: h * tf.cast(tf.random.uniform(_shape(h), 1, 3, tf.int32), h.dtype),
    "in a function": None,
    "dropout": None,
    "seeded dropout": None,
    # The places of these two in their streams cannot be kept outside their kernels.
    "gamma": lambda h: h * tf.random.gamma([WIDTH], 9.0, 9.0),
    "in a branch": _in_a_branch,
}


def _layer(k, kind):
    if kind.endswith("dropout"):
        return k.layers.Dropout(0.25, seed=None if kind == "dropout" else 5)
    draw = DRAWS[kind] or tf.function(DRAWS["normal"], autograph=False)

    class Noise(k.layers.Layer):
        def call(self, h):
            return draw(h)

        def compute_output_shape(self, shape):
            return shape

    return Noise()


def sequential(k, is_decorated, summary=lambda predictions: predictions):
    """A class of model with steps of its own, which may each be a `tf.function`."""
    wrap = tf.function if is_decorated else lambda step: step

    class Model(k.Sequential):
        @wrap
        def train_step(self, data):
            return k.Sequential.train_step(self, data)

        @wrap
        def test_step(self, data):
            return k.Sequential.test_step(self, data)

        @wrap
        def predict_step(self, data):
            return summary(k.Sequential.predict_step(self, data))

    return Model


def model_of(k, draws, is_decorated, is_wide):
    model = sequential(k, is_decorated, lambda predictions: tf.reduce_mean(predictions, 1))
    layers = [one for kind in draws for one in (k.layers.Dense(WIDTH, "tanh"), _layer(k, kind))]
    layers += [k.layers.Dense(2**15 if is_wide else WIDTH, "tanh")]
    return model([k.Input((None, WIDTH)), *layers, k.layers.Dense(WIDTH)])


def batches_of(lengths):
    rng = np.random.default_rng(0)
    return [tuple(rng.normal(size=(2, 2, n, WIDTH)).astype("f4")) for n in lengths]


def dataset_of(batches):
    spec = (tf.TensorSpec((None, None, WIDTH)),) * 2
    made = tf.data.Dataset.from_generator(lambda: iter(batches), output_signature=spec)
    return made.apply(tf.data.experimental.assert_cardinality(len(batches)))


def run(is_ours, package, draws, is_decorated, steps, lengths, actions, replans, is_wide=False):
    """The results of each action, and the weights. Ours plans again after the `replans` batches.

    A wide model has a budget that only chunks meet. One with no draws is compiled, as XLA's follow no seed.
    """
    k = {"keras": keras, "tf_keras": tf_keras}[package]
    k.utils.set_random_seed(1)
    model, batches, results = model_of(k, draws, is_decorated, is_wide), batches_of(lengths), []
    model.compile(
        k.optimizers.SGD(1e-3 if is_wide else 0.1),
        "mse",
        steps_per_execution=steps,
        jit_compile=not draws,
    )
    if is_ours:
        msg.enable(model, memory_budget="16MiB" if is_wide else None)

    def replan(batch, logs=None):
        """As a measured step, or other tensors on the device, would have it."""
        if is_ours and batch in replans:
            for runner in model.train_step.enabled._runners.values():
                runner.forget()

    how = {"verbose": 0, "callbacks": [k.callbacks.LambdaCallback(on_train_batch_end=replan)]}
    for action in actions:
        if action == "fit":
            results.append(model.fit(dataset_of(batches), shuffle=False, **how).history["loss"])
        elif action == "by batch":
            results += [model.train_on_batch(*batch) for batch in batches]
        elif action == "seed":
            k.utils.set_random_seed(2)
        else:
            results.append(getattr(model, action)(dataset_of(batches), verbose=0))
    return results, model.get_weights()


runs = st.fixed_dictionaries(
    {
        "package": st.sampled_from(["keras", "tf_keras"]),
        "draws": st.lists(st.sampled_from(sorted(DRAWS)), max_size=2),
        "is_wide": st.sampled_from([False, False, True]),
        "is_decorated": st.booleans(),
        "steps": st.sampled_from([1, 1, 2, 3]),
        "lengths": st.lists(st.sampled_from([4, 4, 5, 16, 64]), min_size=3, max_size=7),
        "actions": st.lists(
            st.sampled_from(["fit", "fit", "by batch", "evaluate", "predict", "seed"]),
            min_size=2,
            max_size=3,
        ),
        "replans": st.sets(st.integers(0, 6), max_size=2),
    }
)
