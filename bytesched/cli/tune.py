"""`bytesched tune`: run a script for a few steps, and write the settings that suit it."""

import argparse
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import tomli_w
from rich.console import Console

from bytesched import files, settings
from bytesched.cli import job, report
from bytesched.comm import trace
from bytesched.core import CreditTuner, default_partition_bytes
from bytesched.errors import ByteschedError
from bytesched.tune import procedure, units
from bytesched.tune.remote import Remote

ENDING_S = 60  # for the script's `finally` blocks and threads, unless --grace says otherwise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    job.add_cluster_options(parser, grace_s=ENDING_S)
    parser.add_argument(
        "-o",
        "--output",
        default="bytesched.toml",
        metavar="FILE",
        help="where to write the settings (default: bytesched.toml)",
    )
    job.add_script_options(parser)


def steer[T](args: argparse.Namespace, plan: Callable[[Remote], T]) -> T:
    """Launch the job, call `plan` on another thread, and end the job when that returns.

    Raises ByteschedError if the job ends first.
    """
    remote = Remote(job.own_address(job.plan(args), args.interface))
    result: Future[T] = Future()
    deadline_s = math.inf

    def fly() -> None:
        nonlocal deadline_s
        try:
            result.set_result(plan(remote))
        except BaseException as error:
            result.set_exception(error)
        remote.end()
        deadline_s = time.monotonic() + args.grace

    thread = threading.Thread(target=fly, name="bytesched-tuner", daemon=True)
    thread.start()
    status = job.launch(args, remote.environ, until=lambda: time.monotonic() > deadline_s)
    thread.join(1 if remote.calls else 0)
    if result.done() and not isinstance(result.exception(), EOFError | ConnectionError):
        return result.result()
    if status == 130:
        raise KeyboardInterrupt
    if status:
        raise ByteschedError(f"the job failed with status {status}, so nothing was written")
    if not remote.calls:
        raise ByteschedError(
            "the script ended without a step() of a ScheduledOptimizer, so it is too short to "
            f"tune. Wrap its optimizer, and let it run for {procedure.STEPS} steps."
        )
    raise ByteschedError(
        f"the script is too short to tune: it ended after {remote.calls} steps. Let it run for "
        f"{procedure.STEPS} steps of each optimizer or more; tuning ends it by itself."
    )


def main(args: argparse.Namespace) -> int:
    planned = job.plan(args)
    files.check_writable(args.output, "--output")
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if planned.ranks == 1:
        console.print("One rank sends nothing, so nothing can be gained: give -np 2 or more.")
        _write(args, default_partition_bytes(0), CreditTuner().credit_bytes, "push_pull")
        return 0

    def tune(remote: Remote) -> None:
        def say(doing: str) -> None:
            total = f" of {procedure.STEPS}" if remote.calls <= procedure.STEPS else ""
            print(f"bytesched tune: step {remote.calls}{total}: {doing}", file=sys.stderr)

        used = remote.first_step()
        outcome = procedure.tune(remote, say)
        best = outcome.best
        if best is outcome.defaults and remote.uses_gpu():
            # A GPU's own sizes are larger than the simulated ones, and it was they that won.
            _write(args, "auto", "auto", best.op)
        else:
            _write(args, best.partition, best.credit, best.op)
        console.print(report.describe_job(outcome.trace, outcome.profile))
        console.print(report.trials_table(outcome.trace.trials))
        console.print(verdict(outcome))
        console.print(f"Wrote {args.output}. Use it with: bytesched run --config {args.output} ...")
        if used.timeline:
            trace.write(outcome.trace, used.timeline)
        say("ending the job")

    steer(args, tune)
    return 0


def verdict(outcome: procedure.Outcome) -> str:
    usual_s, best = outcome.defaults.measured_s, outcome.best
    lines = [f"The defaults are {outcome.fifo.measured_s / usual_s:.2f}x as fast as FIFO order."]
    if best is not outcome.defaults:
        saved = 1 - best.measured_s / usual_s
        lines.append(f"{best.label.capitalize()} takes {saved:.0%} less time than the defaults.")
    else:
        lines.append("Nothing can be gained by tuning: no candidate clearly beat the defaults.")
    share = outcome.waiting_s / outcome.defaults.predicted_s
    if share < 0.05:
        lines.append("The network is not the limit: under 5% of a step is spent waiting for it.")
    else:
        lines.append(
            f"Under the defaults a step waits {units.duration(outcome.waiting_s)} ({share:.0%}) "
            "for the network. A faster link, or more work in a step, would cut that share."
        )
    return "\n".join(lines)


def _write(args: argparse.Namespace, partition: int | str, credit: int | str, op: str) -> None:
    """The other settings of --config are carried over, since the timings depend on them."""
    values: dict[str, Any] = settings.from_config(args.config) if args.config else {}
    values = {"format": settings.CONFIG_FORMAT, **values}
    values |= {"partition": partition, "credit": credit, "op": op}
    values.pop("order", None)
    text = tomli_w.dumps({name: value for name, value in values.items() if value is not None})
    head = "# From `bytesched tune`, for `bytesched run --config`.\n"
    files.write_whole(args.output, (head + text).encode(), "--output")
