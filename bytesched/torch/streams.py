"""Puts deferred work on the CUDA stream where the script would have put it.

An update is queued late, by whichever thread and under whichever stream first needs a weight. It
runs on the home stream, the one that ran the backward pass. A stream that the script has ordered
after `step()` was ordered before the update was queued, so it is made to wait again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from bytesched.torch import _private

gpus: set[int] = set()  # those whose tensors travel
_followers: set[Any] = set()  # streams that have waited for another since the pass ended


class Homes:
    """The home stream of each GPU, for one round."""

    def __init__(self) -> None:
        self._streams: list[Any] = []

    def take(self) -> None:
        """The backward pass has ended, on the current streams."""
        self._streams = [torch.cuda.current_stream(index) for index in tuple(gpus)]
        if self._streams:
            _note_followers()
            _followers.clear()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make them this thread's streams."""
        with contextlib.ExitStack() as stack:
            for home in self._streams:
                if home != torch.cuda.current_stream(home.device):
                    # Alone, `stream` would start CUDA on this thread's GPU as it leaves.
                    stack.enter_context(torch.cuda.device(home.device))
                    stack.enter_context(torch.cuda.stream(home))
            yield

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """As `current`, after the caller's work so far, and before its and the followers' next."""
        for home in self._streams:
            if home != (caller := torch.cuda.current_stream(home.device)):
                home.wait_stream(caller)
                _followers.add(caller)
        with self.current():
            yield
        for follower in tuple(_followers):
            for home in self._streams:
                if follower != home:
                    follower.wait_stream(home)


class Writers:
    """The streams on which one backward pass has written gradients. A bucket may span several."""

    def __init__(self) -> None:
        self._streams: dict[tuple[int, int], Any] = {}  # by GPU and address

    def note(self, device: torch.device) -> None:
        """The current stream has written one."""
        if device.type == "cuda":
            key = device.index, _private.stream_address(device.index)
            if key not in self._streams:
                self._streams[key] = torch.cuda.current_stream(device)

    def join(self) -> None:
        """Make the current streams wait for the others."""
        for (index, address), writer in list(self._streams.items()):
            if address != _private.stream_address(index):
                torch.cuda.current_stream(index).wait_stream(writer)


@functools.cache
def _note_followers() -> None:
    """`wait_stream` and `wait_event` both come through `Event.wait`."""
    wait = torch.cuda.Event.wait

    @functools.wraps(wait)
    def noting_wait(event: Any, stream: Any = None) -> None:
        _followers.add(torch.cuda.current_stream() if stream is None else stream)
        wait(event, stream)

    torch.cuda.Event.wait = noting_wait  # type: ignore[method-assign,assignment]
