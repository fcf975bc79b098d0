"""Measures the link through the job's own transport, while this thread computes as a model would.

All ranks call it at the same step, and they all get the same answer.
"""

import itertools
import time
from typing import NamedTuple

import numpy as np

from bytesched.comm import Plan, World
from bytesched.comm.trace import Costs
from bytesched.settings import Settings
from bytesched.tune.profile import LATENCY_S, ring_share
from bytesched.tune.search import OPS

ENOUGH_S = 0.3
MIN_BYTES, MAX_BYTES = 1 << 20, 64 << 20
REPEATS = 3
NARROW = 64 << 10, 512 << 10  # a partition and a credit at which receipts and messages count


def _wide(nbytes: int) -> tuple[int, int]:
    """And those at which only the link does. More credit would overflow a switch's queue."""
    return 512 << 10, max(2 << 20, nbytes // 12)


class _Run(NamedTuple):
    wall_s: float
    processor_s: float  # of the other threads


class Probe:
    def __init__(self, job: World) -> None:
        self._job = job
        self._keys = zip(itertools.repeat(job.channel()), itertools.count())
        self._source, self._out = np.ones((2, MAX_BYTES // 4), np.float32)
        self._chore = np.linspace(0, 1, 20_000)
        hosts = len(job.topology.hosts)
        self._share = ring_share(hosts if hosts > 1 else job.size)

    def measure(self) -> dict[str, Costs]:
        link = self._job.link
        before = link.sent_bytes, link.plain_bytes
        try:
            self._run(MIN_BYTES // 16, OPS[0], *NARROW)  # behind the gradients on their way
            nbytes = MIN_BYTES
            while nbytes < MAX_BYTES:
                if (wall_s := self._run(nbytes, OPS[0], *_wide(nbytes)).wall_s) > ENOUGH_S:
                    break
                nbytes = min(MAX_BYTES, int(nbytes * min(4, 1.3 * ENOUGH_S / wall_s)))
            costs = {op: self._fit(op, nbytes) for op in OPS}
            # Push/pull fills the link as well as all-reduce does, once its credit allows, and the
            # simulation has the credit's pauses already.
            rate = max(each.bytes_per_s for each in costs.values())
            return costs | {"push_pull": costs["push_pull"]._replace(bytes_per_s=rate)}
        finally:
            link.sent_bytes, link.plain_bytes = before  # the report is about training alone
            self._job.configure(self._job.timeline.settings)

    def _fit(self, op: str, nbytes: int) -> Costs:
        def best(nbytes: int, partition: int, credit: int) -> _Run:
            runs = [self._run(nbytes, op, partition, credit)]
            while len(runs) < REPEATS and runs[0].wall_s < 3 * ENOUGH_S:
                runs.append(self._run(nbytes, op, partition, credit))
            return _Run(*map(min, zip(*runs, strict=True)))

        # A difference leaves out the start of a transfer, and the burst that a shaper allows.
        wide = _wide(nbytes)
        large, small = best(nbytes, *wide), best(nbytes // 4, *wide)
        narrow = best(nbytes // 4, *NARROW)
        sent = nbytes * self._share
        rate = 0.75 * sent / max(large.wall_s - small.wall_s, large.wall_s / 2)
        more_messages = sent / 4 / NARROW[0] - sent / 4 / wide[0]
        message_s = max(0.0, narrow.processor_s - small.processor_s) / more_messages
        byte_s = max(0.0, large.processor_s / sent - message_s / wide[0])
        # Each window of credit ends in a pause, unless the cost of its messages is the limit.
        busy_s = max(small.wall_s, narrow.processor_s)
        latency_s = (narrow.wall_s - busy_s) * NARROW[1] / (sent / 4)
        return Costs(rate, max(LATENCY_S, latency_s), message_s, byte_s)

    def _run(self, nbytes: int, op: str, partition: int, credit: int) -> _Run:
        job, source, out = self._job, self._source[: nbytes // 4], self._out[: nbytes // 4]
        settings = Settings(partition=partition, credit=credit, op=op, encodings=False)
        job.gather(next(self._keys), None, "the link's measurement")
        job.link.fixed_credit_bytes = settings.credit
        began = time.perf_counter(), time.process_time() - time.thread_time()
        plan = Plan("the link's measurement", priority=1e9, settings=settings)
        reduction = job.reduce(next(self._keys), source, out, plan)
        while not reduction.done:
            np.sin(self._chore)  # without the GIL, like a model's kernels
        ended = time.perf_counter(), time.process_time() - time.thread_time()
        reduction.wait()
        runs = job.gather(next(self._keys), np.subtract(ended, began), "the link's measurement")
        return _Run(*np.median(runs, axis=0).tolist())
