"""PyTorch over the double: the shared cases, and what only it shows."""

import atexit
import gc
import threading
import time

import double
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from double import lazy, nccl, torch_cuda  # noqa: E402
from torch_cases import *  # noqa: E402, F403
from torch_cases import build, flat, loss_of, ones, train  # noqa: E402

import bytesched  # noqa: E402
from bytesched.comm import world  # noqa: E402
from bytesched.torch import ScheduledOptimizer  # noqa: E402

RANKS = (3,)
TIMEOUT_S = 30
ENV = {"CUDA_VISIBLE_DEVICES": ""}
# The double leaves a function mode on each of our threads. PyTorch frees it after the thread has
# been joined, and aborts if the interpreter is finalising by then.
atexit.register(time.sleep, 0.5)


@pytest.fixture(autouse=True, scope="module")
def installed():
    """Gloo passes for the script's NCCL, and its all-reduces are logged with our launches."""
    double.install_cupy()
    double.install_torch()
    all_reduce = dist.ProcessGroup.allreduce

    def logged(group, *args):
        ours = world().gpus._collectives._launcher
        assert ours is None or lazy.BY_POINTER[ours.stream].mark().passed.is_set()
        if group.size() == bytesched.size():
            nccl.launches.append("the script's")
        return all_reduce(group, *args)

    dist.ProcessGroup.allreduce = logged
    dist.get_backend_config = lambda group: "cuda:nccl"


@pytest.fixture(scope="module")
def process_group(installed):
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def names():
    return {call.name for group in nccl.launches for call in group}


def test_clipping_turns_all_reduce_into_push_and_pull():
    nccl.launches.clear()
    train()
    assert "allReduce" in names() and "reduceScatter" not in names()
    train(clip=True)
    assert {"reduceScatter", "allGather"} <= names()


def test_two_communicators_have_one_order(process_group):
    bytesched.barrier()
    nccl.launches.clear()
    works = []
    train(after=lambda _: works.append(dist.all_reduce(ones(), async_op=True)), credit=4096)
    for work in works:
        work.wait()
    bytesched.barrier()
    logs = world().gather(world().channel(), nccl.launches)
    assert logs[0].count("the script's") == len(works) and all(log == logs[0] for log in logs)


def wrapped():
    gc.collect()  # or the parameters of earlier tests count as unused, which is waited for
    model, optimizer = build()
    return model, ScheduledOptimizer(optimizer, model)


def test_the_stream_waits_for_nccl_where_the_host_need_not(monkeypatch):
    model, optimizer = wrapped()
    ours, go = world().gpus._collectives._launcher.stream, threading.Event()
    lazy.BY_POINTER[ours].put(go.wait)
    wait_event = torch_cuda.Stream.wait_event

    def waiting(stream, event):
        go.set()  # NCCL stays stuck unless a stream is made to wait for it
        wait_event(stream, event)

    monkeypatch.setattr(torch_cuda.Stream, "wait_event", waiting)
    loss_of(model, 0, bytesched.rank()).backward()
    optimizer.step()
    assert len(set(world().gather(world().channel(), flat(model).numpy().tobytes()))) == 1


def test_updates_run_on_the_stream_of_backward_and_other_streams_wait(monkeypatch):
    model, optimizer = wrapped()
    home, reader, follower = (torch_cuda.Stream() for _ in range(3))
    time.sleep(0.2 * (bytesched.rank() == 1))  # so that the others' updates are pending
    with torch_cuda.stream(home):
        loss_of(model, 0, bytesched.rank()).backward()
        optimizer.step()
    if not optimizer.stats()["overlapped_steps"]:
        return
    follower.wait_stream(home)
    sgd, used = torch.Tensor.add_, set()
    noting = lambda *a, **k: used.add(torch_cuda.current_stream()) or sgd(*a, **k)  # noqa: E731
    monkeypatch.setattr(torch.Tensor, "add_", noting)
    torch_cuda.waits.clear()
    with torch_cuda.stream(reader):
        flat(model)
    assert used == {home}
    assert {(reader, home), (follower, home)} <= set(torch_cuda.waits)


def test_gradients_travel_in_a_few_large_launches():
    gc.collect()
    model = torch.nn.ParameterList(torch.zeros(1 << 16) for _ in range(48))  # 256 KiB each
    optimizer = ScheduledOptimizer(torch.optim.SGD(model.parameters(), 1.0), model)
    bytesched.barrier()
    nccl.launches.clear()
    sum(weight.sum() * bytesched.rank() for weight in model).backward()
    optimizer.step()
    assert flat(model).eq(-1).all()
    assert sum(map(len, nccl.launches)) == 3
    assert optimizer.stats()["partition"] == 16 << 20
