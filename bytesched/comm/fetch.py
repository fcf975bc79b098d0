"""One-sided reads: a rank offers bytes, and its progress thread hands them to whoever asks.

Offers come in editions. A question about an edition that is still to come waits for it. A new
edition withdraws the earlier ones, and a question about those fails. It is for the caller to keep
offered memory unchanged while a peer may be reading it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bytesched.comm.link import Landing, Link, Note, Send, ready_made
from bytesched.comm.transfer import Transfer
from bytesched.core import ByteTask, cut, default_partition_bytes
from bytesched.errors import PeerError

if TYPE_CHECKING:
    from bytesched.comm.progress import Waiters

# Turns a question's detail into a flat, contiguous array. It runs on the progress thread.
Source = Callable[[Hashable], np.ndarray]


class Address(NamedTuple):
    topic: Hashable
    edition: float
    item: Hashable = None


class Fetch(Transfer):
    """Brings the bytes that `peer` offers at `address` into `data`."""

    def __init__(
        self,
        waiters: Waiters,
        name: str,
        peer: int,
        address: Address,
        detail: Hashable,
        priority: float,
    ) -> None:
        super().__init__(waiters, ("fetch", id(self)), name, priority=priority)
        self.peer, self.address, self.detail = peer, address, detail
        self.data = np.empty(0, np.uint8)
        self.chunks_due = 0


class Fetches:
    """Asks and answers. Only the progress thread calls this."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._open: dict[Hashable, Fetch] = {}
        self._offers: dict[Hashable, tuple[float, dict[Hashable, Source]]] = {}  # by topic
        self._unanswered: defaultdict[Hashable, list[tuple[int, Note]]] = defaultdict(list)
        link.handlers["fetch"] = self._on_question
        link.handlers["fetched"] = self._on_chunk
        link.handlers["withdrawn"] = self._on_refusal

    def offer(self, address: Address, source: Source) -> None:
        topic, edition, item = address
        if topic not in self._offers or self._offers[topic][0] < edition:
            self._offers[topic] = (edition, {})
        if self._offers[topic][0] == edition:
            self._offers[topic][1][item] = source
        for peer, note in self._unanswered.pop(topic, ()):
            self._on_question(peer, note, 0)

    def start(self, fetch: Fetch) -> None:
        self._open[fetch.key] = fetch
        fetch.split()
        question = (fetch.key, fetch.name, fetch.priority, tuple(fetch.address), fetch.detail)
        self._link.tell(fetch.peer, ("fetch", *question))

    def forget(self, key: Hashable) -> None:
        del self._open[key]

    def awaited(self, key: Hashable) -> set[int]:
        return set()  # a peer answers even after its script has ended

    def _on_question(self, peer: int, note: Note, _: int) -> None:
        _, key, name, priority, (topic, edition, item), detail = note
        current, sources = self._offers.get(topic, (-1, {}))
        if current > edition:
            self._link.tell(peer, ("withdrawn", key))
        elif current < edition or item not in sources:
            self._unanswered[topic].append((peer, note))
        else:
            data = sources[item](detail).view(np.uint8)
            cuts = cut(data.size, 1, default_partition_bytes(data.size))
            answer = ByteTask(name, data.size)
            for start, stop in pairwise(cuts):
                pack = ready_made(
                    ("fetched", key, data.size, len(cuts) - 1, start), data[start:stop]
                )
                self._link.send(Send(answer, peer, stop - start, priority, pack))

    def _on_chunk(self, peer: int, note: Note, nbytes: int) -> Landing:
        _, key, total_bytes, chunks, start = note
        fetch = self._open[key]
        if not fetch.chunks_due:
            fetch.data, fetch.chunks_due = np.empty(total_bytes, np.uint8), chunks
        return fetch.data[start : start + nbytes], partial(_count_chunk, fetch)

    def _on_refusal(self, peer: int, note: Note, _: int) -> None:
        fetch = self._open[note[1]]
        fetch.fail(PeerError(f"rank {peer} no longer holds its part of {fetch.name}."))


def _count_chunk(fetch: Fetch) -> None:
    fetch.chunks_due -= 1
    if not fetch.chunks_due:
        fetch.release()
