"""The parameters that this process synchronises, kept in step with a script that changes them."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from bytesched.torch import _private
from bytesched.torch.buckets import Bucket, Slot, build_buckets, memory_order
from bytesched.torch.member import Member

# What a script can change about a parameter.
_LOOKS: list[Callable[[Tensor], Any]] = [
    *map(attrgetter, ("requires_grad", "dtype", "device", "shape")),
    _private.post_accumulate_hooks,
]


class Layout:
    """Every change here happens on all ranks alike; `digest` lets each round check that."""

    def __init__(self, owners: int, on_gradient: Callable[[Slot, Tensor], None]) -> None:
        self.members: list[Member] = []
        self.slots: dict[int, Slot] = {}  # by id of parameter, in order of first use
        self.buckets: list[Bucket] = []
        self.digest = b""
        self.stale = False
        self.fast_link = False  # as rank 0 last measured it
        self._owners, self._on_gradient = owners, on_gradient
        self._numbers = itertools.count()
        self._marks: list[Any] = []

    def add(
        self, member: Member, named: Sequence[tuple[str, Tensor]], orders: Sequence[Any]
    ) -> None:
        """Take `member`'s parameters. `orders` are rank 0's `memory_order` for each."""
        if member not in self.members:
            member.number = next(self._numbers)
            self.members.append(member)
        member.take_groups()
        for (name, param), order in zip(named, orders, strict=True):
            if id(param) not in self.slots:
                self.slots[id(param)] = Slot(param, name, next(self._numbers), order)
            if member not in self.slots[id(param)].members:
                self.slots[id(param)].members.append(member)
        kept = {id(param) for _, param in named}
        self._remove(lambda slot, other: other is member and id(slot.param) not in kept)

    def change_settings(self, changes: dict[str, Any]) -> None:
        for member in self.members:
            member.settings = dataclasses.replace(member.settings, **changes)
        self.stale = True

    def change_link(self, fast_link: bool) -> None:
        self.stale |= fast_link != self.fast_link
        self.fast_link = fast_link

    def dead_members(self) -> list[int]:
        return [member.number for member in self.members if member.optimizer() is None]

    def drop(self, numbers: Collection[int]) -> None:
        """Forget these members, and the parameters that were theirs alone."""
        if not any(member.number in numbers for member in self.members):
            return
        self.members = [member for member in self.members if member.number not in numbers]
        self._remove(lambda _, member: member.number in numbers)

    def _remove(self, leaves: Callable[[Slot, Member], bool]) -> None:
        for key, slot in list(self.slots.items()):
            slot.members = [member for member in slot.members if not leaves(slot, member)]
            if not slot.members:
                if slot.hook is not None:
                    slot.hook.remove()
                slot.bucket = None
                del self.slots[key]
        self.buckets, self.stale = [], True

    def reorder(self, numbers: Sequence[int]) -> None:
        """Put these slots first, in this order."""
        rank = {number: index for index, number in enumerate(numbers)}
        for slot in self.slots.values():
            slot.seen |= slot.number in rank
        ordered = sorted(self.slots.items(), key=lambda item: rank.get(item[1].number, len(rank)))
        self.slots, self.stale = dict(ordered), True

    def refresh(self) -> bool:
        """Follow unfreezing, `.to()` and new hooks. Returns whether the buckets are new."""
        if not self.stale and self._marks == self._mark():
            return False
        slots = [slot for slot in self.slots.values() if slot.bucket or slot.param.requires_grad]
        for slot in slots:
            if slot.param.requires_grad:
                self._hook(slot)
        self._marks = self._mark()
        shape = [
            (slot.number, slot.param.shape, slot.dtype, slot.param.device.type) for slot in slots
        ]
        digest = hashlib.blake2s(repr(shape).encode(), digest_size=8).digest()
        if digest == self.digest and not self.stale and all(map(_is_current, slots)):
            self._note_hooks()
            return False
        unsynced = {slot for slot in slots if slot.bucket and slot.bucket.unsynced}
        self.buckets = build_buckets(slots, self._owners, self.fast_link)
        for bucket in self.buckets:
            bucket.unsynced = not unsynced.isdisjoint(bucket.slots)
        self.digest, self.stale = digest, False
        self._note_hooks()
        return True

    def _note_hooks(self) -> None:
        for bucket in self.buckets:
            bucket.hooked = [p for p in bucket.params if _private.post_accumulate_hooks(p) > 1]

    def _mark(self) -> list[Any]:
        params = [slot.param for slot in self.slots.values()]
        return [[*map(look, params)] for look in _LOOKS]

    def _hook(self, slot: Slot) -> None:
        """Ours must be the last hook, so that it sees the gradient as the user's hooks leave it."""
        if slot.hook is not None:
            slot.hook.remove()
        slot.hook = slot.param.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
        slot.hold_node()
        if slot.order is not None and len(slot.order) != slot.param.ndim:
            slot.order = memory_order(slot.param)


def _is_current(slot: Slot) -> bool:
    return slot.bucket is not None and slot.bucket.device == slot.param.device
