"""How good `bytesched tune` and its predictions are: `python -m benchmarks.tuning`.

For each model and link rate, one job is tuned, then timed at every point of a sweep. The sweep's
two best, the tuned settings and the defaults are timed again, in turns. Every other one of those
turns records a timeline, which gives the cost of recording. On more than two hosts there is no
sweep: only the predictions for the settings that tuning timed are checked.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from itertools import product

from benchmarks import link
from benchmarks.tuning_models import MODELS
from bytesched.cli import tune as command
from bytesched.tune import procedure, search, units
from bytesched.tune.procedure import DEFAULTS, Outcome, take_turn
from bytesched.tune.remote import Remote
from bytesched.tune.simulation import Choice, predict

KIB, MIB = 1 << 10, 1 << 20
SWEEP = [
    Choice(partition, credit, op)
    for op, partition, credit in product(
        search.OPS, (128 * KIB, 512 * KIB, 2 * MIB), (512 * KIB, 2 * MIB, 8 * MIB)
    )
    if credit >= partition
]
ROUNDS = 4


def timed_tuning(remote: Remote) -> tuple[Outcome, int, float]:
    """With the steps that it took, counting the first, and the seconds in which none ran."""
    calls, phases = remote.calls, []
    outcome = procedure.tune(remote, lambda doing: phases.append((doing, time.time())))
    began = dict(reversed(phases))
    besides_s = began["timing defaults"] - began["measuring the link"]
    return outcome, remote.calls - calls + 1, besides_s


def errors(pairs_s: list[tuple[float, float]]) -> str:
    """Of predicted and measured times."""
    each = [predicted_s / measured_s - 1 for predicted_s, measured_s in pairs_s]
    return (
        f"median {statistics.median(map(abs, each)):.1%}, worst {max(each, key=abs):+.1%}, "
        f"{sum(abs(error) <= 0.1 for error in each)} of {len(each)} within 10%"
    )


def compare_with_sweep(remote: Remote, outcome: Outcome, verbose: bool) -> float:
    """Returns the step time of the defaults."""
    swept_s = {choice: statistics.median(take_turn(remote, choice)) for choice in SWEEP}
    tuned = Choice(outcome.best.partition, outcome.best.credit, outcome.best.op)
    leaders = sorted(swept_s, key=swept_s.__getitem__)[:2]
    again_s, by_recording_s = defaultdict(list), defaultdict(list)
    for round in range(ROUNDS):
        for place, choice in enumerate(dict.fromkeys([DEFAULTS, tuned, *leaders])):
            record = (round + place) % 2 == 1
            times_s = take_turn(remote, choice, record=record)
            again_s[choice] += times_s
            by_recording_s[choice, record] += times_s
    step_s = {choice: statistics.median(times_s) for choice, times_s in again_s.items()}
    best = min(leaders, key=step_s.__getitem__)
    print(f"  sweep's best  {describe(best)}: {units.duration(step_s[best])}")
    for label, choice in (("tuned", tuned), ("defaults", DEFAULTS)):
        print(f"  {label:<14}{describe(choice)}: {step_s[choice] / step_s[best] - 1:+.1%}")
    for label, measured_s in (("timed again", step_s), ("whole sweep", swept_s)):
        pairs_s = {c: (predict(outcome.profile, c).step_s, s) for c, s in measured_s.items()}
        print(f"  prediction, {label}: {errors(list(pairs_s.values()))}")
        for choice, times_s in pairs_s.items() if verbose else ():
            print(f"    {describe(choice):<32}", *map(units.duration, times_s))
    medians_s = {key: statistics.median(times_s) for key, times_s in by_recording_s.items()}
    ratio = statistics.geometric_mean(medians_s[c, True] / medians_s[c, False] for c in step_s)
    print(f"  recording a timeline: {ratio - 1:+.1%}")
    return step_s[DEFAULTS]


def describe(choice: Choice) -> str:
    sizes = (units.size(size) if size else "auto" for size in (choice.partition, choice.credit))
    return ", ".join([choice.op, *sizes])


def examine(remote: Remote, model: str, options: argparse.Namespace) -> None:
    remote.first_step()
    earlier = None
    for rate in options.rates:
        link.set_rate(8 * rate)
        outcome, steps, besides_s = timed_tuning(remote)
        print(f"{model}, {options.hosts} hosts, {units.rate(rate)}")
        print(f"  tuning: {steps} steps and {besides_s:.1f} s")
        pairs_s = [(t.predicted_s, t.measured_s) for t in outcome.trace.trials if t.measured_s]
        print(f"  prediction, while tuning: {errors(pairs_s)}")
        if options.hosts == 2:
            usual_s = compare_with_sweep(remote, outcome, options.verbose)
            if earlier is not None:
                predicted_s = search.forecast(earlier.profile, DEFAULTS, 2, rate)
                print(f"  prediction from the last rate's trace: {predicted_s / usual_s - 1:+.1%}")
        earlier = outcome


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    add, rates = parser.add_argument, [units.parse_rate(rate) for rate in ("1200mbit", "600mbit")]
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add(
        "--rates", nargs="+", type=units.parse_rate, default=rates, help="default: 1200mbit 600mbit"
    )
    add("--hosts", type=int, default=2, help="default: 2")
    add("--verbose", action="store_true", help="list each predicted and measured time")
    add("--on-cluster", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.on_cluster:
        again = [sys.executable, "-m", "benchmarks.tuning", "--on-cluster", *sys.argv[1:]]
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        sys.exit(subprocess.call(link.on_cluster(again, options.hosts), cwd=link.ROOT, env=env))
    command.add_arguments(tune_parser := argparse.ArgumentParser())
    for model in options.models:
        script = ["python", "-m", "benchmarks.tuning_models", model]
        args = tune_parser.parse_args(["-H", link.host_list(options.hosts), *script])
        command.steer(args, lambda remote, model=model: examine(remote, model, options))


if __name__ == "__main__":
    main()
