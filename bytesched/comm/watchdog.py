"""Notices peers that have stalled or finished early, and names them.

A rank may wait for an owner that itself waits for the real culprit, so a stalled rank asks every
peer whom it awaits, and follows the answers. Only the progress thread calls this.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol

from bytesched.comm.link import Link, Note
from bytesched.comm.transfer import Transfer
from bytesched.errors import PeerError

WARN_S = 60.0
ANSWER_S = 0.5


class Carrier(Protocol):
    """Something that runs transfers."""

    def forget(self, key: Hashable) -> None: ...

    def awaited(self, key: Hashable) -> set[int]: ...


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    more = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return ", ".join(f"rank {rank}" for rank in ordered[:8]) + more


class Watchdog:
    def __init__(self, link: Link, timeout_s: float, doomed: Callable[[PeerError], None]) -> None:
        self.timeout_s = timeout_s
        self.open: dict[Hashable, tuple[Transfer, Carrier]] = {}
        self.left: dict[int, set[Hashable]] = {}  # finished ranks, and what they still had open
        self._link, self._doomed = link, doomed
        self._answers: dict[int, set[int]] = {}
        self._asked_s = self._warned_s = 0.0
        link.handlers["leaving"] = self._on_leaving
        link.handlers["whom"] = self._on_question
        link.handlers["awaiting"] = self._on_answer

    def leave(self) -> None:
        """Tell the peers that this rank will submit nothing new."""
        self.left[self._link.rank] = keys = set(self.open)
        for peer in self._link.peers:
            self._link.tell(peer, ("leaving", keys))

    @property
    def all_left(self) -> bool:
        return len(self.left) == self._link.size

    def tick(self, now_s: float) -> bool:
        """Warn or fail where due. Returns whether any transfer is open."""
        if self.left:
            self._fail_abandoned()
        if not self.open:
            return False
        moved_s = self._link.moved_s
        stalled_s = now_s - moved_s
        if stalled_s > min(WARN_S, self.timeout_s) - ANSWER_S and self._asked_s < moved_s:
            self._asked_s, self._answers = now_s, {}
            for peer in self._link.peers:
                self._link.tell(peer, ("whom",))
        if stalled_s > self.timeout_s:
            raise PeerError(
                f"{self._describe(stalled_s)}, and gave up. If ranks are meant to be apart for "
                "that long, raise the `timeout` setting."
            )
        if stalled_s > WARN_S and self._warned_s < moved_s:
            self._warned_s = now_s
            ending = f"; the job ends after {self.timeout_s:g} s"
            print(f"bytesched: {self._describe(stalled_s)}{ending}", file=sys.stderr, flush=True)
        return True

    def _fail_abandoned(self) -> None:
        for key, (transfer, carrier) in list(self.open.items()):
            gone = [
                peer
                for peer in carrier.awaited(key)
                if peer in self.left and key not in self.left[peer]
            ]
            if gone:
                error = PeerError(
                    f"{name_ranks(gone)} finished while rank {self._link.rank} still needs it "
                    f"for {transfer.name}. Run the same number of steps on every rank, or put "
                    "the loop inside `with optimizer.join():`."
                )
                self._doomed(error)
                transfer.fail(error)

    def _awaited(self) -> set[int]:
        awaited = (carrier.awaited(key) for key, (_, carrier) in self.open.items())
        return self._link.unresponsive().union(*awaited)

    def _describe(self, stalled_s: float) -> str:
        direct = self._awaited() or set(self._link.peers)
        reached, frontier = set(), set(direct)
        while frontier:
            reached.add(peer := frontier.pop())
            frontier |= self._answers.get(peer, set()) - reached - {self._link.rank}
        silent = set(self._link.peers) - self._answers.keys()
        culprits = silent or {peer for peer in reached if not self._answers[peer]} or direct
        transfer, _ = next(iter(self.open.values()))
        return (
            f"rank {self._link.rank} has waited {stalled_s:.0f} s for {name_ranks(culprits)}"
            f"{' (no answer)' if silent else ''} to take part in {transfer.name}"
        )

    def _on_leaving(self, peer: int, note: Note, _: int) -> None:
        self.left[peer] = note[1]

    def _on_question(self, peer: int, note: Note, _: int) -> None:
        self._link.tell(peer, ("awaiting", self._awaited()))

    def _on_answer(self, peer: int, note: Note, _: int) -> None:
        self._answers[peer] = note[1]
