"""Draws one step's timeline and the tuning sweep. Needs matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bytesched.comm.trace import Event, Trace, Trial, queues
from bytesched.tune import units
from bytesched.tune.profile import Span, cycles_of, steady_steps

COLORS = {"forward": "#c9d3dd", "backward": "#7d8fa3", "update": "#f0b34a", "wait": "#d6453d"}
LABELS = {"wait": "waiting", "update": "optimizer", "forward": "forward and the rest"}
QUEUED = "#e4e4e4"
MARKERS = "osv^D"
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.titlelocation": "left"}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
DRAWN_RANKS = 4
NAMED_TENSORS = 16


def draw(trace: Trace, trials: Sequence[Trial], kind: str) -> bytes:
    """The picture, as a file of that kind: png, svg or pdf. Rank 0 must have a whole step."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10, 8.2 if trials else 5.2), layout="constrained")
        parts: Any = figure.subfigures(2, height_ratios=(5.2, 3)) if trials else [figure]
        shown = min(DRAWN_RANKS, len(trace.ranks))
        ranks, tensors = parts[0].subplots(2, sharex=True, height_ratios=(shown, 7))
        window = _window(trace)
        _draw_ranks(ranks, trace, window)
        _draw_tensors(tensors, trace.ranks[0].events, window)
        if trials:
            ops = list(dict.fromkeys(trial.op for trial in trials))
            axes = parts[1].subplots(1, len(ops), sharey=True, squeeze=False)[0]
            for each, op in zip(axes, ops, strict=True):
                _draw_sweep(each, trials, op)
            axes[0].set_ylabel("step (ms)")
        figure.savefig(file := io.BytesIO(), format=kind, dpi=130)
    return file.getvalue()


def _window(trace: Trace) -> Span:
    """The step of median length."""
    steps = steady_steps(cycles_of(trace.ranks[0].events))
    spans = [(step[0].start_s, step[-1].end_s) for step in steps]
    return sorted(spans, key=lambda span: span[1] - span[0])[len(spans) // 2]


def _bars(spans: Sequence[Span], window: Span) -> list[Span]:
    """Starts and lengths in milliseconds, of those that can be seen."""
    seen = [span for span in spans if span[1] >= window[0] and span[0] <= window[1]]
    return [(1e3 * (start_s - window[0]), 1e3 * (end_s - start_s)) for start_s, end_s in seen]


def _draw_ranks(axes: Axes, trace: Trace, window: Span) -> None:
    ranks = trace.ranks[:DRAWN_RANKS]
    for row, rank in enumerate(ranks):
        for kind, color in COLORS.items():
            spans = [(e.start_s, e.end_s) for e in rank.events if e.kind == kind]
            bars = _bars([window] if kind == "forward" else spans, window)
            axes.broken_barh(bars, (row - 0.4, 0.8), color=color, linewidth=0)
    axes.set_yticks(range(len(ranks)), [f"rank {row}" for row in range(len(ranks))])
    axes.invert_yaxis()
    axes.set_title(f"One step: {units.duration(window[1] - window[0])}")
    kinds = ("backward", "forward", "update", "wait")
    handles = [Patch(color=COLORS[kind], label=LABELS.get(kind, kind)) for kind in kinds]
    _legend_above(axes, handles)


def _legend_above(axes: Axes, handles: Sequence[Artist]) -> None:
    place: Any = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
    axes.legend(handles=handles, ncols=len(handles), frameon=False, **place)


def _draw_tensors(axes: Axes, events: list[Event], window: Span) -> None:
    events = [e for e in events if window[0] <= e.start_s - e.queued_s < window[1]]
    priorities = {event.name: event.priority for event in events if event.kind == "ready"}
    rows = {name: row for row, name in enumerate(sorted(priorities, key=priorities.__getitem__))}

    def bars(spans: list[tuple[str, float, float]], color: str, label: str) -> Artist:
        spans = [span for span in spans if span[0] in rows]
        starts = [1e3 * (start_s - window[0]) for _, start_s, _ in spans]
        lengths = [1e3 * (end_s - start_s) for _, start_s, end_s in spans]
        axes.barh([rows[span[0]] for span in spans], lengths, 0.8, starts, color=color)
        return Patch(color=color, label=label)

    def dots(kind: str, marker: str, color: str, label: str) -> Artist:
        marks = [event for event in events if event.kind == kind and event.name in rows]
        times = [1e3 * (event.start_s - window[0]) for event in marks]
        places = [rows[event.name] for event in marks]
        size = max(2, min(5, 120 / max(1, len(rows))))
        return axes.plot(times, places, marker, color=color, markersize=size, label=label)[0]

    sends = [(event.name, event.start_s, event.end_s) for event in events if event.kind == "send"]
    handles = [
        dots("ready", "o", "#33404d", "gradient ready"),
        bars(queues(events), QUEUED, "queued"),
        bars(sends, "#2f7fc1", "in flight"),
        dots("use", "D", COLORS["wait"], "needed"),
    ]
    named = list(rows)[:: math.ceil(len(rows) / NAMED_TENSORS) or 1]
    shortened = [name if len(name) <= 32 else "…" + name[-31:] for name in named]
    axes.set_yticks([rows[name] for name in named], shortened, fontsize=7)
    axes.set_ylim(max(1, len(rows)) - 0.4, -0.6)
    axes.set_xlim(0, 1e3 * (window[1] - window[0]))
    axes.set_xlabel("ms since the backward pass began")
    axes.set_title("Rank 0's gradients, first layer on top")
    _legend_above(axes, handles)


def _draw_sweep(axes: Axes, trials: Sequence[Trial], op: str) -> None:
    grid = [trial for trial in trials if trial.op == op and not trial.label]
    partitions = sorted({trial.partition for trial in grid})
    for index, partition in enumerate(partitions):
        line = sorted((t.credit, 1e3 * t.predicted_s) for t in grid if t.partition == partition)
        color = matplotlib.colormaps["viridis"](index / len(partitions))
        axes.plot(
            *zip(*line, strict=True), ".-", color=color, label=f"{units.size(partition)} parts"
        )
    timed = [trial for trial in trials if trial.op == op and trial.measured_s]
    for trial in timed:
        marker = MARKERS[trials.index(trial) % len(MARKERS)]
        style: Any = {
            "color": COLORS["wait"],
            "fillstyle": "none",
            "label": f"{trial.label}, measured",
        }
        axes.plot(trial.credit, 1e3 * trial.measured_s, marker, markersize=7, **style)
    credits = sorted({trial.credit for trial in trials if not trial.label})
    axes.set_xscale("log", base=2)
    axes.set_xticks(credits, [units.size(credit) for credit in credits], fontsize=7)
    axes.minorticks_off()
    times = [1e3 * time_s for t in trials for time_s in (t.predicted_s, t.measured_s) if time_s]
    least, most = min(times, default=0), max(times, default=1)
    room = max(most - least, 0.2 * most)  # so that a flat sweep looks flat
    axes.set_ylim(least - 0.15 * room, least + 1.6 * room)  # the legend goes on top
    axes.set_xlabel("credit")
    axes.set_title(f"Predicted steps under {op}")
    if partitions:
        axes.legend(ncols=3, frameon=False, fontsize=7, loc="upper left")
