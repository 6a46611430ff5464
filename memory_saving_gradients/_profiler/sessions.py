"""Reads a Session's record of its allocations."""

from collections import defaultdict
from itertools import accumulate
from typing import Any

from .._target import device_name


def peak_memory(run_metadata: Any) -> dict[str, int]:
    """The most bytes that a traced `Session.run` held at once, by device, such as "/cpu:0".

    Run it with `options=tf.compat.v1.RunOptions(trace_level=FULL_TRACE)` and `run_metadata`.

    >>> v1 = tf.compat.v1
    >>> options, metadata = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
    >>> with tf.Graph().as_default(), v1.Session() as session:
    ...     noise = session.run(tf.random.normal([1000]), options=options, run_metadata=metadata)
    >>> max(msg.peak_memory(metadata).values()) >= 4000
    True
    """
    devices = run_metadata.step_stats.dev_stats
    if not devices:
        raise ValueError(
            "This RunMetadata holds no trace. Pass it to Session.run with "
            "options=tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)."
        )
    changes: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for device in devices:
        for node in device.node_stats:
            for memory in node.memory:
                # A GPU's ops also allocate on the host.
                on_host = "cpu" in memory.allocator_name.lower() or "host" in memory.allocator_name
                records = [(r.alloc_micros, r.alloc_bytes) for r in memory.allocation_records]
                name = device_name(device.device)
                changes["/cpu:0" if on_host and "/gpu:" in name else name] += records
    return {
        name: max(accumulate((size for _, size in sorted(records, key=lambda r: r[0])), initial=0))
        for name, records in sorted(changes.items())
    }
