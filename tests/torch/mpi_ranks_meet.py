"""Where a script makes its ranks meet: `join()`, and its own process groups."""

import pytest
import torch
import torch.distributed as dist
from harness import WIDTH, digest, mlp, normalised, outcome, same_as_reference
from reference import allgather
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("batches", [(1, 3, 2), (3, 0, 1), (2, 2, 2), (0, 0, 2)], ids=str)
@pytest.mark.parametrize("habit", ["plain", "clip", "accumulate"])
@same_as_reference
def test_uneven_data(run, batches, habit):
    model, optimizer = run.start(normalised(), lambda model: optim.AdamW(model.parameters(), eps=1))
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(2):
        with optimizer.join():
            for _ in range(batches[run.rank - epoch]):
                optimizer.zero_grad()
                if habit == "accumulate":
                    with optimizer.no_sync():
                        run.loss(model).backward()
                run.loss(model).backward()
                if habit == "clip":
                    optimizer.clip_grad_norm_(0.05)
                optimizer.step()
                scheduler.step()
        run.note(model.state_dict(), optimizer.state_dict())
    run.fit(optimizer, model, 1)


@same_as_reference
def test_ranks_agree_after_a_join_in_which_only_their_schedulers_differ(run):
    model, optimizer = run.start()
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    for steps in (1 + run.rank, 3):
        with optimizer.join():
            for _ in run.train(optimizer, model, steps):
                scheduler.step()


def test_loss_scales_agree_after_a_join():
    def script(run):
        model, optimizer = run.start()
        private = torch.amp.GradScaler(run.device.type, 8.0) if run.rank == 0 else None
        scaler = torch.amp.GradScaler(run.device.type, growth_interval=2)

        def train(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                scaler.scale(run.loss(model)).backward()
                scaler.step(optimizer)
                scaler.update()

        with optimizer.join():
            train((5, 0, 2)[run.rank])
        train(1)
        run.note(scaler.get_scale())
        assert private is None or private.get_scale() == 8

    seen = outcome(script, dtype=torch.float32)
    assert seen["notes"] == [[65536.0 * 2**3]]
    assert len(set(allgather(digest(seen["weights"])))) == 1


@pytest.fixture
def process_group():
    dist.init_process_group("gloo")
    yield
    dist.barrier()
    dist.destroy_process_group()


class SharedNorm(nn.Module):
    """SyncBatchNorm's collectives, in both passes. The stock layer runs on GPUs only."""

    def forward(self, x):
        from torch.distributed.nn.functional import all_reduce

        return x - all_reduce(x.mean(0)) / dist.get_world_size()


@same_as_reference
def test_torch_distributed_beside_us(run, process_group):
    norm = SharedNorm() if run.device.type == "cpu" else nn.SyncBatchNorm(WIDTH)
    model, optimizer = run.start(nn.Sequential(mlp(), norm, mlp()))
    data = torch.arange(18 * WIDTH).view(18, WIDTH).sin()
    for x in DataLoader(data, 2, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        loss = model(x.to(run.device)).square().mean()
        loss.backward()
        dist.all_reduce(loss := loss.detach())
        optimizer.step()
        if run.rank == 0:
            run.note(model.state_dict())
        dist.barrier()
        dist.broadcast(model[0][0].bias.data, 2)
        dist.all_reduce(model[2][0].bias.grad)
        run.note(loss, model[2][0].bias.grad)
