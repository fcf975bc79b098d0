"""Who started this process, and whether it is a rank or only a rank's child.

A child inherits the variables and the socket by which the launcher knows its parent. If it started
MPI, it would join the job as that rank a second time. Importing this module claims the rank, since
children may be started before MPI is.
"""

import contextlib
import os
import sys
from typing import NamedTuple

OWNER_VARIABLE = "_BYTESCHED_RANK_PID"  # the process that is the rank, as its children see it
# Set under `bytesched run`, where one rank's exit ends the job: "FD INODE" of its keeper's pipe.
KEPT_VARIABLE = "_BYTESCHED_KEPT"
JOINED, SERVING, LEFT = "J", "S", "L"  # SERVING: its script has ended, and it waits for its peers
FAILING = "F"  # said before it exits, since a peer that its exit breaks may be gone sooner


class Place(NamedTuple):
    """A rank's place in its job."""

    rank: int
    size: int
    local_rank: int


# The variables in which each launcher gives a Place. One further up may run inside one below.
_LAUNCHERS = {
    "torchrun or a launcher like it": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI's mpirun": (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    "MPICH's mpirun": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}

_started_in: int | None = None  # a pid: a forked child inherits it, and so knows that it is one


def launchers() -> dict[str, Place]:
    """The launchers above this process, innermost first, with the place that each gave it."""
    found = {}
    for launcher, names in _LAUNCHERS.items():
        values = [os.environ.get(name, "") for name in names]
        if all(value.isdecimal() for value in values):
            found[launcher] = Place(*map(int, values))
    if "SLURM_PTY_PORT" in os.environ:  # an interactive shell is one process, whatever it reserved
        found.pop("srun", None)
    return found


def _is_worker() -> bool:
    """Whether multiprocessing made this process, also while it still imports the main module."""
    if (module := sys.modules.get("multiprocessing.process")) is None:
        return False
    process = module.current_process()
    # A fork server keeps the main process's name, and is marked while it imports.
    return process.name != "MainProcess" or hasattr(process, "_inheriting")


def parent_place() -> Place | None:
    """In a child process of a rank, that rank's place; otherwise None. Never touches MPI."""
    pid = os.getpid()
    if _started_in == pid:
        return None
    owned_by_other = os.environ.get(OWNER_VARIABLE, str(pid)) != str(pid)
    if places := list(launchers().values()):
        return places[0] if owned_by_other or _is_worker() else None
    # With no launcher, a separate program that the script starts is free to be a job of its own.
    return Place(0, 1, 0) if _started_in or (owned_by_other and _is_worker()) else None


def tell_keeper(notice: str) -> None:
    """Give a notice, so that `bytesched run` knows when a rank waits for one that has gone."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        pipe, inode = map(int, os.environ[KEPT_VARIABLE].split())
        if os.fstat(pipe).st_ino == inode:  # a wrapper may have closed it, and the number be reused
            os.write(pipe, notice.encode())


def mark_started() -> None:
    """Record that MPI runs in this process."""
    global _started_in
    _started_in = os.getpid()
    os.environ[OWNER_VARIABLE] = str(_started_in)


if launchers():
    os.environ.setdefault(OWNER_VARIABLE, str(os.getpid()))
