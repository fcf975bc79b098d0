"""CuPy arrays on both routes, against values that every rank can work out alone."""

import importlib
import time
import weakref
from itertools import chain

import numpy as np
import pytest
from rig import write_late

import bytesched
from bytesched import arrays, engine
from bytesched.comm import Plan, world
from bytesched.settings import resolve

both_routes = pytest.mark.parametrize("backend", ["nccl", "mpi"])


def to_gpu(values):
    return importlib.import_module("cupy").array(values)


def values(rank, count, dtype=np.float64):
    numbers = np.random.default_rng(rank).normal(size=(2, count))
    return (numbers[0] + 1j * numbers[1] if np.dtype(dtype).kind == "c" else numbers[0]).astype(
        dtype
    )


def start(source, out, plan=None, key=None, **settings):
    job = world()
    plan = Plan("test", settings=resolve(job.settings, **settings), **(plan or {}))
    source = None if source is None else arrays.flat_view(source)
    return job.reduce(key or job.channel(), source, arrays.flat_view(out), plan)


@both_routes
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
def test_mean_of_values_that_do_not_exist_yet(world_size, backend, dtype):
    for count in (0, 1, 5003):
        every = [values(rank, count, dtype) for rank in range(world_size)]
        mine = to_gpu(every[bytesched.rank()])
        source, out = to_gpu(np.full(count, np.nan, dtype)), to_gpu(np.full(count, np.nan, dtype))
        write_late(source, mine)
        start(source, out, backend=backend, partition=8192).wait()
        tolerance = 8 * np.finfo(dtype).eps
        np.testing.assert_allclose(out.get(), np.mean(every, axis=0), tolerance, tolerance)
        np.testing.assert_array_equal(source.get(), every[bytesched.rank()])


@both_routes
def test_result_lands_after_kernels_that_still_use_its_memory(world_size, backend):
    rank = bytesched.rank()
    source, out, stale = (to_gpu(np.full(100, value)) for value in (1.0, 0.0, np.nan))
    write_late(out, stale)
    start(source if rank else None, out, {"op": "sum"}, backend=backend).wait()
    assert set(out.get()) == {world_size - 1}


def test_staging_gives_the_bits_of_the_host_route():
    mine = values(bytesched.rank(), 20_001, np.float16)
    on_gpu = to_gpu(mine)
    start(on_gpu, on_gpu, backend="mpi", partition=6000).wait()
    np.testing.assert_array_equal(on_gpu.get(), bytesched.allreduce(mine))


@both_routes
def test_any_order_on_each_rank_with_missing_values(world_size, backend):
    rank, channel, outs = bytesched.rank(), world().channel(), {}
    for index in np.random.default_rng(rank).permutation(12).tolist():
        time.sleep(0.001 * rank)
        count = 100 + 700 * index
        source = None if index % 5 == rank else to_gpu(np.full(count, index + rank, np.float32))
        out = to_gpu(np.full(count, np.nan, np.float32))
        plan = {"op": "sum", "priority": index}
        settings = {"backend": backend, "partition": 16384}
        outs[index] = out, start(source, out, plan, (channel, index), **settings)
    for index, (out, transfer) in outs.items():
        transfer.wait()
        assert set(out.get()) == {sum(index + r for r in range(world_size) if index % 5 != r)}


@both_routes
@pytest.mark.parametrize("count", [1, 4099])
@pytest.mark.parametrize("in_place", [False, True])
def test_owners_see_every_element_once_before_the_pulls(world_size, backend, count, in_place):
    expected = np.mean([values(rank, count) for rank in range(world_size)], axis=0)
    source, seen = to_gpu(values(bytesched.rank(), count)), []
    out = source if in_place else to_gpu(np.zeros(count))
    plan = {"inspect": lambda at, part: seen.append((at, part.copy())), "pull_priority": 9}
    transfer = start(source, out, plan, backend=backend, partition=8192)
    transfer.owned.wait()
    mine = [(at, arrays.to_host(part)) for at, part in seen]
    parts = sorted(
        chain(*world().gather(world().channel(), mine)),
        key=lambda part: part[0],
    )
    np.testing.assert_allclose(np.concatenate([part for _, part in parts]), expected, atol=1e-14)
    transfer.wait()
    np.testing.assert_allclose(out.get(), expected, atol=1e-14)


@both_routes
def test_without_pulls_each_owner_alone_gets_its_partition(world_size, backend):
    out = to_gpu(np.full(40, -1.0))
    plan = {"op": "sum", "pull": False, "cuts": (0, 10, 20, 30, 40), "turn": 1}
    start(to_gpu(np.ones(40)), out, plan, backend=backend).wait()
    mine = [(1 + index) % world_size == bytesched.rank() for index in range(4)]
    np.testing.assert_array_equal(out.get(), np.repeat(np.where(mine, world_size, -1), 10))


@both_routes
def test_first_is_the_value_of_the_lowest_rank_that_has_one(backend):
    rank = bytesched.rank()
    out = to_gpu(np.full(3001, rank, np.int16))
    start(out if rank else None, out, {"op": "first"}, backend=backend, partition=2048).wait()
    assert set(out.get()) == {1}


@both_routes
def test_arrays_outlive_their_transfer_and_no_more(world_size, backend):
    job, source, out = world(), to_gpu(np.ones(9000)), to_gpu(np.zeros(9000))
    view = arrays.gpu_of(source).view
    plan = Plan("test", "sum", settings=resolve(job.settings, backend=backend))
    transfer, alive = job.reduce(job.channel(), view(source), view(out), plan), weakref.ref(source)
    del source
    for _ in range(8):
        to_gpu(np.full(9000, np.nan))  # would take its memory
    transfer.wait()
    assert set(out.get()) == {world_size}
    bytesched.barrier()
    assert alive() is None


def test_array_calls_keep_to_the_gpu(world_size):
    every = np.stack([values(rank, 6000).reshape(60, 100) for rank in range(world_size)])
    mine = to_gpu(every[bytesched.rank()]).T
    handle = bytesched.allreduce_async(mine, op="sum")
    np.testing.assert_allclose(bytesched.allreduce(mine).get(), every.mean(0).T, atol=1e-14)
    np.testing.assert_allclose(handle.wait().get(), every.sum(0).T, atol=1e-14)
    np.testing.assert_array_equal(bytesched.allreduce(mine, op="max").get(), every.max(0).T)
    np.testing.assert_array_equal(bytesched.broadcast(mine, root=1).get(), every[1].T)
    np.testing.assert_array_equal(bytesched.allgather(mine).get(), every.transpose(0, 2, 1))
    with pytest.raises(bytesched.UsageError, match="on a GPU"):
        bytesched.allreduce(mine if bytesched.rank() else mine.get())


def _train_engine(move, batches, wrap):
    rng = np.random.default_rng(0)
    shapes = {"w1": (20, 64), "b1": (64,), "w2": (64, 5), "b2": (5,)}
    p = {name: engine.Parameter(move(rng.normal(size=shape) / 8)) for name, shape in shapes.items()}
    optimizer = wrap(engine.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01))
    for x, labels in batches:
        optimizer.zero_grad()
        logits = engine.relu(engine.array(move(x)) @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
        engine.cross_entropy(logits, engine.array(move(labels))).backward()
        optimizer.step()
    return {name: parameter.numpy() for name, parameter in p.items()}


@both_routes
def test_engine_trains_on_cupy_as_one_process_does_on_numpy(world_size, backend):
    rng = np.random.default_rng(1)
    rows = 4 * world_size
    batches = [(rng.normal(size=(rows, 20)), rng.integers(5, size=rows)) for _ in range(3)]
    expected = _train_engine(np.array, batches, lambda optimizer: optimizer)
    mine = slice(bytesched.rank(), None, world_size)
    trained = _train_engine(
        to_gpu,
        [(x[mine], labels[mine]) for x, labels in batches],
        lambda optimizer: engine.ScheduledOptimizer(optimizer, backend=backend, partition=4096),
    )
    for name, weights in trained.items():
        np.testing.assert_allclose(weights, expected[name], atol=1e-12)
