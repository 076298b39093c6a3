"""CPU and GPU detection, CPU quotas and thread pools."""

import ctypes
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched, chain
from pathlib import Path
from shutil import which

THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "LOKY_MAX_CPU_COUNT",
    "OPENCV_FOR_THREADS_NUM", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS",
)  # fmt: skip
CPU_QUOTA_VARIABLE = "WASTEBENCH_CORE_SHARE"
GPU_MEMORY_GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
CPUINFO = Path("/proc/cpuinfo")
METAL_GPU_NAME = "Metal GPU"  # the processor's name already identifies the chip


@cache
def get_available_cores() -> tuple[int, ...]:
    """Return the ids of the cores in this process's affinity mask, as of the first call."""
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def cores() -> int:
    """Return the number of cores that this run may use."""
    return min(len(get_available_cores()), int(os.environ.get(CPU_QUOTA_VARIABLE) or len(get_available_cores())))


def build_cpu_quota_environment(core_count: int) -> dict[str, str]:
    """Return the environment variables that limit a process to `core_count` cores of a shared machine."""
    return dict.fromkeys((CPU_QUOTA_VARIABLE, *THREAD_COUNT_VARIABLES), str(core_count)) | GPU_MEMORY_GROWTH


def get_gpu_environment() -> dict[str, str]:
    """Return the variables that stop TensorFlow and JAX from reserving all GPU memory. The user's take precedence."""
    return {name: os.environ.get(name, value) for name, value in GPU_MEMORY_GROWTH.items()}


def _get_processor_name(cpuinfo: str) -> str:
    if sys.platform == "darwin":  # `platform.processor()` returns only "arm" there
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
    match = re.search(r"model name\s*: (.+)", cpuinfo)
    return match[1] if match else platform.processor() or platform.machine()


def describe_hardware(gpus: Iterable[str] = ()) -> str:
    """Return a description such as `AMD EPYC, AVX2, 2 cores`. It never includes the host name."""
    cpuinfo = CPUINFO.read_text() if CPUINFO.exists() else ""
    processor = " ".join(_get_processor_name(cpuinfo).split())
    # Virtual machines report one model name for CPU generations that differ twofold in speed.
    vector_extensions = [name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2")) if flag in cpuinfo.split()]
    core_count = len(get_available_cores())
    return ", ".join(
        [processor, *vector_extensions[:1], f"{core_count} cores" if core_count > 1 else "1 core", *sorted(set(gpus))]
    )


@cache
def gpus() -> tuple[str, ...]:
    """Return the names of the NVIDIA GPUs, or an empty tuple if CUDA devices are hidden."""
    if not which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ()
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    return tuple(process.stdout.splitlines()) if process.returncode == 0 else ()


def get_gpu_names() -> tuple[str, ...]:
    """Return the names to record for a run that used a GPU. Unlike `gpus`, this covers macOS."""
    return (METAL_GPU_NAME,) if sys.platform == "darwin" else gpus()


def _is_using_metal() -> bool:
    """Whether torch is imported and uses Metal, which has no per-process query."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.backends.mps.is_available() and torch.mps.current_allocated_memory())


def is_gpu_in_use() -> bool:
    """Whether this process has an active CUDA primary context or uses Metal. The query creates no context."""
    if sys.platform == "darwin":
        return _is_using_metal()
    if not gpus():
        return False
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return any(
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
        for device in range(len(gpus()))
    )


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], chunk_size: int = 8, thread_count: int = 0
) -> Iterator[R]:
    """Lazily yield `function(item)` in order. `thread_count=0` uses one thread per core, up to 8."""
    thread_count = thread_count or min(cores(), 8)
    pool = ThreadPoolExecutor(thread_count)
    try:
        chunks = batched(items, chunk_size, strict=False)
        results = pool.map(lambda batch: list(map(function, batch)), chunks, buffersize=2 * thread_count)
        yield from chain.from_iterable(results)
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T], chunk_size: int) -> Iterator[R]:
    """Yield `function(item)` in order, from one process per core, up to 32. For work that mostly holds the GIL."""
    import loky

    pool = loky.ProcessPoolExecutor(
        min(cores(), 32),
        timeout=60,  # ends the processes of a parent that was killed
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # the parent handles Ctrl-C
        env=build_cpu_quota_environment(1),
    )
    try:
        yield from pool.map(function, items, chunksize=chunk_size)
    finally:
        pool.shutdown(kill_workers=True)
