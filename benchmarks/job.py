"""What each rank runs: the cells of one model, on one set of ranks.

The ranks coordinate through Gloo, which sleeps while it waits, and only between measurements.
"""

import copy
import dataclasses
import gc
import json
import resource
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import link, results, timing
from benchmarks.contenders import Training
from benchmarks.models import WORKLOADS, gradient_bytes
from benchmarks.plan import BUCKETS_MB, CONTENDERS, LOOPS, VARIANTS, Cell, Loop

Record = dict[str, Any]
Turn = tuple[timing.Timing, list[float]]  # with the losses

# DDP rebuilds its buckets in its second step.
DDP_SETUP_STEPS = 2
LATER_WARMUP = 3  # of a contender's later turns, when the link has been measured


class Job:
    def __init__(self, model: str, show_stats: bool) -> None:
        self._workload = WORKLOADS[model]
        self._model = self._workload.model()
        self._show_stats = show_stats
        self._alone_by_loop: dict[str, Record] = {}
        self._trials: dict[tuple[str, Loop], dict[int, float]] = {}

    def measure(self, cell: Cell) -> Record:
        if cell.memory:
            return self._peak_memory(cell)
        return self._one_rank(cell) if cell.ranks == 1 else self._compare(cell)

    def _compare(self, cell: Cell) -> Record:
        if cell.loop not in self._alone_by_loop:
            self._alone_by_loop[cell.loop] = _summarise(self._train("alone", cell))
        alone = self._alone_by_loop[cell.loop]
        # Clipping and scaling come after DDP's communication, so their loops share one trial.
        trial_key = (cell.link, dataclasses.replace(LOOPS[cell.loop], clip=None, scaler=False))
        if cell.load:
            size = gradient_bytes(self._model)
            rate_bps = link.rate_for_load(cell.load, size, cell.ranks, alone["step_s"])
            cell = dataclasses.replace(cell, rate_bps=rate_bps)
        rate = f" at {cell.rate_bps / 1e6:.0f}mbit" if cell.rate_bps else ""
        _say(f"  {'alone':<13}{alone['step_s']:7.3f} s; the others{rate or ' unshaped'}")

        # Peers go first: theirs are the losses and the time that bytesched is compared with.
        order = list(CONTENDERS)
        names = sorted({*cell.contenders, *cell.secondary} - {"alone"}, key=order.index)
        trial_s = {}
        if cell.bucket_mb is None and {"ddp", "ddp-bf16", "zero"}.intersection(names):
            trial_s = self._trials.get(trial_key) or self._try_buckets(cell)
            self._trials[trial_key] = trial_s
            cell = dataclasses.replace(cell, bucket_mb=min(trial_s, key=trial_s.__getitem__))

        turns: dict[str, list[Turn]] = {name: [] for name in names}
        for turn in range(cell.turns):  # There and back, so that drift favours none.
            for name in names[:: (-1) ** turn]:
                steps = cell.secondary_steps if name in cell.secondary else cell.steps
                warmup = min(cell.warmup, LATER_WARMUP) if turn else cell.warmup
                part = dataclasses.replace(cell, warmup=warmup, steps=steps)
                turns[name].append(self._train(name, part))

        runs = {"alone": alone}
        for name in names:
            run = runs[name] = _summarise(*turns[name])
            run["limit_s"] = link.limit_s(alone["step_s"], run["step_bytes"], cell.rate_bps)
            if name != names[0]:
                lossy = "ddp-bf16" in (name, names[0])
                run["agrees"] = lossy or results.losses_agree(
                    run["losses"], runs[names[0]]["losses"], alone["losses"]
                )
            _say(_describe(name, run, runs.get("ddp")))
        if results.has_drifted(runs):  # or it would set the later cells' rates wrongly too
            del self._alone_by_loop[cell.loop]
        return {
            "rate_bps": cell.rate_bps,
            "bucket_mb": cell.bucket_mb,
            "bucket_trial_s": trial_s,
            "runs": runs,
        }

    def _try_buckets(self, cell: Cell) -> dict[int, float]:
        trial = dataclasses.replace(cell, warmup=DDP_SETUP_STEPS, steps=cell.trial_steps)
        # The fastest step, as the median of so few is at the mercy of one disturbance.
        trials = {size: dataclasses.replace(trial, bucket_mb=size) for size in BUCKETS_MB}
        trial_s = {
            size: _summarise(self._train("ddp", each))["fastest_s"] for size, each in trials.items()
        }
        _say("  DDP's buckets: " + ", ".join(f"{mb} MB {s:.3f} s" for mb, s in trial_s.items()))
        return trial_s

    def _train(self, name: str, cell: Cell) -> Turn:
        """From the first weights and batch."""
        torch.compiler.reset()
        gc.collect()
        # Peers neither adapt to the link nor leave anything on it between steps, so they save time
        # by warming up on an unshaped one. bytesched must settle at the real rate.
        quick = 0 if name in VARIANTS else cell.warmup
        _set_rate(cell, None)
        training = self._start(name, cell, copy.deepcopy(self._model))
        for _ in range(quick):
            training.step()
        _set_rate(cell, cell.rate_bps)
        measured = timing.time_steps(
            training.step,
            warmup=cell.warmup - quick,
            steps=cell.steps,
            sent_bytes=link.sent_bytes if cell.netlab else lambda: 0,
        )
        training.finish()
        if self._show_stats and name in VARIANTS:
            _say(f"  {training.stats()}")
        return measured, training.losses

    def _one_rank(self, cell: Cell) -> Record:
        name = cell.contenders[-1]
        bare, wrapped = (self._start(n, cell, copy.deepcopy(self._model)) for n in ("alone", name))

        def whole_step() -> None:
            wrapped.step()
            wrapped.finish()

        first, second = timing.time_pair(
            bare.step, whole_step, warmup=cell.warmup, steps=cell.steps
        )
        run = _summarise((second, wrapped.losses))
        run["agrees"] = results.losses_agree(wrapped.losses, bare.losses, bare.losses)
        overhead = timing.paired_ratio(second.times_s, first.times_s) - 1
        _say(f"{_describe(name, run)}  {overhead:+.1%} on the bare optimizer")
        runs = {"alone": _summarise((first, bare.losses)), name: run}
        return {"overhead": overhead, "runs": runs}

    def _peak_memory(self, cell: Cell) -> Record:
        _set_rate(cell, cell.rate_bps)
        training = self._start(cell.contenders[0], cell, self._model)
        for _ in range(cell.warmup + cell.steps):
            training.step()
        training.finish()
        peak_bytes = 1024 * max(_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        _say(f"  {peak_bytes / 1e6:.0f} MB")
        return {"peak_bytes": peak_bytes}

    def _start(self, name: str, cell: Cell, model: torch.nn.Module) -> Training:
        return Training(name, self._workload, model, LOOPS[cell.loop], cell.bucket_mb)


def _summarise(*turns: Turn) -> Record:
    """The same on all ranks."""
    (first, losses), times_s = turns[0], [s for each, _ in turns for s in each.times_s]
    cpu_s = statistics.mean(each.cpu_s for each, _ in turns)
    measured = dataclasses.replace(first, times_s=times_s, cpu_s=cpu_s)
    timings, curves = zip(*_gather((measured, losses)), strict=True)
    return {
        # With no network the ranks run apart, and the slowest would set a joint step's pace.
        "step_s": max(each.step_s for each in timings),
        "fastest_s": statistics.mean(min(each.times_s) for each in timings),
        "cpu_s": max(each.cpu_s for each in timings),
        "step_bytes": round(max(each.step_bytes for each in timings)),
        "steps": len(measured.times_s),
        "warmup": len(losses) - len(first.times_s),
        "losses": curves[0],
    }


def _describe(name: str, run: Record, ddp: Record | None = None) -> str:
    line = f"  {name:<13}{run['step_s']:7.3f} s"
    if run["step_bytes"]:
        line += f"{run['step_bytes'] / 1e6:8.1f} MB"
    if ddp:
        line += f"  {ddp['step_s'] / run['step_s']:.2f}x tuned DDP's speed"
    if "limit_s" in run:
        line += f"  {run['step_s'] / run['limit_s']:.2f}x its limit"
    if run["cpu_s"]:
        line += f"  {run['cpu_s']:.3f} s computing"
    return line if run.get("agrees", True) else f"{line}  LOSSES DIFFER"


def _set_rate(cell: Cell, rate_bps: float | None) -> None:
    dist.barrier()
    if cell.netlab and dist.get_rank() == 0:
        link.set_rate(rate_bps)
    dist.barrier()


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main(cells: list[Record], output: str, show_stats: bool) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    job = Job(cells[0]["model"], show_stats)
    for cell in (Cell(**fields) for fields in cells):
        _say(cell.key)
        record = job.measure(cell)
        if dist.get_rank() == 0:
            results.save(Path(output), cell.key, record)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
