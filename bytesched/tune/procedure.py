"""What `bytesched tune` does with a job: record, measure the link, simulate, and try the best."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from bytesched.comm.trace import Trace, Trial
from bytesched.errors import UsageError
from bytesched.tune import search
from bytesched.tune.profile import Profile, extract
from bytesched.tune.remote import Remote
from bytesched.tune.simulation import Choice, Prediction, calibrate, predict

WARM_UP_STEPS, RECORDED_STEPS = 2, 8  # after the first
TIMED_STEPS = 4  # in a turn, after one in which the settings take over
CANDIDATES = 3
# The defaults and the candidates have two turns each, and FIFO has one.
STEPS = 1 + WARM_UP_STEPS + RECORDED_STEPS + (2 * (1 + CANDIDATES) + 1) * (1 + TIMED_STEPS)
WORTHWHILE = 0.03  # a smaller gain than this is as likely to be noise

DEFAULTS, FIFO = Choice(), Choice(order="fifo")


class Outcome(NamedTuple):
    trace: Trace  # with every trial, simulated or timed
    profile: Profile
    defaults: Trial
    fifo: Trial
    best: Trial  # the defaults, unless others were clearly faster
    waiting_s: float  # in a step under the defaults, as simulated


def tune(remote: Remote, say: Callable[[str], None]) -> Outcome:
    """Call this after the job's first step. Leaves the job waiting for its next order."""
    say("warming up")
    remote.run(DEFAULTS._asdict(), WARM_UP_STEPS)
    say("recording")
    remote.run({}, RECORDED_STEPS, record=True)
    say("measuring the link")
    costs = remote.probe()
    trace = remote.trace()
    if (profile := extract(trace)) is None or profile.calls > 1:  # several optimizers
        say("recording")
        remote.run({}, RECORDED_STEPS * (profile.calls if profile else 4), record=True)
        trace = remote.trace()
    trace.costs = costs
    if (profile := calibrate(trace)) is None:
        raise UsageError("no gradient was sent in the steps that were recorded: nothing to tune")

    say("simulating")
    usual, grid = predict(profile, DEFAULTS), search.sweep(profile)
    labels = {DEFAULTS: "defaults", FIFO: "FIFO order"}
    for number, choice in enumerate(search.shortlist(grid, usual, CANDIDATES), 1):
        labels[choice] = f"candidate {number}"
    # There and back, so that a machine that drifts favours none.
    rivals = [choice for choice in labels if choice != FIFO]
    times_s: dict[Choice, list[float]] = {choice: [] for choice in labels}
    for choice in [*rivals, FIFO, *reversed(rivals)]:
        say(f"timing {labels[choice]}")
        times_s[choice] += take_turn(remote, choice, profile.calls)

    timed = {
        choice: trial(label, choice, predict(profile, choice), statistics.median(times_s[choice]))
        for choice, label in labels.items()
    }
    trace.trials = [*timed.values(), *(trial("", choice, p) for choice, p in grid.items())]
    best = min(rivals, key=lambda choice: timed[choice].measured_s)
    if not _clearly_less(times_s[best], times_s[DEFAULTS]):
        best = DEFAULTS
    trials = timed[DEFAULTS], timed[FIFO], timed[best]
    return Outcome(trace, profile, *trials, usual.waiting_s)


def take_turn(remote: Remote, choice: Choice, calls: int = 1, record: bool = False) -> list[float]:
    """Step times under `choice`: the mean of each two in a row, since some loops alternate."""
    each_s = remote.run(choice._asdict(), (1 + TIMED_STEPS) * calls, record)
    steps_s = [sum(each_s[at : at + calls]) for at in range(calls, len(each_s), calls)]
    return [(first + second) / 2 for first, second in pairwise(steps_s)]


def _clearly_less(ours_s: Sequence[float], theirs_s: Sequence[float]) -> bool:
    wins = statistics.mean(ours < theirs for ours in ours_s for theirs in theirs_s)
    return wins >= 0.75 and statistics.median(ours_s) < (1 - WORTHWHILE) * statistics.median(
        theirs_s
    )


def trial(label: str, choice: Choice, prediction: Prediction, measured_s: float = 0.0) -> Trial:
    sizes = prediction.partition, prediction.credit
    return Trial(label, *sizes, choice.op, choice.order, prediction.step_s, measured_s)
