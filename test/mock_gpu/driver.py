"""Builds a CUDA driver that has no card, and gives the environment in which TensorFlow loads it.

Run as a script, it runs Python there: `python test/mock_gpu/driver.py -m benchmarks gpu`.
It imports no TensorFlow, which looks for its driver as it loads.
"""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
STUBS = ("cuda", "cudart", "cublas", "cublasLt", "cudnn", "nvml")
NAMES = (
    *("cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.8", "cudnn.so.9"),
    *("cufft.so.11", "cusolver.so.11", "cusparse.so.12", "nvidia-ml.so.1"),
)
# Autotuning needs a card. LLVM and ptxas come after the buffers are placed, and take most time.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    "--xla_gpu_enable_command_buffer= --xla_backend_optimization_level=0 "
    "--xla_gpu_disable_gpuasm_optimizations=true"
)


def folder_of(package, *parts):
    spec = importlib.util.find_spec(package)
    folders = [Path(root, *parts) for root in spec.submodule_search_locations] if spec else []
    return next(filter(Path.exists, folders), None)


def why_not():
    """The reason that it cannot be built here, if there is one."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return "the mock GPU needs Linux and a C compiler"
    if not folder_of("tensorflow", "include/third_party/gpus/cuda/include/cuda.h"):
        return "the mock GPU needs a CUDA build of TensorFlow"
    if not folder_of("nvidia", "cuda_nvcc"):
        return "the mock GPU needs ptxas: pip install nvidia-cuda-nvcc-cu12"
    return None


@functools.cache
def environment():
    return {
        "LD_LIBRARY_PATH": str(built()),
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={folder_of('nvidia', 'cuda_nvcc')} {XLA_FLAGS}",
        # The check for writes out of bounds reads patterns back that no kernel has written.
        "TF_DISABLE_RZ_CHECK": "1",
    }


def built():
    """The folder of the libraries, which is kept for the same sources and the same TensorFlow."""
    include, sources = folder_of("tensorflow", "include"), sorted(HERE.glob("*.[ch]"))
    listed = "".join(
        path.read_text() for stub in STUBS for path in include.glob(f"**/tsl/cuda/{stub}.inc")
    )
    digest = hashlib.sha256("".join([listed, *map(Path.read_text, sources)]).encode()).hexdigest()
    folder = HERE / "build" / digest[:16]
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    # Whatever else TensorFlow may call does nothing, and succeeds.
    others = sorted(set(re.findall(r'"(\w+)"', listed)))
    aliases = [f'int {name}(void) __attribute__((weak, alias("succeed")));' for name in others]
    (draft / "others.c").write_text("\n".join(["static int succeed(void) { return 0; }", *aliases]))
    headers = [f"-I{include}/third_party/gpus/{part}/include" for part in ("cuda", "cudnn")]
    files = [*HERE.glob("*.c"), draft / "others.c"]
    flags = ["-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", draft / "libmock.so"]
    subprocess.run(["cc", *flags, *headers, *files], check=True)
    for name in NAMES:
        (draft / f"lib{name}").symlink_to("libmock.so")
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)  # Another process has built it meanwhile.
    return folder


if __name__ == "__main__":
    if reason := why_not():
        sys.exit(reason)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
