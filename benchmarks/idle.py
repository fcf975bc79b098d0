"""The share of a core that a rank takes while it has nothing to do: `python -m benchmarks.idle`."""

import sys
import time
from collections.abc import Callable

import numpy as np

import bytesched
from benchmarks import link

SECONDS = 10


def measure(label: str, action: Callable[[], object]) -> None:
    bytesched.barrier()
    began_s, used_s = time.perf_counter(), time.process_time()
    action()
    share = (time.process_time() - used_s) / (time.perf_counter() - began_s)
    if bytesched.rank() == 0:
        print(f"  {label:<26}{share:.2%}", flush=True)


def with_a_late_peer() -> None:
    time.sleep(SECONDS * bytesched.rank())
    bytesched.allreduce(np.ones(1 << 20, np.float32))


if __name__ == "__main__":
    if sys.argv[1:] == ["--as-rank"]:
        measure("idle", lambda: time.sleep(SECONDS))
        measure("waiting for a late peer", with_a_late_peer)
    else:
        sys.exit(link.launch("benchmarks.idle", "--as-rank", ranks=2))
