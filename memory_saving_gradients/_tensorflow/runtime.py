"""What the native runtime reports."""

from typing import Any

from tensorflow.python.util import _pywrap_util_port
from tensorflow.tsl.profiler.protobuf import xplane_pb2


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def parse_trace(data: bytes) -> Any:
    return xplane_pb2.XSpace.FromString(data)
