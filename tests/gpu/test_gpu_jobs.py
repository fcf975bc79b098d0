"""Whole jobs on the double: the choice of route, failures, and bytes between hosts."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
from ranks import BYTESCHED, run_command, run_script

ENV = {"PYTHONPATH": Path(__file__).parent}
PRELUDE = """
import os, sys, numpy, bytesched, double
double.install_cupy()
import cupy
x = cupy.array(numpy.full(9000, float(bytesched.rank())))
"""
TWO_MEANS = """
for _ in range(2):
    assert set(bytesched.allreduce(x).get()) == {0.5}
assert not double.nccl.launches
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("os.environ['DOUBLE_GPU'] = 'one'", "rank 0 and rank 1 share a GPU"),
        ("if bytesched.rank(): sys.modules['cupy.cuda.nccl'] = None", "rank 1 cannot load NCCL"),
    ],
)
def test_without_nccl_one_line_says_why_and_staging_takes_over(change, reason):
    done = run_script(PRELUDE + change + TWO_MEANS, 2, env=ENV)
    assert done.returncode == 0, done.stderr
    (line,) = done.stderr.splitlines()
    assert "host memory" in line and reason in line


def test_nccl_on_demand_is_refused_where_it_cannot_run():
    env = {**ENV, "DOUBLE_GPU": "one", "BYTESCHED_BACKEND": "nccl"}
    done = run_script(PRELUDE + TWO_MEANS, 2, env=env)
    assert done.returncode == 1 and "backend is nccl, but rank 0 and rank 1 share" in done.stderr


@pytest.mark.parametrize(
    ("fault", "timeout_s", "message"),
    [
        ("error", 600, "rank 1: NCCL failed with NCCL_ERROR_REMOTE_ERROR"),
        ("stall", 2, "to take part in allreduce(op='mean'), and gave up"),
    ],
)
def test_a_fault_in_nccl_ends_the_job(fault, timeout_s, message):
    source = f"""
bytesched.allreduce(x)
if bytesched.rank() == 1:
    double.nccl.faults.append({fault!r})
bytesched.allreduce(x)
print("went on")
"""
    done = run_script(PRELUDE + source, 2, env={**ENV, "BYTESCHED_TIMEOUT": timeout_s})
    assert done.returncode == 1 and message in done.stderr, done.stderr
    assert "went on" not in done.stdout


def test_the_double_refuses_launches_that_differ():
    source = """
nccl, rank = double.nccl, bytesched.rank()
stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
comm = nccl.NcclCommunicator(2, b"id", rank)
comm.allReduce(x.data.ptr, x.data.ptr, 5 + rank, nccl.NCCL_FLOAT64, nccl.NCCL_SUM, stream.ptr)
while True:
    comm.check_async_error()
"""
    done = run_script(PRELUDE + source, 2, env=ENV)
    assert done.returncode == 1 and "count=5" in done.stderr and "count=6" in done.stderr


def test_a_gradient_crosses_each_card_once_each_way_however_many_ranks_a_host_has():
    source = """
import json
from pathlib import Path

def counters():
    bytesched.barrier()
    folder = Path("/sys/class/net/eth0/statistics")
    return numpy.array([int((folder / name).read_text()) for name in ("tx_bytes", "rx_bytes")])

def values(rank):
    return numpy.random.default_rng(rank).normal(size=1_000_000).astype("float32")

mine, expected = values(bytesched.rank()), numpy.mean([values(r) for r in range(6)], axis=0)
for array in (mine, cupy.array(mine)):
    before = counters()
    bytesched.barrier()
    mean = bytesched.allreduce(array)
    crossings = (counters() - before) / mine.nbytes
    numpy.testing.assert_allclose(bytesched.arrays.to_host(mean), expected, atol=1e-6)
    if bytesched.local_rank() == 0:
        print(json.dumps(crossings.tolist()), flush=True)
"""
    env = {**ENV, "BYTESCHED_BACKEND": "mpi", "BYTESCHED_ENCODINGS": "off"}
    done = run_script(PRELUDE + source, 6, hosts=2, env=env)
    assert done.returncode == 0, done.stderr
    crossings = [n for line in done.stdout.splitlines() for n in json.loads(line)]
    assert len(crossings) == 8 and all(0.99 < n < 1.15 for n in crossings), crossings


def test_tuning_leaves_a_gpu_its_own_sizes_unless_others_win(tmp_path):
    source = """
from bytesched import engine
weight = engine.Parameter(x)
optimizer = engine.ScheduledOptimizer(engine.SGD({"weight": weight}, 1.0))
while True:
    optimizer.zero_grad()
    weight.sum().backward()
    optimizer.step()
"""
    (tmp_path / "train.py").write_text(PRELUDE + source)
    command = [*BYTESCHED, "tune", "-np", 2, sys.executable, "train.py"]
    done = run_command(command, cwd=tmp_path, env=ENV, timeout=120)
    assert done.returncode == 0, done.stderr
    written = tomllib.loads((tmp_path / "bytesched.toml").read_text())
    defaults_won = "Nothing can be gained" in done.stdout
    assert [written[name] == "auto" for name in ("partition", "credit")] == [defaults_won] * 2
    again = [*BYTESCHED, "run", "-np", 1, "--config", "bytesched.toml", sys.executable, "-c", ""]
    assert run_command(again, cwd=tmp_path).returncode == 0
