"""Starts MPI in a rank, and keeps a rank's child processes away from it.

A child inherits the variables and the socket by which the launcher knows its parent. If it started
MPI, it would join the job as that rank a second time.
"""

import atexit
import glob
import os
import sys
from types import ModuleType
from typing import NamedTuple

from bytesched.errors import LaunchError

# Variables that tune the MPI library. A value that the user has set wins.
TRANSPORT_DEFAULTS = {
    # UCX reads one segment a poll, and its own are 8 KiB.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # Over TCP, a rendezvous handshake queues behind data, twice. Credit does its job here.
    "OMPI_MCA_btl_tcp_eager_limit": str(1100 << 10),
    "OMPI_MCA_btl_tcp_max_send_size": str(1100 << 10),
}
if not glob.glob("/sys/class/infiniband/*"):  # where rendezvous is what makes RDMA zero-copy
    TRANSPORT_DEFAULTS["UCX_RNDV_THRESH"] = "intra:auto,inter:inf"

OWNER_VARIABLE = "_BYTESCHED_RANK_PID"  # the process that is the rank, as its children see it
KEPT_VARIABLE = "_BYTESCHED_KEPT"  # set by `bytesched run`, where one rank's exit ends the job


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

_RELAUNCH = (
    "Start the job with `bytesched run -np N python ...` (under Slurm, `srun --mpi=pmi2` works "
    "too), or set MPI4PY_LIBMPI to the libmpi.so that goes with the launcher."
)

_started_in: int | None = None  # a pid: a forked child inherits it, and so knows that it is one


def _launchers() -> dict[str, Place]:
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
    module = sys.modules.get("multiprocessing.process")
    return module is not None and module.current_process().name != "MainProcess"


def parent_place() -> Place | None:
    """In a child process of a rank, that rank's place; otherwise None. Never touches MPI."""
    pid = os.getpid()
    if _started_in == pid:
        return None
    owned_by_other = os.environ.get(OWNER_VARIABLE, str(pid)) != str(pid)
    if places := list(_launchers().values()):
        return places[0] if owned_by_other or _is_worker() else None
    # With no launcher, a separate program that the script starts is free to be a job of its own.
    return Place(0, 1, 0) if _started_in or (owned_by_other and _is_worker()) else None


def start_mpi() -> ModuleType:
    """Return `mpi4py.MPI`, initialised with THREAD_MULTIPLE. The first call is collective.

    Raises LaunchError, with the remedy, if this process cannot work as a rank.
    """
    global _started_in
    if (place := parent_place()) is not None:
        raise LaunchError(
            f"a child process of rank {place.rank} (a DataLoader worker, say) cannot communicate. "
            "Make this call in the rank's main process."
        )
    if _started_in is None:
        _check(_initialise())
        _started_in = os.getpid()
        os.environ[OWNER_VARIABLE] = str(_started_in)
    return sys.modules["mpi4py.MPI"]


def load_mpi() -> ModuleType:
    """Return `mpi4py.MPI` without initialising it, or raise LaunchError if there is no library."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise LaunchError(
            f"no usable MPI library ({': '.join(str(error).splitlines()[:2])}). "
            "Run `pip install mpi4py mpich`, or set MPI4PY_LIBMPI to your cluster's libmpi.so."
        ) from None
    return MPI


def _initialise() -> ModuleType:
    for name, value in TRANSPORT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    mpi = load_mpi()
    if mpi.Is_finalized():
        raise LaunchError(
            "MPI has been finalized. Remove the MPI.Finalize() call, or make it last."
        )
    if not mpi.Is_initialized():
        # Such an MPICH would abort in Init, with no remedy.
        build = mpi.Get_library_version().lower()
        if "PMIX_RANK" in os.environ and "mpich configure" in build and "pmix" not in build:
            raise LaunchError(
                "a PMIx launcher (Open MPI's mpirun, or srun --mpi=pmix) started this rank, but "
                f"the library is an MPICH without PMIx. {_RELAUNCH}"
            )
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        atexit.register(_finalise, mpi, os.getpid())
    return mpi


def _finalise(mpi: ModuleType, pid: int) -> None:
    # mpi4py's own exit hook would also run in a forked child.
    if os.getpid() == pid and not mpi.Is_finalized():
        mpi.Finalize()


def _check(mpi: ModuleType) -> None:
    size = mpi.COMM_WORLD.Get_size()
    # Only the innermost counts: an mpirun under Slurm starts its daemons, not its ranks, by srun.
    for launcher, place in list(_launchers().items())[:1]:
        if place.size > size:
            raise LaunchError(
                f"{launcher} started {place.size} ranks, but {mpi.get_vendor()[0]} sees {size}, "
                f"so they would train apart. {_RELAUNCH}"
            )
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise LaunchError(
            "MPI was started with a thread level below THREAD_MULTIPLE. Leave "
            "mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL at 'multiple', and use an MPI "
            "library that is built with threads."
        )


if _launchers():  # claim the rank now: children may be started before MPI is
    os.environ.setdefault(OWNER_VARIABLE, str(os.getpid()))
