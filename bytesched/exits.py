"""Learns the status of the `sys.exit` that ends the program, which `atexit` is not told.

This is installed at import, because `sys.exit(main())` looks the function up before MPI starts.
"""

import sys
import threading
import traceback
from typing import NamedTuple, NoReturn


class Exit(NamedTuple):
    status: int
    callers: tuple[object, ...]  # the code objects that were running


last: Exit | None = None
_exit = sys.exit


class _Witness:
    """Dies with its SystemExit: outside every frame if, and only if, nobody caught that."""

    def __init__(self, record: Exit) -> None:
        self.record = record

    def __del__(self) -> None:
        global last
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            last = self.record


def _watched_exit(code: str | int | None = None, /) -> NoReturn:
    """Exit the interpreter by raising SystemExit(code)."""
    try:
        _exit(code)
    except SystemExit as error:
        status = code % 256 if isinstance(code, int) else int(code is not None)
        callers = tuple(frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
        vars(error)["_witness"] = _Witness(Exit(status, callers))
        raise


def watch() -> None:
    sys.exit = _watched_exit
