"""NumPy, CuPy and PyTorch arrays, seen as the arrays that transports take."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from bytesched import devices
from bytesched.comm.device import Device, DeviceArray
from bytesched.errors import UsageError


def _is(value: Any, module: str, kind: str) -> bool:
    """`isinstance`, without importing a framework that the script does not use."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def tensor_view(tensor: Any) -> np.ndarray:
    """The memory of a dense CPU tensor that needs no gradient, as a NumPy array."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy())


def gpu_of(value: Any) -> Device | None:
    """The GPU that holds `value`, if one does."""
    if _is(value, "torch", "Tensor"):
        index = devices.torch_index(value)
        return None if index is None else devices.torch_gpu(index)
    return devices.cupy_gpu(value.device.id) if _is(value, "cupy", "ndarray") else None


def flat_view(value: Any) -> np.ndarray | DeviceArray:
    """The memory of a contiguous array, flat, wherever it is."""
    gpu = gpu_of(value)
    return to_host(value).reshape(-1) if gpu is None else gpu.view(value.reshape(-1))


def gpu_copy(value: Any) -> Any:
    """A dense, contiguous copy of an array that is on a GPU, on the same one."""
    if _is(value, "torch", "Tensor"):
        dense = value.detach().to_dense()
        return dense.new_empty(dense.shape).copy_(dense)
    with value.device:
        return value.copy(order="C")


def to_host(value: Any) -> np.ndarray:
    """`value` as a NumPy array of numbers, sharing its memory where that is possible."""
    if _is(value, "torch", "Tensor"):
        return tensor_view(value.detach().to_dense().resolve_conj().resolve_neg().cpu())
    array = np.asarray(value.get() if _is(value, "cupy", "ndarray") else value)
    if array.dtype.kind not in "biufc" and array.dtype != ml_dtypes.bfloat16:
        raise UsageError(
            f"Expected an array of numbers, but got {type(value).__name__} of {array.dtype}. "
            "Use broadcast_object for other values."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def like(array: np.ndarray, example: Any) -> Any:
    """The NumPy `array` as the kind of array that `example` is, on the same device."""
    if _is(example, "torch", "Tensor"):
        torch = sys.modules["torch"]
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(example.device)
        return torch.from_numpy(array).to(example.device)
    if _is(example, "cupy", "ndarray"):
        with example.device:
            return sys.modules["cupy"].asarray(array)
    if array.ndim == 0 and not isinstance(example, np.ndarray):
        return array[()] if isinstance(example, np.generic) else array.item()
    return array
