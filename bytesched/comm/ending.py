"""How a rank ends: in order with its peers, or by taking the whole job down.

MPI's own finalisation waits for every rank, so a rank that failed would hang the job in it.
"""

from __future__ import annotations

import atexit
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from bytesched import exits, signals
from bytesched.errors import ByteschedError
from bytesched.lineage import FAILING, tell_keeper

GRACE_S = 1.5  # for the training thread to raise a failure itself, with its own traceback


class Ending:
    def __init__(self, mpi: Any, rank: int, size: int, close: Callable[[bool], None]) -> None:
        self.actions: list[Callable[[], None]] = []
        self._mpi, self._rank, self._size, self._close = mpi, rank, size, close
        self._pid = os.getpid()
        self._doomed = self._ended = self._preempted = False
        self._previous_hook = sys.excepthook
        if size > 1:
            sys.excepthook = self._on_exception
        atexit.register(self._on_exit)
        # A script may finalise MPI itself, which first deletes the attributes of COMM_SELF.
        key = mpi.Comm.Create_keyval(delete_fn=lambda *_: self._on_exit())
        mpi.COMM_SELF.Set_attr(key, True)

    def doom(self, error: BaseException) -> None:
        """The job cannot go on. End it soon, even if the training thread never looks."""
        if not self._doomed:
            self._doomed = True
            args = (error,)
            threading.Thread(
                target=self._reap, args=args, name="bytesched-abort", daemon=True
            ).start()

    def _reap(self, error: BaseException) -> None:
        time.sleep(GRACE_S)
        main = threading.main_thread().ident or 0
        # The script may be writing a checkpoint, in its handler or after it.
        while (
            self._preempted
            or (signals.preempted() and not self._ended)
            or in_preemption_handler(sys._current_frames().get(main))
        ):
            time.sleep(0.1)
        self._report(error)
        self._abort(1)

    def _report(self, error: BaseException) -> None:
        if isinstance(error, ByteschedError):
            print(f"bytesched: {error}", file=sys.stderr)
        else:
            print(f"bytesched: rank {self._rank} failed:", file=sys.stderr)
            traceback.print_exception(error)

    def _abort(self, status: int) -> NoReturn:
        tell_keeper(FAILING)
        if isinstance(sys.stderr, io.StringIO):  # as under torch.distributed's excepthook
            print(sys.stderr.getvalue(), end="", file=sys.__stderr__, flush=True)
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not stream.closed:
                stream.flush()
        if "_BYTESCHED_KEPT" not in os.environ:  # `bytesched run` ends the other ranks itself
            time.sleep(0.1)  # mpirun drops output that it has not forwarded yet
            self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._previous_hook(kind, error, trace)
        if os.getpid() == self._pid and not signals.preempted():
            self._abort(_status_of(error))

    def _on_exit(self) -> None:
        if self._ended or os.getpid() != self._pid:
            return
        self._ended = True
        last = exits.last
        self._preempted = last is not None and any(map(_is_preemption_handler, last.callers))
        status = 0 if last is None else last.status
        trace = getattr(sys, "last_traceback", None)
        if trace is not None and trace.tb_frame.f_back is None:  # past a later excepthook
            status = _status_of(sys.last_value)
        # A peer that is saving must outlive this rank's failure, and may need it to be served.
        self._preempted |= bool(status) and signals.preempted()
        if self._size > 1 and status and not self._preempted:
            self._abort(status)
        try:
            signals.flush()
            if not self._preempted:  # ranks leave at different points, so nothing will complete
                for action in reversed(self.actions):
                    action()
            self._close(not self._preempted)
        except BaseException as error:
            self._report(error)
            self._abort(_status_of(error))
        if self._doomed and not self._preempted:
            time.sleep(2 * GRACE_S)  # the reaper reports and aborts


def _status_of(error: BaseException | None) -> int:
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _is_preemption_handler(code: object) -> bool:
    handlers: list[Any] = [signal.getsignal(number) for number in signals.PREEMPTION_SIGNALS]
    functions = (getattr(handler, "func", handler) for handler in handlers)  # of a partial
    return any(getattr(function, "__code__", None) is code for function in functions)


def in_preemption_handler(frame: FrameType | None) -> bool:
    frames = traceback.walk_stack(frame) if frame is not None else ()
    return any(_is_preemption_handler(frame.f_code) for frame, _ in frames)
