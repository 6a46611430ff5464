"""What runs a step: a CPU or a GPU, with or without XLA, in a function or in a Session.

`devices` names them, `rates` says how quick each is, and `target` joins all that in one value.
"""

from .devices import device_name
from .target import Target, may_mix_kernels

__all__ = ["Target", "device_name", "may_mix_kernels"]
