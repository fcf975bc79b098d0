"""`torch.cuda`'s streams and events, for CPU tensors.

PyTorch computes at once on the CPU, so the script's own streams are never behind: when one waits
for an event, the host does. Bytesched's streams are lazy.
"""

import contextlib
import threading
import types

import torch
from torch.overrides import TorchFunctionMode

from . import lazy

waits = []  # each time that a stream was made to wait: the stream, and the event's stream
_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.queue = 0, lazy.Queue(priority)
        self.cuda_stream = self.queue.pointer

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        event = Event()
        event.record(stream)
        self.wait_event(event)


_default = Stream()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._blocking = blocking

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._stream.queue.put(lambda: None)
        self._mark = self._stream.queue.mark()

    def wait(self, stream=None):
        waits.append((stream or current_stream(), self._stream))
        del waits[:-1000]
        self._mark.passed.wait()

    def query(self):
        return self._mark.passed.is_set()

    def synchronize(self):
        assert self._blocking, "waiting for it would spin"
        lazy.sleep_on(self._mark)


class _InStreamOrder(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ not in ("__getitem__", "__get__", "data_ptr", "numel", "new_zeros"):
            current_stream().queue.synchronize()
        return func(*args, **(kwargs or {}))


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


def set_stream(stream):
    _thread.stream = stream
    _InStreamOrder().__enter__()  # for the life of this thread


@contextlib.contextmanager
def stream(stream):
    before, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = before


def device(device):
    return contextlib.nullcontext()


def set_device(device):
    pass


def get_device_properties(device=None):
    return types.SimpleNamespace(uuid=lazy.gpu_name())


def is_available():
    return True


class Torch:
    """The module `torch`, with this one as its `cuda`."""

    def __getattr__(self, name):
        from . import torch_cuda

        return torch_cuda if name == "cuda" else getattr(torch, name)

    @staticmethod
    def empty(*size, pin_memory=False, **options):
        return torch.empty(*size, **options).fill_(255)
