"""Runs the script's signal handlers at moments when they can save a checkpoint.

Python runs a handler between any two instructions of the main thread. One that saves there might
see half an update, or need a gradient that a peer will never send. So handlers are wrapped, and a
signal that comes at a bad moment is kept until a good one.
"""

import contextlib
import functools
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
REMINDER = signal.SIGURG  # interrupts the main thread to try again; harmless if nobody handles it
REMINDER_S = 0.03
SAVING_S = 300  # for so long after a pre-emption signal, a peer may be saving

Handler = Callable[[int, Any], Any]


class _Undisturbed(threading.local):
    """A context, which may be nested, in which wrapped handlers do not run."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if _kept:
            retry()


UNDISTURBED = _Undisturbed()
# A front end's conditions: each takes the signal, and says whether its handler may run now.
conditions: list[Callable[[int], bool]] = []
_kept: dict[int, Handler] = {}
_running = 0  # how many handlers
_preempted_s = -math.inf
_pid = os.getpid()


def wrap_handlers(numbers: Iterable[int] = PREEMPTION_SIGNALS) -> list[int]:
    """Wrap the handlers that the script has installed so far. Returns the signals that are new."""
    new = []
    for number in numbers if _on_main_thread() else ():
        handler = signal.getsignal(number)
        if callable(handler) and getattr(handler, "func", None) is not _when_free:
            signal.signal(number, functools.partial(_when_free, handler))
            new.append(number)
    return new


def postpone_default(number: int, last: Callable[[], None]) -> None:
    """Let a signal with no handler end the process only when one could run, and after `last`."""

    def default_action(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == _pid:
            last()
        signal.raise_signal(number)

    if _on_main_thread() and signal.getsignal(number) == signal.SIG_DFL:
        signal.signal(number, functools.partial(_when_free, default_action))


def preempted() -> bool:
    """Whether the job has lately been told to save."""
    return time.monotonic() - _preempted_s < SAVING_S


def retry() -> None:
    """Run the handlers of kept signals, if this is a good moment."""
    while _kept and not UNDISTURBED.depth and _on_main_thread() and os.getpid() == _pid:
        number = next(iter(_kept))
        UNDISTURBED.depth += 1
        try:
            ready = all(condition(number) for condition in conditions)
        finally:
            UNDISTURBED.depth -= 1
        if not ready:
            return
        if (handler := _kept.pop(number, None)) is not None:
            _run(handler, number)


def flush() -> None:
    """The script has ended: no better moment will come."""
    while _kept:
        number, handler = _kept.popitem()
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            _run(handler, number)


def _when_free(handler: Handler, number: int, _: object) -> None:
    global _preempted_s
    if number in PREEMPTION_SIGNALS:
        _preempted_s = time.monotonic()
    # A handler may call the one that it replaced.
    if os.getpid() != _pid or (_running and not UNDISTURBED.depth):
        return _run(handler, number)
    _kept[number] = handler
    retry()
    if _kept:
        signal.signal(REMINDER, lambda *_: retry())
        threading.Thread(target=_remind, name="bytesched-signals", daemon=True).start()


def _run(handler: Handler, number: int) -> None:
    global _running
    _running += 1
    try:
        handler(number, sys._getframe(1))
    finally:
        _running -= 1


def _remind() -> None:
    main = threading.main_thread()
    while _kept and main.is_alive():
        signal.pthread_kill(main.ident or 0, REMINDER)
        time.sleep(REMINDER_S)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
