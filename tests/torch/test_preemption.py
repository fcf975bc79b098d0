"""A job that is told to stop, or is killed, leaves a checkpoint from which it goes on exactly."""

import re
import signal

import pytest
import torch
from ranks import run_script, start_script
from torch import nn

# Rank 1 is slow, so rank 0 is a step ahead of it, with that step's update pending.
TRAINING = """
import os, signal, sys, time, torch, bytesched
from torch import nn
from bytesched.torch import ScheduledOptimizer

rank, folder = bytesched.rank(), sys.argv[1]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double().to(bytesched.device())
optimizer = ScheduledOptimizer(torch.optim.AdamW(model.parameters(), 0.01), model)
done = 0

def save(name):
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "done": done}
    torch.save(state, f"{folder}/{name}.{rank}")

def step():
    global done
    optimizer.zero_grad()
    loss = model(torch.full((4,), (done + rank) % 5.0).to(model[0].bias)).square().sum()
    time.sleep(0.05 * rank)
    loss.backward()
    optimizer.step()
    done += 1
"""
LOOP = """
while not stop:
    step()
    if done == 3:
        print("running", flush=True)
"""
STYLES = {
    "every_rank_exits_at_once": """
stop = False
signal.signal(signal.SIGTERM, lambda *_: (save("last"), os._exit(0)))
{LOOP}""",
    "only_rank_0_has_a_handler": """
stop = False
if rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), save("last"), sys.exit()))
{LOOP}""",
    "only_rank_0_saves_a_sharded_optimizer": """
stop = False
if rank == 0:
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), save("last"), sys.exit()))
{LOOP}""",
    "flag_and_a_failing_peer": """
stop = []
signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
{LOOP}
if rank == 1:
    sys.exit(143)
time.sleep(2)
save("last")
""",
    "ctrl_c": """
stop = False
try:
    exec('''{LOOP}''')
except KeyboardInterrupt:
    save("last")
""",
}


def assert_is_training_alone(path):
    """The checkpoint holds what one process gets in as many steps as the script had counted."""
    saved = torch.load(path, map_location="cpu")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(saved["done"]):
        optimizer.zero_grad()
        x = torch.tensor([[(step + rank) % 5.0] * 4 for rank in range(2)], dtype=torch.float64)
        (model(x).square().sum() / 2).backward()
        optimizer.step()
    torch.testing.assert_close(saved["model"], model.state_dict())
    torch.testing.assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])
    return saved["done"]


@pytest.mark.parametrize("style", STYLES)
def test_rank_that_is_ahead_saves_a_whole_step(style, tmp_path):
    source = TRAINING + STYLES[style].format(LOOP=LOOP)
    hosts = 2 if style == "every_rank_exits_at_once" else None
    env = {"BYTESCHED_SHARD_OPTIMIZER": "sharded" in style}
    with start_script(source, 2, args=[tmp_path], hosts=hosts, env=env) as job:
        job.wait_for("running", 2)
        job.signal(signal.SIGINT if style == "ctrl_c" else signal.SIGTERM)
        done = job.finish()
    assert (tmp_path / "last.0").exists(), done.stderr
    assert len({assert_is_training_alone(path) for path in tmp_path.glob("last.*")}) == 1


def test_signal_at_any_moment_saves_a_whole_step_and_training_goes_on(tmp_path):
    source = """
import itertools, threading
saves = itertools.count()
signal.signal(signal.SIGUSR1, lambda *_: save(next(saves)))
step()
send = lambda *_: os.kill(os.getpid(), signal.SIGUSR1)
hook = model[2].weight.register_hook(send)  # in a backward pass
step()
hook.remove()
step()
late = lambda *_: time.sleep(0.3 * rank) or send()
hook = optimizer.register_step_pre_hook(late)  # in a step, with rank 0 a whole step ahead
step()
hook.remove()
step()
step()  # by now the handler has run; a signal that came sooner would merge with the last
timer = threading.Timer(0.01, send if rank == 1 else int)  # on one rank alone, which is behind
timer.start()
step()
timer.join()
for _ in range(2):
    step()
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
step()
try:  # a timeout is not held back
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    time.sleep(0.2)
except ZeroDivisionError:
    save("last")
"""
    done = run_script(TRAINING + source, 2, args=[tmp_path], timeout=120)
    assert done.returncode == 0, done.stderr
    steps = {path.name: assert_is_training_alone(path) for path in tmp_path.iterdir()}
    assert sorted(steps) == ["0.0", "0.1", "1.0", "1.1", "2.1", "last.0", "last.1"]
    assert steps["last.0"] == 10


RESUMABLE = """
import os, pathlib, sys, torch, bytesched
from torch import nn
from bytesched.torch import ScheduledOptimizer

def train(path, kill_at=None):
    torch.manual_seed(bytesched.rank())
    table = nn.Embedding(1024, 256)
    model = nn.Sequential(table, nn.Linear(256, 512), nn.BatchNorm1d(512), nn.Dropout(),
                          nn.Linear(512, 256), nn.Linear(256, 1024)).to(bytesched.device())
    model[-1].weight = table.weight
    optimizer = ScheduledOptimizer(torch.optim.AdamW(model.parameters()), model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for name, state in torch.load(path).items() if path.exists() else ():
        parts[name].load_state_dict(state)
    for step in range(scheduler.last_epoch, 6):
        torch.manual_seed(10 * step + bytesched.rank())
        tokens = torch.randint(1024, (4,)).to(bytesched.device())
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens.roll(1)).backward()
        if (step, bytesched.rank()) == (kill_at, 1):
            os.kill(os.getpid(), 9)
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        scheduler.step()
        if step % 3 == 2 and bytesched.rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)
            torch.save((model, optimizer), path.with_suffix(".whole"))

folder = pathlib.Path(sys.argv[1])
if (folder / "broken").exists():
    train(folder / "broken")
else:
    train(folder / "unbroken")
    train(folder / "broken", kill_at=4)
"""
WITHOUT_US = """
import sys, torch
sys.modules["bytesched"] = None
model, optimizer = torch.load(sys.argv[1] + ".whole", weights_only=False)
saved = torch.load(sys.argv[1])
model.load_state_dict(saved["model"])
optimizer.load_state_dict(saved["optimizer"])
print(type(optimizer).__name__, optimizer.param_groups[0]["params"][0] is model[0].weight)
"""


def test_killed_job_resumes_bit_for_bit_and_its_checkpoint_needs_no_bytesched(tmp_path):
    killed = run_script(RESUMABLE, 3, args=[tmp_path], timeout=120)
    assert re.search(r"rank 1 on \S+ was ended by signal 9", killed.stderr)
    assert torch.load(tmp_path / "broken")["scheduler"]["last_epoch"] == 3
    resumed = run_script(RESUMABLE, 3, args=[tmp_path], timeout=120)
    assert resumed.returncode == 0, resumed.stderr
    broken, unbroken = (torch.load(tmp_path / name) for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    plain = run_script(WITHOUT_US, None, args=[tmp_path / "broken"])
    assert plain.stdout == "AdamW True\n", plain.stderr
