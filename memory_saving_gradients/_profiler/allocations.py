"""Records every allocation made during a call, with TensorFlow's profiler."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf

from .._tensorflow import cards, runtime

PINNED = "pinned host"


@dataclass(frozen=True)
class Event:
    seconds: float
    device: str
    address: int
    change: int
    """Bytes allocated, or freed if negative."""
    asked: int
    """The same, without the allocator's rounding."""
    in_use: int
    """The allocator's own count afterwards."""
    op: str
    shape: tuple[int, ...]
    dtype: str
    is_scratch: bool


@dataclass
class Recording:
    events: list[Event] = field(default_factory=list)
    used_xla: bool = False
    bare_peaks: dict[str, int] = field(default_factory=dict)
    """Of the GPUs whose allocator reports no events."""


@contextlib.contextmanager
def recording(is_brief: bool = False) -> Iterator[Recording]:
    """The recording is filled in on leaving the block. A brief one resets no counter."""
    result, options = Recording(), tf.profiler.experimental.ProfilerOptions(device_tracer_level=0)
    with tempfile.TemporaryDirectory() as folder:
        try:
            tf.profiler.experimental.start(folder, options if is_brief else None)
        except tf.errors.AlreadyExistsError as error:
            raise RuntimeError(
                "TensorFlow's profiler is already running. Stop it first."
            ) from error
        try:
            with contextlib.nullcontext() if is_brief else _bare_peaks(result.bare_peaks):
                yield result
        finally:
            tf.profiler.experimental.stop()
        for path in Path(folder).rglob("*.xplane.pb"):
            for plane in runtime.parse_trace(path.read_bytes()).planes:
                _read_plane(plane, result)
    result.events.sort(key=lambda event: event.seconds)


@contextlib.contextmanager
def _bare_peaks(peaks: dict[str, int]) -> Iterator[None]:
    memory, before = tf.config.experimental, {}
    gpus = (f"/gpu:{index}" for index, _ in enumerate(tf.config.list_logical_devices("GPU")))
    for gpu in filter(cards.allocates_exactly, gpus):
        memory.reset_memory_stats(gpu)
        before[gpu] = memory.get_memory_info(gpu)["current"]
    yield
    peaks.update({gpu: memory.get_memory_info(gpu)["peak"] - held for gpu, held in before.items()})


def _read_plane(plane: Any, result: Recording) -> None:
    names = {number: metadata.name for number, metadata in plane.event_metadata.items()}
    labels = {number: metadata.name for number, metadata in plane.stat_metadata.items()}
    signs = {"MemoryAllocation": 1, "MemoryDeallocation": -1}
    result.used_xla |= any(
        re.search(r"XlaLaunch$|XlaRun$|[CG]puExecutable::|^notTraced-xla$", name)
        for name in (*names.values(), *labels.values())
    )
    for line in plane.lines:
        for event in line.events:
            if sign := signs.get(names[event.metadata_id]):
                stats = {labels[stat.metadata_id]: _value(stat, labels) for stat in event.stats}
                result.events.append(
                    _event(line.timestamp_ns / 1e9 + event.offset_ps / 1e12, sign, stats)
                )


def _value(stat: Any, labels: dict[int, str]) -> Any:
    kind = stat.WhichOneof("value")
    return labels[stat.ref_value] if kind == "ref_value" else kind and getattr(stat, kind)


def _event(seconds: float, sign: int, stats: dict[str, Any]) -> Event:
    allocator = stats["allocator_name"]
    gpu = re.match(r"GPU_(\d+)", allocator)
    dtype = stats.get("data_type")
    return Event(
        seconds,
        f"/gpu:{gpu[1]}" if gpu else PINNED if allocator.startswith("gpu_host") else "/cpu:0",
        stats["addr"],
        sign * stats["allocation_bytes"],
        sign * stats["requested_bytes"],
        stats["bytes_allocated"],
        str(stats.get("tf_op") or "unknown"),
        tuple(map(int, re.findall(r"\d+", str(stats.get("shape") or "")))),
        tf.as_dtype(dtype).name if dtype else "",
        stats.get("region_type") == "temp",
    )
