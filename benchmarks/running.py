"""Runs one suite, and says on what."""

import importlib
import inspect
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any


def run(name: str, rounds: int) -> tuple[list[dict[str, Any]], str]:
    module, function = name.split(".")
    suite = getattr(importlib.import_module(f"benchmarks.{module}"), function)
    rows, notes = list(suite(rounds)), inspect.getdoc(suite) if inspect.isfunction(suite) else None
    return rows, "\n\n".join(filter(None, (_setting(rounds), notes)))


def _setting(rounds: int) -> str:
    versions = f"TensorFlow {version('tensorflow')} and Keras {version('keras')}"
    measure = importlib.import_module("benchmarks.measure")  # It imports TensorFlow.
    if measure.is_mock():
        return f"On the mock GPU, with {versions}."
    if cards := measure.tf.config.list_physical_devices("GPU"):
        name = measure.tf.config.experimental.get_device_details(cards[0]).get("device_name")
        return f"On {name}, with {versions}. Timed rows: {rounds} rounds."
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    processor = named[1] if named else platform.processor()
    cores = f"{os.cpu_count()} cores of {processor}"
    return f"On a CPU ({cores}), with {versions}. Timed rows: {rounds} rounds."
