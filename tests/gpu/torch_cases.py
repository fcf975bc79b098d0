"""ScheduledOptimizer on both routes, against one process that averages every rank's gradients."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import bytesched
from bytesched.comm import world
from bytesched.torch import ScheduledOptimizer

both_routes = pytest.mark.parametrize("backend", ["nccl", "mpi"])
STEPS, MAX_NORM = 4, 0.3


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(3))

    def forward(self, x, rank):
        layers = list(self.layers)
        if self.kind == "unused":  # each rank leaves one out, and has an order of its own
            layers = (layers[rank % 3 :] + layers[: rank % 3])[:2]
        for layer in layers:
            x = layer(x).tanh()
        for _ in range(2 if self.kind == "resent" else 0):
            x = checkpoint(layers[0], x, use_reentrant=True)
        return x.square().sum()


def build(kind="plain", dtype=torch.float64):
    torch.manual_seed(0)
    model = Net(kind).to(bytesched.device(), dtype)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)


def loss_of(model, step, rank):
    x = torch.randn(4, 33, generator=torch.Generator().manual_seed(100 * step + rank))
    return model(x.to(model.layers[0].weight), rank)


def reference(kind, clip, dtype):
    """Before anything is wrapped, and in float64."""
    model, optimizer = build(kind, dtype)
    model.double()
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in range(bytesched.size()):
            (loss_of(model, step, rank) / bytesched.size()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return flat(model)


def flat(model):
    return torch.cat([p.detach().reshape(-1) for p in model.parameters()]).double().cpu()


def train(kind="plain", clip=False, dtype=torch.float64, between=None, after=None, **settings):
    """`between` runs before clipping, and `after` after each step. Both take the model."""
    expected, rank = reference(kind, clip, dtype), bytesched.rank()
    model, optimizer = build(kind, dtype)
    optimizer = ScheduledOptimizer(optimizer, model, partition=4096, **settings)
    for step in range(STEPS):
        optimizer.zero_grad()
        time.sleep(0.01 * (rank == step % 2))
        loss_of(model, step, rank).backward()
        if between:
            between(model)
        if clip:
            optimizer.clip_grad_norm_(MAX_NORM)
        optimizer.step()
        if after:
            after(model)
    trained = flat(model)
    tolerance = 1e-12 if dtype is torch.float64 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(trained, expected, rtol=0, atol=tolerance)
    assert len(set(world().gather(world().channel(), trained.numpy().tobytes()))) == 1


@both_routes
@pytest.mark.parametrize("clip", [False, True], ids=["", "clip"])
@pytest.mark.parametrize("kind", ["plain", "unused", "resent"])
def test_training_gives_the_reference(backend, clip, kind):
    train(kind, clip, backend=backend)


@both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_narrower_types(backend, dtype):
    train(clip=True, dtype=dtype, backend=backend)


def test_clipping_under_allreduce():
    train(clip=True, op="allreduce")


@both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_rank_that_reads_gradients_clips_by_the_same_bits(backend, dtype):
    def log(model):
        if bytesched.rank() == 0:
            assert all(p.grad.isfinite().all() for p in model.parameters())

    train(clip=True, dtype=dtype, between=log, backend=backend)


@both_routes
def test_buffers_follow_rank_0(backend):
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 1)).to(bytesched.device())
    alone = copy.deepcopy(model[0])
    optimizer = ScheduledOptimizer(torch.optim.SGD(model.parameters(), 0.1), model, backend=backend)
    for step in range(3):
        x = torch.arange(20.0, device=bytesched.device()).view(4, 5) * (1 + step)
        alone(x)
        model(x + bytesched.rank()).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model[0].running_mean, alone.running_mean)


def test_array_calls_on_tensors(world_size):
    x = torch.arange(3000.0, device=bytesched.device()).view(30, 100).T
    mine = (x + bytesched.rank()).requires_grad_()
    torch.testing.assert_close(bytesched.allreduce(mine), x + (world_size - 1) / 2)
    with torch.inference_mode():
        torch.testing.assert_close(bytesched.broadcast_async(mine, root=1).wait(), x + 1)


def ones():
    return torch.ones(3, device=bytesched.device())


@both_routes
def test_the_scripts_own_collectives_between_ours(process_group, world_size, backend):
    totals, pair = [], dist.new_group([world_size - 2, world_size - 1])

    def in_backward(module, args, output):
        output.register_hook(lambda _: totals.append(x := ones()) or dist.all_reduce(x))

    def after(model):
        if not totals:
            model.layers[1].register_forward_hook(in_backward)  # as SyncBatchNorm does
        totals.append(x := ones())
        work = dist.all_reduce(x, async_op=True)
        if bytesched.rank() >= world_size - 2:
            dist.all_reduce(ones(), group=pair)
        if bytesched.rank() == 0:
            flat(model)  # needs our transfers, while the others are at the barrier
        dist.barrier()
        work.wait()

    train(after=after, backend=backend, credit=4096)
    assert torch.cat(totals).tolist() == [world_size] * 3 * (2 * STEPS - 1)


def test_sends_and_receives_between_steps(process_group):
    def after(model):
        x = ones() * bytesched.rank()
        if bytesched.rank() == 1:
            dist.send(x, 0)
        elif bytesched.rank() == 0:
            dist.recv(x, 1)
            assert x.tolist() == [1, 1, 1]

    train(after=after)
