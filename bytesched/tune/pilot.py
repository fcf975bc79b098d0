"""The tuner's hand inside the job: carries out its orders, between steps.

Rank 0 takes an order from the launcher's `Remote` and shares it. Every rank then counts the same
calls of `step()`, so all change their settings, and stop, at the same one.
"""

import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator
from multiprocessing.connection import Client, Connection
from typing import Any

from bytesched.comm import World
from bytesched.errors import LaunchError
from bytesched.tune.probe import Probe

CONTACT_VARIABLE = "_BYTESCHED_TUNER"  # "ADDRESS PORT KEY"


class Pilot:
    def __init__(self, job: World) -> None:
        """`job` is not ready for use until the first step."""
        self._job = job
        self._line: Connection | None = None
        self._flight = self._fly()

    def __call__(self) -> dict[str, Any]:
        changes = next(self._flight, None)
        if changes is None:
            # The script caught the exit. Between two steps it is not writing a checkpoint.
            sys.stdout.flush()
            os._exit(0)
        return changes

    def _fly(self) -> Iterator[dict[str, Any]]:
        job = self._job
        if job.rank == 0:
            address, port, key = os.environ[CONTACT_VARIABLE].split()
            try:
                self._line = Client((address, int(port)), authkey=key.encode())
            except OSError as error:
                raise LaunchError(f"no way to `bytesched tune` at {address}: {error}") from None
        answer: Any = job.timeline.settings
        for number in itertools.count():
            order = None
            if self._line is not None:
                self._line.send(("answer", answer))
                order = self._line.recv()
            verb, *details = job.gather(("tune", number), order, "the tuner's next order")[0]
            if verb == "run":
                answer = yield from self._run(*details)
            elif verb == "probe":
                answer = Probe(job).measure()
            elif verb == "gpu":
                answer = job.gpus.in_use
            elif verb == "trace":
                answer = job.timeline.collect() if job.rank == 0 else None
            else:
                # An exit, and no signal: threads finish what they write, and files are closed.
                raise SystemExit(0)

    def _run(
        self, changes: dict[str, Any], calls: int, record: bool
    ) -> Generator[dict[str, Any], None, list[float]]:
        """Returns the time between each call of step() and the one before."""
        recorder = self._job.recorder
        if record:
            recorder.events.clear()
        recorder.enabled = record
        stamps_s = [time.perf_counter()]
        for call in range(calls):
            yield {} if call else changes
            stamps_s.append(time.perf_counter())
            if self._line is not None:
                self._line.send(("step", None))
        recorder.enabled = False
        return [after - before for before, after in itertools.pairwise(stamps_s)]
