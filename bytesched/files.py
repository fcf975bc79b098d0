"""Writing a file so that it is never seen, or left, half-written."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bytesched.errors import UsageError


def check_writable(path: str, what: str) -> None:
    """Refuse, before any long work, a path that `write_whole` could not write."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise UsageError(f"{what} {path!r}: not a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else target.parent, os.W_OK):
        raise UsageError(f"{what} {path!r}: no permission to write there")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write, which replaces `path` at once if the block ends well."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_whole(path: str, data: bytes, what: str) -> None:
    """Replace the file at once, or leave it as it was and raise a one-line UsageError."""
    is_special = os.path.exists(path) and not os.path.isfile(path)  # such as /dev/stdout
    try:
        with open(path, "wb") if is_special else replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"{what} {path!r}: {error.strerror}") from None
