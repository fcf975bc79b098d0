"""The main promise: one process's weights, steady bits, the overlap, and fewer bytes."""

import threading
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from harness import ROUTES, compare, digest, late_backward, mlp, outcome, sgd
from reference import allgather
from torch import nn

import bytesched
from bytesched.torch import DistributedDataParallel, ScheduledOptimizer, habits
from bytesched.torch.session import session
from bytesched.torch.shipment import Shipment

RANKS = (1, 2, 3, 4)
JOB = "torch"
several = pytest.mark.mpi(min_size=2)
encoded = pytest.mark.skipif(torch.cuda.is_available(), reason="counts what CPU ranks send")


class Language(nn.Module):
    """It has a tied embedding, and layers whose factors are smaller than their gradients."""

    def __init__(self, tied=True):
        super().__init__()
        self.table, self.head = nn.Embedding(1024, 128), nn.Linear(128, 1024, bias=False)
        self.body = nn.Sequential(nn.Linear(128, 1024), nn.Tanh(), nn.Linear(1024, 128))
        self.head.weight = self.table.weight if tied else self.head.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.body(self.table(tokens))), (tokens + 1) % 1024)


def tokens(step, rank, count=3):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randint(1024, (count,), generator=generator).to(bytesched.device())


def trained(dtype, clips, ranks, wrap):
    torch.manual_seed(0)
    model = Language().to(bytesched.device(), dtype)
    optimizer = wrap(sgd(model, lr=0.01), model)
    stock = lambda limit: nn.utils.clip_grad_norm_(model.parameters(), limit)  # noqa: E731
    for step in range(4):
        optimizer.zero_grad()
        model(torch.cat([tokens(step, rank) for rank in ranks])).backward()
        if clips:
            getattr(optimizer, "clip_grad_norm_", stock)(0.5)
        optimizer.step()
    return [param.detach().clone() for param in model.parameters()]


def scheduled(dtype, clips, **settings):
    def wrap(*args):
        return ScheduledOptimizer(*args, **settings)

    return trained(dtype, clips, [bytesched.rank()], wrap)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("op", ROUTES)
def test_weights_equal_single_process_training(op, clips, world_size):
    expected = trained(torch.float64, clips, range(world_size), lambda optimizer, _: optimizer)
    weights = scheduled(torch.float64, clips, op=op, partition="100KiB")
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-12)
    assert len(set(allgather(digest(weights)))) == 1


@pytest.mark.parametrize("clips", [False, True])
def test_bits_depend_on_neither_the_partition_size_nor_the_run(clips):
    sizes = (None, None, 20_000, 300_000, "64MiB")
    digests = {digest(scheduled(torch.float32, clips, partition=s, backend="mpi")) for s in sizes}
    assert len(digests) == 1


@several
def test_next_forward_pass_starts_before_the_last_gradient_arrives(monkeypatch):
    events, held, send = [], [], Shipment.send

    def hold_back(shipment, *args):
        if shipment.bucket.name == "4.weight":
            shipment.arrival.hold()
            held.append((shipment.arrival, rescue := threading.Timer(5, release)))
            rescue.start()  # without overlap, fail instead of hanging
        send(shipment, *args)

    def release(*_):
        if held:
            arrival, rescue = held.pop()
            rescue.cancel()
            events.append("arrived")
            arrival.release()

    def script(run):
        model, optimizer = run.start()
        model[0].register_forward_hook(lambda *_: events.append("first layer"))
        model[3].register_forward_hook(release)
        for _ in run.train(optimizer, model):
            events.append("stepped")
        release()

    monkeypatch.setattr(Shipment, "send", hold_back)
    outcome(script, partition=96)
    step = ["stepped", "first layer", "arrived"]
    assert events == ["first layer", *step, *step, "stepped", "arrived"]


@several
def test_a_costly_habit_is_named_once_and_counted(capsys, monkeypatch):
    monkeypatch.setattr(session().habits, "_told", set())

    def script(run):
        model, optimizer = run.start()
        for _ in range(3 * habits.MIN_STEPS):
            run.loss(model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        assert run.rank or optimizer.stats()["wait_s_by_cause"]["gradients"] > 0

    with late_backward(bytesched.rank() == 1, 0.02):
        outcome(script)
    assert capsys.readouterr().err.count("optimizer.clip_grad_norm_") == (bytesched.rank() == 0)


@several
def test_the_shell_keeps_ddps_keys_and_no_sync():
    def script(run):
        module = run.model()
        model = nn.Sequential(OrderedDict(module=module))
        if run.scheduled:
            model = DistributedDataParallel(module, find_unused_parameters=True)
        optimizer = run.wrap(sgd(model), model)
        run.note(model.state_dict(), model.module is module)
        with (model if run.scheduled else optimizer).no_sync():
            run.loss(model).backward()
        run.note(module[0].weight.grad)
        run.loss(model).backward()
        optimizer.step()

    compare(script)
    alone = DistributedDataParallel(mlp())
    with pytest.raises(bytesched.UsageError, match="ScheduledOptimizer"):
        alone(torch.ones(6)).sum().backward()


# Fewer bytes


def share_sent(model, loss, **settings):
    """Of the bytes of dense gradients, in a step that gives the reference's result."""
    shares = []

    def totals(optimizer):
        optimizer.synchronize()
        allgather(None)
        stats = optimizer.stats() if hasattr(optimizer, "stats") else {}
        return torch.tensor(allgather([stats.get(f"bytes_{k}", 0) for k in ("sent", "saved")])).sum(
            0
        )

    def script(run):
        net, optimizer = run.start(model(), lambda net: sgd(net, lr=1e-3))
        before = totals(optimizer)
        allgather(None)
        run.fit(optimizer, lambda: loss(run, net), 1)
        sent, saved = totals(optimizer) - before
        shares.append(float(sent / (sent + saved)))

    compare(script, ["push_pull"], dtype=torch.float32, tolerance=1e-5, partition=None, **settings)
    return shares[-1]


def looked_up(run, table):
    return table(run.tokens(4096, 8)).square().mean()


def under_autocast(run, layer):
    with torch.autocast("cpu", torch.bfloat16):
        return run.loss(layer, 200, 512)


@several
@encoded
def test_rows_narrow_values_and_factors_save_bytes_unless_turned_off(world_size):
    table, layer = lambda: nn.Embedding(4096, 64), lambda: nn.Linear(512, 512)
    assert share_sent(table, looked_up) < 0.05
    assert share_sent(table, looked_up, encodings=False) == 1
    assert share_sent(layer, under_autocast) < (0.52 if world_size == 2 else 0.77)
    assert share_sent(layer, lambda run, net: run.loss(net, 2, 512)) < 0.05


def penalised(run, model):
    return model(run.tokens(1024, 2)) + (run.rank == 1) * model.body[0].weight.square().mean()


def hooked(run, model):
    if run.rank == 1:
        model.body[0].weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    return model(run.tokens(1024, 2))


@several
@encoded
@pytest.mark.parametrize(
    ("loss", "label"),
    [
        (lambda run, model: model(run.tokens(1024, 1 + run.rank)), "factors"),
        (lambda run, model: model(run.tokens(1024, 200)), "dense"),
        (lambda run, model: model(run.tokens(1024, 200 if run.rank else 2)), "dense"),
        (lambda run, model: model(run.tokens(1024, 2)) + model(run.tokens(1024, 2)), "dense"),
        (penalised, "dense"),
        (hooked, "dense"),
    ],
    ids=["few", "many", "many_on_some", "used_twice", "penalty_on_one", "hook_on_one"],
)
def test_factors_stand_only_where_they_are_small_and_whole_on_every_rank(loss, label, monkeypatch):
    used, deliver = {}, Shipment.deliver

    def noting(shipment):
        used[shipment.bucket.name] = shipment.final.label
        deliver(shipment)

    monkeypatch.setattr(Shipment, "deliver", noting)
    share_sent(Language, loss)
    assert used["body.0.weight"] == label
    assert label == "dense" or used["table.weight"] == "share"


@several
@pytest.mark.parametrize("idle", [(1,), range(4)], ids=["one", "all"])
def test_layer_that_gets_no_tokens(idle):
    def script(run):
        layer, optimizer = run.start(nn.Linear(512, 512))
        run.fit(optimizer, lambda: layer(run.batch(2 * (run.rank not in idle), 512)).sum())

    compare(script, ["push_pull"], partition=None)


@several
@encoded
def test_ranks_that_round_a_product_differently_stay_identical(monkeypatch):
    def rounds_up(block, *args, **options):
        torch.addmm(block, *args, **options, out=block).mul_(1 + 1e-6)

    if bytesched.rank() == 1:
        monkeypatch.setattr(torch.Tensor, "addmm_", rounds_up)
    assert share_sent(lambda: nn.Linear(512, 512), lambda run, net: run.loss(net, 2, 512)) > 0.3
