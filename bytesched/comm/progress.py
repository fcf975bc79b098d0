"""The progress thread, which makes every MPI call, and the threads that wait for it.

MPI's blocking calls spin a whole core and its non-blocking ones advance only while polled, so
this thread polls in short bursts and sleeps in between. Waiting threads only sleep: a signal
handler may interrupt one, and wait again, without breaking anything.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from operator import itemgetter

import numpy as np

from bytesched.comm.link import Link
from bytesched.core.credit import MAX_SLEEP_S

IDLE_S = 0.04  # between polls when nothing is under way
WAITING_S = 50e-6  # the least, when a thread waits and its core is free
SOCKET_BYTES = 2 << 20  # what the kernel moves for us between two polls
QUIET_POLLS = 3


class Bell:
    """A cheaper `threading.Event`, for one listener."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # already rung
            self._lock.release()

    def listen(self, timeout_s: float) -> None:
        self._lock.acquire(timeout=timeout_s)


class Waiters:
    """The threads that are blocked on communication."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self.progress_bell = Bell()
        self.since_s = 0.0
        self._bells: set[Bell] = set()

    def __bool__(self) -> bool:
        return bool(self._bells)

    def wait_until(self, predicate: Callable[[], object], limit_s: float = math.inf) -> None:
        """Block until `predicate()` holds. It is tested whenever a transfer ends."""
        if predicate():
            return
        bell = Bell()
        self._bells.add(bell)
        self.since_s = start_s = time.perf_counter()
        end_s = start_s + limit_s
        try:
            self.progress_bell.ring()
            while not predicate() and (left_s := end_s - time.perf_counter()) > 0:
                if self.failure is not None:
                    raise self.failure
                bell.listen(min(left_s, 0.25))  # Python runs signal handlers only between waits
        finally:
            self._bells.discard(bell)

    def notify(self) -> None:
        for bell in tuple(self._bells):
            bell.ring()


class Progress:
    def __init__(
        self,
        link: Link,
        waiters: Waiters,
        tick: Callable[[float], bool],
        fail: Callable[[BaseException], None],
    ) -> None:
        """`tick` runs before each sleep with the time, and says whether any transfer is open."""
        self._link, self._waiters, self._tick, self._fail = link, waiters, tick, fail
        self._calls: deque[Callable[[], None]] = deque()
        self._chores: list[tuple[float, Iterator[None]]] = []  # most urgent first
        self._triggers: list[tuple[Callable[[], bool], Callable[[], None]]] = []
        self.eager = False  # set where the model runs on a device, and polling costs it nothing
        self._dozing = True  # whether a call should end the sleep
        self._gathering = False  # whether more calls are about to come
        self._stopping = False
        self._rested_s = 0.0
        self._empty_poll_s = 1.0  # the shortest of late
        self._thread = threading.Thread(target=self._run, name="bytesched-progress", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], None]) -> None:
        """Run `action` on the progress thread, soon, after those given before it."""
        self._calls.append(action)
        if self._dozing and not self._gathering:
            self._waiters.progress_bell.ring()

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        self._gathering = True
        try:
            yield
        finally:
            self._gathering = False
            if self._dozing and self._calls:
                self._waiters.progress_bell.ring()

    def work(self, chore: Iterator[None], priority: float) -> None:
        """Run a long computation on the progress thread, polling whenever it yields."""
        self.call(lambda: bisect.insort(self._chores, (priority, chore), key=itemgetter(0)))

    def once(self, condition: Callable[[], bool], action: Callable[[], None]) -> None:
        """Run `action` on the progress thread when `condition`, tested between bursts, holds."""
        self.call(lambda: self._triggers.append((condition, action)))

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stopping = True
        self._waiters.progress_bell.ring()
        self._thread.join()

    def _run(self) -> None:
        try:
            with np.errstate(all="ignore"):  # infinities and NaN are the user's to see
                while not self._stopping:
                    self._burst()
                    self._rest()
        except BaseException as error:
            self._fail(error)

    def _burst(self) -> None:
        link, clock = self._link, time.thread_time
        quiet = 0
        while quiet < QUIET_POLLS:
            while self._calls:
                self._calls.popleft()()
                link.moved_s = time.perf_counter()
            link.flush()
            before_s = clock()
            completed = link.poll()
            # MPI does not say whether it moved a part of a message, but that takes time.
            poll_s = clock() - before_s
            self._empty_poll_s = min(1.02 * self._empty_poll_s, max(poll_s, 1e-6))
            moved = completed or poll_s > 2 * self._empty_poll_s + 4e-6
            quiet = 0 if moved and link.busy else quiet + 1
        link.flush()

    def _computing_s(self) -> float:
        """Each poll takes the core and its caches from the model: only keep the link full."""
        link = self._link
        if not link.backlogged:
            return MAX_SLEEP_S
        nbytes = min(SOCKET_BYTES, link.credit_bytes / 4)
        return min(MAX_SLEEP_S, nbytes / (link.tuner.bytes_per_s or 1e9))

    def _rest(self) -> None:
        for trigger in [trigger for trigger in self._triggers if trigger[0]()]:
            self._triggers.remove(trigger)
            self._calls.append(trigger[1])
        if self._chores:
            if next(self._chores[0][1], StopIteration) is StopIteration:
                del self._chores[0]
            self._link.moved_s = time.perf_counter()
            return
        now_s = time.perf_counter()
        if self._waiters and self._link.is_carrying:
            self._link.encoder.waited(now_s - max(self._rested_s, self._waiters.since_s))
        self._rested_s = now_s
        active = self._tick(now_s) or self._link.busy or bool(self._triggers)
        silence_s = now_s - max(self._link.moved_s, self._waiters.since_s)
        least_s = WAITING_S if self._waiters or self.eager else self._computing_s()
        # The longer nothing has moved, the less a late poll matters.
        sleep_s = max(least_s, min(silence_s / 8, MAX_SLEEP_S)) if active else IDLE_S
        self._dozing = not active or bool(self._waiters) or self.eager or not self._link.busy
        if not self._calls:
            self._waiters.progress_bell.listen(sleep_s)
