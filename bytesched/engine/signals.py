"""Keeps a pre-emption handler out of the middle of an operation, a backward pass or a step.

Python runs a handler between any two instructions of the main thread. One that saves a checkpoint
there could not wait for pending updates, and might see half a step. So its signal is raised again
once the thread has left.
"""

import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from bytesched.comm.ending import PREEMPTION_SIGNALS


class _Undisturbed(threading.local):
    """A context, which may be nested, in which wrapped handlers do not run."""

    def __init__(self) -> None:
        self.depth = 0
        self.missed: list[int] = []

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        while self.missed and not self.depth:
            signal.raise_signal(self.missed.pop(0))


UNDISTURBED = _Undisturbed()


def wrap_handlers() -> None:
    """Make the handlers that the script has installed so far respect `UNDISTURBED`."""
    if threading.current_thread() is threading.main_thread():
        for number in PREEMPTION_SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and getattr(handler, "func", None) is not _when_free:
                signal.signal(number, functools.partial(_when_free, handler))


def _when_free(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    if UNDISTURBED.depth:
        UNDISTURBED.missed.append(number)
    else:
        handler(number, frame)
