"""Writing a file so that it is never seen, or left, half-written."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from bytesched.errors import UsageError


def check_writable(path: str, what: str) -> None:
    """Refuse, before any long work, a path that `write_whole` could not write."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise UsageError(f"{what} {path!r}: not a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else target.parent, os.W_OK):
        raise UsageError(f"{what} {path!r}: no permission to write there")


def write_whole(path: str, data: bytes, what: str) -> None:
    """Replace the file at once, or leave it as it was and raise a one-line UsageError."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
            Path(path).write_bytes(data)
            return
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"{what} {path!r}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
