"""cuDNN's fused attention, which XLA can call. All tensors are [batch, heads, rows, columns].

`forward`, `backward` and `why_missing` are the whole interface. An H100 showed two traps, which
callers must avoid. A bias with one row for all queries gives wrong gradients. So does a row whose
keys all have a large negative bias, since the logarithm of its sum is lost in rounding.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops

from . import cards, runtime

TYPES = {tf.bfloat16: "BF16", tf.float16: "F16"}
# XLA's description of the kernel has changed between releases, and a wrong one may abort.
_OLDEST = (2, 22)
# The dimensions that each of the kernel's products sums over, in its left and its right operand.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {
    "bmm1_grad_gemm1": (2, 2),
    "bmm1_grad_gemm2": (3, 2),
    "bmm2_grad_gemm1": (2, 2),
    "bmm2_grad_gemm2": (3, 3),
}


class Setting(NamedTuple):
    scale: float
    is_causal: bool = False
    """Counted from the first query and the first key."""
    window: int = 0
    """The most keys that a query sees, with its own. 0 is all."""
    trains_bias: bool = False


class Operands(NamedTuple):
    """Their shapes are static. Like heads of `q` follow each other, and share one of `k`."""

    q: tf.Tensor
    k: tf.Tensor
    v: tf.Tensor
    bias: tf.Tensor | None = None
    lengths: tuple[tf.Tensor, ...] = ()
    """Each example's count of queries, and of keys. Results beyond them are undefined."""


def why_missing(device: str) -> str | None:
    """Why the kernel is not even tried on a device."""
    if "/gpu:" not in device:
        return "it does not run on a GPU"
    if runtime.RELEASE < _OLDEST:
        return "the kernel needs TensorFlow {}.{}".format(*_OLDEST)
    if cards.generation() < (8, 0):
        return "the kernel needs a card of compute capability 8.0"
    return None if cards.can_compile(device) else "XLA does not work on this card"


def forward(setting: Setting, given: Operands) -> list[tf.Tensor]:
    """The result, and each row's logarithm of the sum of its exponentials, in float32."""
    return _run(_compiled(_forward, setting), given)


def backward(
    setting: Setting, given: Operands, out: tf.Tensor, sums: tf.Tensor, seed: tf.Tensor
) -> list[tf.Tensor]:
    """The gradients of `q`, `k`, `v` and a trained bias. `out` and `sums` may span further keys."""
    return _run(_compiled(_backward, setting), given, out, sums, seed)


def _run(function: Any, *given: Any) -> list[tf.Tensor]:
    """A plain call would log that the function is traced too often, once for a few shapes."""
    return list(function.get_concrete_function(*given)(*given))


@functools.cache
def _compiled(work: Callable[..., Any], setting: Setting) -> Any:
    def attention(*tensors: Any) -> Any:
        return work(setting, *tensors)

    return tf.function(attention, jit_compile=True, autograph=False)


def _forward(setting: Setting, given: Operands) -> Any:
    q, k, v, bias, lengths = given
    rows = q.shape[:3]
    made = [tf.TensorSpec([*rows, v.shape[3]], q.dtype), tf.TensorSpec(rows, tf.float32)]
    return _call("", setting, given, [q, k, v, bias, *lengths], made, _FORWARD)


def _backward(setting: Setting, given: Operands, out: Any, sums: Any, seed: Any) -> Any:
    q, k, v, bias, lengths = given
    operands, made = [q, k, v, sums, seed, bias, out, *lengths], given[: 3 + setting.trains_bias]
    return _call("Backward", setting, given, operands, made, _BACKWARD)


def _call(
    suffix: str,
    setting: Setting,
    given: Operands,
    operands: Sequence[Any],
    made: Sequence[Any],
    products: dict[str, tuple[int, int]],
) -> Any:
    masks = {"PADDING": given.lengths, "CAUSAL": setting.is_causal}
    fields = {
        "fmha_scale": setting.scale,
        "mask_type": "_".join(name for name in masks if masks[name]) or "NO_MASK",
        "is_flash_attention": True,
        "max_seg_per_batch": 1,
        "sliding_window_length": setting.window,
        "intermediate_tensor_shape": {
            "element_type": TYPES[given.q.dtype],
            "dimensions": [*given.q.shape[:3], given.k.shape[2]],
            "is_dynamic_dimension": [False] * 4,
            "layout": {"minor_to_major": [3, 2, 1, 0]},
        },
    }
    for name, (left, right) in products.items():
        fields[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
    kind = "Softmax" if given.bias is None else "ScaleBiasSoftmax"
    # The last result is a workspace, which XLA gives its size.
    return gen_xla_ops.xla_custom_call_v2(
        operands=[tensor for tensor in operands if tensor is not None],
        call_target_name=f"__cudnn$fmha{kind}{suffix}",
        backend_config=json.dumps({"cudnn_fmha_backend_config": fields}),
        has_side_effect=False,
        result_dtypes=[*(tensor.dtype for tensor in made), tf.uint8],
        result_shapes=[*(tensor.shape for tensor in made), [0]],
    )[:-1]
