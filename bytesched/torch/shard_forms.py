"""The forms of a bucket under `shard_optimizer`: gradients are pushed, and not pulled.

Each owner keeps its part of the mean, unchanged, and offers it. A rank whose script uses a gradient
fetches the other parts, alone if need be. An offer lasts until the owner has every rank's push of
a later round, since a rank settles one round before it pushes the next.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bytesched.arrays import to_host
from bytesched.comm.fetch import Address, Fetch
from bytesched.torch import _private, guard, norms
from bytesched.torch.forms import FORMS, Form, Share
from bytesched.torch.shard_split import Split, from_host

if TYPE_CHECKING:
    from bytesched.torch.shipment import Shipment


class Scattered(Form):
    """The gradients themselves."""

    label = "dense"

    def __init__(self, shipment: Shipment, *args: Any) -> None:
        super().__init__(shipment, *args)
        assert self.bucket.split is not None
        self.split: Split = self.bucket.split
        self.mean: Tensor | None = None  # this rank's part
        self.pushed = self.job.promise(self.bucket.name)  # ends when `mean` is complete
        self._address = Address("gradients", shipment.round.key[1], self.bucket.index)
        self._arrived: Callable[[], None] | None = None  # until the mean has been asked for
        self._fetches: dict[int, Fetch] | None = None

    def start(self) -> None:
        self._push(self.bucket.pack(self.shipment.grads, reuse=self.label == "dense")[0])

    def abstain(self) -> None:
        self._push(None)

    def complete(self, details: Sequence[Any], arrived: Callable[[], None]) -> None:
        self._arrived = arrived
        if self.shipment.round.clipping:
            self.owned = self.pushed
        self.shipment.round.track(self.pushed)
        super().complete(details, self._offer)

    def demand(self) -> None:
        if self._arrived is None:
            return
        if not self._is_wanted():
            return self._conclude([])
        # A script that reads one gradient usually reads all: do not wait for each in turn.
        for final in (self, *(shipment.final for shipment in self.shipment.round.shipments)):
            if isinstance(final, Scattered) and final._arrived and final._is_wanted():
                final._fetch()

    def drop_if_unwanted(self) -> None:
        """Free the local gradients if the script has let go of them."""
        if self._arrived is not None and self.pushed.done and not self._is_wanted():
            self._conclude([])
            self.shipment.finish()

    def result(self) -> Any:
        if self._fetches is None:
            return None
        flat = self.bucket.empty()
        for owner, fetch in self._fetches.items():
            self.split.put(flat, owner, from_host(fetch.data, flat.dtype))
        if self.mean is not None:
            self.split.put(flat, self.job.rank, self.mean)
        return flat

    def _push(self, source: Tensor | None) -> None:
        bucket, rank = self.bucket, self.job.rank
        for owner in self.split.owners(rank):
            out = self._landing(owner)
            if owner == rank:
                self.mean = out
            part = None if source is None else self.split.take(source, owner)
            cuts = bucket.cuts_of(len(out))
            self._reduce(f"to {owner}", part, out, cuts=cuts, owner=owner, pull=False)

    def _landing(self, owner: int) -> Tensor:
        bucket = self.bucket
        return torch.empty(self.split.count(owner), dtype=bucket.dtype, device=bucket.device)

    def _offer(self) -> None:
        self.transfers = []  # and with them the buffers
        if self.mean is not None:
            self.job.offer(self._address, partial(_on_host, self.mean))
            if self.owned is not None:
                with _private.plain_context():
                    self.block_sums += map(norms.terms, self.split.divide(self.mean, self.job.rank))
        self.pushed.release()

    def _is_wanted(self) -> bool:
        """Whether the script can still reach a gradient that is to hold the mean."""
        grads, zeroed = self.shipment.grads, set(map(id, self.shipment.zeroed))
        with _private.plain_context():
            return any(
                grads[place] is not None
                and id(grads[place]) not in zeroed
                and (
                    _references(grads, place) > _unshared() or _private.native_holders(grads[place])
                )
                for place in range(len(grads))
            )

    def _fetch(self) -> None:
        job, bucket = self.job, self.bucket
        name = f"the gradient of {bucket.name}"
        self._fetches = {
            owner: job.fetch(owner, self._address, None, name, bucket.priority)
            for owner in self.split.owners(job.rank)
            if owner != job.rank
        }
        self._conclude(list(self._fetches.values()))

    def _conclude(self, fetches: list[Fetch]) -> None:
        arrived, self._arrived = self._arrived, None
        assert arrived is not None
        self._then([self.pushed, *fetches], arrived)


class ScatteredAgain(Scattered):
    label = "again"


class ScatteredShare(Scattered, Share):
    """The head's share goes to the owners; the few rows that follow it go to all."""

    label = "share"

    def start(self) -> None:
        assert self._share is not None
        self._version = _private.version(self._share)
        self._push(self._share.view(-1))

    def _push(self, source: Tensor | None) -> None:
        self._mean = self.bucket.empty()  # the pages of other owners stay untouched
        super()._push(source)

    def _landing(self, owner: int) -> Tensor:
        return self.split.take(self._mean, owner)

    def _offer(self) -> None:
        with _private.plain_context():
            Share.result(self)
        super()._offer()


def _on_host(mean: Tensor, _: Any) -> Any:
    return to_host(mean)


def _references(values: list[Any], place: int) -> int:
    return sys.getrefcount(values[place])


@cache
def _unshared() -> int:
    """The references to a pending gradient that the script has let go of."""
    keeper: Any = object()
    probe = [torch.empty(1, device="cpu")]
    guard.protect(probe, keeper)
    count = _references(probe, 0)
    guard.release(probe, keeper)
    return count


SHARDED_FORMS = FORMS | {form.label: form for form in (Scattered, ScatteredAgain, ScatteredShare)}
