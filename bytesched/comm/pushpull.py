"""Push/pull: every partition is summed by its owner, and the others pull the result.

It needs no agreed order. A push that comes before this rank has submitted the reduction is kept
until it has. A pull cannot come early, because the owner needs this rank's push first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bytesched.comm import encodings
from bytesched.comm.fold import accumulator, fold
from bytesched.comm.link import Landing, Link, Note, Send
from bytesched.comm.transfer import Reduction
from bytesched.core import ByteTask, Route, Topology, avatars
from bytesched.errors import UsageError


class Parcel(NamedTuple):
    """A note about one partition, "push" or "pull"."""

    kind: str
    key: Hashable
    part: int
    signature: Any
    steps: encodings.Steps | None  # None: the sender has no value, and sends no payload
    wide: bool  # a host's partial sum, in the accumulator's type


class Partition(ByteTask):
    """One avatar of a reduction, on its way through its route. Its sends are its children."""

    def __init__(
        self, link: Link, reduction: Reduction, index: int, route: Route, value: Any, out: Any
    ) -> None:
        super().__init__(reduction.name, out.nbytes, reduction.priority, reduction)
        self.link, self.reduction, self.index, self.route = link, reduction, index, route
        self.value: np.ndarray | None = value  # this rank's own, then its host's sum
        self.out: np.ndarray = out
        self.tier = 0
        self.pushes: dict[int, np.ndarray | None] = {}
        self.unheard = {
            peer
            for tier in route.tiers
            if link.rank in tier.sinks
            for peer in tier.group
            if peer != link.rank
        }
        self.pulls = reduction.plan.pull and route.pull_from is not None
        if route.pull_from is not None and self.pulls:
            self.unheard.add(route.pull_from)
        # A push may land in `out`, and be summed in place, while nothing else needs that memory.
        in_place = value is not None and np.may_share_memory(value, out)
        self.out_is_free = route.pull_from is None and not in_place
        if in_place:
            self.value = out

    def start(self) -> None:
        self.split()
        self._push()
        self._climb()

    def buffer(self, peer: int, parcel: Parcel) -> np.ndarray:
        """Where the values of `parcel` should go."""
        if parcel.kind == "pull":
            return self.out
        dtype = self.wide_dtype() if parcel.wide else self.out.dtype
        if self.out_is_free and dtype == self.out.dtype and peer in self.route.tiers[-1].group[:2]:
            self.out_is_free = False
            return self.out
        return np.empty(self.out.size, dtype)

    def receive(self, peer: int, parcel: Parcel, values: np.ndarray | None) -> None:
        if parcel.kind == "pull":
            self._finish()
        else:
            self.pushes[peer] = values
            self._climb()

    def wide_dtype(self) -> np.dtype[Any]:
        return accumulator(self.out.dtype, self.reduction.plan.op)

    def _push(self) -> None:
        sinks = self.route.tiers[self.tier].sinks
        value = self.value
        if value is self.out and self.link.rank in sinks and len(sinks) > 1:
            value = self.out.copy()  # the sum would overwrite it before it has left
        self._send("push", [sink for sink in sinks if sink != self.link.rank], value, self.priority)
        if self.link.rank not in sinks and not self.pulls:
            self.release()

    def _climb(self) -> None:
        """Sum this tier, if this rank is its sink and has all of it."""
        group, sinks = self.route.tiers[self.tier]
        if self.link.rank not in sinks or len(self.pushes) < len(group) - 1:
            return
        self.pushes[self.link.rank] = self.value
        if not all(peer in self.pushes for peer in group):
            del self.pushes[self.link.rank]
            return
        terms = [term for peer in group if (term := self.pushes.pop(peer)) is not None]
        plan = self.reduction.plan
        if self.tier + 1 < len(self.route.tiers):
            self.value = np.empty(self.out.size, self.wide_dtype()) if terms else None
            if self.value is not None:
                fold(terms, plan.op, self.value)
            self.tier += 1
            self._push()
            self._climb()
            return
        fold(terms, plan.op, self.out, self.link.size)
        self.value = None
        if plan.inspect is not None:
            plan.inspect(self.reduction.cuts[self.index], self.out)
        self.reduction.owned.release()
        self._finish()

    def _finish(self) -> None:
        plan = self.reduction.plan
        if plan.pull:
            priority = self.priority if plan.pull_priority is None else plan.pull_priority
            self._send("pull", self.route.pull_to, self.out, priority)
        self.release()

    def _send(self, kind: str, peers: Any, values: np.ndarray | None, priority: float) -> None:
        reduction, index, dtype = self.reduction, self.index, self.out.dtype
        packed: list[tuple[Note, np.ndarray | None]] = []

        def pack() -> tuple[Note, np.ndarray | None]:
            if not packed:  # encode once for all peers
                steps: encodings.Steps | None = None if values is None else ()
                payload = values
                if values is not None and reduction.settings.encodings:
                    steps, payload = self.link.encoder.encode(values)
                wide = values is not None and values.dtype != dtype
                packed.append(
                    ((kind, reduction.key, index, reduction.signature, steps, wide), payload)
                )
            return packed[0]

        for peer in peers:
            self.link.send(Send(self, peer, 0 if values is None else values.nbytes, priority, pack))


class PushPull:
    """Runs reductions by push/pull. Only the progress thread calls this."""

    def __init__(self, link: Link, topology: Topology) -> None:
        self._link, self._topology = link, topology
        self._open: dict[Hashable, list[Partition]] = {}
        self._early: defaultdict[Hashable, list[tuple[int, Parcel, np.ndarray]]] = defaultdict(list)
        self._announced: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)
        link.handlers["push"] = link.handlers["pull"] = self._on_note

    def start(self, reduction: Reduction) -> None:
        plan, link = reduction.plan, self._link
        outs = avatars(reduction.out, reduction.cuts)
        values = reduction.source
        values = [None] * len(outs) if values is None else avatars(values, reduction.cuts)
        reduction.split()
        reduction.owned.split()
        exchange = not plan.needs_owners and plan.op != "first"
        parts = []
        for index, (value, out) in enumerate(zip(values, outs, strict=True)):
            owner = (plan.turn + index) % link.size if plan.owner is None else plan.owner
            route = self._topology.route(link.rank, owner, exchange)
            if route.pull_from is None:
                reduction.owned.hold()
            parts.append(Partition(link, reduction, index, route, value, out))
        self._open[reduction.key] = parts
        for peer, index in self._announced.pop(reduction.key, ()):
            if index < len(parts):
                parts[index].unheard.discard(peer)
        for part in parts:
            part.start()
        for peer, parcel, payload in self._early.pop(reduction.key, ()):
            self._on_early_payload(peer, parcel, payload)
        reduction.owned.release()
        reduction.release()

    def forget(self, key: Hashable) -> None:
        del self._open[key]

    def awaited(self, key: Hashable) -> set[int]:
        """The peers that have yet to announce a value that `key` needs here."""
        return set().union(*(part.unheard for part in self._open[key]))

    def _partition(self, peer: int, parcel: Parcel) -> Partition:
        parts = self._open[parcel.key]
        reduction = parts[0].reduction
        if parcel.signature != reduction.signature:
            raise UsageError(
                f"{reduction.name} has (elements, type, operation, cuts) = {reduction.signature} "
                f"on rank {self._link.rank}, but {parcel.signature} on rank {peer}. "
                "Make the same calls, with the same shapes and settings, on every rank."
            )
        return parts[parcel.part]

    def _on_note(self, peer: int, note: Note, nbytes: int) -> Landing:
        parcel = Parcel(*note)
        if parcel.key not in self._open:
            self._announced[parcel.key].append((peer, parcel.part))
            payload = np.empty(nbytes, np.uint8)
            return payload, partial(self._on_early_payload, peer, parcel, payload)
        part = self._partition(peer, parcel)
        part.unheard.discard(peer)
        if parcel.steps == ():
            values = part.buffer(peer, parcel)
            return values.view(np.uint8), partial(part.receive, peer, parcel, values)
        payload = np.empty(nbytes, np.uint8)
        return payload, partial(self._deliver, part, peer, parcel, payload)

    def _on_early_payload(self, peer: int, parcel: Parcel, payload: np.ndarray) -> None:
        if parcel.key in self._open:
            self._deliver(self._partition(peer, parcel), peer, parcel, payload)
        else:
            self._early[parcel.key].append((peer, parcel, payload))

    def _deliver(self, part: Partition, peer: int, parcel: Parcel, payload: np.ndarray) -> None:
        values = None
        if parcel.steps:
            values = part.buffer(peer, parcel)
            self._link.encoder.decode(parcel.steps, payload, values)
        elif parcel.steps is not None:
            values = payload.view(part.wide_dtype() if parcel.wide else part.out.dtype)
        part.receive(peer, parcel, values)
