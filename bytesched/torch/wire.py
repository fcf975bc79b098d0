"""Tensors on the transports."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bytesched import arrays, devices
from bytesched.comm import Plan, Reduction, Transfer, World
from bytesched.comm.device import DeviceReduction, Fence
from bytesched.errors import UsageError
from bytesched.settings import Settings
from bytesched.torch import groups, streams


def prepare(
    job: World, params: Iterable[Tensor], settings: Settings, drain: Callable[[], None]
) -> None:
    """Call this at wrap time, on all ranks. `drain` blocks until no gradient is in flight."""
    if not torch.cuda.is_available():
        if settings.backend == "nccl":
            raise UsageError(
                f"rank {job.rank}: backend is nccl, but PyTorch sees no GPU. Leave it unset."
            )
        return
    indices = {index for param in params if (index := devices.torch_index(param)) is not None}
    if len(indices) > 1:
        job.gpus.obstacle = "has a model that spans several GPUs."
    streams.gpus.update(indices)
    groups.share_order(job, drain)


def reduce(job: World, key: Hashable, source: Tensor | None, out: Tensor, plan: Plan) -> Reduction:
    """Start a reduction of flat tensors. See `World.reduce`."""
    view: Callable[[Tensor], Any] = arrays.tensor_view
    if (index := devices.torch_index(out)) is not None:
        streams.gpus.add(index)
        view = devices.torch_gpu(index).view
    return job.reduce(key, None if source is None else view(source), view(out), plan)


def is_on_gpu(tensor: Tensor) -> bool:
    return devices.torch_index(tensor) is not None


def fence(transfers: Sequence[Transfer]) -> Fence | None:
    """The point on NCCL's stream after which `transfers` have ended, once that is known."""
    only = transfers[0] if len(transfers) == 1 else None
    return only.fence if isinstance(only, DeviceReduction) else None


def squares(values: Tensor) -> np.ndarray:
    """The sum of squares of a GPU tensor, as one number on the host.

    It does not wait: the number is there only when the current stream has got that far.
    """
    gpu = arrays.gpu_of(values)
    assert gpu is not None
    total = _norm(values).double().square().reshape(1)
    host = gpu.pinned(total.nbytes)
    gpu.download(total, host)
    return host.view(np.float64)


def sums_of_squares(tensors: Sequence[Tensor]) -> np.ndarray:
    """The sum of squares of each GPU tensor, for one wait."""
    norms = [_norm(tensor).to(tensors[0].device) for tensor in tensors]
    return np.asarray(torch.stack(norms).double().square().cpu().numpy()) if norms else np.empty(0)


def _norm(values: Tensor) -> Tensor:
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, dtype=wide)  # type: ignore[no-any-return]
