"""Compiles StableHLO for an H100 that is not there. Needs jax[cuda12]."""

import functools
import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.compiler.xla.service import hlo_pb2

CARD_BYTES = 80995 * 2**20
# An H100 SXM, as XLA describes a device.
_CARD = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
# Autotuning needs a card. LLVM and ptxas come after the buffers are placed, and take most time.
_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
)
_SLICES = ("dynamic-slice", "slice")


class Compiled(NamedTuple):
    temporary: int
    """The bytes of the compiler's one block for all that is neither an argument nor a result."""
    moved: float
    """The bytes that its kernels read and write. NaN if it does not know a loop's length."""


def compiled(program: str, cache: Path, card_bytes: int = CARD_BYTES) -> Compiled:
    """A card that is too small makes XLA rematerialise."""
    # TensorFlow numbers its functions as it traces them.
    program = re.sub(r"^module @\S+", "module @step", program)
    path = cache / f"{hashlib.sha256(f'{card_bytes}{program}'.encode()).hexdigest()}.json"
    if not path.exists():
        executable = _compile(program, card_bytes)
        module = hlo_pb2.HloModuleProto.FromString(
            executable.hlo_modules()[0].as_serialized_hlo_module_proto()
        )
        bodies = {body.id: body for body in module.computations}
        moved = _moved(bodies[module.entry_computation_id], bodies)
        cache.mkdir(parents=True, exist_ok=True)
        temporary = executable.get_compiled_memory_stats().temp_size_in_bytes
        path.write_text(json.dumps([temporary, moved]))
    return Compiled(*json.loads(path.read_text()))


def _compile(program: str, card_bytes: int) -> Any:
    device = _device(card_bytes)
    from jax.extend.backend import get_compile_options
    from jax.interpreters.mlir import ir, make_ir_context
    from jaxlib.xla_client import DeviceList

    module = ir.Module.parse(program, context=make_ir_context())
    return device.client.compile(module, DeviceList((device,)), get_compile_options(1, 1))


@functools.cache
def _device(card_bytes: int) -> Any:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", XLA_FLAGS=_FLAGS)
    from jax.experimental.topologies import get_topology_desc

    fields = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    card = (
        f"gpu_device_info {{ {fields} device_memory_size: {card_bytes} "
        'cuda_compute_capability { major: 9 } } platform_name: "CUDA" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 }"
    )
    return get_topology_desc(platform="cuda", target_config=card, topology="1x1x1").devices[0]


def _moved(body: Any, bodies: dict[int, Any]) -> float:
    sizes = {op.id: _bytes(op.shape) for op in body.instructions}
    total = 0.0
    for op in body.instructions:
        if op.opcode == "fusion":
            total += _moved_by_fusion(bodies[op.called_computation_ids[0]])
        elif op.opcode in ("copy", "custom-call"):
            # A library call's last result is its workspace.
            results = op.shape.tuple_shapes[:-1] or [op.shape]
            total += sum(map(_bytes, results)) + sum(sizes[read] for read in set(op.operand_ids))
        elif op.opcode == "while":
            trips = re.search(rb'"known_trip_count":\{"n":"(\d+)"', op.backend_config)
            inner = _moved(bodies[op.called_computation_ids[0]], bodies)
            total += (int(trips[1]) if trips else math.nan) * inner
        elif op.opcode in ("async-start", "call"):
            total += _moved(bodies[op.called_computation_ids[0]], bodies)
    return total


def _moved_by_fusion(body: Any) -> int:
    """A slice reads only its part, and an update in place writes only its own."""
    ops = {op.id: op for op in body.instructions}

    def read(op: Any) -> int:
        parts = (
            read(reader)
            if reader.opcode == "bitcast"
            else _bytes(reader.shape)
            if reader.opcode in _SLICES
            else 0
            if reader.opcode == "dynamic-update-slice" and reader.operand_ids[0] == op.id
            else _bytes(op.shape)
            for reader in body.instructions
            if op.id in reader.operand_ids
        )
        return min(sum(parts), _bytes(op.shape))

    def written(op: Any) -> int:
        if op.opcode in ("bitcast", "tuple"):
            return sum(written(ops[part]) for part in op.operand_ids)
        return _bytes((ops[op.operand_ids[1]] if op.opcode == "dynamic-update-slice" else op).shape)

    parameters = (op for op in body.instructions if op.opcode == "parameter")
    return written(ops[body.root_id]) + sum(map(read, parameters))


def _bytes(shape: Any) -> int:
    if shape.element_type == xla_data_pb2.TUPLE:
        return sum(map(_bytes, shape.tuple_shapes))
    bits = re.search(r"\d+", xla_data_pb2.PrimitiveType.Name(shape.element_type))
    return math.prod(shape.dimensions) * (int(bits[0]) // 8 if bits else 1)
