"""What the cases run on: the double, or else this machine's GPUs.

As a pytest plugin, it lets ranks that share a GPU use NCCL.
"""

import importlib.util
import os
import time

import numpy as np

from benchmarks.gpu import allow_sharing

BUSY_KERNEL = """extern "C" __global__ void busy(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


def pytest_configure():
    if "RANK" in os.environ:
        allow_sharing()
        if "NCCL_HOSTID" in os.environ:
            _ignore_device_ids()


def _ignore_device_ids():
    """Accelerate takes the local rank for the number of a GPU."""
    import torch.distributed as dist

    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    barrier = dist.barrier
    dist.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)


def has_gpu():
    if not all(importlib.util.find_spec(name) for name in ("torch", "cupy")):
        return False
    import torch

    return torch.cuda.is_available()


def write_late(target, values):
    """Copy between CuPy arrays on the current stream, long after this call has returned."""
    import cupy

    if hasattr(cupy, "RawKernel"):
        cupy.RawKernel(BUSY_KERNEL, "busy")((1,), (1,), (np.int64(20_000_000),))
        target[...] = values
    else:
        queue = cupy.cuda.get_current_stream().queue
        queue.put(lambda: time.sleep(0.01))
        queue.put(lambda: np.copyto(target.host, values.host))
