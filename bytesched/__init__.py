"""Exact, drop-in gradient sync that overlaps the next forward pass.

Names are imported at first use, so that the command line starts without NumPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from bytesched import exits
from bytesched import lineage as lineage  # which claims the rank, before any child can
from bytesched.errors import ByteschedError, LaunchError, PeerError, UsageError

if TYPE_CHECKING:
    from bytesched.collectives import (
        allgather,
        allgather_async,
        allreduce,
        allreduce_async,
        barrier,
        broadcast,
        broadcast_async,
        broadcast_object,
    )
    from bytesched.kvstore import KVStore
    from bytesched.place import device, init, local_rank, rank, size

__all__ = [
    "ByteschedError",
    "KVStore",
    "LaunchError",
    "PeerError",
    "UsageError",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_async",
    "barrier",
    "broadcast",
    "broadcast_async",
    "broadcast_object",
    "device",
    "init",
    "local_rank",
    "rank",
    "size",
]

exits.watch()


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("place", "collectives", "kvstore"):
            module = importlib.import_module(f"bytesched.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'bytesched' has no attribute {name!r}")
