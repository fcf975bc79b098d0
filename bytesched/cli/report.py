"""`bytesched report`: where a trace's time went, and what other clusters would give."""

import argparse
import importlib.util
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from bytesched import files
from bytesched.comm import trace as trace_module
from bytesched.comm.trace import Trace, Trial
from bytesched.errors import UsageError
from bytesched.tune import procedure, search, units
from bytesched.tune.breakdown import Breakdown, break_down, most_awaited
from bytesched.tune.profile import Profile
from bytesched.tune.simulation import Choice, calibrate

MAX_RANKS = 1024
MAX_VALUES = 12  # in --ranks, and in --rates
LISTED_RANKS = 8
PICTURES = ("png", "svg", "pdf")


def _values(text: str) -> list[str]:
    if len(values := text.split(",")) > MAX_VALUES:
        raise argparse.ArgumentTypeError(f"more than {MAX_VALUES} values")
    return [value.strip() for value in values]


def _ranks(text: str) -> list[int]:
    if not all(n.isdecimal() and len(n) < 9 and 1 <= int(n) <= MAX_RANKS for n in _values(text)):
        raise argparse.ArgumentTypeError(f"expected numbers from 1 to {MAX_RANKS}, not {text!r}")
    return [int(n) for n in _values(text)]


def _rates(text: str) -> list[float]:
    try:
        return [units.parse_rate(value) for value in _values(text)]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", help="a file from --timeline")
    add("--ranks", type=_ranks, metavar="8,64", help=f"predict for these, up to {MAX_RANKS}")
    add("--rates", type=_rates, metavar="1gbit,25gbit", help="predict for these link rates")
    add("--picture", metavar="FILE", help="PNG, SVG or PDF (default: the trace's name with .png)")
    add("--no-picture", action="store_true", help="only print")


def _table(*headers: str, words: int = 1) -> Table:
    """The first `words` columns hold text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < words else "right", overflow="fold")
    return table


def describe_job(trace: Trace, profile: Profile) -> str:
    hosts = len({rank.host for rank in trace.ranks})
    rate = units.rate(profile.cluster.costs[trace.settings["op"]].bytes_per_s)
    return (
        f"{len(trace.ranks)} ranks on {hosts} host{'s' * (hosts > 1)}, "
        f"{units.size(profile.gradient_bytes)} of gradients, "
        f"link {'measured' if trace.costs else 'estimated'} at {rate}."
    )


def trials_table(trials: Sequence[Trial]) -> Table:
    timed = [trial for trial in trials if trial.measured_s]
    table = _table("", "op", "partition", "credit", "predicted", "measured", "speed", words=2)
    for trial in timed:
        table.add_row(
            trial.label,
            trial.op,
            *map(units.size, (trial.partition, trial.credit)),
            *map(units.duration, (trial.predicted_s, trial.measured_s)),
            f"{timed[0].measured_s / trial.measured_s:.2f}x",
        )
    return table


def _print_time(console: Console, trace: Trace, ranks: list[Breakdown]) -> None:
    def mean(field: str) -> float:
        return statistics.fmean(getattr(rank, field) for rank in ranks)

    step_s = mean("step_s")
    table = _table(f"Mean of {ranks[0].steps} steps", "time", "share")
    for label, field in {
        "step": "step_s",
        "  compute": "compute_s",
        "    of it, deferred updates": "update_s",
        "    of it, with communication hidden behind": "hidden_s",
        "  exposed communication (waiting)": "exposed_s",
    }.items():
        table.add_row(label, units.duration(mean(field)), f"{mean(field) / step_s:.0%}")
    console.print(table)
    if awaited := most_awaited(ranks, 5):
        table = _table("Tensors waited for", "a step")
        for name, seconds in awaited:
            table.add_row(name, units.duration(seconds))
        console.print(table)
    by_compute = sorted(ranks, key=lambda rank: -rank.compute_s)
    table = _table("Rank", "compute", "hidden", "exposed", "sent")
    for rank in sorted(by_compute[:LISTED_RANKS]):
        times = map(units.duration, (rank.compute_s, rank.hidden_s, rank.exposed_s))
        table.add_row(str(rank.rank), *times, units.size(rank.sent_bytes))
    console.print(table)
    lead = units.duration(by_compute[0].compute_s - by_compute[-1].compute_s)
    console.print(
        f"The slowest is rank {by_compute[0].rank}: it computes {lead} a step longer than "
        f"rank {by_compute[-1].rank}."
    )
    plain, sent = (sum(getattr(r, n) for r in trace.ranks) for n in ("plain_bytes", "sent_bytes"))
    if sent < 0.995 * plain:
        console.print(
            f"Encodings saved {1 - sent / plain:.0%} of the bytes: the job sent "
            f"{units.size(sent)} in place of {units.size(plain)}."
        )
    else:
        console.print(f"Encodings saved nothing: the job sent {units.size(sent)}.")


def _print_forecast(
    console: Console, trace: Trace, profile: Profile, args: argparse.Namespace
) -> None:
    own = profile.cluster.costs["push_pull"].bytes_per_s
    faster = [rate for rate in (1.25e8, 1.25e9, 1.25e10) if rate > 1.5 * own][:2]
    rates = args.rates or [None, *faster]
    console.print("\nPredicted step times, with the same work on each rank (not measured):")
    links = (units.rate(rate) if rate else "this link" for rate in rates)
    table = _table("Ranks", "op", *links, words=2)
    for ranks in args.ranks or sorted({len(trace.ranks), 8, 64, MAX_RANKS}):
        for op in search.OPS if ranks <= MAX_RANKS else ():
            choice = Choice(**trace.settings)._replace(op=op)
            times_s = (search.forecast(profile, choice, ranks, rate) for rate in rates)
            table.add_row(str(ranks), op, *map(units.duration, times_s))
    console.print(table)


def main(args: argparse.Namespace) -> int:
    drawable = importlib.util.find_spec("matplotlib") is not None
    advice = "A picture needs matplotlib: pip install 'bytesched[plot]'"
    if args.picture and not drawable:
        raise UsageError(advice)
    if args.picture and Path(args.picture).suffix[1:].lower() not in PICTURES:
        raise UsageError(f"--picture {args.picture!r}: the name must end in .png, .svg or .pdf")
    trace = trace_module.read(args.trace)
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if (profile := calibrate(trace)) is None:
        console.print(
            "The trace has no whole step in which gradients travel. Record two ranks or more, "
            "for three steps or more."
        )
        return 0
    console.print(describe_job(trace, profile))
    _print_time(console, trace, break_down(trace))
    if trace.trials:
        console.print(trials_table(trace.trials))
    _print_forecast(console, trace, profile, args)
    if args.no_picture:
        return 0
    if not drawable:
        console.print(advice)
        return 0
    from bytesched.tune import picture

    path = args.picture or args.trace.removesuffix(".json") + ".png"
    trials = trace.trials or [procedure.trial("", *item) for item in search.sweep(profile).items()]
    files.write_whole(path, picture.draw(trace, trials, Path(path).suffix[1:].lower()), "picture")
    console.print(f"Drew {path}. For every event, open the trace at https://ui.perfetto.dev")
    return 0
