"""Finds the mpirun that goes with the MPI library, and speaks its dialect."""

import dataclasses
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from bytesched.errors import LaunchError, UsageError

# Open MPI forwards only the variables that it is told to. These describe one host or one process.
_NOT_FORWARDED = ("SLURM", "PMIX_", "PRTE_", "SSH_", "HOSTNAME")

_INTERFACE_VARIABLES = (
    "UCX_NET_DEVICES",
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
    "OMPI_MCA_btl_tcp_if_include",
    "OMPI_MCA_oob_tcp_if_include",
    "PRTE_MCA_prte_if_include",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
)


def interface_variables(interface: str | None) -> dict[str, str]:
    """The variables that keep MPI, Gloo and NCCL to one network interface."""
    return dict.fromkeys(_INTERFACE_VARIABLES, interface) if interface else {}


@dataclasses.dataclass(frozen=True)
class Mpirun:
    path: str
    open_mpi: bool  # otherwise Hydra, the launcher of MPICH and its relatives

    def command(
        self, ranks: int, hosts: dict[str, int], variables: Iterable[str], address: str | None
    ) -> list[str]:
        """The command line up to the program. Other hosts reach this one at `address`."""
        words = [self.path, "-np", str(ranks)]
        slots = ",".join(f"{host}:{count}" for host, count in hosts.items())
        if not self.open_mpi:
            words += ["-bind-to", "none"]
            words += ["-hosts", slots] if hosts else []
            return words + (["-localhost", address] if address else [])
        words += ["--bind-to", "none", "--oversubscribe"]
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        words += ["--host", slots] if hosts else []
        for name in sorted(variables):
            if name.isidentifier() and not name.startswith(_NOT_FORWARDED):
                words += ["-x", name]
        return words


def _search_path() -> str:
    """Where to look, in the order in which mpi4py looks for the library."""
    own = [os.path.join(prefix, "bin") for prefix in (sys.prefix, site.getuserbase())]
    folders = os.get_exec_path()
    if library := os.environ.get("MPI4PY_LIBMPI"):
        near = Path(library.split(os.pathsep)[0])
        beside = (near if near.is_dir() else near.parent).parent / "bin"
        return os.pathsep.join([str(beside), *(f for f in folders if f not in own), *own])
    return os.pathsep.join(own + folders)


def find(named: str | None) -> Mpirun:
    """The launcher that the user named, or else the one beside the MPI library."""
    path = shutil.which(named) if named else shutil.which("mpiexec", path=_search_path())
    if path is None and named:
        raise UsageError(f"--mpirun {named!r}: no such program")
    if path is None:
        raise LaunchError("no mpiexec found. Run `pip install mpich`, or load your cluster's MPI.")
    version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    open_mpi = "open-mpi" in version or "Open MPI" in version
    if not open_mpi and "HYDRA" not in version and "Intel" not in version:
        raise LaunchError(f"{path} is neither MPICH's nor Open MPI's. Name one with --mpirun.")
    return Mpirun(os.path.abspath(path), open_mpi)
