"""Measures the link through the job's own transport, while this thread computes as a model would.

All ranks call it at the same step, and they all get the same answer.
"""

import dataclasses
import itertools
import time
from typing import NamedTuple

import numpy as np

from bytesched.comm import Plan, World
from bytesched.comm.trace import Costs
from bytesched.tune.profile import ring_share
from bytesched.tune.search import OPS

ENOUGH_S = 0.3
MIN_BYTES, MAX_BYTES = 1 << 20, 64 << 20
WIDE = {"partition": 1 << 20, "credit": 16 << 20}  # the link is the limit
NARROW = {"partition": 128 << 10, "credit": 512 << 10}  # receipts and messages are


class _Run(NamedTuple):
    wall_s: float
    processor_s: float  # of the other threads


class Probe:
    def __init__(self, job: World) -> None:
        self._job = job
        self._keys = zip(itertools.repeat(job.channel()), itertools.count())
        self._values = np.ones(MAX_BYTES // 4, np.float32)
        self._chore = np.linspace(0, 1, 20_000)
        hosts = len(job.topology.hosts)
        self._share = ring_share(hosts if hosts > 1 else job.size)

    def measure(self) -> dict[str, Costs]:
        job = self._job
        try:
            self._run(MIN_BYTES // 16, OPS[0], WIDE)  # behind the gradients that are on their way
            nbytes = MIN_BYTES
            while nbytes < MAX_BYTES and (run := self._run(nbytes, OPS[0], WIDE)).wall_s < ENOUGH_S:
                nbytes = min(MAX_BYTES, int(nbytes * min(4, 1.3 * ENOUGH_S / run.wall_s)))
            return {op: self._fit(op, nbytes) for op in OPS}
        finally:
            job.configure(job.timeline.settings)

    def _fit(self, op: str, nbytes: int) -> Costs:
        def best(nbytes: int, sizes: dict[str, int]) -> _Run:
            return min(self._run(nbytes, op, sizes) for _ in range(2))

        # A difference leaves out the start of a transfer, and the burst that a shaper allows.
        small, large, narrow = (
            best(nbytes // 4, WIDE),
            best(nbytes, WIDE),
            best(nbytes // 4, NARROW),
        )
        more_bytes, small_bytes = 0.75 * nbytes * self._share, 0.25 * nbytes * self._share
        wall_s = max(large.wall_s - small.wall_s, large.wall_s / 2)
        messages = small_bytes / NARROW["partition"] - small_bytes / WIDE["partition"]
        message_s = max(0.0, narrow.processor_s - small.processor_s) / messages
        byte_s = large.processor_s / (nbytes * self._share) - message_s / WIDE["partition"]
        latency_s = max(0.0, narrow.wall_s - small.wall_s) * NARROW["credit"] / small_bytes
        return Costs(more_bytes / wall_s, latency_s, message_s, max(0.0, byte_s))

    def _run(self, nbytes: int, op: str, sizes: dict[str, int]) -> _Run:
        job, values = self._job, self._values[: nbytes // 4]
        settings = dataclasses.replace(job.settings, op=op, encodings=False, **sizes)  # type: ignore[arg-type]
        job.gather(next(self._keys), None, "the link's measurement")
        job.link.fixed_credit_bytes = settings.credit
        began = time.perf_counter(), time.process_time() - time.thread_time()
        plan = Plan("the link's measurement", priority=1e9, settings=settings)
        reduction = job.reduce(next(self._keys), values, values, plan)
        while not reduction.done:
            np.sin(self._chore)  # without the GIL, like a model's kernels
        ended = time.perf_counter(), time.process_time() - time.thread_time()
        reduction.wait()
        runs = job.gather(next(self._keys), np.subtract(ended, began), "the link's measurement")
        return _Run(*np.median(runs, axis=0).tolist())
