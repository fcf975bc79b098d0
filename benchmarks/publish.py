"""Turn results into the tables of docs/benchmarks.md and the README's plot.

A table named NAME goes between the lines `<!-- results: NAME -->` and `<!-- end of results -->`.
One that has no such place yet is added at the end of the page.
"""

import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.plan import CONTENDERS, GRID, MODELS, SECTIONS, SUITE, Cell
from benchmarks.results import is_disturbed

Records = dict[str, Any]
Row = dict[str, str]
_END = "<!-- end of results -->"


def publish(records: Records, docs: Path) -> None:
    (docs / "img").mkdir(parents=True, exist_ok=True)
    page = docs / "benchmarks.md"
    text = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    for name, table in _tables(records).items():
        start = f"<!-- results: {name} -->"
        place = re.search(f"{start}.*?{_END}", text, re.DOTALL)
        if place:
            text = f"{text[: place.start()]}{start}\n{table}\n{_END}{text[place.end() :]}"
        elif table:
            text += f"\n{start}\n{table}\n{_END}\n"
    page.write_text(text, encoding="utf-8")
    if suite := list(_measured(records, SUITE)):
        _plot(suite).savefig(docs / "img" / "benchmark.png", dpi=150)


def _tables(records: Records) -> dict[str, str]:
    suite = list(_measured(records, SUITE))
    timed = {"grid": GRID} | {
        name: SECTIONS[name] for name in ("four-hosts", "loops", "compiled", "overhead")
    }
    return {
        "headline": _headline(suite),
        "suite": _comparison(suite),
        "contenders": _markdown(row for cell, record in suite for row in _others(cell, record)),
        **{name: _comparison(list(_measured(records, cells))) for name, cells in timed.items()},
        "one-rank": _markdown(_one_rank(records)),
        "memory": _markdown(_memory(records)),
        "setup": _setup(records),
    }


def _measured(records: Records, cells: list[Cell]) -> Iterator[tuple[Cell, Any]]:
    return ((cell, records[cell.key]) for cell in cells if cell.key in records)


def _speedup(record: Any, name: str = "bytesched") -> float:
    return record["runs"]["ddp"]["step_s"] / record["runs"][name]["step_s"]


def _headline(suite: list[tuple[Cell, Any]]) -> str:
    if len(suite) < len(SUITE):
        return ""
    mean = statistics.geometric_mean(_speedup(record) for _, record in suite)
    return (
        f"Over the suite's {len(suite)} network-bound cells, bytesched trains **{mean:.2f}x** as "
        "fast as tuned DDP (geometric mean; CPU ranks on emulated links)."
    )


def _comparison(measured: list[tuple[Cell, Any]]) -> str:
    rows = []
    for cell, record in measured:
        alone, ddp, ours = (record["runs"][name] for name in ("alone", "ddp", "bytesched"))
        rate = f", {record['rate_bps'] / 1e6:,.0f} Mb/s" if cell.load else ""
        sent = f"{ddp['step_bytes'] / 1e6:.1f} / {ours['step_bytes'] / 1e6:.1f}"
        rows.append(
            {
                "Model": MODELS[cell.model],
                **({"Loop": cell.loop} if any(c.loop != "plain" for c, _ in measured) else {}),
                "Link": cell.link + rate,
                "No network, s": f"{alone['step_s']:.3f}",
                "Tuned DDP, s (bucket)": f"{ddp['step_s']:.3f} ({record['bucket_mb']:g} MB)",
                "bytesched, s": f"{ours['step_s']:.3f}",
                "Speed-up": f"**{_speedup(record):.2f}x**" + " †" * is_disturbed(record),
                "Limit, s": f"{ours['limit_s']:.3f}",
                "MB sent, DDP / bytesched": sent if cell.netlab else "",
                "Steps": _steps(ours),
            }
        )
    return _markdown(rows)


def _others(cell: Cell, record: Any) -> Iterator[Row]:
    for name, run in record["runs"].items():
        if name != "alone":
            yield {
                "Model": f"{MODELS[cell.model]}, {cell.link}" if name == "ddp" else "",
                "Contender": CONTENDERS[name],
                "Step, s": f"{run['step_s']:.3f}",
                "Speed over tuned DDP's": f"{_speedup(record, name):.2f}x",
                "MB sent": f"{run['step_bytes'] / 1e6:.1f}",
                "Steps": _steps(run),
            }


def _one_rank(records: Records) -> Iterator[Row]:
    for cell, record in _measured(records, SECTIONS["one-rank"]):
        yield {
            "Model": MODELS[cell.model],
            "Bare optimizer, s": f"{record['runs']['alone']['step_s']:.3f}",
            "bytesched, s": f"{record['runs']['bytesched']['step_s']:.3f}",
            "Overhead, median of pairs": f"{record['overhead']:+.1%}",
            "Steps": _steps(record["runs"]["bytesched"]),
        }


def _memory(records: Records) -> Iterable[Row]:
    rows: dict[str, Row] = {}
    for cell, record in _measured(records, SECTIONS["memory"]):
        row = rows.setdefault(cell.model, {"Model": MODELS[cell.model]})
        row[f"{CONTENDERS[cell.contenders[0]]}, peak MB"] = f"{record['peak_bytes'] / 1e6:,.0f}"
    return rows.values()


def _setup(records: Records) -> str:
    lines = set()
    for setup in (record["setup"] for record in records.values()):
        versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
        lines.add(f"- {setup['processor']}, {setup['cores']} cores; {versions}.")
    return "\n".join(sorted(lines))


def _steps(run: Any) -> str:
    return f"{run['steps']} after {run['warmup']}"


def _markdown(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([r.get(c, "") for c in columns] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _plot(suite: list[tuple[Cell, Any]]) -> Figure:
    colours = {"fsdp2": "#d3d7dd", "ddp-default": "#aab1bb", "ddp": "#667080"}
    colours["bytesched"] = "#0b7bd6"
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(colours.items()):
        bars = axes.bar(
            [index + 0.2 * (offset - 1.5) for index in range(len(suite))],
            [_speedup(record, name) for _, record in suite],
            0.19,
            color=colour,
            label=CONTENDERS[name],
        )
        if name == "bytesched":
            axes.bar_label(bars, fmt="{:.2f}x", color=colour, weight="bold", padding=2)
    labels = [f"{MODELS[cell.model]}, {cell.link}".replace(", ", "\n") for cell, _ in suite]
    axes.set_xticks(range(len(suite)), labels)
    axes.axhline(1, color=colours["ddp"], linewidth=0.8, linestyle=":", zorder=0)
    axes.set_ylabel("Training speed over tuned DDP's")
    axes.set_title("Two CPU hosts, emulated link; higher is faster", loc="left")
    axes.margins(y=0.25)
    axes.legend(ncols=len(colours), frameon=False, loc="upper left")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
