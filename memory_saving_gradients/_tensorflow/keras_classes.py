"""Recognises Keras 3 and tf-keras objects without importing either."""

from typing import Any

import tensorflow as tf

_PACKAGES = ("keras", "tf_keras")


def keras_package(item: object) -> str | None:
    packages = (kind.__module__.partition(".")[0] for kind in type(item).__mro__)
    return next((package for package in packages if package in _PACKAGES), None)


def is_keras(item: object, class_name: str) -> bool:
    return any(
        kind.__name__ == class_name and kind.__module__.partition(".")[0] in _PACKAGES
        for kind in type(item).__mro__
    )


def sublayers(layer: Any) -> list[Any]:
    """A Keras layer and all those inside it."""
    return list(layer._flatten_layers())


def replica_number(replica: tf.distribute.ReplicaContext) -> Any:
    return replica._replica_id


def steps_per_execution(model: Any) -> int:
    with tf.init_scope():
        return int(tf.convert_to_tensor(model.steps_per_execution or 1))


def variables_of(model: Any) -> list[tf.Variable]:
    """With its optimizer's, and each replica's. The model need not be built."""
    state = getattr(getattr(model, "optimizer", None), "variables", ())
    found = list(state() if callable(state) else state)
    if keras_package(model) == "keras":
        found = [variable.value for variable in (*found, *model.variables)]
    else:
        for layer in sublayers(model):
            found += [*layer._trainable_weights, *layer._non_trainable_weights]
    parts = model.distribute_strategy.experimental_local_results
    own = (part for v in found if isinstance(v, tf.Variable) for part in parts(v))
    return list({id(variable): variable for variable in own}.values())
