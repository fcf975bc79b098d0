"""The door for arrays on a GPU: waits until they exist, and picks NCCL or staging.

Ranks must pick alike. So at the first such reduction they tell each other what they have, and
all draw the same conclusion from that, once. A rank that has no gradient still takes part in
every reduction, so all ranks come to this.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from bytesched.comm import nccl
from bytesched.comm.device import Device, DeviceReduction, Post, Worker
from bytesched.comm.ordered import Ordered
from bytesched.comm.progress import Waiters
from bytesched.comm.staging import Copiers, stage
from bytesched.comm.transfer import Gather
from bytesched.errors import UsageError
from bytesched.settings import Settings

if TYPE_CHECKING:
    from bytesched.comm.job import World

STOP_S = 2.0


class Offer(NamedTuple):
    """What one rank brings."""

    framework: str
    gpu: Hashable  # equal on ranks that NCCL would take to share one
    obstacle: str | None
    unique_id: Any  # rank 0's


class Gpus:
    """`start`, `forget` and `awaited` are for the progress thread, and the rest for any."""

    def __init__(self, job: World, waiters: Waiters, post: Post) -> None:
        self.obstacle: str | None = None  # a front end's reason against NCCL, given before use
        self.backend: str | None = None  # what the ranks chose, once they have
        self._job, self._waiters, self._post = job, waiters, post
        self._collectives = nccl.NcclCollectives(job.link, post, waiters.notify)
        self._ordered = Ordered("nccl", job.link, self._collectives, job.recorder)
        self._copiers: dict[Device, Copiers] = {}
        self._device: Device | None = None  # the one that NCCL may serve
        self._why_not: str | None = None
        self._undecided: list[DeviceReduction] = []
        self._on_nccl: set[Hashable] = set()
        self._turns: Counter[Hashable] = Counter()

    @property
    def in_use(self) -> bool:
        return bool(self._copiers)

    def sizes(self, settings: Settings) -> dict[str, int]:
        """The partition and credit in effect, where they are NCCL's own."""
        if self.backend != "nccl" or settings.backend == "mpi":
            return {}
        partition_bytes = nccl.partition_bytes(settings)
        return {"partition": partition_bytes, "credit": self._collectives.credit_bytes}

    def serves(self, device: Device) -> bool:
        """Whether NCCL is, or may yet be, set up for `device`."""
        return self._device in (None, device)

    def start(self, transfer: DeviceReduction | nccl.Turn) -> None:
        if isinstance(transfer, nccl.Turn):
            return self._queue(transfer)
        device = transfer.device
        if device not in self._copiers:
            names = ("from-gpu", "to-gpu")
            self._copiers[device] = Copiers(*(Worker(name, device, self._post) for name in names))
        self._copiers[device].outward.do(transfer.ready.synchronize, partial(self._route, transfer))

    def forget(self, key: Hashable) -> None:
        self._on_nccl.discard(key)
        self._ordered.forget(key)

    def awaited(self, key: Hashable) -> set[int]:
        return self._ordered.awaited(key) if key in self._on_nccl else set()

    def turn(self, ranks: tuple[int, ...], name: str) -> nccl.Turn:
        """The next `Turn` for a collective of `ranks`, each of which asks for it. Not started."""
        self._turns[ranks] += 1
        return nccl.Turn(self._waiters, ("turn", ranks, self._turns[ranks]), name, len(ranks))

    def close(self) -> None:
        self._collectives.close(STOP_S)
        for copiers in self._copiers.values():
            for worker in copiers:
                worker.stop(STOP_S)

    def _queue(self, turn: nccl.Turn) -> None:
        turn.split()
        if turn.count == self._job.size:  # of a smaller group, the leader cannot tell who is late
            self._on_nccl.add(turn.key)
        self._ordered.meet(turn.key, turn.count, partial(self._collectives.grant, turn))

    def _route(self, reduction: DeviceReduction) -> None:
        job, backend = self._job, reduction.settings.backend
        if reduction.done:  # it has failed meanwhile
            return
        if backend != "mpi" and job.size > 1 and nccl.can_run(reduction):
            if self._device is None:
                self._device = reduction.device
                self._copiers[self._device].outward.do(partial(self._offer, self._device))
            if self.backend is None:
                return self._undecided.append(reduction)
            if self.backend == "nccl" and reduction.device is self._device:
                reduction.recut(nccl.cuts_for(reduction, job.size))
                self._on_nccl.add(reduction.key)
                return self._ordered.start(reduction)
            if backend == "nccl" and self._why_not:
                raise UsageError(f"backend is nccl, but {self._why_not}")
        stage(reduction, self._copiers[reduction.device], job.reduce, job.rank, job.size)

    def _offer(self, device: Device) -> None:
        """Importing CuPy takes a while, so this runs on a worker."""
        job, obstacle, unique_id = self._job, self.obstacle, None
        try:
            library = nccl.load()
            unique_id = library.get_unique_id() if job.rank == 0 else None
        except Exception as error:  # a broken CUDA installation raises many kinds
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            obstacle = (
                f"cannot load NCCL through CuPy ({cause}). "
                "Install bytesched[cupy-cuda12] or bytesched[cupy-cuda13], as fits your CUDA."
            )
        host = os.environ.get("NCCL_HOSTID") or job.topology.host_of(job.rank)
        offer = Offer(type(device).__name__, (host, device.identity()), obstacle, unique_id)
        gather = job.gather_async("the choice of NCCL", offer, "the first transfer from a GPU")
        gather.add_done_callback(lambda _: self._post(partial(self._decide, device, gather)))

    def _decide(self, device: Device, gather: Gather) -> None:
        if gather.error is not None:
            raise gather.error
        offers: list[Offer] = gather.objects()
        self._why_not = why_not_nccl(offers)
        self.backend = "mpi" if self._why_not else "nccl"
        if self._why_not is None:
            self._collectives.open(device, offers[0].unique_id)
        undecided, self._undecided = self._undecided, []
        for reduction in undecided:
            self._route(reduction)
        if self._why_not and self._job.rank == 0:
            line = f"bytesched: GPU arrays go through host memory, since {self._why_not}"
            print(line, file=sys.stderr, flush=True)


def why_not_nccl(offers: list[Offer]) -> str | None:
    holders: dict[Hashable, int] = {}
    for rank, offer in enumerate(offers):
        if (other := holders.setdefault(offer.gpu, rank)) != rank:
            return (
                f"rank {other} and rank {rank} share a GPU. For NCCL, start one rank for each "
                "GPU, and put the model on bytesched.device()."
            )
    for rank, offer in enumerate(offers):
        if offer.obstacle is not None:
            return f"rank {rank} {offer.obstacle}"
        if offer.framework != offers[0].framework:
            return f"rank {rank} and rank 0 began with arrays of different frameworks."
    return None
