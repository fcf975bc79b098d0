"""A training job ends well, whatever goes wrong. Each case has processes of its own."""

import pytest
from ranks import run_script, start_script

TRAINING = """
import os, sys, time, torch, bytesched
from bytesched.torch import ScheduledOptimizer

rank = bytesched.rank()
model = torch.nn.Linear(300, 300).to(bytesched.device())
optimizer = ScheduledOptimizer(torch.optim.AdamW(model.parameters()), model)

def step():
    optimizer.zero_grad()
    model(torch.randn(200, 300).to(bytesched.device())).square().sum().backward()
    optimizer.step()

step()
"""
FOR_EVER = "\nwhile True:\n    step()\n"
FAILURES = {
    "raises": (
        "torch.distributed.init_process_group('gloo'); 1 / (1 - rank)",
        1,
        "ZeroDivisionError",
    ),
    "exits": ("if rank == 1: sys.exit(3)", 3, "rank 1 on"),
    "finishes_early": ("if rank == 1: sys.exit()", 1, "rank 1 finished while rank 0 still needs"),
    "drifts": ("optimizer.param_groups[0]['lr'] += rank", 1, "learning rate"),
    "skips_a_pass_that_reached_nothing": (
        "optimizer.zero_grad()\n(torch.ones((), requires_grad=True) if rank else model.bias.sum())"
        ".backward()",
        1,
        "a loss of zero",
    ),
    "progress_thread": (
        "if rank == 1: bytesched.comm.world().link.handlers['push'] = lambda *_: [][0]",
        1,
        "IndexError",
    ),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_a_failure_in_training_ends_the_job_and_says_why(kind):
    fault, status, message = FAILURES[kind]
    done = run_script(TRAINING + fault + FOR_EVER, 2, hosts=2 if kind == "raises" else None)
    assert done.returncode == status and message in done.stderr, done.stderr


def test_a_stalled_rank_is_named_in_a_warning_and_then_in_the_error():
    stall = """
bytesched.comm.watchdog.WARN_S = 1
bytesched.barrier()
ScheduledOptimizer(torch.optim.SGD(model.parameters()), model, timeout=2.5)
if rank == 1:
    time.sleep(1000)"""
    done = run_script(TRAINING + stall + FOR_EVER, 3)
    assert done.returncode == 1
    assert "for rank 1 to take part in" in done.stderr and "the job ends after 2.5 s" in done.stderr
    assert "and gave up" in done.stderr and "for rank 2" not in done.stderr


def test_a_cut_link_ends_the_job_on_both_hosts():
    cut = """
optimizer.synchronize()
bytesched.barrier()
ScheduledOptimizer(torch.optim.SGD(model.parameters()), model, timeout=2)
if rank == 1:
    time.sleep(0.2)
    os.system("PATH=$PATH:/usr/sbin:/sbin ip link set eth0 down")"""
    with start_script(TRAINING + cut + FOR_EVER, 2, hosts=2) as job:
        done = job.finish()
    assert done.returncode == 1 and "for rank 1 (no answer)" in done.stderr, done.stderr


def test_a_script_with_workers_stays_flat_and_ends_right_after_a_step():
    source = """
import gc, threading, psutil
from torch.utils.data import DataLoader

read = lambda _: model.bias.sum().item()
for batch in DataLoader(range(4), num_workers=2, collate_fn=read, multiprocessing_context="fork"):
    step()
small = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer = ScheduledOptimizer(torch.optim.SGD(small.parameters()), small)

def footprint(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        small(torch.randn(3, 4)).sum().backward()
        optimizer.clip_grad_norm_(1)
        optimizer.step()
    optimizer.synchronize()
    gc.collect()
    return len(gc.get_objects()), threading.active_count(), psutil.Process().memory_info().rss

before, after = footprint(100), footprint(int(os.environ.get("FLAT_STEPS", 1000)))
assert after[0] < before[0] + 300 and after[1] <= before[1], (before, after)
assert after[2] < before[2] + (4 << 20), (before, after)
time.sleep(0.2 * rank)
footprint(0), small(torch.randn(3, 4)).sum().backward(), optimizer.step()
"""
    done = run_script(TRAINING + source, 2, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")


def test_what_cannot_work_is_refused_at_wrap_time_by_name():
    source = """
import pytest, torch.distributed as dist
from torch.nn import Linear, parallel

def refused(message, model, **settings):
    with pytest.raises(bytesched.UsageError, match=message):
        ScheduledOptimizer(torch.optim.SGD(model.parameters()), model, **settings)

refused(r"rank 1: weight has shape \\(3, 2\\).* rank 0: has shape \\(2, 2\\)", Linear(2, 2 + rank))
refused("rank 1: weight .*float64.* rank 0", Linear(2, 2, dtype=[torch.float, torch.double][rank]))
refused("rank 1: the setting partition is 200", Linear(2, 2), partition=100 + 100 * rank)
refused("did you mean credit", Linear(2, 2), credits=1)
dist.init_process_group("gloo")
refused("Remove that wrapper", parallel.DistributedDataParallel(Linear(2, 2)))
with pytest.raises(bytesched.UsageError, match="Remove that wrapper"):
    parallel.DistributedDataParallel(model)
dist.destroy_process_group()
step()
"""
    done = run_script(TRAINING + source, 2)
    assert done.returncode == 0, done.stderr
