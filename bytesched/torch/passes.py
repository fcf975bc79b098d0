"""One backward pass: which buckets are complete, and when they leave."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from bytesched.comm import World
from bytesched.core import batch_bytes
from bytesched.torch import _private, guard, streams, wire
from bytesched.torch.buckets import NEVER, Bucket, Slot
from bytesched.torch.forms import Dense, Factors
from bytesched.torch.rounds import Round
from bytesched.torch.survey import Survey, is_candidate


class Pass:
    def __init__(
        self,
        job: World,
        roots: Sequence[Any],
        buckets: Sequence[Bucket],
        held: set[Bucket],
        last_pass_s: float,
        round: Callable[[], Round],
    ) -> None:
        """The `held` buckets stay local. `round` opens the round, which may never be needed."""
        self.began_s = time.perf_counter()
        self.held = held
        self.fired: list[Slot] = []
        self._job, self._round = job, round
        self._ready: dict[Bucket, float] = {}  # since when; these wait for more to leave with
        self._ready_bytes = self._batch_bytes = 0
        self._writers: streams.Writers | None = None
        self._borrowers: set[Slot] = set()  # whose new gradients may lie in a CUDA graph's memory
        if on_gpu := [bucket for bucket in buckets if wire.is_on_gpu(bucket.params[0])]:
            self._writers = streams.Writers()
            if _private.inductor_has_graphs():
                self._borrowers = {s for b in on_gpu for s in b.slots if s.param.grad is None}
        else:
            tuner = job.link.tuner
            self._batch_bytes = batch_bytes(tuner.step_bytes, tuner.bytes_per_s, last_pass_s)
        self._aliased: set[Bucket] = set()  # where the script holds an alias of a gradient
        for bucket in buckets:
            bucket.due = NEVER if bucket in held else bucket.expected
        if aliased := [bucket for bucket in buckets if _has_aliased_grad(bucket.params)]:
            job.let_go()  # the alias may be the transport's, of a mean that has only just arrived
        for bucket in aliased:
            if _has_aliased_grad(bucket.params):
                self._hold_aliased(bucket)
        candidates = [bucket for bucket in buckets if bucket not in held and is_candidate(bucket)]
        self._survey = Survey(roots, candidates, job.size, self._on_share)

    def on_gradient(self, slot: Slot, param: Tensor) -> None:
        self.fired.append(slot)
        if (bucket := slot.bucket) is None:
            return
        if self._writers is not None:
            self._writers.note(bucket.device)
        if slot in self._borrowers:
            self._take_over(slot, bucket)
        elif (slot.may_be_joined or not slot.seen) and not bucket.hooked:
            slot.may_be_joined |= _separate(param)
        bucket.due -= 1
        if bucket.due <= 0:
            unreached = None if bucket in self._ready or bucket.hooked else param
            self._ready[bucket] = time.perf_counter()
            self._ready_bytes += bucket.nbytes
            # Factors stand only for the gradient as it is now, whatever the timing.
            if self._ready_bytes >= self._batch_bytes or self._survey.has_product(bucket):
                self._send_ready(unreached)

    def end(self) -> set[Bucket]:
        """Send what is complete. Returns the buckets that the pass reached."""
        self._survey.close()
        self._send_ready()
        fired = Counter([slot.bucket for slot in self.fired if slot.bucket is not None])
        for bucket, count in fired.items():
            bucket.unsynced = True
            bucket.expected = max(bucket.expected, count)
        return set(fired)

    def mark_exposed(self, round: Round) -> None:
        """Hooks may also have aliased a gradient that no guard has covered yet."""
        for shipment in round.shipments:
            bucket = shipment.bucket
            guarded = shipment.sent is not None and shipment.sent.reads_gradients
            if bucket in self._aliased or (not guarded and _has_aliased_grad(bucket.params)):
                shipment.exposed = True

    def new_order(self) -> list[int] | None:
        """Autograd completes gradients in the reverse of the order of first use."""
        if all(slot.seen for slot in self.fired):
            return None
        return [slot.number for slot in dict.fromkeys(reversed(self.fired))]

    def _take_over(self, slot: Slot, bucket: Bucket) -> None:
        """Move a gradient out of memory that the next forward pass would overwrite."""
        self._borrowers.remove(slot)
        with _private.plain_context():
            if (grad := slot.param.grad) is None or grad.is_sparse:
                return
            if bucket.hooked and _private.has_alias(grad):
                self._hold_aliased(bucket)
            else:
                grad.data = grad.clone()

    def _hold_aliased(self, bucket: Bucket) -> None:
        """A hook could write through the alias, unseen, until the pass ends."""
        self._aliased.add(bucket)
        bucket.due = NEVER
        for slot in bucket.slots:
            slot.may_be_joined = True

    def _send_ready(self, unreached: Tensor | None = None) -> None:
        """Hooks may have aliased any of the gradients, bar that of `unreached`, which is new."""
        ready, self._ready, self._ready_bytes = self._ready, {}, 0
        if self._writers is not None:
            self._writers.join()
        with guard.lock, _private.plain_context(), self._job.together():
            for bucket, ready_s in ready.items():
                reachable = [param for param in bucket.params if param is not unreached]
                self._send(bucket, reachable, ready_s)

    def _send(self, bucket: Bucket, reachable: list[Tensor], ready_s: float) -> None:
        shipment = self._round().shipments[bucket.index]
        if shipment.sent is not None:
            shipment.dirty |= shipment.sent.reads_gradients
        elif _has_aliased_grad(reachable):
            self._hold_aliased(bucket)
        elif (factors := self._survey.factors(bucket)) is not None:
            shipment.send(Factors(shipment, factors))
        elif any(p.grad is not None and not p.grad.is_sparse for p in bucket.params):
            shipment.send()
        if self._job.recorder.enabled:
            fields = (bucket.nbytes, bucket.priority, (shipment.sent or Dense).label)
            self._job.recorder.emit("ready", bucket.name, ready_s, ready_s, *fields)

    def _on_share(self, bucket: Bucket, share: Tensor) -> None:
        with guard.lock, _private.plain_context():
            shipment = self._round().shipments[bucket.index]
            if shipment.sent is None:
                shipment.sent = form = shipment.forms["share"](shipment, share)
                form.start()


def _separate(param: Tensor) -> bool:
    """Give a new gradient memory of its own, if it is a slice. Returns whether it was one.

    Weights that `cat` or `stack` joined, or cuDNN's RNNs, get slices of one gradient. Those would
    pass for aliases that the script holds. One that the script put there has been added to.
    """
    with _private.plain_context():
        grad = param.grad
        if grad is None or grad.layout is not torch.strided or _private.version(grad):
            return False
        if is_slice := grad.untyped_storage().nbytes() > grad.nbytes:
            grad.data = grad.clone()
    return is_slice


def _has_aliased_grad(params: Iterable[Tensor]) -> bool:
    grads = [grad for param in params if (grad := param.grad) is not None]
    return any(not grad.is_sparse and _private.has_alias(grad) for grad in grads)
