"""Recognises Keras 3 and tf-keras objects without importing either."""

from typing import Any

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
