"""The GPU transports on real ranks, over the double: the shared cases, and what only it shows."""

import json
import threading
from pathlib import Path

import double
import ml_dtypes
import numpy as np
import pytest
from array_cases import *  # noqa: F403
from array_cases import start, to_gpu

import bytesched
from bytesched.comm import world

RANKS = (2, 3)
TIMEOUT_S = 20


@pytest.fixture(autouse=True)
def nccl():
    double.install_cupy()
    bytesched.barrier()
    double.nccl.launches.clear()
    return double.nccl


@pytest.fixture
def held(nccl):
    """NCCL's stream is stuck, and the credit is used up, until this is set."""
    job, go = world(), threading.Event()
    job.link.fixed_credit_bytes = 16_000
    start(to_gpu(np.ones(1)), to_gpu(np.ones(1))).wait()
    double.lazy.BY_POINTER[job.gpus._collectives._launcher.stream].put(go.wait)
    blocker = start(to_gpu(np.ones(4000)), to_gpu(np.ones(4000)))
    job.wait_until(lambda: blocker.fence)
    nccl.launches.clear()
    yield go
    job.link.fixed_credit_bytes = None


def release(go, transfers):
    """Once the leader has heard of all `transfers`."""
    last = start(to_gpu(np.ones(1)), to_gpu(np.ones(1)), backend="mpi")  # passes the same queues
    last.wait()
    bytesched.barrier()
    go.set()
    for transfer in transfers:
        transfer.wait()


def test_nccl_is_chosen_with_no_setting(nccl):
    start(to_gpu(np.ones(7)), to_gpu(np.ones(7))).wait()
    assert nccl.launches == [[("allReduce", 7, nccl.NCCL_FLOAT64, nccl.NCCL_AVG, None)]]


def test_the_most_urgent_goes_first_and_small_launches_are_grouped(nccl, held):
    counts = [5, 2, 7, 1, 4, 6, 3]
    transfers = [start(to_gpu(np.ones(n)), to_gpu(np.ones(n)), {"priority": n}) for n in counts]
    release(held, transfers)
    assert [[call.count for call in group] for group in nccl.launches] == [sorted(counts)]


def test_pushes_go_before_pulls(nccl, held):
    plan = {"inspect": lambda *_: None, "pull_priority": 1e6}
    transfers = [start(to_gpu(np.ones(1800)), to_gpu(np.ones(1800)), plan) for _ in range(3)]
    release(held, transfers)
    names = [call.name for group in nccl.launches for call in group]
    assert names == 3 * ["reduceScatter"] + 3 * ["allGather"]


def test_agreement_takes_one_note_for_all_partitions(monkeypatch, nccl):
    link, told = world().link, []
    tell = link.tell
    monkeypatch.setattr(link, "tell", lambda peer, note: (told.append(note[0]), tell(peer, note)))
    start(to_gpu(np.ones(9600)), to_gpu(np.ones(9600)), partition=3840).wait()
    assert sum(map(len, nccl.launches)) == 20
    assert told.count("nccl announce") == (bytesched.rank() > 0)
    assert {kind for kind in told if "nccl" in kind} <= {"nccl announce", "nccl launch"}


def test_avatars_are_sent_from_their_own_memory(monkeypatch, nccl):
    pointers, all_reduce = [], nccl.NcclCommunicator.allReduce

    def noting(comm, send, receive, *rest):
        pointers.append((send, receive))
        all_reduce(comm, send, receive, *rest)

    monkeypatch.setattr(nccl.NcclCommunicator, "allReduce", noting)
    source, out = to_gpu(np.ones(960)), to_gpu(np.ones(960))
    start(source, out, partition=3840).wait()
    assert pointers == [(source.data.ptr + at, out.data.ptr + at) for at in (0, 3840)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_means_of_halves_neither_overflow_nor_lean(dtype):
    big = to_gpu(np.full(10, 60000, dtype))
    start(big, big).wait()
    np.testing.assert_allclose(big.get().astype(float), 60000, rtol=0.01)
    every = [np.random.default_rng(r).uniform(1, 9, 9999) for r in range(bytesched.size())]
    mine = to_gpu(every[bytesched.rank()].astype(dtype))
    start(mine, mine).wait()
    assert mine.get().astype(float).mean() == pytest.approx(np.mean(every), rel=3e-4)


def test_staging_sends_one_partition_while_it_copies_the_next(monkeypatch):
    job, events = world(), []
    download, reduce = double.cupy.MemoryPointer.copy_to_host_async, job.reduce
    first_sent = threading.Event()

    def downloading(pointer, *args):
        assert not events or first_sent.wait(10)
        events.append("copy")
        download(pointer, *args)

    def reducing(key, source, out, plan):
        if isinstance(out, np.ndarray):
            events.append("send")
            first_sent.set()
        return reduce(key, source, out, plan)

    monkeypatch.setattr(double.cupy.MemoryPointer, "copy_to_host_async", downloading)
    monkeypatch.setattr(job, "reduce", reducing)
    start(to_gpu(np.ones(300)), to_gpu(np.ones(300)), backend="mpi", partition=800).wait()
    assert events[:3] == ["copy", "send", "copy"]


def test_cupy_has_the_functions_that_the_cases_reached():
    known = json.loads(Path(__file__).with_name("cupy_api.json").read_text())["functions"]
    assert double.cupy.dispatched <= set(known.split())
