"""Reductions of GPU arrays over MPI, through pinned host memory.

Each partition is copied out, reduced on the host as a transfer of its own, and copied back, so
the three stages of different partitions overlap. The sums are the host route's, bit for bit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bytesched.comm.device import DeviceReduction, Worker
from bytesched.comm.ordered import owner_of
from bytesched.comm.transfer import Plan, Reduction, Transfer

HostReduce = Callable[[Hashable, np.ndarray | None, np.ndarray, Plan], Reduction]


class Copiers(NamedTuple):
    """One GPU's threads for each direction."""

    outward: Worker
    inward: Worker


def stage(
    reduction: DeviceReduction, copiers: Copiers, reduce: HostReduce, rank: int, size: int
) -> None:
    """Run `reduction`, whose `ready` event has passed. Call this on the progress thread."""
    reduction.split()
    reduction.owned.split()
    plan = reduction.plan
    for index, (start, stop) in enumerate(pairwise(reduction.cuts)):
        reduction.hold()
        reduction.owned.hold()
        kept = plan.pull or owner_of(plan, index, size) == rank
        part = _Partition(reduction, index, slice(start, stop), copiers.inward if kept else None)
        copiers.outward.do(part.download, partial(part.send, reduce))
    reduction.owned.release()
    reduction.release()


class _Partition:
    def __init__(
        self, reduction: DeviceReduction, index: int, span: slice, inward: Worker | None
    ) -> None:
        """Without `inward`, the result is for another rank alone."""
        self._reduction, self._index, self._span, self._inward = reduction, index, span, inward
        self._device = reduction.device

    def download(self) -> None:
        source, device = self._reduction.source, self._device
        count = self._span.stop - self._span.start
        self._bytes = device.pinned(count * self._reduction.out.itemsize)
        if source is not None and count:
            device.download(source[self._span].values, self._bytes)
            device.record().synchronize()

    def send(self, reduce: HostReduce) -> None:
        whole, start = self._reduction, self._span.start
        host, inspect = self._bytes.view(whole.out.dtype), whole.plan.inspect
        plan = dataclasses.replace(
            whole.plan,
            settings=whole.settings,
            cuts=(0, host.size),
            turn=whole.plan.turn + self._index,
            inspect=inspect and (lambda offset, values: inspect(start + offset, values)),
        )
        sent = reduce((whole.key, self._index), None if whole.source is None else host, host, plan)
        if plan.pull:
            sent.owned.add_done_callback(self._on_summed)
        sent.add_done_callback(self._on_reduced)

    def _on_summed(self, owned: Transfer) -> None:
        if owned.error is None:
            self._reduction.owned.release()

    def _on_reduced(self, sent: Reduction) -> None:
        if sent.error is not None:
            self._reduction.fail(sent.error)
        elif self._inward is not None and self._bytes.size:
            self._inward.do(self._upload, self._end)
        else:
            self._end()

    def _upload(self) -> None:
        self._device.upload(self._bytes, self._reduction.out[self._span].values)
        self._device.record().synchronize()

    def _end(self) -> None:
        del self._bytes
        if not self._reduction.plan.pull:
            self._reduction.owned.release()
        self._reduction.release()
