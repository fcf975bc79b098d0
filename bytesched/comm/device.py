"""What the transports need of a GPU, whichever framework owns it.

The host runs ahead of the device, so nothing here trusts a call that has returned. A reduction
starts when the event recorded at its submission has passed, and is done when the event after its
last write has. Until then it holds its arrays. Threads of our own sleep on those events, so the
progress thread never waits for the GPU.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from bytesched.comm.transfer import Reduction

Post = Callable[[Callable[[], None]], None]  # runs an action on the progress thread, in order


class Event(Protocol):
    def synchronize(self) -> None:
        """Sleep until the event has passed."""


class Device(Protocol):
    """One GPU under one framework. Work goes to the calling thread's current stream."""

    index: int

    def identity(self) -> str:
        """Equal for two ranks of a host if they have the same GPU."""

    def bind(self) -> int:
        """Give this thread the GPU and a new high-priority stream. Returns the stream's pointer."""

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Make the stream wait, and not the host."""

    def view(self, values: Any) -> DeviceArray:
        """The framework's flat, contiguous array, without a copy."""

    def zeros_like(self, values: Any) -> Any: ...

    def pinned(self, nbytes: int) -> np.ndarray:
        """Page-locked bytes on the host."""

    def download(self, values: Any, host: np.ndarray) -> None:
        """Start copying into pinned bytes."""

    def upload(self, host: np.ndarray, values: Any) -> None:
        """Start copying from pinned bytes."""


@dataclass(frozen=True, eq=False, slots=True)
class DeviceArray:
    """A flat array in a GPU's memory. Slices are avatars: they share that memory."""

    device: Device
    values: Any  # the framework's array, which keeps the memory alive
    pointer: int
    size: int
    dtype: np.dtype[Any]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __getitem__(self, span: slice) -> DeviceArray:
        start, stop, _ = span.indices(self.size)
        if stop - start == self.size:
            return self
        pointer = self.pointer + start * self.itemsize
        return DeviceArray(self.device, self.values[start:stop], pointer, stop - start, self.dtype)


class Fence(NamedTuple):
    """A point on NCCL's stream."""

    number: int
    device: Device
    event: Event

    def covers(self, other: Fence | None) -> bool:
        return other is not None and other.number <= self.number

    def wait(self) -> None:
        """Make the current stream wait for it."""
        self.device.wait(self.event)


class DeviceReduction(Reduction):
    """A reduction of `DeviceArray`s, which must not be touched until `ready` has passed."""

    # Set once all its work is on a stream. A stream that waits for it need not wait for `done`.
    fence: Fence | None = None

    def __init__(self, ready: Event, *fields: Any) -> None:
        super().__init__(*fields)
        self.device: Device = self.out.device
        self.ready = ready

    def recut(self, cuts: Sequence[int]) -> None:
        self.cuts = cuts
        self.signature = (*self.signature[:-1], len(cuts))


class Worker:
    """A thread with a stream of its own, which runs actions in order. A failure ends the job."""

    IDLE_S = 0.1

    def __init__(
        self, name: str, device: Device, post: Post, idle: Callable[[], None] = lambda: None
    ) -> None:
        """`idle` runs whenever no action has come for a while."""
        self.device = device
        self.stream = 0
        self._post, self._idle = post, idle
        self._actions: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"bytesched-{name}", daemon=True)
        self._thread.start()

    def do(self, action: Callable[[], None], then: Callable[[], None] | None = None) -> None:
        """Run `action` here, and after it `then` on the progress thread."""
        self._actions.put(action)
        if then is not None:
            self._actions.put(partial(self._post, then))

    def stop(self, limit_s: float) -> None:
        self._actions.put(None)
        self._thread.join(limit_s)

    def _run(self) -> None:
        try:
            self.stream = self.device.bind()
            while self._step():
                pass
        except Exception as error:
            self._post(partial(_raise, error))

    def _step(self) -> bool:
        """Run one action. Its arrays are let go on return, and not kept until the next."""
        action: Callable[[], None] | None = self._idle
        with contextlib.suppress(queue.Empty):
            action = self._actions.get(timeout=self.IDLE_S)
        if action is not None:
            action()
        return action is not None


def _raise(error: Exception) -> None:
    raise error
