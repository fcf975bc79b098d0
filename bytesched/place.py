"""Where this process stands in the job. A rank's child processes get the rank's answers."""

import importlib.util
from typing import Any

from bytesched.comm.bootstrap import Place, parent_place
from bytesched.comm.job import start, started, world


def _place() -> Place:
    job = started()
    if job is None and (place := parent_place()) is not None:
        return place
    job = job or world()
    return Place(job.rank, job.size, job.local_rank)


def init(comm: Any = None) -> None:
    """Start now, on the mpi4py communicator `comm` or on all ranks. The first use does the same."""
    if parent_place() is None:
        start(comm)


def rank() -> int:
    """This process's number in the job, from 0."""
    return _place().rank


def size() -> int:
    """The number of ranks."""
    return _place().size


def local_rank() -> int:
    """This process's number among the ranks of its host."""
    return _place().local_rank


def device() -> Any:
    """This rank's GPU, which becomes the current one, or the CPU where there is none.

    It is a `torch.device`, or that device's name where PyTorch is not installed.
    """
    if importlib.util.find_spec("torch") is not None:
        import torch

        if not torch.cuda.is_available():
            return torch.device("cpu")
        index = local_rank() % torch.cuda.device_count()
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    try:
        import cupy

        index = local_rank() % cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):  # CuPy raises where there is no GPU or no driver
        return "cpu"
    cupy.cuda.Device(index).use()
    return f"cuda:{index}"
