"""Measure bytesched beside PyTorch's own data parallelism, on emulated links."""

import argparse
import dataclasses
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import link, results
from benchmarks.plan import CONTENDERS, LOOPS, MODELS, SECTIONS, SUITE, Cell

_EFFORT = {
    "warmup": "steps before the timed ones",
    "steps": "timed steps",
    "turns": "how often each contender starts anew and takes those steps",
    "secondary_steps": "timed steps of a section's secondary contenders",
    "trial_steps": "timed steps in the trial of each of DDP's bucket sizes",
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _positive(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def _rate(text: str) -> float:
    if not (match := re.fullmatch(r"(.+)([mg])bit", text.lower())):
        raise argparse.ArgumentTypeError(f"expected a rate like 350mbit or 1gbit, got {text!r}")
    return _positive(match[1]) * {"m": 1e6, "g": 1e9}[match[2]]


def _names(
    command: argparse.ArgumentParser, name: str, known: dict, default: tuple[str, ...]
) -> None:
    def parse(text: str) -> tuple[str, ...]:
        names = tuple(text.split(","))
        if unknown := [each for each in names if each not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(known)}")
        return names

    text = f"some of {','.join(known)}"
    command.add_argument(name, type=parse, default=default, metavar="A,B", help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser("run", help="measure the published cells and keep the results")
    _names(run, "--sections", SECTIONS, tuple(SECTIONS))
    _names(run, "--models", MODELS, tuple(MODELS))
    run.add_argument("--resume", action="store_true", help="skip cells with an undisturbed result")
    run.set_defaults(act=_run_sections)

    cell = commands.add_parser("cell", help="measure one cell of your choice")
    cell.add_argument("model", choices=MODELS)
    _names(cell, "--contenders", CONTENDERS, Cell.contenders)
    cell.add_argument("--loop", choices=LOOPS, default=Cell.loop)
    cell.add_argument("--hosts", type=_count, default=Cell.ranks, help="one rank on each")
    cell.add_argument("--bucket", type=_positive, help="tuned DDP's bucket in MB, with no trial")
    cell.add_argument("--memory", action="store_true", help="measure peak memory, not time")
    cell.add_argument("--results", type=Path, help="keep the result in this file")
    speed = cell.add_mutually_exclusive_group()
    speed.add_argument("--load", type=_positive, help="plain gradients' link time over a step's")
    speed.add_argument("--rate", type=_rate, help="such as 350mbit (default: unshaped)")
    speed.add_argument("--one-machine", action="store_true", help="no emulated hosts")
    cell.set_defaults(act=_run_cell)

    publish = commands.add_parser("publish", help="put the results into the docs")
    publish.add_argument("--docs", type=Path, default=link.ROOT / "docs")
    publish.set_defaults(act=_publish)

    for command in (run, publish):
        command.add_argument("--results", type=Path, default=results.PATH)
    for command in (run, cell):
        command.add_argument("--stats", action="store_true", help="print optimizer.stats()")
        for name, text in _EFFORT.items():
            command.add_argument(f"--{name.replace('_', '-')}", type=_count, help=text)
    return parser


def _run_sections(options: argparse.Namespace) -> None:
    records = results.load(options.results) if options.resume else {}
    done = {key for key, record in records.items() if not results.is_disturbed(record)}
    cells = [cell for section in options.sections for cell in SECTIONS[section]]
    cells = [cell for cell in cells if cell.model in options.models and cell.key not in done]
    _measure(cells, options.results, options)


def _run_cell(options: argparse.Namespace) -> None:
    if options.hosts == 1 and (options.load or options.rate):
        sys.exit("One host has no link: leave out --load and --rate.")
    if options.memory and options.load:
        sys.exit("--memory runs no step without a network to set a load by: give a --rate.")
    groups = [(name,) for name in options.contenders] if options.memory else [options.contenders]
    cells = [
        Cell(
            options.model,
            options.load,
            options.rate,
            loop=options.loop,
            ranks=options.hosts,
            netlab=options.hosts > 1 and not options.one_machine,
            memory=options.memory,
            contenders=contenders,
            bucket_mb=options.bucket,
        )
        for contenders in groups
    ]
    with tempfile.TemporaryDirectory() as scratch:
        _measure(cells, options.results or Path(scratch, "results.json"), options)


def _measure(cells: list[Cell], output: Path, options: argparse.Namespace) -> None:
    effort = {name: value for name in _EFFORT if (value := getattr(options, name))}
    jobs = defaultdict(list)
    for cell in cells:
        job = (cell.ranks, cell.netlab, cell.model, cell.memory and cell.key)
        jobs[job].append(dataclasses.replace(cell, **effort))

    for (ranks, netlab, *_), members in jobs.items():
        start = time.monotonic()
        if options.command == "run":
            members = [_with_known_bucket(cell, output) for cell in members]
        request = {
            "cells": [dataclasses.asdict(cell) for cell in members],
            "output": str(output.resolve()),
            "show_stats": options.stats,
        }
        if status := link.launch("benchmarks.job", json.dumps(request), ranks=ranks, netlab=netlab):
            sys.exit(status)
        print(f"({time.monotonic() - start:.0f} s)", flush=True)

    records = results.load(output)
    _require_agreement({cell.key: records[cell.key] for cell in cells})


def _with_known_bucket(cell: Cell, output: Path) -> Cell:
    """Spare the trial for loops that the suite has tried plain, and where hosts share cores."""
    [tried] = [each for each in SUITE if each.model == cell.model] or [cell]
    if cell.ranks > 2:
        tried = dataclasses.replace(cell, ranks=2)
    elif not cell.load or LOOPS[cell.loop].compile or cell.loop == "plain":
        return cell
    record = results.load(output).get(tried.key, {})
    return dataclasses.replace(cell, bucket_mb=record.get("bucket_mb"))


def _publish(options: argparse.Namespace) -> None:
    from benchmarks.publish import publish  # Measuring needs no matplotlib.

    if not (records := results.load(options.results)):
        sys.exit(f"{options.results} has no results. Get some with: python -m benchmarks run")
    _require_agreement(records)
    publish(records, options.docs)


def _require_agreement(records: dict) -> None:
    if wrong := results.disagreements(records):
        sys.exit(f"The losses differ from the reference's: {'; '.join(wrong)}")


if __name__ == "__main__":
    arguments = _parser().parse_args()
    arguments.act(arguments)
