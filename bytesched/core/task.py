"""The ByteTask and its lifecycle.

A task either travels itself (queued, granted, ended) or is split, and ends with its last child.
"""

from __future__ import annotations

from enum import IntEnum, auto


class Phase(IntEnum):
    CREATED = auto()  # its start barrier has not passed
    QUEUED = auto()  # waits in the Core for credit
    IN_FLIGHT = auto()  # its memory belongs to the transport
    SPLIT = auto()  # waits for its children
    DONE = auto()  # the end barrier: its memory may be read and written again
    FAILED = auto()


class Event(IntEnum):
    READY = auto()
    GRANTED = auto()
    SPLIT = auto()
    ENDED = auto()
    FAILED = auto()


NEXT = {
    (Phase.CREATED, Event.READY): Phase.QUEUED,
    (Phase.CREATED, Event.SPLIT): Phase.SPLIT,
    (Phase.QUEUED, Event.GRANTED): Phase.IN_FLIGHT,
    (Phase.IN_FLIGHT, Event.ENDED): Phase.DONE,
    (Phase.SPLIT, Event.ENDED): Phase.DONE,
    (Phase.CREATED, Event.FAILED): Phase.FAILED,
    (Phase.QUEUED, Event.FAILED): Phase.FAILED,
    (Phase.IN_FLIGHT, Event.FAILED): Phase.FAILED,
    (Phase.SPLIT, Event.FAILED): Phase.FAILED,
}


class ByteTask:
    """Some bytes to move. A lower `priority` goes first."""

    def __init__(
        self, name: str, nbytes: int, priority: float = 0, parent: ByteTask | None = None
    ) -> None:
        self.name = name
        self.nbytes = nbytes
        self.priority = priority
        self.parent = parent
        self.phase = Phase.CREATED
        self._holds = 0
        if parent is not None:
            parent.hold()

    def advance(self, event: Event) -> None:
        phase = NEXT.get((self.phase, event))
        assert phase is not None, f"{self.name}: {event.name} while {self.phase.name}"
        self.phase = phase

    def split(self) -> None:
        """Stay open until `release` has been called and every child has ended."""
        self.advance(Event.SPLIT)
        self.hold()

    def hold(self) -> None:
        """Wait for one more `release`."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds and self.phase is Phase.SPLIT:
            self.end()

    def end(self) -> None:
        self.advance(Event.ENDED)
        parent, self.parent = self.parent, None
        if parent is not None:
            parent.release()
