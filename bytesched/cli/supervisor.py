"""Watches a running job from the launcher's side: passes signals on, and decides when it ends.

Each rank's keeper (see keeper.py) connects here. Hanging up on the keepers kills the ranks.
"""

import contextlib
import math
import os
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import IO, Any

from bytesched.cli.keeper import CONTACT_VARIABLE, Channel, shell_status
from bytesched.lineage import FAILING, JOINED, KEPT_VARIABLE, LEFT, SERVING

START_TIMEOUT_S = 120  # for every host to report
LAST_WORDS_S = 1.0  # after a failure, for the other ranks to print their own
DESERTED_S = 2.5  # after a rank has gone without leaving MPI, for the others to end too
INTERRUPT_S = 2.5  # after Ctrl-C, for `finally` blocks
MPIRUN_EXIT_S = 1.5  # after a failure, for mpirun to pass on the last output
POLL_S = 0.1
# A large process takes a while to die of these, and a peer that reads its memory may fail first.
ROOT_CAUSES = (signal.SIGKILL, signal.SIGSEGV)


class Supervisor:
    """Runs one job. Other hosts reach this one at `address`; None keeps it to loopback."""

    def __init__(self, ranks: int, address: str | None, tag_output: bool, grace_s: float) -> None:
        self._ranks, self._address = ranks, address
        self._tag_output, self._grace_s = tag_output, grace_s
        self._token = secrets.token_hex(16)
        self._selector = selectors.DefaultSelector()
        self._keepers: dict[Channel, dict[str, Any]] = {}  # with all that each has said
        self._finished = 0
        self._signals: list[int] = []
        self._status: int | None = None  # set by whatever first ends the job early
        self._verdict = ""
        self._first_to_fail: int | None = None  # of the ranks that could say so
        self._end_at = math.inf
        self._saving_until = 0.0
        self._deserted_at = math.inf

    def run(
        self,
        argv: list[str],
        environ: dict[str, str],
        until: Callable[[], bool] | None,
        stdout: IO[Any] | None,
    ) -> int:
        """Start mpirun, block until the job has ended, and return its status."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError):  # a socket for each rank
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, self._ranks + 256), hard))
        with contextlib.ExitStack() as cleanup:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                previous = signal.signal(number, lambda number, _: self._signals.append(number))
                cleanup.callback(signal.signal, number, previous)
            bind_to = "" if self._address else "127.0.0.1"
            listener = socket.create_server((bind_to, 0), backlog=socket.SOMAXCONN)
            cleanup.enter_context(listener)
            contact = f"{self._address or bind_to} {listener.getsockname()[1]} {self._token}"
            # In its own session, so that a terminal's Ctrl-C reaches the ranks only through here.
            mpirun = subprocess.Popen(
                argv,
                env={**environ, CONTACT_VARIABLE: contact},
                stdout=stdout,
                start_new_session=True,
            )
            try:
                self._watch(mpirun, listener, until)
            finally:
                self._hang_up(mpirun)
        if self._verdict:
            print(f"bytesched: {self._verdict}", file=sys.stderr)
        if self._status is not None:
            return self._status
        succeeded = sum(rank.get("status") == 0 for rank in self._keepers.values())
        return 0 if succeeded == self._ranks else shell_status(mpirun.returncode) or 1

    def _watch(
        self,
        mpirun: subprocess.Popen[bytes],
        listener: socket.socket,
        until: Callable[[], bool] | None,
    ) -> None:
        self._selector.register(listener, selectors.EVENT_READ)
        start_by = time.monotonic() + START_TIMEOUT_S
        while self._finished < self._ranks and time.monotonic() < self._end_at:
            gone = mpirun.poll() is not None
            for key, _ in self._selector.select(0 if gone else POLL_S):
                if isinstance(key.fileobj, Channel):
                    self._read(key.fileobj)
                else:
                    self._selector.register(Channel(listener.accept()[0]), selectors.EVENT_READ)
            while self._signals:
                self._pass_on(self._signals.pop(0))
            if not self._started() and (gone or time.monotonic() > start_by):
                self._end(
                    1,
                    0,
                    f"only {len(self._keepers)} of {self._ranks} ranks started. Each host needs "
                    f"ssh without a password, {sys.executable}, and a route back to this one.",
                )
            self._check_for_deserter()
            if gone:
                return
            if until is not None and until():
                self._end(0, 0)

    def _started(self) -> bool:
        return len(self._keepers) == self._ranks

    def _read(self, channel: Channel) -> None:
        messages = channel.receive()
        for message in messages or ():
            if channel in self._keepers:
                self._keepers[channel].update(message)
                if message.get("notice") == FAILING and self._first_to_fail is None:
                    self._first_to_fail = self._keepers[channel]["rank"]
                if "status" in message:
                    self._rank_ended(self._keepers[channel])
            elif isinstance(message, dict) and message.get("token") == self._token:
                self._keepers[channel] = {**message, "address": channel.connection.getpeername()[0]}
                if self._started():
                    self._start_ranks()
        if messages is None:
            self._selector.unregister(channel)
            channel.connection.close()
            if channel in self._keepers:  # killed by mpirun, which knows the status
                self._end(None, LAST_WORDS_S)

    def _start_ranks(self) -> None:
        first = min(self._keepers.values(), key=lambda greeting: greeting["rank"])
        variables = {"MASTER_ADDR": first["address"], "MASTER_PORT": str(first["port"])}
        start = {"folder": os.getcwd(), "variables": variables, "tag": self._tag_output}
        for channel in self._keepers:
            channel.send({**start, "pipe_variable": KEPT_VARIABLE})

    def _rank_ended(self, rank: dict[str, Any]) -> None:
        self._finished += 1
        if (returncode := rank["status"]) == 0 or rank["by_mpirun"]:
            return
        how = f"exited with status {returncode}"
        if returncode < 0:
            how = f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"
        is_cause = -returncode in ROOT_CAUSES or rank["rank"] == self._first_to_fail
        if is_cause and self._status == 1:  # which is what a peer that it broke gives
            self._status = None
        wait_s = max(LAST_WORDS_S, self._saving_until - time.monotonic())
        verdict = f"rank {rank['rank']} on {rank['host']} {how}"
        self._end(shell_status(returncode), wait_s, verdict)

    def _check_for_deserter(self) -> None:
        """A rank that exits with 0 before MPI starts, or by `os._exit`, tells its peers nothing."""
        ranks = self._keepers.values()
        gone = [rank for rank in ranks if rank.get("status") == 0 and rank.get("notice") != LEFT]
        notices = {rank.get("notice") for rank in ranks if "status" not in rank}
        if notices == {SERVING} and (gone or self._status):  # nobody is saving any more
            self._saving_until = 0.0
            if self._status:
                self._end(None, DESERTED_S)
        if gone and notices & {JOINED, SERVING}:
            self._deserted_at = min(self._deserted_at, time.monotonic())
            if time.monotonic() > max(self._deserted_at + DESERTED_S, self._saving_until):
                who = f"rank {gone[0]['rank']} on {gone[0]['host']}"
                self._end(1, 0, f"{who} finished early, while the others still need it")

    def _pass_on(self, number: int) -> None:
        if not self._started():
            self._end(128 + number, 0)
            return
        for channel in self._keepers:
            channel.send(number)
        if number == signal.SIGINT:
            self._saving_until = time.monotonic() + INTERRUPT_S
            self._end(128 + number, INTERRUPT_S)
        else:
            self._saving_until = time.monotonic() + self._grace_s

    def _end(self, status: int | None, after_s: float, verdict: str = "") -> None:
        self._end_at = min(self._end_at, time.monotonic() + after_s)
        if self._status is None:
            self._status, self._verdict = status, verdict

    def _hang_up(self, mpirun: subprocess.Popen[bytes]) -> None:
        for key in self._selector.get_map().values():
            if isinstance(key.fileobj, Channel):
                key.fileobj.connection.close()
        self._selector.close()
        # After success, mpirun may have any amount of output left to write to a slow reader.
        patient = self._finished == self._ranks and self._status is None
        while patient and not self._signals and mpirun.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                mpirun.wait(POLL_S)
        try:
            mpirun.wait(MPIRUN_EXIT_S)
        except subprocess.TimeoutExpired:
            os.killpg(mpirun.pid, signal.SIGKILL)
            mpirun.wait()
