"""As much of CuPy as bytesched uses. Its arrays refuse to become NumPy's unasked, as CuPy's do."""

import threading
import types

import numpy as np

from . import lazy, nccl

dispatched = set()  # NumPy's functions that were handed over, which CuPy must have
_thread = threading.local()


class Device:
    def __init__(self, device=None):
        self.id, self.pci_bus_id = 0, lazy.gpu_name()

    def use(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        assert null or non_blocking, "it would wait for the default stream"
        self.queue = lazy.Queue(priority or 0)
        self.ptr = self.queue.pointer

    def use(self):
        _thread.streams = [self]

    def wait_event(self, event):
        self.queue.put(event.mark.passed.wait)

    def __enter__(self):
        _thread.streams = [*getattr(_thread, "streams", []), self]
        return self

    def __exit__(self, *_):
        _thread.streams.pop()


_null = Stream(null=True)


def get_current_stream(device_id=-1):
    return (getattr(_thread, "streams", None) or [_null])[-1]


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        assert block, "waiting for it would spin"

    def record(self, stream=None):
        self.mark = (stream or get_current_stream()).queue.mark()

    def synchronize(self):
        lazy.sleep_on(self.mark)


class MemoryPointer:
    def __init__(self, ptr):
        self.ptr = ptr

    def copy_to_host_async(self, mem, size, stream=None):
        _copy_later(mem, self.ptr, size)

    def copy_from_host_async(self, mem, size, stream=None):
        _copy_later(self.ptr, mem, size)


def _copy_later(target, source, size):
    arrays = lazy.memory(target, size), lazy.memory(source, size)
    get_current_stream().queue.put(lambda: np.copyto(*arrays))


def alloc_pinned_memory(size):
    return bytearray(b"\xff" * (size + 7))  # NaN, and rounded up


def setDevice(device):
    pass


cuda = types.ModuleType("cupy.cuda")
vars(cuda).update(Device=Device, Stream=Stream, Event=Event, MemoryPointer=MemoryPointer)
vars(cuda).update(get_current_stream=get_current_stream, alloc_pinned_memory=alloc_pinned_memory)
cuda.runtime, cuda.nccl = types.SimpleNamespace(setDevice=setDevice), nccl


def _down(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_down, value))
    if isinstance(value, dict):
        return {name: _down(item) for name, item in value.items()}
    assert not isinstance(value, np.ndarray) or not value.ndim, "CuPy takes no NumPy array"
    return value.host if isinstance(value, ndarray) else value


def _up(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_up, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _kernel(function, *args, **kwargs):
    """Runs after what is on the current stream, and waits for no other."""
    get_current_stream().queue.synchronize()
    return _up(function(*_down(args), **_down(kwargs)))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    device = Device()

    def __init__(self, host):
        self.host = host

    @property
    def data(self):
        return MemoryPointer(self.host.ctypes.data)

    def get(self):
        get_current_stream().queue.synchronize()
        return self.host.copy()

    def reshape(self, *shape):
        return ndarray(self.host.reshape(*shape)) if self.host.flags.c_contiguous else (
            _kernel(self.host.reshape, *shape)
        )  # fmt: skip

    def __getitem__(self, key):
        return (
            ndarray(self.host[key]) if type(key) is slice else _kernel(self.host.__getitem__, key)
        )

    def __setitem__(self, key, value):
        _kernel(self.host.__setitem__, key, value)

    def __len__(self):
        return len(self.host)

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.host, name)
        return (lambda *a, **k: _kernel(found, *a, **k)) if callable(found) else _up(found)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        dispatched.add(ufunc.__name__ + ("" if method == "__call__" else f".{method}"))
        return _kernel(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, func, types, args, kwargs):
        dispatched.add(func.__name__)
        return _kernel(func, *args, **kwargs)


def array(obj, dtype=None, order="K"):
    return ndarray(np.array(obj.get() if isinstance(obj, ndarray) else obj, dtype, order=order))


def asarray(a):
    return a if isinstance(a, ndarray) else array(a)


def zeros_like(a):
    zeros = ndarray(np.full_like(a.host, 99))
    get_current_stream().queue.put(lambda: zeros.host.fill(0))
    return zeros
