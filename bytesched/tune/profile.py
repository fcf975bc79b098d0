"""What a job does in a step, apart from how long the network made it wait.

A cycle runs from the start of one synchronised backward pass to the start of the next, when no
gradient is on its way. Its marks are placed in the training thread's own time: the clock with
waits and updates taken out, because the simulation decides anew when those happen.
"""

import bisect
import dataclasses
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bytesched.comm.trace import Costs, Event, Trace

NORM = "the gradient norm"
WARM_UP_STEPS = 3  # left out, if the trace has enough others
REPLAYED_STEPS = 6
# For a trace without measured costs: about what one core spends on MPI over TCP.
MESSAGE_S, BYTE_S, LATENCY_S = 100e-6, 0.6e-9, 1e-3

Span = tuple[float, float]


class Flow(NamedTuple):
    """One bucket, or some other transfer, in one cycle."""

    name: str
    nbytes: int
    priority: float
    ready_s: float
    needed_s: float
    update_s: float = 0.0
    kept: float = 1.0  # the part of a push that is left after encoding
    gathered: int = 0  # if not 0, every rank sends these bytes to every other instead


class Cycle(NamedTuple):
    flows: list[Flow]
    work_s: float
    norm_s: float | None = None  # where it waits for the norm of all gradients


@dataclasses.dataclass(frozen=True)
class Cluster:
    """`hosts` is the number of ranks where they all share one host."""

    hosts: int
    ranks_per_host: float
    costs: dict[str, Costs]  # by op
    round_trip_s: float = 0.0


class Profile(NamedTuple):
    steps: list[list[Cycle]]
    cluster: Cluster  # that it was recorded on
    measured_s: float
    calls: int = 1  # of step(), in each step
    unexplained_s: float = 0.0  # of `measured_s`, by the simulation: ranks out of step, say

    @property
    def gradient_bytes(self) -> int:
        flows = (flow for step in self.steps for cycle in step for flow in cycle.flows)
        return sum({flow.name: flow.nbytes for flow in flows}.values())


def typical_s(times_s: Sequence[float]) -> float:
    """The median over pairs of steps, since some loops alternate between two kinds."""
    pairs = [(first + second) / 2 for first, second in pairwise(times_s)]
    return statistics.median(pairs or times_s)


def ring_share(hosts: int) -> float:
    """How many times each host sends the gradient's bytes."""
    return 2 * (hosts - 1) / hosts


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start_s, end_s in sorted(spans):
        if merged and start_s <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end_s, merged[-1][1]))
        else:
            merged.append((start_s, end_s))
    return merged


def spans_of(events: Iterable[Event], *kinds: str) -> list[Span]:
    return union((event.start_s, event.end_s) for event in events if event.kind in kinds)


def length_s(spans: Iterable[Span]) -> float:
    return sum(end_s - start_s for start_s, end_s in spans)


class Stretch(NamedTuple):
    """One rank's events in some time. A send counts where it was queued."""

    start_s: float
    end_s: float
    events: list[Event]

    @property
    def work_s(self) -> float:
        return self.end_s - self.start_s - length_s(spans_of(self.events, "wait"))

    @property
    def calls(self) -> int:
        return sum(event.kind == "step" for event in self.events)


def cycles_of(events: Sequence[Event]) -> list[Stretch]:
    starts_s = sorted({event.start_s for event in events if event.kind == "backward"})
    cycles = [Stretch(start_s, end_s, []) for start_s, end_s in pairwise(starts_s)]
    for event in events:
        index = bisect.bisect_right(starts_s, event.start_s - event.queued_s) - 1
        if 0 <= index < len(cycles):
            cycles[index].events.append(event)
    return cycles


def steady_steps(cycles: Sequence[Stretch]) -> list[list[Stretch]]:
    """Whole steps, after those that warm up. A step may take several backward passes."""
    ends = [index + 1 for index, cycle in enumerate(cycles) if cycle.calls]
    steps = [list(cycles[start:stop]) for start, stop in pairwise([0, *ends])]
    return steps[WARM_UP_STEPS if len(steps) > 8 else len(steps) > 1 :]


def nearest(cycles: Sequence[Stretch], other: Stretch) -> Stretch | None:
    """The one of a rank's cycles that is the same as another rank's."""
    middle_s = (other.start_s + other.end_s) / 2
    index = bisect.bisect_right(cycles, middle_s, key=lambda cycle: cycle.start_s) - 1
    return cycles[index] if index >= 0 and middle_s < cycles[index].end_s else None


def extract(trace: Trace) -> Profile | None:
    """None if the trace holds no whole step in which gradients travel."""
    by_rank = [cycles_of(rank.events) for rank in trace.ranks]
    steps = steady_steps(by_rank[0])[-REPLAYED_STEPS:]
    if not steps or len(trace.ranks) == 1:
        return None
    reader = _Reader(trace)
    matched = [
        [{r: c for r, cs in enumerate(by_rank) if (c := nearest(cs, cycle))} for cycle in step]
        for step in steps
    ]
    rates = [rate for step in matched for ranks in step if (rate := reader.rate(ranks))]
    seen = Costs(statistics.median(rates or [1e9]), LATENCY_S, MESSAGE_S, BYTE_S)
    costs = {"push_pull": seen, "allreduce": seen} | trace.costs
    cycles = [[reader.cycle(ranks, costs[reader.op]) for ranks in step] for step in matched]
    if not any(flow.nbytes for step in cycles for cycle in step for flow in cycle.flows):
        return None
    return Profile(
        cycles,
        Cluster(reader.hosts, len(trace.ranks) / reader.hosts, costs, trace.round_trip_s),
        typical_s([step[-1].end_s - step[0].start_s for step in steps]),
        statistics.mode(step[-1].calls for step in steps),
    )


class _Reader:
    """Makes one cycle out of what each rank recorded of it."""

    def __init__(self, trace: Trace) -> None:
        self.op: str = trace.settings["op"]
        self._host = dict(enumerate(rank.host for rank in trace.ranks))
        if len(set(self._host.values())) == 1:
            self._host = {rank: rank for rank in self._host}
        self.hosts = len(set(self._host.values()))

    def rate(self, ranks: dict[int, Stretch]) -> float:
        """Bytes a second out of one host, while it had any on their way."""
        busy_s = min(length_s(spans_of(stretch.events, "send")) for stretch in ranks.values())
        return sum(self._sent(ranks).values()) / busy_s if busy_s else 0.0

    def _sent(self, ranks: dict[int, Stretch]) -> dict[str, float]:
        """The bytes that left the average host, by name."""
        sent: defaultdict[str, float] = defaultdict(float)
        for rank, stretch in ranks.items():
            for event in stretch.events:
                if event.kind == "send" and self._host.get(event.peer) != self._host[rank]:
                    sharing = 1 if event.peer < 0 else len(self._host) / self.hosts
                    sent[event.name] += event.nbytes * sharing / len(ranks)
        return sent

    def cycle(self, ranks: dict[int, Stretch], costs: Costs) -> Cycle:
        slowest = max(ranks.values(), key=lambda stretch: stretch.work_s)  # all wait for it
        clock, sent = _OwnClock(slowest, costs), self._sent(ranks)
        first: dict[tuple[str, str], float] = {}
        ready: dict[str, Event] = {}
        for event in slowest.events:
            key, at_s = (event.kind, event.name), event.start_s - event.queued_s
            first[key] = min(at_s, first.get(key, at_s))
            if event.kind == "ready":
                ready[event.name] = event
        # A tied embedding starts to travel before it is ready.
        ready_s = {
            name: clock.at(min(first.get(("send", name), np.inf), event.start_s))
            for name, event in ready.items()
        }
        order = sorted(ready, key=lambda name: ready[name].priority)
        needed_s = _needs(order, ready_s, first, clock)
        update_s: Counter[str] = Counter()
        for event in slowest.events:
            sizes = {name: ready[name].nbytes + 1 for name in event.names if name in ready}
            each_s = (event.end_s - event.start_s) * clock.pace / (sum(sizes.values()) or 1)
            update_s.update({name: size * each_s for name, size in sizes.items()})  # type: ignore[arg-type]
        norms_s = [first[kind, NORM] for kind in ("use", "wait") if (kind, NORM) in first]
        flows = []
        for name in order:
            event = ready[name]
            marks = ready_s[name], max(ready_s[name], needed_s[name]), update_s[name]
            flow = Flow(name, event.nbytes, event.priority, *marks)
            flows.append(self._encoded(flow, event.form, sent.pop(name, 0), bool(norms_s)))
        for name, nbytes in sent.items():
            if ("send", name) in first:
                plain = round(nbytes / ring_share(self.hosts))
                flows.append(Flow(name, plain, 0, clock.at(first["send", name]), clock.end_s))
        return Cycle(flows, clock.end_s, clock.at(min(norms_s)) if norms_s else None)

    def _encoded(self, flow: Flow, form: str, sent_bytes: float, clips: bool) -> Flow:
        if form == "factors":
            pairs = (len(self._host) / self.hosts) ** 2 * (self.hosts - 1)
            return flow._replace(gathered=max(1, round(sent_bytes / pairs)))
        if self.op == "allreduce" or not flow.nbytes:
            return flow
        kept = min(1.0, sent_bytes / (flow.nbytes * ring_share(self.hosts)))
        if self.hosts > 2 or clips:  # the mean of a push and of a pull, which keeps `hosts` x more
            kept = max(2 * kept - 1, 2 * kept / (1 + self.hosts))
        return flow._replace(kept=kept)


class _OwnClock:
    def __init__(self, stretch: Stretch, costs: Costs) -> None:
        events, self._start_s = stretch.events, stretch.start_s
        self._edges_s, self._stopped_s = [stretch.start_s], [0.0]
        for start_s, end_s in spans_of(events, "wait", "update"):
            self._edges_s += [start_s, end_s]
            self._stopped_s += [self._stopped_s[-1], self._stopped_s[-1] + end_s - start_s]
        # The progress thread took some of the working time, and the simulation adds its own.
        sends = [event for event in events if event.kind == "send"]
        cost_s = sum(costs.message_s + costs.byte_s * event.nbytes for event in sends)
        busy, waits = spans_of(sends, "send"), spans_of(events, "wait")
        hidden = (length_s(union(busy + waits)) - length_s(waits)) / (length_s(busy) or 1)
        self.pace = max(0.5, 1 - cost_s * hidden / max(stretch.work_s, 1e-9))
        self.end_s = self.at(stretch.end_s)
        steps_s = [event.start_s for event in events if event.kind == "step"]
        self.step_s = self.at(min(steps_s, default=stretch.end_s))

    def at(self, time_s: float) -> float:
        index = bisect.bisect_right(self._edges_s, time_s) - 1
        stopped_s = self._stopped_s[index] + (time_s - self._edges_s[index] if index % 2 else 0)
        return max(0.0, time_s - self._start_s - stopped_s) * self.pace


def _needs(
    order: list[str],
    ready_s: dict[str, float],
    first: dict[tuple[str, str], float],
    clock: _OwnClock,
) -> dict[str, float]:
    """When each bucket is first needed.

    The first use of one that had been updated by then leaves no event. It lies between those of
    its neighbours, in the proportions that the backward pass shows in reverse.
    """
    seen = {
        name: clock.at(first.get(("use", name), first.get(("wait", name), 0.0)))
        for name in order
        if ("use", name) in first or ("wait", name) in first
    }
    if not seen:
        return dict.fromkeys(order, clock.end_s)
    if (earliest_s := min(seen.values())) < clock.step_s:  # the script reads the gradients
        return dict.fromkeys(order, earliest_s) | seen
    latest_s = max(ready_s.values())
    depths = np.maximum.accumulate([latest_s - ready_s[name] for name in order])
    known = [(depth, seen[name]) for depth, name in zip(depths, order, strict=True) if name in seen]
    places, times_s = zip(*known, (max(latest_s, depths[-1]) + 1e-9, clock.end_s), strict=True)
    return dict(zip(order, np.interp(depths, places, times_s).tolist(), strict=True)) | seen
