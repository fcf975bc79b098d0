"""The examples, the manual and the endings, each as a job of its own."""

import re

import numpy as np
import pytest
from ranks import ROOT, run_script

from bytesched import engine

NO_EXTRAS = "import sys; assert not {'torch', 'sklearn', 'cupy'} & set(sys.modules)"
TRAINING = """
import numpy as np, bytesched
from bytesched import engine
weight = engine.Parameter(np.ones(1 << 18))
optimizer = engine.ScheduledOptimizer(engine.SGD({"weight": weight}, lr=0.1))
def step():
    optimizer.zero_grad()
    (weight * weight).sum().backward()
    optimizer.step()
step()
"""


def run_example(name, ranks):
    done = run_script((ROOT / "examples" / name).read_text() + NO_EXTRAS, ranks)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].rpartition(" ")


@pytest.mark.parametrize("ranks", [None, 2])
def test_mlp_example_learns_on_the_base_install(ranks):
    label, _, accuracy = run_example("numpy_mlp.py", ranks)
    assert label == "accuracy"
    assert 0.95 <= float(accuracy) <= 1


def test_store_example_finds_the_slopes():
    assert float(run_example("kvstore.py", 3)[-1]) < 0.01


def test_the_manual_runs(tmp_path):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engine.md").read_text(), re.DOTALL)
    done = run_script("\n".join([*snippets, "print('ran')"]), 2, cwd=tmp_path)
    assert (done.returncode, done.stdout.count("ran")) == (0, 2), done.stderr


def test_a_rank_that_ends_right_after_a_push_still_serves_its_keys():
    ending = """
store = bytesched.KVStore(lambda key, pushed, stored: stored + pushed)
store.init("w", np.zeros(1 << 18))
step()
for _ in range(3):
    store.push("w", np.ones(1 << 18))
if bytesched.rank() == 1:
    print(store.pull("w").mean(), round(weight.numpy().mean(), 6))
"""
    done = run_script(TRAINING + ending, 2)
    assert (done.returncode, done.stdout) == (0, "6.0 0.64\n"), done.stderr


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("optimizer.lr += bytesched.rank(); step()", "rank 1: lr is 1.1, but 0.1 on rank 0"),
        ("if bytesched.rank() == 0: step()", "rank 1 finished while rank 0 still needs it"),
    ],
)
def test_ranks_that_drift_apart_end_the_job(ending, message):
    done = run_script(TRAINING + ending, 2)
    assert done.returncode != 0
    assert message in done.stderr


def test_a_preemption_handler_saves_whole_steps_from_inside_an_operation(tmp_path):
    ending = """
import signal, sys
def save(*_):
    engine.save(f"{bytesched.rank()}.npz", optimizer.parameters, optimizer)
    sys.exit()
def preempt(name, *_):
    # Rank 1 is in the backward pass whose gradient rank 0's update then waits for.
    if name == ("update weight", "multiply backward")[bytesched.rank()]:
        signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, save)
optimizer.synchronize()
with engine.monitor(preempt):
    step()
    optimizer.synchronize()
"""
    done = run_script(TRAINING + ending, 2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for rank, expected in enumerate([0.64, 0.8]):
        weight = engine.Parameter(np.zeros(1 << 18))
        engine.load(tmp_path / f"{rank}.npz", {"weight": weight})
        np.testing.assert_allclose(weight.numpy(), expected)
