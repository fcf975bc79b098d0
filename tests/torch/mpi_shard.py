"""`shard_optimizer=True` computes what the plain optimizer does, with a share of its state."""

import copy
import gc
import io
import os
import signal
import threading
import time

import pytest
import torch
from harness import WIDTH, assert_close, each, mlp, outcome, same_as_reference, sgd, snapshot
from reference import allgather
from torch import nn
from torch.optim import Adam, AdamW

import bytesched
from bytesched.errors import UsageError
from bytesched.torch import ScheduledOptimizer
from bytesched.torch.shard_state import ELEMENT_WISE

RANKS = (2, 3)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")
SHARDED = {"routes": ["push_pull"], "shard_optimizer": True}
sharded = same_as_reference(**SHARDED)


def adamw(model, **options):
    return AdamW(model.parameters(), lr=0.01, **options)


def grads(model):
    return [param.grad for param in model.parameters()]


def sharded_run(script, **settings):
    outcome(script, shard_optimizer=True, **settings)


# Updates

OPTIMIZERS = {
    kind.__name__: lambda model, kind=kind: kind(model.parameters(), lr=0.01)
    for kind in sorted(ELEMENT_WISE, key=lambda kind: kind.__name__)
} | {
    "nesterov": lambda model: sgd(model, nesterov=True, foreach=True, weight_decay=0),
    "fused": lambda model: adamw(model, fused=True),
    "amsgrad": lambda model: adamw(model, amsgrad=True, foreach=True, maximize=True),
    "groups": lambda model: sgd(
        [{"params": model[4].parameters(), "lr": torch.tensor(0.3)}, {"params": model[0].weight}]
    ),
}


@each("make", OPTIMIZERS)
@sharded
def test_optimizer_under_a_scheduler(run, make):
    model, optimizer = run.start(make=make)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in run.train(optimizer, model):
        scheduler.step()


@pytest.mark.parametrize("partition", [96, None])
def test_layouts(partition):
    @same_as_reference(routes=["push_pull", "allreduce"], shard_optimizer=True, partition=partition)
    def check(run):
        values = [
            torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            torch.randn(90, 70).T,
            torch.randn(8, 8)[:, ::2].clone(),
            torch.randn(0, 3),
            torch.randn(()),
            torch.randn(1),
            torch.randn(9, dtype=torch.complex128),
        ]
        model = run.model(nn.ParameterList(values))
        optimizer = run.wrap(adamw(model), model)
        run.fit(optimizer, lambda: sum((p * run.batch(1)).abs().square().sum() for p in model))

    check()


@same_as_reference(**SHARDED, dtype=torch.bfloat16, tolerance=0.02)
def test_bfloat16(run):
    model, optimizer = run.start()
    run.fit(optimizer, model)


@pytest.mark.parametrize("clips", [False, True])
@same_as_reference(**SHARDED, partition=None)
def test_tied_embedding_and_factored_layer(run, clips):
    table, wide = nn.Embedding(600, 64), nn.Linear(64, 4096, bias=False)
    model = nn.ModuleList([table, wide, nn.Linear(4096, 64)])
    model, optimizer = run.start(model, lambda model: sgd(model, lr=1e-4))
    for step in run.steps(4):
        optimizer.zero_grad()
        hidden = model[2](wide(table(run.tokens(600, 2))).tanh())
        (hidden @ table.weight.T).square().mean().backward()
        if clips:
            run.note(optimizer.clip_grad_norm_(0.1))
        optimizer.step()
        if step == 2 and run.rank == 0:
            run.note(grads(model))


@sharded
def test_sparse_gradients(run):
    model = nn.Sequential(nn.Embedding(20, WIDTH, sparse=True), nn.Linear(WIDTH, 1))
    model, optimizer = run.start(model, lambda model: torch.optim.Adagrad(model.parameters()))
    run.fit(optimizer, lambda: model(run.tokens(20, 3)).square().mean())


@sharded
def test_closure_and_step_hooks(run):
    model, optimizer = run.start()
    optimizer.register_step_pre_hook(lambda *_: run.note(model[0].weight))
    optimizer.register_step_post_hook(lambda *_: run.note(model[0].weight))

    def closure():
        optimizer.zero_grad()
        run.loss(model).backward()

    for _ in run.steps():
        closure()
        optimizer.step()
    if run.scheduled:
        assert optimizer.stats()["state_bytes"] > 0


# Gradients


def swap(run, model, optimizer):
    first, second = model[0].weight, model[2].weight
    first.grad, second.grad = second.grad, first.grad


BEFORE_STEP = {
    "fast_clip": lambda run, model, optimizer: run.note(optimizer.clip_grad_norm_(0.05)),
    "clip_twice": lambda run, model, optimizer: run.note(
        optimizer.clip_grad_norm_(0.1), optimizer.clip_grad_norm_(0.05)
    ),
    "stock_clip": lambda run, model, _: run.note(nn.utils.clip_grad_norm_(model.parameters(), 0.1)),
    "read_on_rank_0": lambda run, model, _: run.rank or run.note(grads(model)),
    "read_then_clip": lambda run, model, optimizer: run.note(
        run.rank or grads(model), optimizer.clip_grad_norm_(0.05), run.rank != 1 or grads(model)
    ),
    "edit": lambda run, model, _: model[2].weight.grad.mul_(3),
    "zero": lambda run, model, _: model[2].weight.grad.zero_(),
    "drop": lambda run, model, _: setattr(model[2].bias, "grad", None),
    "swap": swap,
    "accumulate": lambda run, model, _: run.loss(model).backward(),
    "extra_step": lambda run, model, optimizer: optimizer.step(),
}


@each("action", BEFORE_STEP)
@sharded
def test_gradients_before_the_step(run, action):
    model, optimizer = run.start(make=adamw)
    for step in run.steps(4):
        optimizer.zero_grad(set_to_none=step != 2)
        with optimizer.no_sync():
            run.loss(model).backward()
        run.loss(model).backward()
        action(run, model, optimizer)
        optimizer.step()


@sharded
def test_one_rank_reads_old_gradients_while_the_others_run_ahead(run):
    model, optimizer = run.start()
    for _ in run.train(optimizer, model):
        if run.rank == 0:
            kept = grads(model)
            optimizer.zero_grad()
            time.sleep(0.05)
            run.note(kept)


@pytest.mark.parametrize("fused", [False, True])
@same_as_reference(**SHARDED, dtype=torch.float32, tolerance=1e-5)
def test_grad_scaler_skips_on_all_ranks(run, fused):
    model, optimizer = run.start(make=lambda model: adamw(model, fused=fused))
    scaler = torch.amp.GradScaler(run.device.type, init_scale=4.0)
    for step in run.steps(4):
        optimizer.zero_grad()
        blow = torch.inf if (step, run.rank) == (1, 1) else 1.0
        scaler.scale(run.loss(model) * blow).backward()
        scaler.step(optimizer)
        scaler.update()
        run.note(scaler.get_scale(), step == 1 or grads(model))


@sharded
def test_unused_parameters(run):
    model, optimizer = run.start(make=adamw)
    for step in run.steps(4):
        optimizer.zero_grad()
        layer = model[0] if (step + run.rank) % 3 else model[2]
        run.loss(layer if step != 1 else model).backward()
        optimizer.step()


# Weights and a changing set


@sharded
def test_weights_read_and_edited_after_the_step(run):
    model, optimizer = run.start(mlp(), adamw)
    alias = model[4].weight.detach()
    for _ in run.train(optimizer, model):
        run.note(alias)
        with torch.no_grad():
            model[0].weight.clamp_(-0.2, 0.2)
        run.note(copy.deepcopy(model).state_dict())


@sharded
def test_state_stays_with_its_owner_as_buckets_change(run):
    model = run.model()
    model[0].requires_grad_(False)
    optimizer = run.wrap(adamw(model[:3]), model)
    for step in run.train(optimizer, model, 6):
        if step == 1:
            model[0].requires_grad_(True)
        elif step == 2:
            model.zero_grad()
            optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.1})
        elif step == 3:
            model[2].requires_grad_(False)


@sharded
def test_several_optimizers_for_one_model(run):
    model = run.model()
    optimizers = [run.wrap(make(part), model) for make, part in ((sgd, model), (adamw, model[2]))]
    for _ in run.steps():
        model.zero_grad()
        run.loss(model).backward()
        for optimizer in optimizers:
            optimizer.step()


@sharded
def test_uneven_data(run):
    model, optimizer = run.start(make=adamw)
    for _ in range(2):
        with optimizer.join():
            for _ in run.steps(2 + run.rank):
                optimizer.zero_grad()
                run.loss(model).backward()
                optimizer.clip_grad_norm_(0.1)
                optimizer.step()
        run.fit(optimizer, model, 1)


# State


@sharded
def test_rank_0_saves_alone_while_the_others_run_ahead(run):
    model, optimizer = run.start(make=adamw)
    for _ in run.steps():
        optimizer.zero_grad()
        run.loss(model).backward()
        if run.rank == 0:
            time.sleep(0.05)  # the others are in step() by now
            run.note(optimizer.state_dict())
        optimizer.step()
        if run.rank == 0:
            run.note(copy.deepcopy(optimizer).state_dict(), optimizer.state[model[0].bias])
        allgather(None)  # where the others are outside bytesched


@sharded
def test_state_is_edited_and_reloaded(run):
    model, optimizer = run.start(make=adamw)
    for step in run.train(optimizer, model, 6):
        if step == 0:
            saved = copy.deepcopy(optimizer.state_dict())
        elif step == 1:
            optimizer.state[model[0].weight]["exp_avg"].zero_()
        elif step == 2:
            if run.rank == 0:
                time.sleep(0.05)  # the others have loaded by now
                run.note(optimizer.state_dict())
            optimizer.load_state_dict(saved)
        elif step == 4:
            optimizer.state.clear()


@sharded
def test_checkpoint_moves_between_plain_and_sharded(run):
    torch.manual_seed(0)
    model = run.model()
    plain = adamw(model)
    run.fit(plain, model)
    optimizer = run.wrap(adamw(model), model)
    optimizer.load_state_dict(plain.state_dict())
    torch.manual_seed(run.rank)
    run.fit(optimizer, model)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    alone = copy.deepcopy(model)
    plain = adamw(alone)
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for param in alone.parameters():
        param.grad = torch.ones_like(param)
    plain.step()
    run.note(alone.parameters())


def test_signal_handler_saves_one_whole_step():
    def script(run):
        model, optimizer = run.start(make=adamw)
        saved, history = [], []

        def take():
            return snapshot([model.state_dict(), optimizer.state_dict()["state"]])

        previous = signal.signal(signal.SIGUSR1, lambda *_: saved.append(take()))
        for step in range(4):
            optimizer.zero_grad()
            run.loss(model).backward()
            if step and run.rank == 0:
                threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            time.sleep(0.1 * bool(step and run.rank))  # so that rank 0 waits inside step()
            optimizer.step()
            history.append(take() if run.rank else None)
        history = allgather(history)[1]
        while not run.rank and len(saved) < 3:
            time.sleep(0.02)
        signal.signal(signal.SIGUSR1, previous)
        allgather(None)
        for checkpoint in saved:
            assert_close(checkpoint, history[int(checkpoint[1][0]["step"]) - 1], 0)

    sharded_run(script)


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if not each.is_sparse]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("widths", [(300, 7, 500, 64), (16,) * 60], ids=["few", "many"])
def test_each_rank_keeps_its_share_and_pulls_no_gradients(widths, world_size):
    def script(run):
        layers = map(nn.Linear, (WIDTH, *widths), widths)
        model, optimizer = run.start(nn.Sequential(*layers), adamw)
        model_bytes, before = sum(p.nbytes for p in model.parameters()), tensor_bytes()
        run.fit(optimizer, model, 2)
        optimizer.state_dict()
        allgather(None)
        sent = sum(allgather(optimizer.stats()["bytes_sent"]))
        allgather(None)
        run.fit(optimizer, model, 4)
        optimizer.zero_grad()
        optimizer.synchronize()
        sent = sum(allgather(optimizer.stats()["bytes_sent"])) - sent
        share = model_bytes / world_size
        assert optimizer.stats()["state_bytes"] == pytest.approx(2 * share, rel=0.1)
        assert tensor_bytes() - before < 1.1 * 3 * share + model_bytes * (len(widths) > 4 or 0.5)
        assert sent / 4 < 1.2 * 2 * (world_size - 1) * model_bytes

    sharded_run(script, encodings=False)


def test_step_returns_before_the_weights_have_come():
    def script(run):
        model, optimizer = run.start()
        run.fit(optimizer, model)
        assert optimizer.stats()["overlapped_steps"] == 3

    sharded_run(script)


# Refusals


class Mine(Adam):
    pass


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS, Mine])
def test_other_optimizers_are_refused_by_name(kind):
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(UsageError, match=f"{kind.__name__} is not known"):
        ScheduledOptimizer(kind(model.parameters()), model, shard_optimizer=True)


def test_parameters_that_share_memory_are_refused():
    model = mlp()
    model[4].weight.data = model[0].weight.data
    with pytest.raises(UsageError, match=r"0\.weight and 4\.weight"):
        ScheduledOptimizer(sgd(model), model, shard_optimizer=True)


def test_gradient_dropped_on_one_rank_is_refused():
    def script(run):
        model, optimizer = run.start()
        run.loss(model).backward()
        if run.rank == 1:
            model[2].bias.grad = None
        with pytest.raises(UsageError, match=r"2\.bias has a gradient on rank 0"):
            optimizer.step()

    sharded_run(script)


def test_state_fails_at_once_when_a_peer_has_dropped_its_optimizer():
    def script(run):
        model = run.model()
        old = run.wrap(adamw(model), model, keep=False)
        run.fit(old, model)
        if bytesched.rank():
            del old
        gc.collect()
        run.wrap(sgd(model), model)
        if not bytesched.rank():
            with pytest.raises(UsageError, match="Keep it on every rank"):
                old.state_dict()

    sharded_run(script)
