"""A job's recorded events, and their file: Chrome's trace format, which Perfetto opens.

Each rank is a process, with a track for each kind of event. What only bytesched needs is under
`otherData.bytesched`.
"""

import dataclasses
import heapq
import json
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from bytesched import files, settings
from bytesched.errors import UsageError

FORMAT = 1
MAX_TRACE_BYTES = 128 << 20
TRACKS = {
    "forward": "compute",  # drawn from a step's end to the next backward pass, and not read back
    "backward": "compute",
    "step": "compute",
    "update": "updates",
    "wait": "waits",
    "ready": "gradients",
    "use": "gradients",
    "send": "link",
}
_LANES = 1000  # thread numbers for each track


class Event(NamedTuple):
    """One of the recorder's events, in seconds since the trace began."""

    kind: str
    name: str
    start_s: float
    end_s: float
    nbytes: int = 0  # ready, send
    priority: float = 0  # ready
    form: str = "dense"  # ready
    peer: int = -1  # send; -1 for a collective
    queued_s: float = 0.0  # send: how long it waited for credit
    names: tuple[str, ...] = ()  # update


class Rank(NamedTuple):
    events: list[Event]  # in order of their start
    host: int  # the lowest rank on its host
    plain_bytes: int  # all that it sent in the job, before encodings
    sent_bytes: int


class Trial(NamedTuple):
    """Settings that `bytesched tune` considered."""

    label: str  # empty if it was only simulated
    partition: int
    credit: int
    op: str
    order: str
    predicted_s: float
    measured_s: float  # 0 if it was only simulated


class Costs(NamedTuple):
    """What it takes one host to send, by one route."""

    bytes_per_s: float
    latency_s: float  # from a message's last byte until its sender may act on the receipt
    message_s: float  # of processor time
    byte_s: float  # of processor time


@dataclasses.dataclass
class Trace:
    ranks: list[Rank]
    settings: dict[str, Any]  # partition, credit, op and order
    round_trip_s: float
    costs: dict[str, Costs] = dataclasses.field(default_factory=dict)  # by op, if measured
    trials: list[Trial] = dataclasses.field(default_factory=list)


def from_recorder(raw: tuple[Any, ...], zero_s: float) -> Event:
    kind, name, start_s, end_s, *fields = raw
    extra: dict[str, Any] = {}
    if kind == "ready":
        extra = dict(zip(("nbytes", "priority", "form"), fields, strict=False))
    elif kind == "send":
        extra = {"peer": fields[0], "nbytes": fields[1], "queued_s": start_s - fields[2]}
    elif kind == "update":
        extra = {"names": tuple(fields[0])}
    return Event(kind, name, start_s - zero_s, end_s - zero_s, **extra)


def write(trace: Trace, path: str) -> None:
    facts = {
        "format": FORMAT,
        "ranks": [rank[1:] for rank in trace.ranks],
        "settings": {name: value or "auto" for name, value in trace.settings.items()},
        "round_trip_s": trace.round_trip_s,
        "costs": trace.costs,
        "trials": trace.trials,
    }
    entries = [entry for pid, rank in enumerate(trace.ranks) for entry in _entries(pid, rank)]
    document = {"displayTimeUnit": "ms", "otherData": {"bytesched": facts}, "traceEvents": entries}
    files.write_whole(path, json.dumps(document, separators=(",", ":")).encode(), "timeline")


def _us(seconds: float) -> int:
    return round(seconds * 1e6)


def _entries(pid: int, rank: Rank) -> Iterator[dict[str, Any]]:
    def label(tid: int, what: str, **args: object) -> dict[str, Any]:
        return {"ph": "M", "pid": pid, "tid": tid, "ts": 0, "name": what, "args": args}

    yield label(0, "process_name", name=f"rank {pid}")
    yield label(0, "process_sort_index", sort_index=pid)
    tracks = list(dict.fromkeys(TRACKS.values()))
    # Slices of one thread must not overlap, so each takes the lowest lane that is free.
    busy: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    free: defaultdict[str, list[int]] = defaultdict(list)
    for event in sorted([*rank.events, *_forwards(rank.events)], key=lambda event: event.start_s):
        track, start, end = TRACKS[event.kind], _us(event.start_s), _us(event.end_s)
        while busy[track] and busy[track][0][0] <= start:
            heapq.heappush(free[track], heapq.heappop(busy[track])[1])
        if free[track]:
            tid = heapq.heappop(free[track])
        else:
            tid = 1 + tracks.index(track) * _LANES + len(busy[track])
            yield label(tid, "thread_name", name=track)
        heapq.heappush(busy[track], (end, tid))
        shape = {"ph": "i"} if track == "gradients" else {"ph": "X", "dur": end - start}
        entry = {"pid": pid, "tid": tid, "ts": start, "cat": event.kind, "name": event.name}
        yield {**shape, **entry, "args": _arguments(event)}
    for number, (name, start_s, end_s) in enumerate(queues(rank.events)):
        entry = {"pid": pid, "tid": 0, "cat": "queue", "name": "queued", "id": f"{pid}.{number}"}
        yield {"ph": "b", **entry, "ts": _us(start_s), "args": {"tensor": name}}
        yield {"ph": "e", **entry, "ts": _us(end_s)}


def _arguments(event: Event) -> dict[str, Any]:
    if event.kind == "ready":
        return {"bytes": event.nbytes, "priority": event.priority, "form": event.form}
    if event.kind == "send":
        return {"bytes": event.nbytes, "peer": event.peer, "queued_us": _us(event.queued_s)}
    return {"tensors": event.names} if event.kind == "update" else {}


def _forwards(events: list[Event]) -> Iterator[Event]:
    since_s = None
    for event in events:
        if event.kind in ("backward", "step"):
            if event.kind == "backward" and since_s is not None and since_s < event.start_s:
                yield Event("forward", "forward", since_s, event.start_s)
            since_s = event.end_s


def queues(events: list[Event]) -> list[tuple[str, float, float]]:
    """The spans in which some partition of a tensor waited for credit."""
    spans: list[tuple[str, float, float]] = []
    waits = ((e.name, e.start_s - e.queued_s, e.start_s) for e in events if e.queued_s > 1e-4)
    for name, start_s, end_s in sorted(waits):
        if spans and spans[-1][0] == name and start_s <= spans[-1][2]:
            spans[-1] = (name, spans[-1][1], max(end_s, spans[-1][2]))
        else:
            spans.append((name, start_s, end_s))
    return sorted(spans, key=lambda span: span[1])


def read(path: str) -> Trace:
    """Raises a one-line UsageError for any file that `write` did not make."""
    source = f"trace {path!r}"
    text = settings.read_text(path, source, MAX_TRACE_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source}: not valid JSON, or cut short: {error}") from None
    try:
        facts = document["otherData"]["bytesched"]
        found = facts["format"]
    except (KeyError, TypeError):
        raise UsageError(f"{source}: not from bytesched; record one with --timeline") from None
    if found != FORMAT:
        found = reprlib.repr(found)
        raise UsageError(f"{source}: format is {found}, but this bytesched reads {FORMAT}")
    try:
        return _parse(facts, document["traceEvents"])
    except KeyError as error:
        raise UsageError(f"{source}: damaged: {reprlib.repr(error.args[0])} is missing") from None
    except (TypeError, ValueError, IndexError) as error:
        raise UsageError(f"{source}: damaged: {error}") from None


def _number(value: Any, least: float = 0, most: float = 1e18) -> Any:
    if type(value) not in (int, float) or not least <= value <= most:
        raise ValueError(f"{reprlib.repr(value)} is not a number from {least:g} to {most:g}")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{reprlib.repr(value)} is not text")
    return value if value.isprintable() else ascii(value)[1:-1]


def _parse(facts: dict[str, Any], entries: list[Any]) -> Trace:
    ranks = [Rank([], *(int(_number(value)) for value in rank)) for rank in facts["ranks"]]
    if not ranks:
        raise ValueError("it has no ranks")
    for entry in entries:
        if entry["ph"] in ("X", "i") and entry["cat"] in TRACKS and entry["cat"] != "forward":
            ranks[_number(entry["pid"], 0, len(ranks) - 1)].events.append(_event(entry))
    for rank in ranks:
        rank.events.sort(key=lambda event: event.start_s)
    names = ("partition", "credit", "op", "order")
    trace = Trace(
        ranks,
        {name: settings.parse(name, facts["settings"][name], "settings") for name in names},
        _number(facts["round_trip_s"], 0, 1e3),
    )
    for op in facts["costs"]:
        rate, *times_s = facts["costs"][op]
        trace.costs[op] = Costs(_number(rate, 1), *(_number(value, 0, 1e3) for value in times_s))
    for label, *values, predicted_s, measured_s in facts["trials"]:
        chosen = [
            settings.parse(n, value, "trials") for n, value in zip(names, values, strict=True)
        ]
        partition, credit, op, order = chosen
        times_s = [_number(predicted_s), _number(measured_s)]
        trace.trials.append(
            Trial(_text(label), _number(partition), _number(credit), op, order, *times_s)
        )
    return trace


def _event(entry: dict[str, Any]) -> Event:
    kind, start_s = entry["cat"], _number(entry["ts"]) / 1e6
    end_s = start_s + (_number(entry["dur"]) / 1e6 if entry["ph"] == "X" else 0)
    extra: dict[str, Any] = {}
    if kind in ("ready", "send"):
        extra["nbytes"] = int(_number(entry["args"]["bytes"], 0, 1 << 40))
    if kind == "ready":
        extra["priority"] = _number(entry["args"]["priority"], -1e18)
        extra["form"] = _text(entry["args"]["form"])
    elif kind == "send":
        extra["peer"] = int(_number(entry["args"]["peer"], -1))
        extra["queued_s"] = _number(entry["args"]["queued_us"]) / 1e6
    elif kind == "update":
        extra["names"] = tuple(map(_text, entry["args"]["tensors"]))
    return Event(kind, _text(entry["name"]), start_s, end_s, **extra)
