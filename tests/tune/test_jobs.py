"""`bytesched tune` and `--timeline`, on real jobs."""

import json
import os
import sys
import tomllib
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from ranks import BYTESCHED, run_command, run_script, start_script

from bytesched import files, settings
from bytesched.comm import trace
from bytesched.errors import UsageError
from bytesched.tune import procedure

# The mean gradient is 1.5 on two ranks, so each step takes 1.5 from every weight.
ENGINE = """
import sys, numpy as np, bytesched
from bytesched import engine
weights = {name: engine.Parameter(np.zeros(200_000, np.float32)) for name in "abc"}
def wrap(**settings):
    global optimizer
    optimizer = engine.ScheduledOptimizer(engine.SGD(weights, 1.0), **settings)
def step():
    optimizer.zero_grad()
    (weights["a"] + weights["b"] + weights["c"]).sum().__mul__(1 + bytesched.rank()).backward()
    optimizer.step()
"""
TORCH = """
import torch, bytesched
from bytesched.torch import ScheduledOptimizer
model = torch.nn.ParameterList(torch.zeros(200_000) for _ in range(4))
halves = [ScheduledOptimizer(torch.optim.SGD(list(model)[i::2], 1.0), model) for i in (0, 1)]
for step in range(10_000):
    assert all((weight == -1.5 * step).all() for weight in model) if step % 20 == 0 else True
    model.zero_grad()
    (sum(weight.sum() for weight in model) * (1 + bytesched.rank())).backward()
    for optimizer in halves:
        try:
            optimizer.step()
        except SystemExit:
            pass
"""


def tune(folder, source, *options, **job_options):
    (folder / "train.py").write_text(source)
    command = [*BYTESCHED, "tune", *options, sys.executable, "train.py"]
    return run_command(command, cwd=folder, env={"COLUMNS": 120}, timeout=120, **job_options)


def test_tuning_trains_exactly_and_ends_the_script_between_steps(tmp_path):
    (tmp_path / "mine.toml").write_text("timeout = 99\npartition = '4KiB'\n")
    loop = """
import threading, time
def save(steps, values):
    time.sleep(0.5)
    np.savez(f"{bytesched.rank()}.npz", steps=steps, values=values)
wrap()
try:
    for number in range(1, 10_000):
        step()
finally:
    threading.Thread(target=save, args=(number, weights["b"].numpy())).start()
"""
    options = ["-H", "host0,host1", "--config", "mine.toml", "--timeline", "t.json"]
    done = tune(tmp_path, ENGINE + loop, *options, hosts=2, rate="800mbit")
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("defaults", "FIFO", "predicted", "measured"))
    written = settings.from_config(str(tmp_path / "bytesched.toml"))
    assert written.keys() == {"partition", "credit", "op", "timeout"}
    assert written["timeout"] == 99
    for rank in range(2):
        saved = np.load(tmp_path / f"{rank}.npz")
        assert saved["steps"] == procedure.STEPS <= 60
        np.testing.assert_array_equal(saved["values"], -1.5 * procedure.STEPS)
    recorded = trace.read(str(tmp_path / "t.json"))
    assert sum(trial.measured_s > 0 for trial in recorded.trials) == 2 + procedure.CANDIDATES
    sizes = {event.nbytes for event in recorded.ranks[0].events if event.kind == "send"}
    assert max(sizes) == 200_000  # not the config's partitions: the defaults, encoded in 16 bits


def test_a_torch_script_with_two_optimizers_that_swallows_the_exit_is_tuned(tmp_path):
    pytest.importorskip("torch")
    done = tune(tmp_path, TORCH, "-np", 2, "--output", "out.toml")
    assert done.returncode == 0, done.stderr
    assert tomllib.loads((tmp_path / "out.toml").read_text()).keys() >= {
        "partition",
        "credit",
        "op",
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            ENGINE + "wrap(); [step() for _ in range(5)]",
            "too short to tune: it ended after 5 steps",
        ),
        (ENGINE + "wrap(); step(); step(); sys.exit(3)", "failed with status 3"),
        ("pass", "without a step()"),
    ],
    ids=["short", "failing", "idle"],
)
def test_a_script_that_cannot_be_tuned_leaves_the_file_alone(tmp_path, source, message):
    (tmp_path / "bytesched.toml").write_text("credit = 1")
    done = tune(tmp_path, source, "-np", 2)
    assert done.returncode == 1
    assert message in done.stderr.splitlines()[-1]
    assert (tmp_path / "bytesched.toml").read_text() == "credit = 1"


def test_one_rank_gains_nothing_and_a_bad_output_is_refused_first(tmp_path):
    assert "nothing can be gained" in tune(tmp_path, "", "-np", 1).stdout
    assert len(settings.from_config(str(tmp_path / "bytesched.toml"))) == 3
    assert tune(tmp_path, "", "-np", 2, "--output", "missing/x.toml").returncode == 2


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (old := tmp_path / "old").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space"):
        files.write_whole(str(old), b"new", "file")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(old, "old")]


def test_one_rank_asks_for_a_timeline_of_hosts_whose_clocks_differ(tmp_path):
    clock = """
import socket, time
true_time, offset = time.perf_counter, 1000.0 * (socket.gethostname() == "host1")
time.perf_counter = lambda: true_time() + offset
"""
    loop = """
wrap(credit="256KiB", timeline="t.json" if bytesched.rank() == 2 else None)
for _ in range(6):
    step()
"""
    done = run_script(clock + ENGINE + loop, 3, hosts=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    entries = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in entries if e["name"] == "process_name"}
    assert names == {rank: f"rank {rank}" for rank in range(3)}
    kinds = {entry.get("cat") for entry in entries}
    assert kinds >= {"forward", "backward", "step", "queue", "send", "wait", "update"}
    threads, passes = defaultdict(list), defaultdict(list)
    for entry in (entry for entry in entries if entry["ph"] == "X"):
        span = entry["ts"], entry["ts"] + entry["dur"]
        threads[entry["pid"], entry["tid"]].append(span)
        if entry["cat"] == "backward":
            passes[entry["pid"]].append(span)
    assert all(a[1] <= b[0] for spans in threads.values() for a, b in pairwise(spans))
    # No rank's backward pass ends before every rank's has begun. Allow for a busy machine.
    assert [len(spans) for spans in passes.values()] == [6] * 3
    for spans in zip(*passes.values(), strict=True):
        assert max(start for start, _ in spans) < min(end for _, end in spans) + 20_000


def test_a_long_job_writes_a_bounded_timeline_while_it_runs(tmp_path):
    loop = """
import os
from bytesched.comm import timeline
timeline.MAX_EVENTS = 200
wrap()
while not bytesched.allreduce(np.array([os.path.exists("t.json") * 1.0]))[0]:
    step()
print("written")
while True:
    step()
"""
    with start_script(ENGINE + loop, 2, options=["--timeline", "t.json"], cwd=tmp_path) as job:
        job.wait_for("written", count=2)
    assert [len(rank.events) for rank in trace.read(str(tmp_path / "t.json")).ranks] == [100, 100]
