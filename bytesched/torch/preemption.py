"""Brings the ranks to the same point before their signal handlers run.

A rank that has left `step()` still needs its peers' gradients, and a peer that exits in its handler
first would leave it nothing to save. So a rank with a signal asks how far each peer has got, in
backward passes and steps, and goes on as far as the furthest. A rank that has answered goes no
further until its own signal comes. All then run their handlers as the same pass or step is about
to begin, with nothing pending.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

from bytesched import signals
from bytesched.comm import World
from bytesched.comm.link import Note
from bytesched.errors import ByteschedError

ANSWER_S = 1.0  # for a peer's answer, and for our own signal once a peer has had one
DWELL_S = 0.25  # for the next pass or step, after which a handler runs wherever the script is
# For all of it, after which a handler runs whatever the peers do. Rank 0 is the one that saves, and
# can do so wherever it is behind. Any other would leave it without a gradient that it needs.
PATIENCE_S, PEERS_PATIENCE_S = 20.0, 0.8 * signals.SAVING_S
INTERRUPT_PATIENCE_S = 1.0  # after Ctrl-C
SIGNALS = (*signals.PREEMPTION_SIGNALS, signal.SIGINT, signal.SIGALRM)


class Preemption:
    def __init__(
        self,
        job: World,
        position: Callable[[], int | None],
        is_quiet: Callable[[], bool],
        synchronize: Callable[[], None],
    ) -> None:
        """`position` counts the passes and steps so far; it is None while nothing is trained.

        `is_quiet` says whether `synchronize` would not have to wait.
        """
        self._job, self._position = job, position
        self._is_quiet, self._synchronize = is_quiet, synchronize
        self._depth = 0  # of `event`
        self._reaching = 0  # the position after the event under way, or the last promised
        self._at_entry = False
        self._moved_s = 0.0
        self._asked_s = self._handled_s = -math.inf  # by a peer, and here
        self._answers: dict[int, int] = {}
        self._meeting: tuple[int, float] | None = None  # where, and until when
        self._wanted: set[int] = set()  # signals for which some peer has a handler
        job.link.handlers["signal"] = self._on_note
        signals.conditions.append(self._is_ready)

    @contextlib.contextmanager
    def event(self) -> Iterator[None]:
        """Around each backward pass and each step."""
        if not self._depth:
            self._enter()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._moved_s = time.monotonic()
            self._reaching = max(self._reaching, self._position() or 0)

    def _enter(self) -> None:
        for number in signals.wrap_handlers(SIGNALS):
            if number in signals.PREEMPTION_SIGNALS:
                self._tell("handles", number)
        while self._wanted:
            signals.postpone_default(self._wanted.pop(), self._serve)
        self._at_entry = True
        try:
            signals.retry()
            while self._meeting is None and self._expects_signal():
                time.sleep(0.002)
            self._reaching = (self._position() or 0) + 1
        finally:
            self._at_entry = False

    def _serve(self) -> None:
        """A peer that is saving may need this rank's share of a sharded optimizer's state."""
        if self._job.has_offers:
            self._job.close(drain=False)

    def _expects_signal(self) -> bool:
        recently_s = time.monotonic() - ANSWER_S
        return self._asked_s > recently_s and self._handled_s < self._asked_s - ANSWER_S

    def _is_ready(self, number: int) -> bool:
        position = self._position()
        if position is None or number == signal.SIGALRM:  # a timeout must strike where it is due
            return True
        if self._meeting is None:
            patience_s = PEERS_PATIENCE_S if self._job.rank else PATIENCE_S
            patience_s = INTERRUPT_PATIENCE_S if number == signal.SIGINT else patience_s
            self._meeting = (self._furthest(), time.monotonic() + patience_s)
            self._moved_s = time.monotonic()
        (target, end_s), now_s = self._meeting, time.monotonic()
        rests = not self._depth and (self._at_entry or now_s > self._moved_s + DWELL_S)
        if now_s < end_s and not (rests and position >= target):
            return False
        if _poll(lambda: self._is_quiet() and not self._job.link.busy, end_s):
            with contextlib.suppress(ByteschedError):  # the handler must run all the same
                self._synchronize()
        self._meeting, self._handled_s = None, time.monotonic()
        return True

    def _furthest(self) -> int:
        answers: dict[int, int] = {}
        self._answers = answers
        self._tell("where", 0)
        _poll(lambda: len(answers) == self._job.size - 1, time.monotonic() + ANSWER_S)
        return max([self._reaching, *answers.values()])

    def _tell(self, what: str, value: int) -> None:
        def tell() -> Iterator[None]:
            for peer in self._job.link.peers:
                self._job.link.tell(peer, ("signal", what, value))
            yield

        self._job.work(tell(), -math.inf)

    def _on_note(self, peer: int, note: Note, _: int) -> None:
        """On the progress thread."""
        _, what, value = note
        if what == "where":
            self._asked_s = time.monotonic()
            self._job.link.tell(peer, ("signal", "here", self._reaching))
        elif what == "here":
            self._answers[peer] = value
        else:
            self._wanted.add(value)


def _poll(condition: Callable[[], bool], end_s: float) -> bool:
    while not (holds := condition()) and time.monotonic() < end_s:
        time.sleep(0.002)
    return holds
