"""Events for the timeline and the tuner.

Callers test `enabled` first, so that a job that records nothing pays nothing. Times are
`time.perf_counter()`. The kinds, with their extra fields:

    step      one call of the optimizer's step()
    backward  one backward pass that is synchronised
    ready     a bucket's gradients are complete (start == end): bytes, priority
    use       the first use of a bucket's parameters after a step (start == end)
    wait      the training thread is blocked on a bucket
    update    the optimizer runs on the named buckets: their names
    send      one payload, from grant to receipt: peer, bytes, time queued
"""

from collections import deque
from typing import Any

MAX_EVENTS = 200_000


class Recorder:
    def __init__(self) -> None:
        self.enabled = False
        self.events: deque[tuple[Any, ...]] = deque(maxlen=MAX_EVENTS)

    def emit(self, kind: str, name: str, start_s: float, end_s: float, *fields: Any) -> None:
        """Any thread may call this."""
        self.events.append((kind, name, start_s, end_s, *fields))
