"""Start ranks on an emulated cluster, set its links' rate, and count the bytes sent."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def launch(module: str, *arguments: str, ranks: int, netlab: bool = True) -> int:
    """Run `python -m module` on single-threaded ranks and return the exit status.

    With `netlab`, each rank has a host of its own, and the links start unshaped.
    """
    command = [sys.executable, "-m", "bytesched", "run", "-np", str(ranks)]
    if netlab:
        command = on_cluster([*command, "-H", host_list(ranks)], ranks)
    command += [sys.executable, "-m", module, *arguments]
    return subprocess.call(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"})


def on_cluster(command: Sequence[str], hosts: int, rate_bps: float | None = None) -> list[str]:
    """The command line that runs `command` on the first host of a new cluster."""
    return [str(ROOT / "benchmarks" / "netlab"), str(hosts), _for_tc(rate_bps), *command]


def host_list(hosts: int) -> str:
    return ",".join(f"host{k}" for k in range(hosts))


def set_rate(rate_bps: float | None) -> None:
    """Shape every link, in bits per second each way; None lifts the limit. Call on one rank."""
    subprocess.run(["/run/netlab/bin/link-rate", _for_tc(rate_bps)], check=True)


def sent_bytes() -> int:
    """What this emulated host has sent so far, headers included."""
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def rate_for_load(load: float, gradient_bytes: int, hosts: int, alone_s: float) -> float:
    """The rate at which plain gradients take `load` times a step with no network."""
    ring_bytes = 2 * (hosts - 1) / hosts * gradient_bytes
    return 8 * ring_bytes / (load * alone_s)


def limit_s(alone_s: float, step_bytes: float, rate_bps: float | None) -> float:
    """The shortest step that sends `step_bytes`: compute and link overlap entirely."""
    return max(alone_s, 8 * step_bytes / rate_bps) if rate_bps else alone_s


def _for_tc(rate_bps: float | None) -> str:
    return "none" if rate_bps is None else f"{rate_bps:.0f}bit"
