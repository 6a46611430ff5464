"""Follows which trace stock Keras would run each batch with, for a step that has seeded draws.

Each of those traces draws from the start of its seeds. Ours are made at other times: for a new
bucket, or after a measured step. So each of ours takes the streams of the one that it stands for.
"""

from collections import defaultdict
from typing import Any

import tensorflow as tf

from .._tensorflow.seeds import Restarts
from .._transforms.streams import Streams


class StockTraces:
    def __init__(self) -> None:
        # It is traced whenever Keras's own function would be, and never runs.
        self._twin = tf.function(lambda argument: None, reduce_retracing=True, autograph=False)
        self._streams = defaultdict[tf.Graph, Streams](Streams)
        self._restarts: Restarts | None = None

    def find(self, argument: Any) -> Streams:
        """The random streams of the trace that Keras's function takes for this argument."""
        first = next(iter(self._streams.values()), None)
        if first and first.is_traced and not first.has_draws:
            return first
        if self._restarts and self._restarts.has_happened():
            for streams in self._streams.values():
                streams.restart()
        return self._streams[self._twin.get_concrete_function(argument).graph]

    def note_traced(self, streams: Streams) -> None:
        streams.is_traced = True
        if streams.has_draws and not self._restarts:
            self._restarts = Restarts()
