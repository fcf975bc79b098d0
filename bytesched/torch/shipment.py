"""One bucket's gradients in one round, from the hook that sends them to the update that uses them.

The local gradients are only read until `settle`; the mean lands elsewhere. So a bucket can be
sent early, on a guess that it is complete, and sent again if the guess was wrong.

    OPEN     the backward pass runs; a user who touches a gradient gets a copy
    SEALED   the pass has ended; any use of a gradient, or of a weight that awaits it, settles
    SETTLED  the gradients hold the mean, and what was deferred has been done
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bytesched.comm import Transfer
from bytesched.comm.device import Fence
from bytesched.torch import _private, cuda_graphs, guard
from bytesched.torch.buckets import NEVER, Bucket
from bytesched.torch.forms import FORMS, Form
from bytesched.torch.shard_forms import SHARDED_FORMS

if TYPE_CHECKING:
    from bytesched.torch.rounds import Round
    from bytesched.torch.updates import Update


class Stage(Enum):
    OPEN = auto()
    SEALED = auto()
    SETTLED = auto()


class Shipment:
    def __init__(self, round: Round, bucket: Bucket, wait: Callable[[Shipment, str], None]) -> None:
        self.round, self.bucket, self._wait = round, bucket, wait
        self.stage = Stage.OPEN
        self.scatters = round.scatters and bucket.split is not None
        self.forms = SHARDED_FORMS if self.scatters else FORMS
        self.grads: list[Tensor | None] = [None] * len(bucket.slots)  # the dense ones
        self.sent: Form | None = None  # how this rank has sent them
        self.dirty = False  # whether they changed after that
        self.exposed = False  # whether the script holds an alias of one
        self.final: Form | None = None  # how all ranks agreed to send them; None if none did
        self.arrival: Transfer = round.job.promise(bucket.name)
        # What has been deferred, in the order in which `settle` does it.
        self.scale: float | None = None
        self.update: Update | None = None
        self.weights: dict[int, Tensor] = {}  # that await the update, by id
        self.zeroed: list[Tensor] = []
        self._copied: list[tuple[Tensor, Tensor]] = []
        bucket.shipment = self

    def collect(self) -> list[Tensor | None]:
        params = self.bucket.params
        return [None if (grad := p.grad) is None or grad.is_sparse else grad for p in params]

    def send(self, form: Form | None = None) -> None:
        """Send the gradients as they are now."""
        self.grads = self.collect()
        self.sent = form or self.forms["dense"](self)
        self.sent.start()
        guard.protect(self.grads, self)

    def seal(self) -> bool:
        """The backward pass has ended. Returns False if the gradients cannot be guarded."""
        grads = self.collect()
        if self.sent is not None and self.sent.reads_gradients:
            replaced = any(map(operator.is_not, grads, self.grads))
            if replaced or not all(torch.equal(*pair) for pair in self._copied):
                self.dirty, self.bucket.expected = True, NEVER
            if replaced:
                guard.release(self.grads, self)
        self.grads, self.stage = grads, Stage.SEALED
        copied, self._copied = self._copied, []
        self.exposed |= any(_private.has_alias(grad) for grad, _ in copied)
        return guard.protect(grads, self) and not self.exposed

    def seal_empty(self) -> None:
        self.stage = Stage.SEALED

    def touched(self, tensor: Tensor, func: Any) -> bool:
        if self.stage is Stage.OPEN:
            with _private.unguarded():
                original = tensor.detach()  # stays with the transport
                tensor.data = original.clone()
            self._copied.append((tensor, original))
            guard.release([tensor], self)
            return False
        is_weight = id(tensor) in self.weights
        if func is Tensor.zero_ and not is_weight:
            self.zeroed.append(tensor)
            return True
        if not is_weight:
            self._wait(self, "gradients")
        elif torch.is_grad_enabled() and func != Tensor.data.__get__:  # type: ignore[attr-defined]
            self._wait(self, "forward")
        else:
            self._wait(self, "weights")
        return False

    @property
    def is_untouched(self) -> bool:
        """Whether the parameters' gradients are still exactly the mean that is on its way."""
        return (
            self.stage is Stage.SEALED
            and self.scale is None
            and self.update is None
            and not self.zeroed
            and all(p.grad is grad for p, grad in zip(self.bucket.params, self.grads, strict=True))
        )

    def demand(self) -> None:
        """Ask for the mean, if that does not come unasked."""
        if self.scatters and self.stage is Stage.SEALED:
            self.round.resolved.wait()
            if self.final is not None:
                self.final.demand()

    @property
    def has_arrived(self) -> bool:
        """Whether `deliver` may run: on a GPU the stream can wait in place of the host."""
        return self.arrival.done or self._fence() is not None

    def _fence(self) -> Fence | None:
        return self.final.fence() if self.final is not None and self.round.resolved.done else None

    def deliver(self) -> None:
        """Put the mean, which has arrived, into the gradients."""
        if not self.arrival.done and (fence := self._fence()) is not None:
            fence.wait()
        flat = None if self.final is None else self.final.result()
        bucket, grads = self.bucket, self.grads
        present = [grad for grad in grads if grad is not None]
        if flat is not None and present:
            means = bucket.views(flat)
            if len(grads) == 1 and self._can_swap(present[0], means[0]):
                present[0].data = means[0]
            else:
                means = [mean for mean, grad in zip(means, grads, strict=True) if grad is not None]
                _private.copy_each(present, means)
        for slot, grad in zip(bucket.slots, grads, strict=True) if self.round.sparse else ():
            if grad is not None and slot.number in self.round.sparse:
                grad.add_(self.round.sparse[slot.number].to(grad.device))
        if self.scale is not None and present:
            _private.scale_each(present, self.scale)

    def _can_swap(self, grad: Tensor, mean: Tensor) -> bool:
        """Whether `grad` can take the mean's memory in place of a copy."""
        same = grad.stride() == mean.stride() and grad.dtype == mean.dtype
        # The parameter is one holder. Another, such as a DLPack capsule, may keep its address.
        held = _private.has_alias(grad) or _private.native_holders(grad) > 1
        return same and not held and not cuda_graphs.in_use

    def finish(self) -> None:
        """Release the tensors, after `deliver` and the update."""
        for grad in self.zeroed:
            grad.zero_()
        guard.release(self.grads, self)
        guard.release(self.weights.values(), self)
        self.stage = Stage.SETTLED
        self.bucket.shipment = self.sent = self.final = self.update = None
        self.grads, self.weights, self.zeroed = [], {}, []
