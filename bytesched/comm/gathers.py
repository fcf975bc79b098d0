"""All-gather of bytes: each rank sends its own to every other, through the Core."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from itertools import pairwise

import numpy as np

from bytesched.comm.link import Landing, Link, Note, Send, ready_made
from bytesched.comm.transfer import Gather
from bytesched.core import cut, default_partition_bytes


class _Arrivals:
    """What peers have sent for one key, which they may do before this rank submits it."""

    def __init__(self) -> None:
        self.parts: dict[int, np.ndarray] = {}
        self.chunks_due = 0
        self.gather: Gather | None = None


class Gathers:
    """Runs gathers. Only the progress thread calls this."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._arrivals: defaultdict[Hashable, _Arrivals] = defaultdict(_Arrivals)
        link.handlers["gather"] = self._on_note

    def start(self, gather: Gather) -> None:
        data = gather.data
        arrivals = self._arrivals[gather.key]
        arrivals.gather = gather
        arrivals.parts[self._link.rank] = data
        gather.split()
        cuts = cut(data.size, 1, default_partition_bytes(data.size))
        for start, stop in pairwise(cuts):
            note = ("gather", gather.key, data.size, len(cuts) - 1, start)
            pack = ready_made(note, data[start:stop])
            for peer in self._link.peers:
                self._link.send(Send(gather, peer, stop - start, gather.priority, pack))
        self._check(arrivals)

    def forget(self, key: Hashable) -> None:
        del self._arrivals[key]

    def awaited(self, key: Hashable) -> set[int]:
        return set(self._link.peers) - self._arrivals[key].parts.keys()

    def _on_note(self, peer: int, note: Note, nbytes: int) -> Landing:
        _, key, total_bytes, chunks, start = note
        arrivals = self._arrivals[key]
        if peer not in arrivals.parts:
            arrivals.parts[peer] = np.empty(total_bytes, np.uint8)
            arrivals.chunks_due += chunks
        return arrivals.parts[peer][start : start + nbytes], partial(self._on_chunk, arrivals)

    def _on_chunk(self, arrivals: _Arrivals) -> None:
        arrivals.chunks_due -= 1
        self._check(arrivals)

    def _check(self, arrivals: _Arrivals) -> None:
        complete = len(arrivals.parts) == self._link.size and not arrivals.chunks_due
        if arrivals.gather is not None and complete:
            arrivals.gather.parts = [arrivals.parts[rank] for rank in range(self._link.size)]
            arrivals.gather.release()
