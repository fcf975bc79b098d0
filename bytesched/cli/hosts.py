"""Which hosts a job uses, how many ranks each gets, and where they can reach the launcher."""

import contextlib
import fcntl
import re
import reprlib
import socket
import struct
import subprocess
from collections.abc import Iterable

from bytesched.errors import UsageError
from bytesched.settings import read_text

MAX_RANKS = 16384
MAX_HOSTFILE_BYTES = 1024 * 1024

# A name cannot start with "-", or ssh would take it for an option.
_ENTRY = re.compile(
    r"(?P<name>\w[\w.-]{0,252})(?:(?:\s*:|\s+slots\s*=)\s*(?P<slots>\d{1,9}))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII,
)
_SIOCGIFADDR = 0x8915

Slots = dict[str, int | None]  # by host, in order; None where the user gave no number


def _parse(entries: Iterable[tuple[str, str]], source: str) -> Slots:
    """Read (where, text) entries. A host that is named again gets the sum of its slots."""
    hosts: Slots = {}
    for where, text in entries:
        if not (text := text.strip()):
            continue
        match = _ENTRY.fullmatch(text.lower())
        if match is None or int(match["slots"] or 1) == 0:
            raise UsageError(
                f"{where}: expected HOST, HOST:N or 'HOST slots=N' with N above 0, "
                f"not {reprlib.repr(text)}"
            )
        name, slots = match["name"], int(match["slots"]) if match["slots"] else None
        hosts[name] = (hosts[name] or 1) + (slots or 1) if name in hosts else slots
    if not hosts:
        raise UsageError(f"{source}: names no host")
    return hosts


def parse_list(text: str) -> Slots:
    """The hosts in `-H a,b:2`."""
    return _parse((("-H", entry) for entry in text.split(",")), "-H")


def read_hostfile(path: str) -> Slots:
    """The hosts in a hostfile of MPICH's or Open MPI's kind."""
    source = f"hostfile {path!r}"
    lines = enumerate(read_text(path, source, MAX_HOSTFILE_BYTES).splitlines(), 1)
    return _parse(((f"{source}, line {n}", line.partition("#")[0]) for n, line in lines), source)


def place(hosts: Slots, ranks: int | None) -> dict[str, int]:
    """Ranks by host. Slots fill in order; hosts without slots share the rest evenly."""
    fixed = sum(slots or 0 for slots in hosts.values())
    open_hosts = sum(slots is None for slots in hosts.values())
    left = fixed + open_hosts if ranks is None else ranks
    if left > MAX_RANKS:
        raise UsageError(f"{left} ranks (from -np or slots) are more than the limit of {MAX_RANKS}")
    if left > fixed and not open_hosts:
        raise UsageError(f"-np {left} is more than the {fixed} slots of the hosts")
    shared = max(left - fixed, 0)
    placed = {}
    for name, slots in hosts.items():
        if slots is None:
            slots = -(-shared // open_hosts)
            shared, open_hosts = shared - slots, open_hosts - 1
        if count := min(slots, left):
            placed[name] = count
            left -= count
    return placed


def remote(hosts: Iterable[str]) -> list[str]:
    """Those that are not a plain name for this host."""
    here = {"localhost", "127.0.0.1", socket.gethostname().lower()}
    return [host for host in hosts if host not in here]


def _resolve(host: str) -> str:
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyname(host)
    with contextlib.suppress(OSError, UnicodeError):  # it may be an alias in ~/.ssh/config
        config = subprocess.run(["ssh", "-G", host], capture_output=True, text=True).stdout
        if match := re.search(r"^hostname (.+)$", config, re.MULTILINE):
            return socket.gethostbyname(match[1])
    raise UsageError(f"host {host!r} is not known here: check its spelling, or give its address")


def address_towards(hosts: Iterable[str]) -> str:
    """This host's address on its route to the others. Checks that every name resolves."""
    for host, address in [(host, _resolve(host)) for host in hosts]:
        if address.startswith("127."):
            continue
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((address, 9))  # sends nothing: only looks up the route
            except OSError as error:
                raise UsageError(f"host {host!r}: {error.strerror}") from None
            return str(probe.getsockname()[0])
    return "127.0.0.1"


def interfaces() -> dict[str, str]:
    """This host's network interfaces that have an IPv4 address, with that address."""
    found = {}
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found
