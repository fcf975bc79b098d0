"""The results file: one record a cell, each with the machine and versions that gave it."""

import json
import math
import os
import platform
import re
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from benchmarks.link import ROOT

PATH = ROOT / "benchmarks" / "results.json"
FORMAT = 1
MAX_DRIFT = 1.25
_PACKAGES = {"bytesched", "torch", "transformers", "numpy", "mpi4py", "mpich", "openmpi"}


def load(path: Path) -> dict[str, Any]:
    """The records by key."""
    return json.loads(path.read_text())["cells"] if path.exists() else {}


def save(path: Path, key: str, record: dict[str, Any]) -> None:
    """Add or replace one record. An interrupted call leaves the file as it was."""
    cells = load(path) | {key: record | {"setup": _setup()}}
    # A line a cell keeps the file short and its diffs readable.
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(cells[name])}" for name in sorted(cells))
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(f'{{"format": {FORMAT}, "cells": {{\n{lines}\n}}}}\n')
    draft.replace(path)


def losses_agree(losses: list[float], reference: list[float], alone: list[float]) -> bool:
    """Whether `losses` are far nearer to `reference` than training with no averaging is.

    A fixed tolerance would not do: on random data, a few wrong steps barely move the loss.
    """
    steps = min(len(losses), len(reference), len(alone))
    error = math.dist(losses[:steps], reference[:steps])
    unaveraged = math.dist(alone[:steps], reference[:steps])
    return error <= 0.1 * unaveraged + 1e-6 * math.hypot(*reference[:steps])


def disagreements(cells: dict[str, Any]) -> list[str]:
    """The runs whose losses differed from their reference's."""
    return [
        f"{name} in {key}"
        for key, record in cells.items()
        for name, run in record.get("runs", {}).items()
        if not run.get("agrees", True)
    ]


def is_disturbed(record: dict[str, Any]) -> bool:
    """Whether the cell is a shaped one, whose load and speed-up a drift has put in doubt."""
    return bool(record.get("rate_bps")) and has_drifted(record["runs"])


def has_drifted(runs: dict[str, Any]) -> bool:
    """Whether the machine may have changed speed between these runs."""
    cpu_s = [runs[name]["cpu_s"] for name in ("alone", "ddp", "bytesched") if name in runs]
    return max(cpu_s) > MAX_DRIFT * min(cpu_s)


def _setup() -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    versions = {each.name: each.version for each in distributions() if each.name in _PACKAGES}
    return {
        "processor": processor[1] if processor else platform.machine(),
        "cores": os.cpu_count(),
        "versions": {"Python": platform.python_version()} | dict(sorted(versions.items())),
        "commit": commit.stdout.strip(),
    }
