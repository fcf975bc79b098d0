"""The forms in which a bucket can travel.

A rank picks a form alone, while its backward pass runs, and names it in its record. A form other
than `Dense` stands only if every rank picked it and none has withdrawn; otherwise each rank
closes it with `abstain` and the bucket goes dense.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from bytesched.arrays import tensor_view
from bytesched.comm import Gather, Plan, Reduction, Transfer
from bytesched.comm.device import Fence
from bytesched.torch import _private, norms, wire

if TYPE_CHECKING:
    from bytesched.torch.shipment import Shipment

AFTER_PUSHES = 1e6  # added to the priority of pulls when the norm must be known first
REBUILD_BYTES = 1 << 20


class Form:
    label: ClassVar[str]
    reads_gradients = True  # whether a later change to the gradients spoils what was sent

    def __init__(self, shipment: Shipment) -> None:
        self.job, self.bucket = shipment.round.job, shipment.bucket
        self.shipment = shipment
        self.key = (shipment.round.key, self.bucket.index, self.label)
        self.transfers: list[Transfer] = []
        self.block_sums: list[np.ndarray] = []  # of what this rank owns, in a round that clips
        self.owned: Transfer | None = None  # ends when `block_sums` is complete

    def start(self) -> None:
        """Send this rank's contribution."""
        raise NotImplementedError

    def abstain(self) -> None:
        """Take part with nothing, so that the peers' transfers end."""
        self._reduce("", None, self.bucket.empty())

    def details(self) -> Any:
        """What the peers need to know, once the backward pass has ended."""
        return None

    def complete(self, details: Sequence[Any], arrived: Callable[[], None]) -> None:
        """The form stands, with each rank's `details`. Call `arrived` when `result` is ready."""
        self._then(self.transfers, arrived)

    def demand(self) -> None:
        """The script needs the mean. Most forms bring it unasked."""

    def fence(self) -> Fence | None:
        """The point on a GPU's stream after which `result` is ready, if that is known early."""
        return None

    def result(self) -> Tensor | None:
        """The flat mean, or None if it is in the gradient already."""
        raise NotImplementedError

    def _reduce(self, stage: str, source: Tensor | None, out: Tensor, **options: Any) -> Reduction:
        bucket = self.bucket
        cuts = bucket.cuts if out.numel() == bucket.count else None
        options = {"cuts": cuts, "settings": bucket.settings, "turn": bucket.turn, **options}
        plan = Plan(bucket.name, priority=bucket.priority, **options)
        return self._keep(wire.reduce(self.job, (*self.key, stage), source, out, plan))

    def _keep(self, transfer: Any) -> Any:
        self.transfers.append(transfer)
        self.shipment.round.track(transfer)
        return transfer

    def _then(self, transfers: Sequence[Transfer], action: Callable[[], None]) -> None:
        self.shipment.round.when_all(transfers, action)


class Dense(Form):
    """The gradients themselves."""

    label = "dense"

    def start(self) -> None:
        self._send(*self.bucket.pack(self.shipment.grads, reuse=self.label == "dense"))

    def abstain(self) -> None:
        self._send(None, self.bucket.empty())

    def fence(self) -> Fence | None:
        return wire.fence(self.transfers)

    def result(self) -> Tensor:
        return self._mean

    def _send(self, source: Tensor | None, out: Tensor) -> None:
        self._mean, bucket = out, self.bucket
        if not (self.shipment.round.clipping and bucket.settings.op == "push_pull"):
            self._reduce("", source, out)
            return
        starts, cuts = bucket.blocks
        self.owned = self._reduce(
            "",
            source,
            out,
            cuts=cuts,
            inspect=partial(_measure, self.block_sums, starts),
            pull_priority=bucket.priority + AFTER_PUSHES,
        ).owned


def _measure(sums: list[np.ndarray], starts: np.ndarray, offset: int, values: Any) -> None:
    on_gpu = isinstance(values, Tensor)
    sums.append(wire.squares(values) if on_gpu else norms.block_sums(starts, offset, values))


class Again(Dense):
    """The gradients once more, because some rank changed them after it had sent them."""

    label = "again"


class Share(Form):
    """A tied embedding: the head's share early, and then the rows that the look-ups changed.

    Those rows are found by comparing values and are sent whole, so the mean has the bits that
    `Dense` would give, whatever else added to the gradient.
    """

    label = "share"
    reads_gradients = False

    def __init__(self, shipment: Shipment, share: Tensor | None = None) -> None:
        super().__init__(shipment)
        self._share = share

    def start(self) -> None:
        assert self._share is not None
        self._version = _private.version(self._share)
        self._mean = self.bucket.empty()
        self._reduce("", self._share.view(-1), self._mean)

    def details(self) -> Any:
        grad, share = self.shipment.grads[0], self._share
        assert share is not None
        self._share = None
        if grad is None or _private.version(share) != self._version or grad.is_set_to(share):
            self.shipment.dirty = True
            return None
        differs = tensor_view(grad.detach()) != tensor_view(share)
        return np.packbits(differs.any(axis=1))

    def complete(self, details: Sequence[Any], arrived: Callable[[], None]) -> None:
        grad = self.shipment.grads[0]
        assert grad is not None
        changed = np.unpackbits(np.bitwise_or.reduce(details), count=len(grad))
        self._rows = torch.from_numpy(np.flatnonzero(changed))
        if 2 * len(self._rows) > len(grad):
            self.bucket.worth_sharing = False
        source = grad.detach()[self._rows].view(-1)
        self._patch = torch.empty_like(source)
        self._reduce("rows", source, self._patch)
        self._then(self.transfers, arrived)

    def result(self) -> Tensor:
        table = self._mean.view(self.bucket.params[0].shape)
        table[self._rows] = self._patch.view(-1, table.shape[1])
        return self._mean


class Factors(Form):
    """A linear layer's gradient as `left.T @ right`, which every rank multiplies out.

    Processors may round that product differently, so ranks compare digests of it, and take
    rank 0's if any differs.
    """

    label = "factors"

    def __init__(self, shipment: Shipment, factors: Tensor | None = None) -> None:
        """`factors` is `left` and `right` side by side, a row for each token."""
        super().__init__(shipment)
        self._factors = factors

    def start(self) -> None:
        assert self._factors is not None
        self._gather(tensor_view(self._factors).view(np.uint8).ravel())

    def abstain(self) -> None:
        self._gather(np.empty(0, np.uint8))

    def complete(self, details: Sequence[Any], arrived: Callable[[], None]) -> None:
        job = self.job
        job.link.plain_bytes += 2 * self.bucket.nbytes * (job.size - 1) // job.size
        job.link.plain_bytes -= self._gathered.nbytes * (job.size - 1)
        self._then(self.transfers, lambda: job.work(self._rebuild(arrived), self.bucket.priority))

    def result(self) -> None:
        return None

    def _gather(self, data: np.ndarray) -> None:
        bucket = self.bucket
        self._gathered: Gather = self._keep(
            self.job.gather_bytes(self.key, data, bucket.name, bucket.priority)
        )

    def _rebuild(self, arrived: Callable[[], None]) -> Iterator[None]:
        """Overwrite the local gradient, which nothing needs any more, with the mean."""
        grad = self.shipment.grads[0]
        assert grad is not None
        with _private.plain_context():
            grad = grad.detach()
        rows, columns = grad.shape
        both = torch.from_numpy(np.concatenate(self._gathered.parts)).view(grad.dtype)
        left, right = both.view(-1, rows + columns).split([rows, columns], dim=1)
        left, right = left.T.contiguous(), right.contiguous()
        digest = xxhash.xxh3_128()
        step = max(16, REBUILD_BYTES // (columns * grad.itemsize))
        for index, start in enumerate(range(0, rows, step)):
            block = grad[start : start + step]
            block.addmm_(left[start : start + step], right, beta=0, alpha=1 / self.job.size)
            digest.update(tensor_view(block).data)
            if index % 8 == 7:
                yield
        name = self.bucket.name
        digests = self._keep(self.job.gather_async((*self.key, "digest"), digest.digest(), name))

        def compare() -> None:
            if len(set(digests.objects())) > 1:
                flat = grad.view(-1)
                self._reduce("rank 0", None if self.job.rank else flat, flat, op="first")
            self._then(self.transfers, arrived)

        self._then([digests], compare)


FORMS: dict[str, Any] = {form.label: form for form in (Dense, Again, Share, Factors)}
