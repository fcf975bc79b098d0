"""Starts MPI in a rank, or refuses with the remedy."""

import atexit
import functools
import os
import sys
from types import ModuleType

from bytesched.comm import defaults
from bytesched.errors import LaunchError
from bytesched.lineage import JOINED, LEFT, launchers, mark_started, parent_place, tell_keeper
from bytesched.lineage import Place as Place

_RELAUNCH = (
    "Start the job with `bytesched run -np N python ...` (MPICH also works under "
    "`srun --mpi=pmi2`), or set MPI4PY_LIBMPI to the libmpi.so that goes with the launcher."
)


def start_mpi() -> ModuleType:
    """Return `mpi4py.MPI`, initialised with THREAD_MULTIPLE. The first call is collective.

    Raises LaunchError, with the remedy, if this process cannot work as a rank.
    """
    if (place := parent_place()) is not None:
        raise LaunchError(
            f"a child process of rank {place.rank} (a DataLoader worker, say) cannot communicate. "
            "Make this call in the rank's main process."
        )
    return _start()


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


@functools.cache
def _start() -> ModuleType:
    defaults.apply()
    mpi = load_mpi()
    if mpi.Is_finalized():
        raise LaunchError(
            "MPI has been finalized. Remove the MPI.Finalize() call, or make it last."
        )
    tell_keeper(JOINED)
    atexit.register(_leave, mpi, os.getpid(), finalise=not mpi.Is_initialized())
    if not mpi.Is_initialized():
        # Such an MPICH would abort in Init, with no remedy.
        build = mpi.Get_library_version().lower()
        if "PMIX_RANK" in os.environ and "mpich configure" in build and "pmix" not in build:
            raise LaunchError(
                "a PMIx launcher (Open MPI's mpirun, or srun --mpi=pmix) started this rank, but "
                f"the library is an MPICH without PMIx. {_RELAUNCH}"
            )
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    _check(mpi)
    mark_started()
    return mpi


def _leave(mpi: ModuleType, pid: int, finalise: bool) -> None:
    # mpi4py's own exit hook would also run in a forked child.
    if os.getpid() == pid:
        if finalise and mpi.Is_initialized() and not mpi.Is_finalized():
            mpi.Finalize()
        tell_keeper(LEFT)


def _check(mpi: ModuleType) -> None:
    size = mpi.COMM_WORLD.Get_size()
    # Only the innermost counts: an mpirun under Slurm starts its daemons, not its ranks, by srun.
    for launcher, place in list(launchers().items())[:1]:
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
