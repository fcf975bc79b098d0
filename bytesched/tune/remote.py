"""The launcher's side of the line to a job's `Pilot`. Each call blocks until the job answers."""

import contextlib
import secrets
from collections.abc import Mapping
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any

from bytesched.comm.timeline import PILOT_VARIABLE
from bytesched.comm.trace import Costs, Trace
from bytesched.settings import Settings
from bytesched.tune import pilot


class Remote:
    """Its methods raise EOFError or OSError once the job has gone."""

    def __init__(self, address: str | None) -> None:
        """Other hosts reach this one at `address`; None keeps it to loopback."""
        self.calls = 0  # of step(), so far
        key = secrets.token_hex(16)
        self._listener = Listener(("" if address else "127.0.0.1", 0), authkey=key.encode())
        self._line: Connection | None = None
        self.environ = {
            PILOT_VARIABLE: f"{pilot.__name__}:{pilot.Pilot.__name__}",
            pilot.CONTACT_VARIABLE: f"{address or '127.0.0.1'} {self._listener.address[1]} {key}",
        }

    def first_step(self) -> Settings:
        """Wait for it, and return the settings that the script has."""
        with self._listener:
            while self._line is None:
                with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                    self._line = self._listener.accept()
        self.calls = 1
        return self._answer()

    def run(self, changes: Mapping[str, Any], calls: int, record: bool = False) -> list[float]:
        """Change settings, and time that many calls of step(). The first has some old work."""
        return self._ask("run", dict(changes), calls, record)

    def probe(self) -> dict[str, Costs]:
        return self._ask("probe")

    def uses_gpu(self) -> bool:
        return self._ask("gpu")

    def trace(self) -> Trace:
        """What was last recorded."""
        return self._ask("trace")

    def end(self) -> None:
        """Make every rank exit, inside the step() that it is in."""
        if self._line is not None:
            with self._line, contextlib.suppress(OSError):
                self._line.send(("end",))

    def _ask(self, *order: Any) -> Any:
        assert self._line is not None
        self._line.send(order)
        return self._answer()

    def _answer(self) -> Any:
        assert self._line is not None
        while (message := self._line.recv())[0] == "step":
            self.calls += 1
        return message[1]
