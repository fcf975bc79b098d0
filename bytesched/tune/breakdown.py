"""Where the time of a step went, on each rank."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from bytesched.comm.trace import Trace
from bytesched.tune.profile import cycles_of, length_s, spans_of, steady_steps, union


class Breakdown(NamedTuple):
    """Means over a rank's steady steps."""

    rank: int
    steps: int
    step_s: float
    exposed_s: float  # blocked, for the link or for a slower rank
    hidden_s: float  # computing, with bytes on their way
    update_s: float
    sent_bytes: float
    waits_s: dict[str, float]  # by what it waited for

    @property
    def compute_s(self) -> float:
        return self.step_s - self.exposed_s


def break_down(trace: Trace) -> list[Breakdown]:
    """One for each rank that has a whole step in the trace."""
    found = []
    for number, rank in enumerate(trace.ranks):
        if not (steps := steady_steps(cycles_of(rank.events))):
            continue
        events = [event for step in steps for cycle in step for event in cycle.events]
        waits, count = spans_of(events, "wait"), len(steps)
        waits_s: defaultdict[str, float] = defaultdict(float)
        for event in events:
            if event.kind == "wait":
                waits_s[event.name] += (event.end_s - event.start_s) / count
        found.append(
            Breakdown(
                rank=number,
                steps=count,
                step_s=(steps[-1][-1].end_s - steps[0][0].start_s) / count,
                exposed_s=length_s(waits) / count,
                hidden_s=(length_s(union(spans_of(events, "send") + waits)) - length_s(waits))
                / count,
                update_s=length_s(spans_of(events, "update")) / count,
                sent_bytes=sum(event.nbytes for event in events if event.kind == "send") / count,
                waits_s=dict(waits_s),
            )
        )
    return found


def most_awaited(ranks: list[Breakdown], count: int) -> list[tuple[str, float]]:
    """Names, with the mean wait for each in a step."""
    names = {name: None for rank in ranks for name in rank.waits_s}
    means = {name: statistics.fmean(r.waits_s.get(name, 0.0) for r in ranks) for name in names}
    return sorted(means.items(), key=lambda item: -item[1])[:count]
