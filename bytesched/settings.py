"""Every setting, declared once: a keyword, a BYTESCHED_* variable and a TOML key, in that order."""

import dataclasses
import difflib
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

from bytesched.core import default_partition_bytes
from bytesched.errors import UsageError

PREFIX = "BYTESCHED_"
CONFIG_VARIABLE = PREFIX + "CONFIG"
CONFIG_FORMAT = 1  # the optional `format` key of a config file
MAX_CONFIG_BYTES = 16 * 1024

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"k": 2**10, "m": 2**20, "g": 2**30, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def _size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", _word(value))
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size < 1:
        raise ValueError("a positive number of bytes, such as 524288 or 512KiB, or auto")
    return size


def _seconds(value: object) -> float:
    try:
        if (seconds := float(str(value))) > 0:
            return seconds
    except ValueError:
        pass
    raise ValueError("a positive number of seconds")


def _switch(value: object) -> bool:
    if _word(value) not in _SWITCH:
        raise ValueError("true or false")
    return _SWITCH[_word(value)]


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value or "\0" in str(value):
        raise ValueError("a file name")
    return os.path.expanduser(value)


def _one_of(*choices: str) -> Callable[[object], str | None]:
    def parse(value: object) -> str | None:
        if _word(value) not in choices:
            raise ValueError(" or ".join(choices))
        return None if _word(value) == "auto" else _word(value)

    return parse


def _setting(default: object, parse: Callable[[object], object], help: str) -> Any:
    """`parse` takes text or a typed value; its ValueError says what was expected."""
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checked values. None leaves the choice to bytesched."""

    partition: int | None = _setting(None, _size, "bytes in each part of a large gradient")
    credit: int | None = _setting(None, _size, "bytes that may be in flight at once")
    op: str = _setting(
        "push_pull", _one_of("push_pull", "allreduce"), "the route: push_pull or allreduce"
    )
    backend: str | None = _setting(
        None, _one_of("mpi", "nccl", "auto"), "the transport: mpi or nccl"
    )
    timeout: float = _setting(1800.0, _seconds, "seconds to wait for a peer before the job ends")
    timeline: str | None = _setting(None, _path, "file to write a Chrome-format trace to")
    shard_optimizer: bool = _setting(False, _switch, "each rank updates only the parts it owns")
    encodings: bool = _setting(True, _switch, "send fewer bytes where that loses nothing")
    order: str = _setting(
        "priority", _one_of("priority", "fifo"), "the order of sending: priority or fifo"
    )

    def partition_bytes(self, total_bytes: int, fast_link: bool = False) -> int:
        """The partition size for a job that sends `total_bytes` a step."""
        # The bits of an all-reduce follow the partition size, so there it must not follow timings.
        adapts = self.op == "push_pull"
        return self.partition or default_partition_bytes(total_bytes, fast_link and adapts)


FIELDS = {field.name: field.metadata for field in dataclasses.fields(Settings)}


def variable(name: str) -> str:
    """The environment variable of a setting."""
    return PREFIX + name.upper()


def parse(name: str, value: object, source: str) -> Any:
    """Check one value. `source` says where it came from, for the error."""
    if name not in FIELDS:
        nearest = difflib.get_close_matches(name, FIELDS, n=1, cutoff=0)[0]
        raise UsageError(f"{source}: unknown setting {reprlib.repr(name)}; did you mean {nearest}?")
    try:
        return FIELDS[name]["parse"](value)
    except ValueError as expected:
        raise UsageError(
            f"{source}: {name} must be {expected}, not {reprlib.repr(value)}"
        ) from None


def read_text(path: str, source: str, max_bytes: int) -> str:
    """Read a small file that a user wrote, or raise a one-line UsageError."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise UsageError(f"{source}: larger than the limit of {max_bytes // 1024} KiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{source}: not UTF-8 text; save it as UTF-8") from None


def from_config(path: str) -> dict[str, Any]:
    """The checked settings in a TOML file."""
    source = f"config {path!r}"
    text = read_text(path, source, MAX_CONFIG_BYTES)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source}: not valid TOML: {error}") from None
    values = {_word(key): value for key, value in table.items()}
    if len(values) < len(table):
        raise UsageError(f"{source}: a setting is given twice, in different spellings")
    if (found := values.pop("format", CONFIG_FORMAT)) != CONFIG_FORMAT:
        raise UsageError(
            f"{source}: format is {reprlib.repr(found)}, but this bytesched reads {CONFIG_FORMAT}"
        )
    return {name: parse(name, value, source) for name, value in values.items()}


def from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    """The checked settings in variables, over those in the file that BYTESCHED_CONFIG names."""
    values = from_config(environ[CONFIG_VARIABLE]) if environ.get(CONFIG_VARIABLE) else {}
    for key, text in environ.items():
        name = key.removeprefix(PREFIX).lower()
        # Scripts may keep variables of their own under the prefix: refuse only near misses.
        if key.startswith(PREFIX) and text and difflib.get_close_matches(name, FIELDS, cutoff=0.8):
            values[name] = parse(name, text, f"variable {key}")
    return values


def to_environment(values: Mapping[str, Any]) -> dict[str, str]:
    """The variables that `from_environment` reads back as these checked values."""
    return {
        variable(name): "auto" if value is None else str(value) for name, value in values.items()
    }


def resolve(base: Settings | None = None, /, **keywords: Any) -> Settings:
    """Lay keywords over `base`, or else over the variables and the config file.

    A keyword that is None counts as not given. Raises UsageError for any bad name or value.
    """
    given = {
        name: parse(name, value, "keyword")
        for name, value in keywords.items()
        if value is not None or name not in FIELDS
    }
    return dataclasses.replace(base or Settings(**from_environment(os.environ)), **given)
