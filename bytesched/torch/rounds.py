"""One synchronised backward pass.

Buckets are sent as they complete. When the pass ends, each rank publishes a record of what it
sent; once all records are in, every rank draws the same conclusions from them and sends whatever
is still owed. That happens on the progress thread, since the script may by then be in a barrier.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bytesched.comm import Gather, Transfer, World
from bytesched.torch import _private, guard
from bytesched.torch.buckets import Bucket
from bytesched.torch.forms import Form
from bytesched.torch.records import Kind, Record, common_kind
from bytesched.torch.settler import Settler
from bytesched.torch.shipment import Shipment


class Round:
    def __init__(
        self,
        job: World,
        key: tuple[int, int],
        number: int,
        buckets: Sequence[Bucket],
        settler: Settler,
        clipping: bool,
        scatters: bool,
    ) -> None:
        """With `clipping`, owners share the squared norm of what they own, ahead of the pulls.

        With `scatters`, the buckets of sharded optimizers are pushed and not pulled.
        """
        self.job, self.key, self.clipping, self.scatters = job, key, clipping, scatters
        self._number, self._homes = number, settler.homes
        self.records: list[Record] = []
        self.sparse: dict[int, Tensor] = {}  # slot: the mean of its sparse contributions
        self.resolved = job.promise("the end of a backward pass")
        self.ended = job.promise("a round")  # of every transfer, also those that came to nothing
        self.measured = job.promise("the gradient norm")
        self.block_sums: dict[int, list[Any]] = {}  # bucket: from all its owners
        self.shipments = [Shipment(self, bucket, settler.wait) for bucket in buckets]
        self._holds = threading.Lock()  # guards `ended`, which both threads hold and release

    def track(self, transfer: Transfer) -> None:
        """Keep the round open until `transfer` has ended."""
        with self._holds:
            self.ended.hold()
        self.when_all([transfer], self._release)

    def when_all(self, transfers: Sequence[Transfer], action: Callable[[], None]) -> None:
        """Call `action` once all have ended well. If one fails, so does the round."""
        waiting = [transfer for transfer in transfers if not transfer.done]
        error = next((t.error for t in transfers if t.error is not None), None)
        if error is not None:
            self._fail(error)
        elif waiting:
            waiting[-1].add_done_callback(lambda _: self.when_all(waiting, action))
        else:
            action()

    def seal(self, record: Record, sends: bool = True) -> list[Shipment]:
        """Send what is left, and fill in `record`. Returns the shipments that cannot be guarded."""
        exposed = []
        for shipment in self.shipments:
            bucket = shipment.bucket
            if not shipment.seal():
                exposed.append(shipment)
            if sends and shipment.sent is None and bucket.unsynced and _any(shipment.grads):
                shipment.send()
            if bucket.unsynced or shipment.sent is not None:
                record.fresh.append(bucket.index)
            bucket.unsynced = False
            if shipment.sent is not None:
                record.sent[bucket.index] = (shipment.sent.label, shipment.sent.details())
            if shipment.dirty:
                record.dirty.append(bucket.index)
            for slot, grad in zip(bucket.slots, shipment.grads, strict=True):
                if grad is None:
                    record.missing.append(slot.number)
                    if slot.param.grad is not None:
                        record.sparse[slot.number] = _sparse_parts(slot.param.grad)
        self._mark([record] if sends else [])
        return exposed

    def stand_aside(self) -> None:
        """Count as zero in this round, whatever the gradients hold."""
        for shipment in self.shipments:
            shipment.seal_empty()

    def speaks_for_late_ranks(self) -> bool:
        """Whether some rank took part only from `step()`, and this is the first that did not."""
        prompt = [record.kind is Kind.ROUND and not record.late for record in self.records]
        late = any(record.late or record.kind is Kind.STEP for record in self.records)
        return late and any(prompt) and prompt.index(True) == self.job.rank

    def resolve_after(self, gather: Gather) -> None:
        self.when_all([gather], lambda: self.resolve(gather.objects()))

    def resolve(self, records: list[Record]) -> None:
        try:
            with _private.plain_context(), self._homes.current():
                common_kind(records)
                self._resolve(records)
        except Exception as error:
            self.job.doom(error)
            self._fail(error)

    def fill_missing(self, missing: Sequence[int]) -> None:
        """Give a gradient to the parameters that only other ranks used, or that are sparse."""
        active = [record for record in self.records if record.kind is Kind.ROUND]
        nowhere = set(missing).intersection(*(record.missing for record in active))
        wanted = set(missing) - nowhere
        for shipment in self.shipments if wanted or self.sparse else ():
            for index, slot in enumerate(shipment.bucket.slots):
                if slot.number in wanted and shipment.final is not None:
                    grad = torch.empty_like(slot.param, dtype=slot.dtype)
                    slot.param.grad = shipment.grads[index] = grad
                    guard.protect([grad], shipment)
                elif slot.number in nowhere and slot.number in self.sparse:
                    slot.param.grad = self.sparse[slot.number].to(slot.param.device)

    def _resolve(self, records: list[Record]) -> None:
        self.records = records
        self._mark(records)
        if numbers := {number for record in records for number in record.sparse}:
            numbers &= {slot.number for bucket in self._fresh(records) for slot in bucket.slots}
        for number in numbers:
            parts = [record.sparse[number] for record in records if number in record.sparse]
            self.sparse[number] = _sparse_mean(parts, self.job.size)
        dirty = {index for record in records for index in record.dirty}
        finals = []
        for shipment in self.shipments:
            index = shipment.bucket.index
            sent = [record.sent.get(index, (None, None)) for record in records]
            labels, details = zip(*sent, strict=True)
            shipment.final = final = self._agree(shipment, set(labels), index in dirty)
            if final is None:
                shipment.arrival.release()
            else:
                finals.append(final)
                self.track(shipment.arrival)
                final.complete(details, shipment.arrival.release)
        self._measure([form for form in finals if form.owned is not None])
        self.resolved.release()
        self._release()

    def _fresh(self, records: Iterable[Record]) -> list[Bucket]:
        indices = {index for record in records for index in record.fresh}
        return [self.shipments[index].bucket for index in indices]

    def _mark(self, records: Iterable[Record]) -> None:
        for bucket in self._fresh(record for record in records if not record.by_hand):
            for slot in bucket.slots:
                slot.round = self._number

    @staticmethod
    def _agree(shipment: Shipment, labels: set[str | None], dirty: bool) -> Form | None:
        """Pick the form that stands, and take part in every form that some rank started."""
        mine = shipment.sent
        if len(labels) == 1 and not dirty:
            return mine
        kind = shipment.forms["again" if dirty else "dense"]
        for label in labels - {None, kind.label, mine and mine.label}:
            shipment.forms[str(label)](shipment).abstain()
        if type(mine) is kind:
            return mine
        final: Form = kind(shipment)
        final.start()
        return final

    def _measure(self, forms: list[Form]) -> None:
        def share() -> None:
            mine = {form.bucket.index: form.block_sums for form in forms}
            gather = self.job.gather_async((self.key, "norm"), mine, "the gradient norm")
            self.when_all([gather], partial(collect, gather))

        def collect(gather: Gather) -> None:
            for theirs in gather.objects():
                for index, sums in theirs.items():
                    self.block_sums.setdefault(index, []).extend(sums)
            self.measured.release()

        self.track(self.measured)
        if forms:
            self.when_all([form.owned for form in forms if form.owned is not None], share)
        else:
            self.measured.release()

    def _release(self) -> None:
        with self._holds:
            self.ended.release()

    def _fail(self, error: BaseException) -> None:
        arrivals = [shipment.arrival for shipment in self.shipments]
        for promise in (self.ended, self.resolved, self.measured, *arrivals):
            promise.fail(error)


def _any(grads: Sequence[Tensor | None]) -> bool:
    return any(grad is not None for grad in grads)


def _sparse_parts(grad: Tensor) -> tuple[Any, ...]:
    grad = grad.detach().coalesce().cpu()
    return grad.indices(), grad.values(), grad.shape


def _sparse_mean(parts: Sequence[tuple[Any, ...]], ranks: int) -> Tensor:
    """Sums in rank order, since `coalesce` may not, and in at least fp32."""
    indices = torch.cat([part[0] for part in parts], dim=1)
    union, places = torch.unique(indices, dim=1, return_inverse=True)
    example = parts[0][1]
    dtype = torch.promote_types(example.dtype, torch.float32)
    total = torch.zeros(union.shape[1], *example.shape[1:], dtype=dtype)
    for part, rows in zip(parts, places.split([len(part[1]) for part in parts]), strict=True):
        total[rows] += part[1]
    values = (total / ranks).to(example.dtype)
    return torch.sparse_coo_tensor(
        union, values, parts[0][2], is_coalesced=True, check_invariants=False
    )
