"""PyTorch's and CuPy's GPUs, as the `Device` that the transports take."""

import functools
import inspect
import sys
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from bytesched.comm.device import DeviceArray

HIGH_PRIORITY = -1


class TorchGpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._torch = sys.modules["torch"]

    def identity(self) -> str:
        return str(self._torch.cuda.get_device_properties(self.index).uuid)

    def bind(self) -> int:
        cuda = self._torch.cuda
        cuda.set_device(self.index)
        stream = cuda.Stream(self.index, priority=HIGH_PRIORITY)
        cuda.set_stream(stream)
        return int(stream.cuda_stream)

    def record(self) -> Any:
        event = self._torch.cuda.Event(blocking=True)
        event.record(self._torch.cuda.current_stream(self.index))
        return event

    def wait(self, event: Any) -> None:
        self._torch.cuda.current_stream(self.index).wait_event(event)

    def view(self, values: Any) -> DeviceArray:
        dtype = np.dtype(str(values.dtype).removeprefix("torch."))
        return DeviceArray(self, values, values.data_ptr(), values.numel(), dtype)

    def zeros_like(self, values: Any) -> Any:
        return values.new_zeros(values.numel())

    def pinned(self, nbytes: int) -> np.ndarray:
        torch = self._torch
        host = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return np.asarray(host.numpy())

    def download(self, values: Any, host: np.ndarray) -> None:
        self._torch.from_numpy(host).view(values.dtype).copy_(values, non_blocking=True)

    def upload(self, host: np.ndarray, values: Any) -> None:
        with self._torch.inference_mode():  # `values` may have been made under it
            values.copy_(self._torch.from_numpy(host).view(values.dtype), non_blocking=True)


class CupyGpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._cupy = sys.modules["cupy"]

    def identity(self) -> str:
        return str(self._cupy.cuda.Device(self.index).pci_bus_id)

    def bind(self) -> int:
        cuda = self._cupy.cuda
        cuda.Device(self.index).use()
        ranked = "priority" in inspect.signature(cuda.Stream).parameters  # from CuPy 14
        stream = cuda.Stream(non_blocking=True, **({"priority": HIGH_PRIORITY} if ranked else {}))
        stream.use()
        return int(stream.ptr)

    def record(self) -> Any:
        cuda = self._cupy.cuda
        with cuda.Device(self.index):
            event = cuda.Event(block=True, disable_timing=True)
            event.record(cuda.get_current_stream())
        return event

    def wait(self, event: Any) -> None:
        with self._cupy.cuda.Device(self.index):
            self._cupy.cuda.get_current_stream().wait_event(event)

    def view(self, values: Any) -> DeviceArray:
        return DeviceArray(self, values, values.data.ptr, values.size, values.dtype)

    def zeros_like(self, values: Any) -> Any:
        return self._cupy.zeros_like(values)

    def pinned(self, nbytes: int) -> np.ndarray:
        if not nbytes:  # CuPy would give a null pointer
            return np.empty(0, np.uint8)
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(nbytes), np.uint8, nbytes)

    def download(self, values: Any, host: np.ndarray) -> None:
        values.data.copy_to_host_async(host.ctypes.data, host.nbytes)

    def upload(self, host: np.ndarray, values: Any) -> None:
        values.data.copy_from_host_async(host.ctypes.data, host.nbytes)


# One object for each GPU: the transports tell them apart by identity.
torch_gpu = functools.cache(TorchGpu)
cupy_gpu = functools.cache(CupyGpu)


def torch_index(tensor: Any) -> int | None:
    """The number of the tensor's GPU, if it is on one."""
    return int(tensor.get_device()) if tensor.is_cuda else None
