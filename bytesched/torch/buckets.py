"""Parameters, and the buckets in which their gradients travel.

Every rank builds the same buckets from the same slots in the same order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bytesched.core import cut, fuse
from bytesched.settings import Settings
from bytesched.torch import _private, norms, wire
from bytesched.torch.shard_split import Split

if TYPE_CHECKING:
    from bytesched.torch.member import Member
    from bytesched.torch.shipment import Shipment

MIN_FUSION_BYTES, MAX_FUSION_BYTES = 32 << 10, 512 << 10
MIN_GPU_FUSION_BYTES, MAX_GPU_FUSION_BYTES = 4 << 20, 32 << 20
GPU_BUCKETS = 12  # with half as many, priority has nothing left to reorder
NEVER = 1 << 60


@dataclass(eq=False)
class Slot:
    """One parameter."""

    param: Tensor
    name: str
    number: int  # the same on all ranks
    order: tuple[int, ...] | None  # its axes from slowest to fastest, unless it is contiguous
    members: list[Member] = field(default_factory=list)
    bucket: Bucket | None = None  # None until it has been trainable
    place: int = 0  # in that bucket
    seen: bool = False  # whether its place in the order of use has been observed
    may_be_joined: bool = False  # whether its gradient has ever shared its memory
    round: int = 0  # the latest that averaged what a backward pass left in its bucket
    hook: Any = None
    node: Any = None  # its AccumulateGrad, held so that the parameter's use count is steady

    @property
    def dtype(self) -> torch.dtype:
        return self.param.grad_dtype or self.param.dtype

    @property
    def nbytes(self) -> int:
        return self.param.numel() * self.dtype.itemsize

    @property
    def shipment(self) -> Shipment | None:
        return None if self.bucket is None else self.bucket.shipment

    def flatten(self, grad: Tensor) -> Tensor:
        """`grad` in the order of the wire: a view, if it is laid out as the parameter is."""
        grad = grad.detach()
        if grad.dtype is not self.dtype or grad.is_conj():
            grad = grad.resolve_conj().to(self.dtype)
        return (grad if self.order is None else grad.permute(self.order)).contiguous().view(-1)

    def unflatten(self, flat: Tensor) -> Tensor:
        shape, order = self.param.shape, self.order
        if order is None:
            return flat.view(shape)
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return flat.view([shape[axis] for axis in order]).permute(inverse)

    def is_exposed(self) -> bool:
        """Whether the weight can be read by a way that the guards do not see."""
        param = self.param
        if _private.has_alias(param):
            return True
        if _private.native_holders(param) > 1 and param.requires_grad:
            self.node = None  # moving the parameter to a device and back makes a new one
            self.hold_node()
        return _private.native_holders(param) > (self.node is not None)

    def hold_node(self) -> None:
        with torch.inference_mode(False):
            self.node = torch.autograd.graph.get_gradient_edge(self.param).node


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    if tensor.is_contiguous():
        return None
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))


class Bucket:
    """One large gradient, sent from its own memory, or several small ones, packed."""

    def __init__(
        self, index: int, slots: list[Slot], settings: Settings, partition_bytes: int, owners: int
    ) -> None:
        self.index = index
        self.priority = index + 1
        self.slots = slots
        self.params = [slot.param for slot in slots]
        self.settings = settings
        self.name = slots[0].name + (f" and {len(slots) - 1} more" if len(slots) > 1 else "")
        self.dtype, self.device = slots[0].dtype, slots[0].param.device
        self.offsets = [0, *accumulate(param.numel() for param in self.params)]
        self.count = self.offsets[-1]
        self.nbytes = self.count * self.dtype.itemsize
        self.cuts = cut(self.count, self.dtype.itemsize, partition_bytes, owners)
        self.split = _split(slots)
        self._partition_bytes = partition_bytes
        self.turn = 0  # who owns its first partition
        self.expected = len(slots)  # how many hooks fire before its gradients are complete
        self.hooked: list[Tensor] = []  # its parameters that have hooks of the script's too
        self.due = 0  # how many of those are still to come in this pass
        self.unsynced = False  # whether it holds local gradients that no round has sent
        self.shipment: Shipment | None = None  # until that has been settled
        self._packed: tuple[Tensor, list[Tensor]] | None = None
        self.worth_sharing = True  # see `Share`
        for place, slot in enumerate(slots):
            slot.bucket, slot.place = self, place

    @cached_property
    def blocks(self) -> tuple[np.ndarray, list[int]]:
        """Where the blocks of `norms` begin, and cuts that keep each block whole."""
        starts = norms.block_starts(self.offsets)
        return starts, norms.align(self.cuts, starts)

    def cuts_of(self, count: int) -> list[int]:
        """The partitions of one owner's part."""
        return cut(count, self.dtype.itemsize, self._partition_bytes)

    def empty(self) -> Tensor:
        return torch.empty(self.count, dtype=self.dtype, device=self.device)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each slot's part of `flat`, in its parameter's shape."""
        if self._packed is not None and flat is self._packed[0]:
            return self._packed[1]
        parts = flat.split([param.numel() for param in self.params])
        return [slot.unflatten(part) for slot, part in zip(self.slots, parts, strict=True)]

    def pack(self, grads: Sequence[Tensor | None], reuse: bool) -> tuple[Tensor | None, Tensor]:
        """The flat source for `grads`, and where the mean should land. It spares the gradients.

        With `reuse`, small gradients go into the buffer of the last round.
        """
        if all(grad is None for grad in grads):
            return None, self.empty()
        if len(grads) == 1 and grads[0] is not None:
            return self.slots[0].flatten(grads[0]), self.empty()
        if reuse and self._packed is None:
            flat = self.empty()
            self._packed = (flat, self.views(flat))
        flat = self._packed[0] if reuse and self._packed else self.empty()
        present = [grad is not None for grad in grads]
        if not all(present):
            flat.zero_()
        sources: list[Any] = [*compress(grads, present)]
        _private.copy_each([*compress(self.views(flat), present)], sources)
        return flat, flat


def _split(slots: Sequence[Slot]) -> Split | None:
    """Who owns what, if only sharded optimizers update these."""
    stepping = [member for member in slots[0].members if id(slots[0].param) in member.stepped]
    shards = [member.shards for member in stepping if member.shards is not None]
    return Split(shards[-1].ownership, slots) if shards and len(shards) == len(stepping) else None


def _fuse(slots: Sequence[Slot], on_gpu: bool) -> list[list[Slot]]:
    """Group those of `slots` that are on a GPU, or those that are not."""
    slots = [slot for slot in slots if wire.is_on_gpu(slot.param) == on_gpu]
    sizes = [slot.nbytes for slot in slots]
    if on_gpu:  # a copy costs next to nothing there, and each transfer holds up the host
        wanted_bytes = sum(sizes) // GPU_BUCKETS
        limit_bytes = max(MIN_GPU_FUSION_BYTES, min(MAX_GPU_FUSION_BYTES, wanted_bytes))
    else:  # many tiny tensors take far longer to compute than to send: few messages beat overlap
        wanted_bytes = max(sum(sizes) // 16, 256 * len(slots))
        limit_bytes = max(MIN_FUSION_BYTES, min(MAX_FUSION_BYTES, wanted_bytes))
    kinds: list[Hashable] = []
    for slot in slots:
        limit_bytes = min(limit_bytes, slot.members[-1].settings.partition or limit_bytes)
        roles = tuple((member.number, id(slot.param) in member.stepped) for member in slot.members)
        kinds.append((slot.dtype, slot.param.device, slot.seen, roles))
    return [[slots[index] for index in indices] for indices in fuse(sizes, kinds, limit_bytes)]


def build_buckets(slots: Sequence[Slot], owners: int, fast_link: bool) -> list[Bucket]:
    """Bucket `slots`, which are in order of first use."""
    total_bytes = sum(slot.nbytes for slot in slots)
    if fast_link and owners == 2:  # an equal share of every bucket would double the messages
        owners = 1
    groups = {group[0]: group for on_gpu in (False, True) for group in _fuse(slots, on_gpu)}
    buckets: list[Bucket] = []
    turn = 0
    for first in filter(groups.__contains__, slots):
        settings = first.members[-1].settings
        costly_messages = fast_link or wire.is_on_gpu(first.param)
        partition_bytes = settings.partition_bytes(total_bytes, costly_messages)
        bucket = Bucket(len(buckets), groups[first], settings, partition_bytes, owners)
        bucket.turn = turn
        turn += len(bucket.cuts) - 1
        buckets.append(bucket)
    return buckets
