"""The array calls and reductions, against values that every rank can work out alone."""

import time

import ml_dtypes
import numpy as np
import pytest

import bytesched
from bytesched.comm import Plan, world
from bytesched.core import Topology
from bytesched.settings import resolve

RANKS = (1, 2, 3, 4)
OPS = ("push_pull", "allreduce")


def values(rank, count, dtype=np.float32):
    return np.random.default_rng(rank).normal(size=count).astype(dtype)


def reduce(source, out, plan=None, **settings):
    job = world()
    plan = Plan("test", settings=resolve(job.settings, **settings), **(plan or {}))
    return job.reduce(job.channel(), source, out, plan)


def reduced(source, **options):
    out = np.empty_like(source)
    reduce(source, out, **options).wait()
    return out


@pytest.mark.parametrize("count", [0, 1, 7, 3000, 700_001])
@pytest.mark.parametrize("op", ["mean", "sum", "max", "min"])
def test_allreduce(world_size, op, count):
    every = np.stack([values(rank, count, np.float64) for rank in range(world_size)])
    mine = every[bytesched.rank()].copy()
    result = bytesched.allreduce(mine, op=op)
    np.testing.assert_allclose(result, getattr(every, op)(axis=0), rtol=1e-14, atol=1e-14)
    np.testing.assert_array_equal(mine, every[bytesched.rank()])


def test_numbers_and_strided_arrays(world_size):
    rank = bytesched.rank()
    assert bytesched.allreduce(rank) == (world_size - 1) / 2
    assert bytesched.allreduce(True, op="sum") == world_size
    assert bytesched.allreduce(1j * rank, op="sum") == 1j * sum(range(world_size))
    grid = np.arange(6000).reshape(60, 100).T[::2]
    np.testing.assert_array_equal(bytesched.allreduce(grid, op="sum"), grid * world_size)
    swapped = grid.astype(grid.dtype.newbyteorder())
    np.testing.assert_array_equal(bytesched.allreduce(swapped, op="sum"), grid * world_size)


@pytest.mark.parametrize("count", [3, 400_000])
def test_broadcast_and_allgather(world_size, count):
    every = np.stack([values(rank, count) for rank in range(world_size)])
    mine, last = every[bytesched.rank()], world_size - 1
    np.testing.assert_array_equal(bytesched.broadcast(mine, root=last), every[last])
    np.testing.assert_array_equal(bytesched.allgather(mine), every)
    sent = {"rank": bytesched.rank(), "text": "x" * count}
    assert bytesched.broadcast_object(sent, root=last) == {**sent, "rank": last}


def test_async_calls_take_a_copy_and_end_in_any_order(world_size):
    x = np.ones(300_000)
    handles = [bytesched.allreduce_async(x * i, op="sum", priority=-i) for i in range(5)]
    handles += [bytesched.broadcast_async(x), bytesched.allgather_async(x)]
    x[:] = np.nan
    results = [handle.wait() for handle in reversed(handles)][::-1]
    assert [np.unique(r).item() for r in results] == [i * world_size for i in range(5)] + [1, 1]
    assert all(handle.done() for handle in handles)


@pytest.mark.mpi(min_size=2)
def test_mismatched_calls_fail_on_every_rank_and_the_job_goes_on(world_size):
    with pytest.raises(bytesched.UsageError, match=r"rank 1 called .* shape \(9000,\)"):
        bytesched.allreduce(np.ones(9000 if bytesched.rank() == 1 else 2))
    assert bytesched.allreduce(1, op="sum") == world_size


def test_bad_arguments_are_named():
    with pytest.raises(bytesched.UsageError, match="'median'"):
        bytesched.allreduce(1.0, op="median")
    with pytest.raises(bytesched.UsageError, match="root is 9"):
        bytesched.broadcast(1.0, root=9)
    with pytest.raises(bytesched.UsageError, match="broadcast_object"):
        bytesched.allreduce("text")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_summed_in_fp32(world_size, dtype, op):
    big = np.full(5000, 60000 if dtype is np.float16 else 257, dtype)
    np.testing.assert_array_equal(reduced(big, op=op), big)
    every = [values(rank, 5000, dtype).astype(np.float64) for rank in range(world_size)]
    result = reduced(values(bytesched.rank(), 5000, dtype), op=op)
    assert np.mean(result == np.mean(every, axis=0).astype(dtype)) > 0.999


@pytest.mark.parametrize("partition", [100, 4096, 1 << 20])
def test_push_pull_sums_in_rank_order_at_any_partition_size(world_size, partition):
    total = values(0, 20_001)
    for rank in range(1, world_size):
        total += values(rank, 20_001)
    mine = values(bytesched.rank(), 20_001)
    reduce(mine, mine, partition=partition, credit=8192).wait()
    np.testing.assert_array_equal(mine, total / np.float32(world_size))


@pytest.mark.parametrize("op", OPS)
def test_late_ranks_in_any_order_with_missing_values(world_size, op):
    job, rank = world(), bytesched.rank()
    channel = job.channel()
    settings = resolve(job.settings, op=op, partition=16384)
    transfers = {}
    for index in np.random.default_rng(rank).permutation(12).tolist():
        time.sleep(0.002 * rank)
        source = None if index % 5 == rank else np.full(30_000, index + rank, np.float32)
        plan = Plan("test", "sum", priority=index, settings=settings, turn=index)
        transfers[index] = job.reduce((channel, index), source, np.empty(30_000, np.float32), plan)
    for index, transfer in transfers.items():
        transfer.wait()
        expected = sum(index + r for r in range(world_size) if index % 5 != r)
        assert np.unique(transfer.out).item() == expected


def test_a_fixed_owner_alone_gets_the_result(world_size):
    out = np.full(50_000, -1.0)
    plan = {"op": "sum", "owner": world_size - 1, "pull": False}
    reduce(np.ones(50_000), out, plan, partition=65536).wait()
    assert np.unique(out).item() == (world_size if bytesched.rank() == world_size - 1 else -1)


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("hosts", ["aabb", "abab", "abbb", "abcc"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("plan", [{}, {"inspect": lambda *_: None}], ids=["exchange", "owners"])
def test_hosts_sum_first_whatever_the_partition(monkeypatch, world_size, hosts, dtype, plan):
    topology = Topology(hosts[:world_size])
    bytesched.barrier()
    monkeypatch.setattr(world()._push_pull, "_topology", topology)
    wide = [values(rank, 9001, dtype).astype(np.float32) for rank in range(world_size)]
    total = sum(sum(wide[rank] for rank in host) for host in topology.hosts)
    for partition in (1000, 1 << 20):
        mine = values(bytesched.rank(), 9001, dtype)
        reduce(mine, mine, plan, partition=partition).wait()
        np.testing.assert_array_equal(mine, (total / np.float32(world_size)).astype(dtype))


@pytest.mark.mpi(min_size=2)
def test_encodings_save_bytes_and_change_no_bit():
    rank, link = bytesched.rank(), world().link
    mine = values(rank, 400_000).reshape(-1, 100)
    if rank:  # rank 0 cannot narrow its values, which must not matter
        mine = mine.astype(ml_dtypes.bfloat16).astype(np.float32)
    mine[np.arange(len(mine)) % 40 != rank] = 0
    mine = mine.ravel()
    before = link.sent_bytes
    plain = reduced(mine, encodings=False)
    between = link.sent_bytes
    assert reduced(mine).tobytes() == plain.tobytes()
    assert link.sent_bytes - between < (between - before) / 4
