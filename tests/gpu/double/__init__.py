"""A GPU made of CPU memory and threads, for real MPI ranks. It is slow and strict on purpose.

Streams run their work late, so a missing barrier gives a wrong result. NCCL compares every call
with the other ranks'. `install` puts it where bytesched looks for CuPy and for `torch.cuda`, so
that all of bytesched's own code runs.
"""

import functools
import sys


@functools.cache
def install_cupy():
    """All ranks call this."""
    from . import cupy, nccl

    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda, "cupy.cuda.nccl": nccl})
    nccl.connect()


@functools.cache
def install_torch():
    """From now on, bytesched takes every tensor to be on GPU 0."""
    from bytesched import devices
    from bytesched.torch import streams, wire

    from .torch_cuda import Torch

    devices.torch_gpu(0)._torch = streams.torch = wire.torch = Torch()
    devices.torch_index = lambda tensor: 0
