"""What mpirun starts for each rank: it runs the user's command and answers to the supervisor.

Left to themselves, MPI launchers kill every rank as soon as one exits, and Open MPI's does so a
second after SIGTERM: neither leaves time to save. So mpirun sees only keepers, and a keeper stays
until the supervisor hangs up, which also happens if the supervisor dies.

The conversation is in lines of JSON. The keeper sends a greeting, then its rank's notices and exit
status; the supervisor sends what is needed to start, then signal numbers.

This file is run as a script with `python -I -S`, to start quickly: it imports only the standard
library.
"""

import contextlib
import json
import os
import re
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

CONTACT_VARIABLE = "_BYTESCHED_SUPERVISOR"  # "ADDRESS PORT TOKEN"
CONNECT_TIMEOUT_S = 20
CUT_OFF_MS = 3000
PARTIAL_LINE_S = 0.05
MAX_LINE_BYTES = 65536


class Channel:
    """One end of the conversation."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._pending = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the next `receive` reports it
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any] | None:
        """Read once. Returns the messages that are complete, or None at the end."""
        try:
            data = self.connection.recv(MAX_LINE_BYTES)
            *lines, self._pending = (self._pending + data).split(b"\n")
            if data and len(self._pending) < MAX_LINE_BYTES:
                return [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            pass
        return None


class Relay:
    """Copies one of the rank's streams in whole lines, so that ranks do not cut into each other."""

    def __init__(self, source: IO[bytes] | None, target: IO[bytes], tag: bytes) -> None:
        assert source is not None
        self._source, self._target, self._tag = source, target, tag
        self._line_open = False
        self.partial = b""

    def fileno(self) -> int:
        return self._source.fileno()

    def copy(self) -> bool:
        """Read once. Returns False at the end of the stream."""
        data = os.read(self.fileno(), MAX_LINE_BYTES)
        self.partial += data
        whole = max(self.partial.rfind(b"\n"), self.partial.rfind(b"\r")) + 1
        self.flush(whole if data and len(self.partial) < MAX_LINE_BYTES else None)
        return bool(data)

    def flush(self, length: int | None = None) -> None:
        text = self.partial[:length]
        self.partial = self.partial[len(text) :]
        if text and self._tag:
            tagged = re.sub(rb"(\n|\r(?!\n))(?=.)", rb"\1" + self._tag, text, flags=re.DOTALL)
            text = tagged if self._line_open else self._tag + tagged
            self._line_open = not text.endswith((b"\n", b"\r"))
        with contextlib.suppress(OSError):  # mpirun has gone; the rank must still be seen out
            self._target.write(text)
            self._target.flush()


def cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    count = len(cpus)
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    with contextlib.suppress(OSError, ValueError):  # the quota may be "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, int(quota) // int(period))
    return count


def _set_rank_variables() -> None:
    """Restate mpirun's variables in torchrun's words."""
    for name, open_mpi, hydra in (
        ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
        ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
        ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
        ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
    ):
        os.environ[name] = os.environ.get(open_mpi) or os.environ[hydra]
    threads = max(cores() // int(os.environ["LOCAL_WORLD_SIZE"]), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _greet(contact: str) -> Channel:
    address, port, token = contact.split()
    try:
        connection = socket.create_connection((address, int(port)), CONNECT_TIMEOUT_S)
    except OSError as error:
        raise OSError(f"no way to the launcher at {address} ({error}); try --interface") from None
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    channel = Channel(connection)
    with socket.create_server(("", 0)) as probe:
        free_port = probe.getsockname()[1]
    rank = int(os.environ["RANK"])
    channel.send({"token": token, "rank": rank, "host": socket.gethostname(), "port": free_port})
    return channel


def _watch(child: subprocess.Popen[bytes], channel: Channel, tag: bytes, signals: int) -> None:
    """Pass output, signals and the exit status on, until the supervisor hangs up."""
    relays = [
        Relay(child.stdout, sys.stdout.buffer, tag),
        Relay(child.stderr, sys.stderr.buffer, tag),
    ]
    connected, reported, ended_by_mpirun = True, False, False
    while True:
        ended = child.poll() is not None
        owed = ended and not (reported and connected)
        wait_s = 0 if owed else PARTIAL_LINE_S if any(r.partial for r in relays) else None
        sources: list[Any] = [signals, *relays, *([channel] if connected else [])]
        ready = select.select(sources, [], [], wait_s)[0]
        for relay in relays[:]:
            if not ready:
                relay.flush()
            elif relay in ready and not relay.copy():
                relays.remove(relay)
        if signals in ready:
            events = os.read(signals, 256)  # signal numbers, and letters from the rank
            ended_by_mpirun |= signal.SIGTERM in events
            for notice in re.findall(rb"[A-Z]", events):
                channel.send({"notice": notice.decode()})
        if channel in ready:
            messages = channel.receive()
            connected = messages is not None
            for number in [signal.SIGKILL] if messages is None else messages:
                # To the rank alone: its DataLoader workers would die of it while it saves.
                child.send_signal(number)
        if ended and not reported:
            if child.returncode and sys.platform == "linux":  # it may be for a link that is cut
                channel.connection.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, CUT_OFF_MS)
            # After MPI_Abort, the status to pass on is the one that mpirun has.
            channel.send({"status": child.returncode, "by_mpirun": ended_by_mpirun})
            reported = True
        if ended and not connected:
            for relay in relays:
                relay.flush()
            return


def _start_sweeper() -> int:
    """Fork a process that kills this group once the keeper has gone, however it went."""
    gone, held = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(held)
        os.read(gone, 1)
        os.killpg(0, signal.SIGKILL)
    return pid


def _sign_off_from_hydra() -> None:
    """Finalize for a rank that did not, or Hydra kills the other keepers and blames signal 9."""
    with contextlib.suppress(KeyError, OSError):
        hydra = int(os.environ["PMI_FD"])
        os.write(hydra, b"cmd=finalize\n")
        select.select([hydra], [], [], 0.2)  # for its reply


def _keep(command: list[str], channel: Channel) -> int:
    messages: list[Any] | None = []
    while messages == []:
        messages = channel.receive()
    if messages is None:
        return 1
    start, *early_signals = messages
    os.chdir(start["folder"])
    for name, value in start["variables"].items():
        os.environ.setdefault(name, value)
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    os.set_inheritable(wakeup, True)
    os.environ[start["pipe_variable"]] = f"{wakeup} {os.fstat(wakeup).st_ino}"
    # Signals from mpirun go to the whole group, so the rank has them already.
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    sweeper = _start_sweeper()
    # close_fds would cut the rank off from Hydra, which it reaches by an inherited socket.
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, stdout=pipe, stderr=pipe, close_fds=False)
    for number in early_signals:
        child.send_signal(number)
    _watch(child, channel, f"[{os.environ['RANK']}] ".encode() if start["tag"] else b"", signals)
    if child.returncode == 0:  # what it left running may be finishing an upload
        os.kill(sweeper, signal.SIGKILL)
    _sign_off_from_hydra()
    return shell_status(child.returncode)


def shell_status(returncode: int) -> int:
    """A process's status as a shell gives it: 128 + N after signal N."""
    return 128 - returncode if returncode < 0 else returncode


def main() -> int:
    command = shlex.split(sys.argv[1])
    _set_rank_variables()
    runpy.run_path(str(Path(__file__).parents[1] / "comm" / "defaults.py"))["apply"]()
    try:
        if CONTACT_VARIABLE not in os.environ:  # the line from --dry-run, run by hand
            os.execvp(command[0], command)
        return _keep(command, _greet(os.environ.pop(CONTACT_VARIABLE)))
    except OSError as error:
        where = f"rank {os.environ['RANK']} on {socket.gethostname()}"
        sys.stderr.write(f"bytesched: {where} cannot start: {error}\n")
        return 127


if __name__ == "__main__":
    sys.exit(main())
