"""What `bytesched doctor` runs on each rank. It prints what it learns as lines of JSON.

Facts come before MPI starts, so that they arrive even if it cannot.
"""

import contextlib
import json
import os
import platform
import shutil
import socket
import statistics
import subprocess
import time
from importlib import metadata
from typing import Any

from bytesched.cli import hosts, keeper
from bytesched.comm.bootstrap import load_mpi, start_mpi
from bytesched.errors import LaunchError

MARK = "bytesched-probe "
ENOUGH_S = 0.2  # a transfer this long is past the link's burst and the socket buffers
MAX_MESSAGE_BYTES = 64 * 2**20


def _tell(kind: str, **facts: object) -> None:
    print(MARK + json.dumps({"kind": kind, "host": socket.gethostname(), **facts}), flush=True)


def _versions() -> dict[str, str]:
    library = load_mpi().Get_library_version().splitlines()[0].partition(",")[0]
    versions = {"Python": platform.python_version(), "MPI": " ".join(library.split())}
    for package in ("bytesched", "mpi4py", "numpy", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _gpus() -> list[str]:
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return done.stdout.splitlines() if done.returncode == 0 else []


def _cuda_libraries(versions: dict[str, str]) -> str | None:
    """Add CuPy's and NCCL's versions, or say what stands in the way."""
    try:
        if "torch" in versions:
            import torch  # noqa: F401  (first, so that CuPy finds the NCCL that torch brings)
        import cupy
        from cupy.cuda import nccl

        versions["CuPy"] = cupy.__version__
        cupy.cuda.runtime.getDeviceCount()
        versions["NCCL"] = str(nccl.get_version())
    except Exception as error:  # a broken CUDA installation raises many kinds
        return " ".join(str(error).split())[:200]
    return None


def _tell_host() -> None:
    versions, gpus = _versions(), _gpus()
    cuda_error = _cuda_libraries(versions) if gpus else None
    _tell(
        "host",
        versions=versions,
        gpus=gpus,
        cuda_error=cuda_error,
        ranks=int(os.environ["LOCAL_WORLD_SIZE"]),
        cores=keeper.cores(),
        interfaces={name: ip for name, ip in hosts.interfaces().items() if name != "lo"},
        shm_bytes=shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None,
    )


def _round_trip_s(comm: Any, peer: int, message: bytearray) -> float:
    """Rank 0 sends the message and the peer answers with nothing. Both get rank 0's time."""
    began = time.perf_counter()
    if comm.rank == 0:
        comm.Send(message, peer)
        comm.Recv(bytearray(), peer)
    else:
        comm.Recv(message, 0)
        comm.Send(bytearray(), 0)
        return float(comm.recv(source=0))
    elapsed_s = time.perf_counter() - began
    comm.send(elapsed_s, peer)
    return elapsed_s


def _measure(comm: Any, peer: int, peer_host: str) -> None:
    latency_s = statistics.median(_round_trip_s(comm, peer, bytearray(1)) for _ in range(21)) / 2
    message = bytearray(2**18)
    while _round_trip_s(comm, peer, message) < ENOUGH_S and len(message) < MAX_MESSAGE_BYTES:
        message *= 2
    elapsed_s = min(_round_trip_s(comm, peer, message) for _ in range(2))
    if comm.rank == 0:
        _tell("link", peer=peer_host, latency_s=latency_s, bytes_per_s=len(message) / elapsed_s)


def main() -> None:
    try:
        if os.environ["LOCAL_RANK"] == "0":
            _tell_host()
        comm = start_mpi().COMM_WORLD
    except LaunchError as error:
        _tell("error", message=str(error))
        raise SystemExit(1) from None
    names = comm.allgather(socket.gethostname())
    if comm.rank == 0:
        _tell("world", size=comm.size)
    # One rank of each other host, or the last rank if there is only this host.
    peers = {name: rank for rank, name in enumerate(names) if name != names[0]}
    for name, peer in (peers or {names[0]: comm.size - 1}).items():
        if peer and comm.rank in (0, peer):
            _measure(comm, peer, name)
        everyone = comm.Ibarrier()
        while not everyone.Test():  # a blocking barrier would take cores from the measurement
            time.sleep(0.005)


if __name__ == "__main__":
    main()
