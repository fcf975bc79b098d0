import time

import ml_dtypes
import numpy as np
import pytest

import bytesched
from bytesched import KVStore, UsageError, engine

RANKS = (1, 3)


def share(rank, round_, count=3000):
    return np.random.default_rng([rank, round_]).normal(size=(count // 3, 3))


@pytest.mark.parametrize("op", ["push_pull", "allreduce"])
def test_a_pull_sees_every_push_of_its_round(world_size, op):
    rank, store = bytesched.rank(), KVStore(partition=4096, op=op)
    for key in ("a", 7):
        store.init(key, share(rank, 99))
    np.testing.assert_array_equal(store.pull("a"), share(0, 99))
    out = np.empty((3, 1000)).T
    for round_ in range(3):
        time.sleep(0.01 * (rank == round_))
        for key in ("a", 7)[:: -1 if rank % 2 else 1]:
            value = share(rank, round_) * (key == 7 or 2)
            store.push(key, value, priority=key == 7)
            value[:] = np.nan
        expected = sum(share(r, round_) for r in range(world_size))
        np.testing.assert_allclose(store.pull(7, out), expected, atol=1e-12)
        np.testing.assert_allclose(store.pull("a"), 2 * expected, atol=1e-12)


def test_updater_runs_once_a_round_on_one_rank(world_size):
    calls = []

    def update(key, mean, stored):
        calls.append(key)
        if key:
            return stored / 2 - mean
        stored /= 2
        stored -= mean

    store, expected = KVStore(update, combine="mean", partition=4096), share(0, 99)
    for key in range(3):
        store.init(key, expected)
    for round_ in range(4):  # without a pull in between
        expected = expected / 2 - sum(share(r, round_) for r in range(world_size)) / world_size
        for key in range(3):
            store.push(key, share(bytesched.rank(), round_))
    for key in range(3):
        np.testing.assert_allclose(store.pull(key), expected, atol=1e-12)
    counts = bytesched.allgather(np.bincount(calls, minlength=3))
    assert counts.sum(0).tolist() == counts.max(0).tolist() == [4, 4, 4]
    assert counts.sum(1).tolist() == [12 // world_size] * world_size


def test_an_owner_serves_from_inside_a_barrier(world_size):
    store = KVStore(lambda _, pushed, stored: stored + pushed)
    store.init("count", np.array(0))
    for _ in range(2):
        store.push("count", np.array(1))
    if bytesched.rank() == world_size - 1:
        assert store.pull("count") == 2 * world_size
    bytesched.barrier()


def test_engine_arrays_wait_only_when_read(world_size):
    store, weight = KVStore(lambda _, gradient, w: w - gradient), engine.Parameter([1.0, 2.0])
    store.init("w", weight)
    if bytesched.rank() == 1:
        bytesched.barrier()  # the others get here only if their calls return without this rank
    store.push_pull("w", [weight * 2, weight.detach()], out=weight)
    doubled, pulled = weight * 2, store.pull("w")
    if bytesched.rank() != 1:
        bytesched.barrier()
    expected = np.array([1.0, 2.0]) * (1 - 3 * world_size)
    np.testing.assert_equal([pulled.numpy(), doubled.numpy()], [expected, 2 * expected])


def test_pytorch_tensors_in_lists(world_size):
    import torch

    kinds = set()
    store = KVStore(lambda _, pushed, stored: kinds.add(type(pushed)) or stored.add_(pushed))
    store.init("w", torch.ones(2, 3, dtype=torch.bfloat16))
    outs = [torch.nn.Parameter(torch.zeros(2, 3)), np.zeros((2, 3), ml_dtypes.bfloat16)]
    store.push_pull("w", [torch.ones(3, 2).T, torch.full((2, 3), 2.0)], outs)
    expected = torch.full((2, 3), 1.0 + 3 * world_size)
    assert torch.equal(outs[0], expected)
    assert outs[1].tolist() == expected.tolist()
    assert store.pull("w").dtype == torch.bfloat16
    assert kinds <= {torch.Tensor}


def test_either_byte_order(world_size):
    store, value = KVStore(), np.arange(3, dtype=np.dtype("f4").newbyteorder())
    store.init("w", value)
    assert store.push_pull("w", value, out=value).tolist() == [0, world_size, 2 * world_size]


def test_mistakes_are_named_and_use_up_no_round(world_size):
    store = KVStore(combine="max")
    store.init("n", np.zeros(2, int))
    for call, message in [
        (lambda: store.push("m", np.zeros(2)), "no key 'm'"),
        (lambda: store.pull("m"), "no key 'm'"),
        (lambda: store.init("n", np.zeros(2)), "already has the key 'n'"),
        (lambda: store.push("n", np.zeros(3, int)), r"shape \(2,\), but is pushed with shape \(3,"),
        (lambda: store.push_pull("n", np.zeros(2, int), np.zeros(1)), "is pulled with shape"),
        (lambda: store.push("n", np.zeros(2)), "from float64 into int64"),
        (lambda: store.push("n", []), "Expected an array"),
        (lambda: KVStore(combine="median"), "'median'"),
    ]:
        if bytesched.rank() == 0:
            with pytest.raises(UsageError, match=message):
                call()
    assert store.push_pull("n", np.full(2, bytesched.rank())).tolist() == [world_size - 1] * 2


@pytest.mark.mpi(min_size=2)
def test_ranks_that_init_differently_are_refused():
    store, odd = KVStore(), bytesched.rank() == 1
    with pytest.raises(UsageError, match=r"rank 1: the value of 'w' is float64 of shape \(3,\)"):
        store.init("w", np.zeros(2 + odd))
    with pytest.raises(UsageError, match="rank 1: the key is 'v', but 'w' on rank 0"):
        store.init("v" if odd else "w", np.zeros(2))
