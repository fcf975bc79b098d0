"""Replaces each gradient by its mean over the ranks, starting the moment it is complete.

Why ranks agree: as a backward pass begins, each rank publishes a record of the gradients that it
will have. It sends those as they become ready. When the pass ends it reads the others' records,
and sends zeros, or what it had before, for those that only others have. So all ranks post the
same buckets in each pass, under the pass's number. A pass is one for all optimizers, since ranks
may reach different ones.

Only the training thread calls this.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytesched.comm import Plan
from bytesched.core import avatars, default_partition_bytes, fuse, is_fast_link
from bytesched.engine.arrays import Parameter
from bytesched.engine.autograd import Cell, Leaf
from bytesched.engine.dependency import ENGINE
from bytesched.engine.optim import Optimizer
from bytesched.engine.transfers import connection, require_same
from bytesched.settings import Settings


class Bucket(NamedTuple):
    """Gradients that travel as one."""

    name: str
    priority: int
    parameters: list[Parameter]


class _Record(NamedTuple):
    """What one rank has for one optimizer in one pass."""

    names: list[str]  # of the parameters with a gradient to average, by first use
    facts: dict[str, Any]  # what must be the same on all ranks


class Group:
    """The parameters of one optimizer. It lives for as long as any of them does."""

    def __init__(self, optimizer: Optimizer, settings: Settings, channel: int) -> None:
        self.optimizer, self.channel = optimizer, channel
        self.names = {p.leaf: name for name, p in optimizer.parameters.items()}
        self.steps = 0
        self.averaged = False  # whether a pass has carried any of its gradients since its step
        self.buckets: dict[Leaf, Bucket] = {}  # empty until a pass has shown the order of use
        self._order: list[str] = []
        values = [p.var.data for p in optimizer.parameters.values()]
        self.total_bytes = sum(value.nbytes for value in values)
        self.host_bytes = [value.nbytes for value in values if isinstance(value, np.ndarray)]
        self.adopt(settings)
        averager().adopt(self)

    def adopt(self, settings: Settings) -> None:
        """Use `settings` from the next pass on. All ranks call this between the same passes."""
        self.settings = settings
        if self.buckets:
            self.lay_out(self._order)

    @property
    def partition_bytes(self) -> int:
        return self.settings.partition_bytes(self.total_bytes, averager().fast_link)

    def follow(self, leaves: Sequence[Leaf]) -> _Pass | None:
        return averager().begin(leaves)

    def lay_out(self, names_by_first_use: Sequence[str]) -> None:
        everyone = self.optimizer.parameters
        self._order = names = list(dict.fromkeys([*names_by_first_use, *everyone]))
        values = [everyone[name].var.data for name in names]
        kinds: list[Any] = [(type(value), value.dtype) for value in values]
        sizes = [value.nbytes for value in values]
        fused = fuse(sizes, kinds, min(self.partition_bytes, default_partition_bytes(sum(sizes))))
        for priority, members in enumerate(fused, 1):
            name = names[members[0]] + (f" and {len(members) - 1} more" if members[1:] else "")
            bucket = Bucket(name, priority, [everyone[names[index]] for index in members])
            self.buckets.update({p.leaf: bucket for p in bucket.parameters})


class Averager:
    """What lasts from one pass to the next."""

    def __init__(self) -> None:
        self.channel = connection().job.channel()
        self.passes = 0
        self.fast_link = False  # as rank 0 last measured it
        self.groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
        self._local: dict[Leaf, None] = {}  # may have gradients that no pass has averaged
        self._no_sync_depth = 0
        self._behind = False  # whether a pass under no_sync is the latest

    def adopt(self, group: Group) -> None:
        self.groups[group.channel] = group
        step_bytes = sum(each.total_bytes for each in self.groups.values())
        connection().job.expect(step_bytes, group.host_bytes)
        for leaf in group.names:
            leaf.watcher = group
            self._local[leaf] = None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    def begin(self, leaves: Sequence[Leaf]) -> _Pass | None:
        if self._no_sync_depth:
            self._local.update(dict.fromkeys(leaves))
            self._behind = True
            return None
        return self._start(leaves)

    def catch_up(self, group: Group) -> None:
        """Stand in for passes that ran under no_sync, or only on peers, before `group`'s step."""
        while self._behind or not group.averaged:
            (stand_in := self._start(())).end()
            if not stand_in.was_real:
                break
        if not group.averaged:  # any gradients were set by hand
            self._local.update(dict.fromkeys(group.names))
            self._start(()).end(by_hand=True)
        group.averaged = False

    def _start(self, leaves: Sequence[Leaf]) -> _Pass:
        coming, earlier = dict.fromkeys(leaves), []
        for leaf in self._local:
            if leaf not in coming:
                ENGINE.wait_to_read(leaf.gradient)
                if leaf.gradient.data is not None:
                    earlier.append(leaf)
        self._local, self._behind = {}, False
        self.passes += 1
        return _Pass(self, leaves, earlier)


class _Pass:
    def __init__(self, owner: Averager, coming: Sequence[Leaf], earlier: Sequence[Leaf]) -> None:
        self._job = connection().job
        self._started_s = time.perf_counter()
        self._key = (owner.channel, owner.passes)
        self._groups = dict(owner.groups)
        self._fresh: set[Leaf] = set()  # their gradients are in arrays that only we have
        records = {
            channel: _Record([], {"the number of steps": group.steps, **group.optimizer.options()})
            for channel, group in self._groups.items()
        }
        # A bucket leaves early only if this pass computes all of it. Else it needs the records.
        self._computed: Counter[int] = Counter()
        self._posted: set[int] = set()
        self.was_real = False  # whether some rank ran a backward pass; known once it has ended
        for leaf in (*coming, *earlier):
            assert isinstance(leaf.watcher, Group)
            records[leaf.watcher.channel].names.append(leaf.watcher.names[leaf])
        fast_link = is_fast_link(self._job.link.tuner.bytes_per_s, owner.fast_link)
        mine = (records, fast_link, bool(coming))
        self._records = self._job.gather_async(self._key, mine, "a backward pass")

    def gradient_ready(self, leaf: Leaf) -> None:
        group = leaf.watcher
        assert isinstance(group, Group)
        self._fresh.add(leaf)
        if bucket := group.buckets.get(leaf):
            self._computed[id(bucket)] += 1
            if self._computed[id(bucket)] == len(bucket.parameters):
                self._post(group, bucket, bucket.parameters)

    def end(self, by_hand: bool = False) -> None:
        self._records.wait()
        by_rank, fast_links, real = zip(*self._records.objects(), strict=True)
        self.was_real = any(real)
        carried: set[Leaf] = set()
        for channel, group in self._groups.items():
            # An optimizer whose model is gone may have been collected on some ranks only.
            records = [records.get(channel) for records in by_rank]
            if all(records):
                require_same(
                    [record.facts for record in records],
                    "Give all ranks the same options, and the same number of backward passes.",
                )
                if names := [name for record in records for name in record.names]:
                    carried.update(self._post_rest(group, names))
        for group in () if by_hand else self._groups.values():
            group.averaged |= not carried.isdisjoint(group.names)
        averager().fast_link = fast_links[0]
        if self._job.recorder.enabled:
            self._job.recorder.emit("backward", "backward", self._started_s, time.perf_counter())

    def _post_rest(self, group: Group, names: Sequence[str]) -> Iterable[Leaf]:
        if not group.buckets:
            group.lay_out(names)
        wanted = {group.optimizer.parameters[name].leaf: None for name in names}
        for bucket in map(group.buckets.__getitem__, wanted):
            if id(bucket) not in self._posted:
                self._post(group, bucket, [p for p in bucket.parameters if p.leaf in wanted])
        return wanted

    def _post(self, group: Group, bucket: Bucket, wanted: Sequence[Parameter]) -> None:
        """Average the gradients of `wanted`, which is the same part of `bucket` on all ranks."""
        self._posted.add(id(bucket))
        weights = [p.var.data for p in wanted]
        count, itemsize = sum(weight.size for weight in weights), weights[0].itemsize
        if self._job.recorder.enabled:
            now_s = time.perf_counter()
            self._job.recorder.emit(
                "ready", bucket.name, now_s, now_s, count * itemsize, bucket.priority
            )
        in_place = len(wanted) == 1 and wanted[0].leaf in self._fresh
        real = wanted[0].leaf.gradient if in_place else _pack(wanted)
        connection().post(
            (self._key, group.channel, bucket.priority),
            real,
            Plan(bucket.name, "mean", bucket.priority, group.settings, turn=bucket.priority),
            count=count,
            itemsize=itemsize,
            partition_bytes=group.partition_bytes,
        )
        if not in_place:
            _unpack(real, wanted)


def _pack(parameters: Sequence[Parameter]) -> Cell:
    gradients, packed = [p.leaf.gradient for p in parameters], Cell()

    def pack() -> Any:
        values = [
            np.zeros_like(p.var.data) if gradient.data is None else gradient.data
            for p, gradient in zip(parameters, gradients, strict=True)
        ]
        packed.data = np.concatenate([value.ravel() for value in values])
        return packed.data

    ENGINE.push(pack, gradients, (packed,), name="fuse")
    return packed


def _unpack(packed: Cell, parameters: Sequence[Parameter]) -> None:
    means = [Cell() for _ in parameters]
    cuts = [0, *itertools.accumulate(p.var.data.size for p in parameters)]

    def unpack() -> None:
        for p, mean, view in zip(parameters, means, avatars(packed.data, cuts), strict=True):
            mean.data = view.reshape(p.shape)

    ENGINE.push(unpack, (packed,), means, name="unfuse")
    for parameter, mean in zip(parameters, means, strict=True):
        parameter.leaf.gradient = mean


@functools.cache
def averager() -> Averager:
    return Averager()
