"""The `timeline` setting: turns the recorders on, and brings their events to one file.

Ranks need not agree on it. A rank that has the setting tells the others to record, and of those
that name one file, the lowest writes it. Peers answer from their progress threads, which serve
until every rank has finished, so nothing here needs a peer's script to be at any particular point.
"""

from __future__ import annotations

import os
import pickle
import pkgutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bytesched import files
from bytesched.comm import trace
from bytesched.comm.link import Landing, Note, Send, ready_made
from bytesched.comm.recorder import MAX_EVENTS
from bytesched.errors import ByteschedError, PeerError
from bytesched.settings import Settings

if TYPE_CHECKING:
    from bytesched.comm.job import World

PILOT_VARIABLE = "_BYTESCHED_PILOT"  # "module:name" of what makes `World.pilot` from the world
FAVOURED_RANKS = 8  # in a large job, these share half of the file
PINGS = 16
ALERT_S = 0.05  # after a ping, for which polling does not slow down
ANSWER_S = 60.0


def pilot_for(job: World) -> Callable[[], dict[str, Any]] | None:
    """The pilot that the launcher asked for, as `bytesched tune` does."""
    name = os.environ.get(PILOT_VARIABLE)
    return pkgutil.resolve_name(name)(job) if name else None


class Timeline:
    """Make it before the progress thread starts: a peer's note may be there already."""

    def __init__(self, job: World) -> None:
        self.settings = job.settings  # the latest that a front end adopted
        self._job = job
        self._path: str | None = None
        self._writers: dict[str, int] = {}  # by the file's name as it was given
        self._writer: threading.Thread | None = None
        self._ending = threading.Event()
        self._pongs: dict[int, list[tuple[float, float]]] = {}  # round trips and clock offsets
        self._answers: dict[int, np.ndarray] = {}
        self._alert_until_s = 0.0
        job.link.handlers["record"] = self._on_record
        job.link.handlers["ping"] = self._on_ping
        job.link.handlers["pong"] = self._on_pong
        job.link.handlers["events?"] = self._on_question
        job.link.handlers["events"] = self._on_answer
        job.before_exit(self._finish)

    def configure(self, settings: Settings) -> None:
        self.settings, job, name = settings, self._job, settings.timeline
        if name is None or self._path is not None or PILOT_VARIABLE in os.environ:
            return
        if job.rank == 0:
            files.check_writable(name, "timeline")
        self._path = os.path.abspath(name)
        job.recorder.enabled = True

        def announce() -> None:
            self._on_record(job.rank, ("record", name), 0)
            for peer in job.link.peers:
                job.link.tell(peer, ("record", name))

        self._on_progress_thread(announce)
        self._writer = threading.Thread(
            target=self._write, args=(name, self._path), name="bytesched-timeline", daemon=True
        )
        self._writer.start()

    def collect(self) -> trace.Trace:
        """Stop recording, and return all ranks' events on this rank's clock. One rank calls it."""
        job = self._job
        job.recorder.enabled = False
        leaders = [host[0] for host in job.topology.hosts if job.rank not in host]
        self._pongs, self._answers = {leader: [] for leader in leaders}, {}

        def ping() -> None:
            for leader in leaders:
                job.link.tell(leader, ("ping", time.perf_counter()))

        def ask() -> None:
            for peer in job.link.peers:
                job.link.tell(peer, ("events?",))

        self._exchange(ping, lambda: all(len(p) >= PINGS for p in self._pongs.values()))
        self._exchange(ask, lambda: len(self._answers) == job.size - 1)
        answers = {peer: pickle.loads(data.data) for peer, data in self._answers.items()}
        answers[job.rank] = self._own()
        best = {leader: min(pongs) for leader, pongs in self._pongs.items()}
        hosts = [job.topology.host_of(rank)[0] for rank in range(job.size)]
        offsets_s = [best[host][1] if host in best else 0.0 for host in hosts]
        starts_s = (
            (event[6] if event[0] == "send" else event[2]) - offsets_s[rank]
            for rank, (events, *_) in answers.items()
            for event in events
        )
        zero_s = min(starts_s, default=0.0)
        ranks = []
        for rank, host in enumerate(hosts):
            raw, *counts = answers[rank]
            events = [trace.from_recorder(event, zero_s + offsets_s[rank]) for event in raw]
            ranks.append(trace.Rank(sorted(events, key=lambda e: e.start_s), host, *counts))
        used = {
            name: getattr(self.settings, name) for name in ("partition", "credit", "op", "order")
        }
        return trace.Trace(ranks, used, max(best.values(), default=(0.0, 0.0))[0])

    def _share(self) -> int:
        """How many of the file's events are this rank's."""
        size = self._job.size
        if size <= 2 * FAVOURED_RANKS:
            return MAX_EVENTS // size
        favoured = self._job.rank < FAVOURED_RANKS
        return MAX_EVENTS // 2 // (FAVOURED_RANKS if favoured else size)

    def _own(self) -> tuple[list[Any], int, int]:
        link = self._job.link
        return list(self._job.recorder.events)[-self._share() :], link.plain_bytes, link.sent_bytes

    def _write(self, name: str, path: str) -> None:
        """Write once the file is full, so that a long job has it however that job ends."""
        while len(self._job.recorder.events) < self._share() and not self._ending.wait(1):
            pass
        try:
            if self._writers.get(name, self._job.rank) == self._job.rank:
                trace.write(self.collect(), path)
        except ByteschedError as error:  # no reason to lose the training
            print(f"bytesched: no timeline was written: {error}", file=sys.stderr)

    def _finish(self) -> None:
        self._ending.set()
        if self._writer is not None:
            self._writer.join()

    def _on_progress_thread(self, action: Callable[[], None]) -> None:
        def chore() -> Iterator[None]:
            action()
            yield

        self._job.work(chore(), -1)

    def _exchange(self, begin: Callable[[], None], answered: Callable[[], bool]) -> None:
        self._on_progress_thread(begin)
        deadline_s = time.perf_counter() + ANSWER_S
        self._job.wait_until(lambda: answered() or time.perf_counter() > deadline_s)
        if not answered():
            raise PeerError(f"some ranks did not send their events within {ANSWER_S:g} s")

    def _stay_alert(self) -> None:
        """A ping that waits for a sleeping thread would skew the clocks by half of that sleep."""

        def chore() -> Iterator[None]:
            while time.perf_counter() < self._alert_until_s:
                time.sleep(20e-6)
                yield

        now_s = time.perf_counter()
        if now_s > self._alert_until_s:
            self._job.work(chore(), float("inf"))
        self._alert_until_s = now_s + ALERT_S

    def _wake(self) -> None:
        self._job.promise("the timeline").release()  # waiters look again when a transfer ends

    def _on_record(self, peer: int, note: Note, _: int) -> None:
        self._writers[note[1]] = min(peer, self._writers.get(note[1], peer))
        self._job.recorder.enabled = True

    def _on_ping(self, peer: int, note: Note, _: int) -> None:
        self._job.link.tell(peer, ("pong", note[1], time.perf_counter()))
        self._stay_alert()

    def _on_pong(self, peer: int, note: Note, _: int) -> None:
        (_, sent_s, their_s), now_s = note, time.perf_counter()
        self._pongs[peer].append((now_s - sent_s, their_s - (sent_s + now_s) / 2))
        if len(self._pongs[peer]) < PINGS:
            self._job.link.tell(peer, ("ping", time.perf_counter()))
            self._stay_alert()
        else:
            self._wake()

    def _on_question(self, peer: int, note: Note, _: int) -> None:
        self._job.recorder.enabled = False
        data = np.frombuffer(pickle.dumps(self._own(), pickle.HIGHEST_PROTOCOL), np.uint8)
        answer = self._job.promise("the timeline")
        self._job.link.send(Send(answer, peer, data.nbytes, 0, ready_made(("events",), data)))
        answer.release()

    def _on_answer(self, peer: int, note: Note, nbytes: int) -> Landing:
        data = np.empty(nbytes, np.uint8)

        def arrived() -> None:
            self._answers[peer] = data
            self._wake()

        return data, arrived
