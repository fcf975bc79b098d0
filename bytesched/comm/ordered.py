"""Reductions as collectives, which every rank must launch in one order.

Each rank tells rank 0 when it has submitted a reduction. Rank 0 runs the Sequencer and streams
its decisions to the others; notes between two ranks keep their order, so all ranks launch the
same sequence, from their progress threads. That costs one note a reduction and a one-way stream
that runs a credit window ahead: no partition waits for a round trip.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from bytesched.comm.fold import accumulator, fold
from bytesched.comm.link import Link, Note
from bytesched.comm.recorder import Recorder
from bytesched.comm.transfer import Reduction
from bytesched.core import Sequencer
from bytesched.core.sequencer import Launch
from bytesched.errors import UsageError

LEADER = 0


class Collectives(Protocol):
    def launch(self, reduction: Reduction, index: int, ended: Callable[[], None]) -> None:
        """Start one partition, and call `ended` on the progress thread when it is done."""


class MpiCollectives:
    """Sums with MPI's non-blocking all-reduce, on a communicator of its own."""

    def __init__(self, mpi: Any, comm: Any, link: Link) -> None:
        self._mpi, self._comm, self._link = mpi, comm, link

    def launch(self, reduction: Reduction, index: int, ended: Callable[[], None]) -> None:
        span = slice(reduction.cuts[index], reduction.cuts[index + 1])
        out = reduction.out[span]
        dtype = accumulator(out.dtype, "sum")
        total = out if dtype == out.dtype else np.empty(out.size, dtype)
        total[...] = 0 if reduction.source is None else reduction.source[span]

        def finish() -> None:
            fold([total], reduction.plan.op, out, self._link.size)
            ended()

        self._link.watch(self._comm.Iallreduce(self._mpi.IN_PLACE, total), finish)


class Ordered:
    """Runs reductions as collectives. Only the progress thread calls this."""

    def __init__(self, link: Link, collectives: Collectives, recorder: Recorder) -> None:
        self._link, self._collectives, self._recorder = link, collectives, recorder
        self._sequencer = Sequencer(link.size, link.credit_bytes)
        self._open: dict[Hashable, Reduction] = {}
        self._signatures: dict[Hashable, tuple[int, Any]] = {}
        self._launched: set[Hashable] = set()
        link.handlers["announce"] = self._on_announce
        link.handlers["launch"] = self._on_launch

    def start(self, reduction: Reduction) -> None:
        self._open[reduction.key] = reduction
        reduction.split()
        for _ in reduction.cuts[2:]:
            reduction.hold()
        note = ("announce", reduction.key, reduction.name, reduction.signature)
        if self._link.rank == LEADER:
            self._on_announce(LEADER, note, 0)
        else:
            self._link.tell(LEADER, note)

    def forget(self, key: Hashable) -> None:
        del self._open[key]
        self._signatures.pop(key, None)
        self._launched.discard(key)

    def awaited(self, key: Hashable) -> set[int]:
        if self._link.rank == LEADER:
            return self._sequencer.missing(key)
        return set() if key in self._launched else {LEADER}

    def _on_announce(self, peer: int, note: Note, _: int) -> None:
        key, name, signature = note[1:]
        other, expected = self._signatures.setdefault(key, (peer, signature))
        if signature != expected:
            raise UsageError(
                f"{name} has (elements, type, operation, cuts) = {signature} on rank {peer}, "
                f"but {expected} on rank {other}. Make the same calls on every rank."
            )
        sizes: list[int] = []
        priority = 0.0
        if (reduction := self._open.get(key)) is not None:  # it is, by the last announcement
            sizes = [(b - a) * reduction.out.itemsize for a, b in pairwise(reduction.cuts)]
            priority = reduction.priority
        self._sequencer.announce(peer, key, sizes, priority)
        self._lead()

    def _lead(self) -> None:
        self._sequencer.core.credit_bytes = self._link.credit_bytes
        launches = self._sequencer.launches()
        for launch in launches:
            for peer in self._link.peers:
                self._link.tell(peer, ("launch", launch.key, launch.index))
        for launch in launches:
            self._launch(launch.key, launch.index, launch)

    def _on_launch(self, peer: int, note: Note, _: int) -> None:
        self._launch(note[1], note[2], None)

    def _launch(self, key: Hashable, index: int, launch: Launch | None) -> None:
        self._launched.add(key)
        reduction = self._open[key]
        ended = partial(self._on_ended, reduction, index, launch, time.perf_counter())
        self._collectives.launch(reduction, index, ended)

    def _on_ended(
        self, reduction: Reduction, index: int, launch: Launch | None, start_s: float
    ) -> None:
        link = self._link
        link.moved_s = now_s = time.perf_counter()
        nbytes = (reduction.cuts[index + 1] - reduction.cuts[index]) * reduction.out.itemsize
        ring_bytes = 2 * nbytes * (link.size - 1) // link.size
        link.plain_bytes += ring_bytes
        link.sent_bytes += ring_bytes
        if self._recorder.enabled:
            self._recorder.emit("send", reduction.name, start_s, now_s, -1, ring_bytes, start_s)
        if launch is not None:
            self._sequencer.finish(launch)
            link.tuner.observe(nbytes, start_s, now_s, backlog=len(self._sequencer.core) > 0)
            self._lead()
        reduction.release()
