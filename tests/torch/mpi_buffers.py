"""Buffers follow rank 0, whoever holds or changes them."""

import copy
import functools

import pytest
import torch
from harness import WIDTH, each, mlp, normalised, same_as_reference, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")


class Memory(nn.Module):
    """Its buffers affect the output, and are changed in each of the ways that models use."""

    def __init__(self, size=WIDTH):
        super().__init__()
        self.register_buffer("in_place", torch.randn(size))
        self.register_buffer("assigned", torch.randn(WIDTH), persistent=False)
        self.register_buffer("flags", torch.rand(WIDTH) < 0.5)
        self.register_buffer("absent", None)

    def forward(self, x):
        mean = x.detach().mean(0)
        self.in_place[-WIDTH:].lerp_(mean, 0.5)
        self.assigned = self.assigned + mean
        return x * self.assigned + self.in_place[-WIDTH:] + self.flags


class Cache(nn.Module):
    """Its buffer is made at first use, and grows with the batch."""

    def forward(self, x):
        if len(getattr(self, "table", ())) < len(x):
            self.register_buffer("table", torch.arange(len(x))[:, None].to(x), persistent=False)
        return x + self.table[: len(x)]


BUFFERED = {
    "batch_norm": normalised,
    "memory": lambda: nn.Sequential(mlp(), Memory()),
    "large": lambda: nn.Sequential(mlp(), Memory(1 << 18)),
}


@each("build", BUFFERED)
@same_as_reference
def test_buffers_follow_rank_0(run, build):
    model, optimizer = run.start(build())
    for step in run.train(optimizer, model):
        if step == 1:
            run.note(model.state_dict(), copy.deepcopy(model).eval()(run.batch()))


@same_as_reference
def test_buffers_that_change_during_the_backward_pass(run):
    model, optimizer = run.start(normalised())
    head = functools.partial(checkpoint, model[:3], use_reentrant=True)
    run.fit(optimizer, lambda: model[3](head(run.batch().requires_grad_())).square().mean())


@same_as_reference
def test_buffer_that_autograd_saved_is_not_written(run):
    model, optimizer = run.start(normalised())
    for _ in run.steps():
        optimizer.zero_grad()
        losses = [run.loss(model), run.loss(model)]
        for loss in losses:
            loss.backward()
        optimizer.step()


@pytest.mark.parametrize("keep", [lambda mean: mean, lambda mean: mean[1:]], ids=["itself", "view"])
@same_as_reference
def test_buffer_that_the_script_keeps_stays_the_models(run, keep):
    model, optimizer = run.start(normalised())
    kept = keep(model[1].running_mean)
    for _ in run.steps():
        optimizer.zero_grad()
        for loss in [run.loss(model), run.loss(model)]:
            loss.backward()
        optimizer.step()
        run.note(kept)


@same_as_reference
def test_buffer_that_is_written_through_a_view(run):
    model = run.model(nn.Sequential(mlp(), Memory()))
    view = model[1].in_place[1:]
    optimizer = run.wrap(sgd(model), model)
    for _ in run.steps():
        optimizer.zero_grad()
        for _ in range(2):
            view += run.rank
            run.loss(model).backward()
            run.note(view)
        optimizer.step()


@same_as_reference
def test_large_buffer_can_be_resized(run):
    model, optimizer = run.start(nn.Sequential(mlp(), Memory(1 << 18)))
    for step in run.train(optimizer, model):
        model[1].in_place.resize_((2 + step) << 18).fill_(run.rank)


@same_as_reference
def test_buffer_whose_shape_differs_between_ranks_stays_local(run):
    model, optimizer = run.start(nn.Sequential(normalised(), Cache()))
    for step in run.steps(4):
        optimizer.zero_grad()
        run.loss(model, 2 + step * run.rank, WIDTH).backward()
        optimizer.step()
