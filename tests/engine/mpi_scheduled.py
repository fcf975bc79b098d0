"""Scheduled training against one process that averages every rank's loss itself."""

import contextlib
import gc
import time

import numpy as np
import pytest

import bytesched
from bytesched import engine as E
from bytesched.comm import world

RANKS = (1, 2, 3)
SHAPES = {"w0": (6, 40), "b0": (40,), "w1": (40, 40), "b1": (40,), "w2": (40, 3), "scale": ()}
SHAPES |= {"rare": (40, 40), "rare bias": (40,), "never": (40,), "empty": (0, 2)}
PARTITION = 4096  # smaller than the large weights
several = pytest.mark.mpi(min_size=2)


def make(seed=0):
    rng = np.random.default_rng(seed)
    return {name: E.Parameter(rng.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}


def loss_of(p, step, rank, branch=False):
    rng = np.random.default_rng([step, rank])
    hidden = E.tanh(rng.normal(size=(4, 6)) @ p["w0"] + p["b0"])
    if branch:
        hidden = hidden @ p["rare"] + p["rare bias"]
    hidden = E.relu(hidden @ p["w1"] + p["b1"]) @ p["w1"].T
    logits = hidden @ p["w2"] * p["scale"] + p["empty"].sum()
    return E.cross_entropy(logits, rng.integers(3, size=4))


def sgd(parameters, **options):
    return E.SGD(parameters, 0.1, 0.9, weight_decay=0.01, **options)


def compare(loop, optimizer=sgd, **settings):
    """Run `loop(parameters, optimizer, backward)` both ways. `backward` takes a rank's loss."""
    rank, size = bytesched.rank(), bytesched.size()

    def alone(loss_on):
        losses = [loss for r in range(size) if (loss := loss_on(r)) is not None]
        (sum(losses) / size).backward()

    def together(loss_on):
        if rank == size - 1:
            time.sleep(0.005)  # or a stale read would pass by luck
        if (loss := loss_on(rank)) is not None:
            loss.backward()

    expected, found = make(), make(seed=rank)
    reference = optimizer(expected)
    reference.no_sync = contextlib.nullcontext
    loop(expected, reference, alone)
    scheduled = E.ScheduledOptimizer(optimizer(found), **{"partition": PARTITION, **settings})
    loop(found, scheduled, together)
    for name in SHAPES:
        np.testing.assert_allclose(found[name].numpy(), expected[name].numpy(), 1e-9, 1e-12)
    flat = np.concatenate([p.numpy().ravel() for p in found.values()])
    assert (bytesched.allgather(flat) == flat).all()
    return flat


def plain_loop(p, optimizer, backward):
    for step in range(4):
        optimizer.lr *= 0.9
        backward(lambda rank, step=step: loss_of(p, step, rank))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("settings", [{}, {"op": "allreduce"}, {"order": "fifo"}], ids=str)
def test_weights_equal_single_process_training(settings):
    compare(plain_loop, **settings)


def test_bits_do_not_depend_on_the_partition_size():
    def adam(parameters):
        return E.Adam(parameters, 0.01, clip_norm=0.1, clip_value=0.01, grad_scale=0.5)

    results = [compare(plain_loop, adam, partition=size) for size in (1024, 1 << 20)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("op", ["push_pull", "allreduce"])
@pytest.mark.parametrize("synced", ["each", "last", "none"])
def test_accumulation_with_a_branch_that_few_passes_take(synced, op):
    def loop(p, optimizer, backward):
        for step in range(4):
            optimizer.zero_grad()
            for part in range(step + 1):
                quiet = synced == "none" or (synced == "last" and part < step)
                seed, taker = 10 * step + part, (step - part) % 4
                with optimizer.no_sync() if quiet else contextlib.nullcontext():
                    backward(lambda r, s=seed, t=taker: loss_of(p, s, r, branch=r == t))
            optimizer.step()
        assert p["never"].grad is None

    compare(loop, op=op)


def test_reads_and_writes_between_calls():
    def loop(p, optimizer, backward):
        p["w0"].requires_grad = False
        for step in range(5):
            optimizer.zero_grad()
            backward(lambda rank, step=step: loss_of(p, step, rank))
            p["w1"].grad *= 1 / abs(p["b1"].grad).max().item()
            if step != 2:
                optimizer.step()
            p["w2"].assign(E.minimum(p["w2"], 0.2))
            p["w0"].requires_grad = step > 0

    compare(loop)


def test_a_rank_without_a_batch_counts_as_zero():
    def loop(p, optimizer, backward):
        for step in range(3):
            optimizer.zero_grad()
            backward(lambda r, step=step: None if r == step + 1 else loss_of(p, step, r))
            optimizer.step()

    compare(loop)


def test_optimizers_may_be_several_and_be_replaced():
    def loop(p, optimizer, backward):
        wrap = E.ScheduledOptimizer if isinstance(optimizer, E.ScheduledOptimizer) else lambda x: x
        rare = {name: p[name] for name in SHAPES if "rare" in name}
        for step in range(3):
            both = [wrap(sgd(rare)), wrap(E.Adam({n: p[n] for n in SHAPES if n not in rare}))]
            if bytesched.rank() == 0:
                gc.collect()
            for part in range(2):
                backward(lambda r, s=step + part: loss_of(p, s, r, branch=r == s))
            for each in both:
                each.step()
                each.zero_grad()

    compare(loop)


def test_a_rank_without_a_batch_follows_two_optimizers_in_turn():
    weights = [E.Parameter(np.zeros(3)) for _ in range(2)]
    optimizers = [E.ScheduledOptimizer(E.SGD({"w": weight}, 1)) for weight in weights]
    for weight, optimizer in [*zip(weights, optimizers, strict=True)] * 2:
        optimizer.zero_grad()
        if bytesched.rank() == 0:
            weight.sum().backward()
        optimizer.step()
    np.testing.assert_allclose([weight.numpy() for weight in weights], -2 / bytesched.size())


@several
def test_the_older_of_two_optimizers_on_one_parameter_is_checked_too():
    weight = E.Parameter(np.zeros(3))
    older, _newer = (E.ScheduledOptimizer(E.SGD({"w": weight}, 1)) for _ in range(2))
    older.lr += bytesched.rank()
    with pytest.raises(bytesched.UsageError, match="rank 1: lr is 2"):
        weight.sum().backward()
    older.lr = 1


@pytest.mark.parametrize("order", [1, -1])
def test_gradients_set_by_hand_are_averaged_in_the_step(order):
    rank, size = bytesched.rank(), bytesched.size()
    usual, by_hand = E.Parameter(np.zeros(3)), E.Parameter(np.zeros(3))
    optimizers = [E.ScheduledOptimizer(E.SGD({"w": p}, 1)) for p in (usual, by_hand)]
    for step in range(3):
        if step == 2 or (step == 1 and rank == 0):
            usual.sum().backward()
        by_hand.grad = np.full(3, rank)
        for optimizer in optimizers[::order]:
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_allclose(usual.numpy(), -1 - 1 / size)
    np.testing.assert_allclose(by_hand.numpy(), -3 * (size - 1) / 2)


def test_rank_0_alone_saves_and_resumes(mpi_tmp_path):
    def run(parameters, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            loss_of(parameters, step, bytesched.rank()).backward()
            optimizer.step()

    unbroken, resumed = make(), make(seed=1)
    first, second = E.ScheduledOptimizer(E.Adam(unbroken, 0.01)), E.Adam(resumed)
    run(unbroken, first, range(3))
    if bytesched.rank() == 0:
        E.save(mpi_tmp_path / "run", unbroken, first)
        E.load(mpi_tmp_path / "run", resumed, second)
    bytesched.barrier()
    run(unbroken, first, range(3, 5))
    run(resumed, E.ScheduledOptimizer(second), range(3, 5))
    for name in SHAPES:
        np.testing.assert_array_equal(resumed[name].numpy(), unbroken[name].numpy())


@several
def test_ranks_agree_after_a_backward_pass_that_failed_on_one():
    def rule(head, *_):
        return -head * (1 // (bytesched.rank() != 1))

    (p, optimizer, _), fragile = two_layers(), E.define("fragile", np.negative, rule)
    for _ in range(2):
        optimizer.zero_grad()
        with contextlib.suppress(ZeroDivisionError):
            (fragile(np.ones(32) @ p["first"]) @ p["last"]).sum().backward()
        np.testing.assert_allclose(p["first"].grad.numpy(), 1 / bytesched.size() - 1)
        np.testing.assert_allclose(p["last"].grad.numpy(), -1)


def two_layers():
    p = {name: E.Parameter(np.eye(32)) for name in ("first", "last")}
    optimizer = E.ScheduledOptimizer(E.SGD(p, 0.01), partition=PARTITION)
    return p, optimizer, lambda: (np.ones(32) @ p["first"] @ p["last"]).sum()


@several
def test_five_operations_carry_a_gradient_while_backward_goes_on():
    _, optimizer, loss = two_layers()
    loss().backward()  # shows the order of use
    optimizer.zero_grad()
    E.wait_all()
    names = []
    with E.monitor(lambda name, *_: names.append(name)):
        loss().backward()
        optimizer.step()
        optimizer.synchronize()
    stages = [name.removesuffix(" last") for name in names if name.endswith(" last")]
    assert stages[0] == "start barrier"
    assert sorted(stages[1:-2]) == ["comm", "comm", "end", "end", "start", "start"]
    assert stages[-2:] == ["end barrier", "update"]
    assert "matmul backward" in names[names.index("start last") :]


@several
def test_next_forward_pass_starts_before_the_last_gradient_arrives():
    p, optimizer, loss = two_layers()
    loss().backward()
    optimizer.zero_grad()
    E.wait_all()
    gate = []
    if bytesched.rank() == 1:  # hold this rank's share of the last layer's gradient back
        E.push_async(gate.append, writes=[p["last"].leaf.gradient])
    loss().backward()
    optimizer.step()
    names = []
    with E.monitor(lambda name, *_: names.append(name)):
        hidden = np.ones(32) @ p["first"]
        output = hidden @ p["last"]
        hidden.wait_to_read()
        overlapped = "end barrier last" not in names
        bytesched.barrier()
        for release in gate:
            release()
        assert overlapped
        np.testing.assert_allclose(output.numpy(), 0.68**2)


@several
def test_the_timeline_gets_each_kind_of_event():
    _, optimizer, loss = two_layers()
    recorder = world().recorder
    recorder.enabled = True
    for _ in range(3):
        loss().backward()
        optimizer.step()
    optimizer.synchronize()
    recorder.enabled = False
    seen = {event[:2] for event in recorder.events}
    assert seen >= {
        (kind, name) for kind in ("ready", "use", "update") for name in ("first", "last")
    }
    assert {kind for kind, _ in seen} >= {"step", "backward"}


@several
def test_ranks_that_differ_are_refused_by_name():
    odd = bytesched.rank() == 1
    for name, width, settings, message in [
        ("w", 3, {}, r"rank 1: parameter w is float64 of shape \(3,\), but .*\(2,\) on rank 0"),
        ("v", 2, {}, "rank 1: parameter w is missing"),
        ("w", 2, {"op": "allreduce"}, "rank 1: the setting op is allreduce, but push_pull"),
    ]:
        parameters = {name if odd else "w": E.Parameter(np.ones(width if odd else 2))}
        with pytest.raises(bytesched.UsageError, match=message):
            E.ScheduledOptimizer(E.SGD(parameters, 1), **(settings if odd else {}))
