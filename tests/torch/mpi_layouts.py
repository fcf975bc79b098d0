"""Gradients of any layout and type, dense or sparse, give the reference's result."""

import pytest
import torch
from harness import WIDTH, each, mlp, same_as_reference, sgd
from torch import nn

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")


class Assorted(nn.Module):
    """Each parameter is an input of the loss, whatever its shape and type."""

    def __init__(self, *tensors):
        super().__init__()
        self.params = nn.ParameterList(tensors)

    def forward(self, x):
        terms = ((p * torch.randn(p.shape).to(p.device, p.dtype)).sum() for p in self.params)
        return sum(term.conj().real.to(x.dtype) for term in terms).sin() * x


LAYOUTS = {
    "transposed": lambda: [torch.randn(5, 7).T, torch.randn(3, 4, 5).permute(1, 2, 0)],
    "strided": lambda: [torch.randn(5, 8)[:, ::2], torch.randn(40)[3:]],
    "empty": lambda: [torch.randn(0), torch.randn(3, 0), torch.randn(20)],
    "scalar": lambda: [torch.randn(()), torch.randn(1, 1)],
    "complex": lambda: [torch.randn(5, 7, dtype=torch.complex128), torch.randn(3)],
    "many": lambda: [torch.randn(2) for _ in range(100)],
}


@each("tensors", LAYOUTS)
@same_as_reference
def test_layout(run, tensors):
    model, optimizer = run.start(Assorted(*tensors()))
    for _ in run.steps():
        optimizer.zero_grad()
        run.loss(model).backward()
        optimizer.clip_grad_norm_(0.1)
        optimizer.step()


@pytest.mark.parametrize("when", ["before", "after", "on_rank_0", "on_rank_2"])
@same_as_reference
def test_channels_last(run, when):
    model = run.model(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 2)))
    if when in ("before", f"on_rank_{run.rank}"):
        model.to(memory_format=torch.channels_last)
    optimizer = run.wrap(sgd(model), model)
    for _ in run.train(optimizer, lambda: run.loss(model, 2, 3, 5, 5)):
        if when == "after":
            model.to(memory_format=torch.channels_last)


@same_as_reference(tolerance=0.02)
def test_mixed_types(run):
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    model = Assorted(*(torch.randn(70, dtype=dtype) for dtype in types))
    model.counter = nn.Parameter(torch.tensor(run.rank), requires_grad=False)
    model, optimizer = run.start(model)
    run.fit(optimizer, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@same_as_reference(tolerance=0, routes=["push_pull"], backend="mpi")
def test_narrow_gradients_are_summed_in_32_bits(run, dtype):
    model, _optimizer = run.start(Assorted(torch.zeros(99, dtype=dtype)))
    model.params[0].backward((60000 + 5000 * torch.rand(99)).to(run.device, dtype))
    run.note(model.params[0].grad)
    assert model.params[0].grad.isfinite().all()


@same_as_reference(tolerance=1e-3)
def test_fp16_near_overflow(run):
    model, _optimizer = run.start(Assorted(torch.zeros(99, dtype=torch.float16)))
    model.params[0].backward(torch.full_like(model.params[0], 60000 + 1000 * run.rank))
    run.note(model.params[0].grad)


SPARSE = {
    "sgd": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
    "adagrad": lambda params: torch.optim.Adagrad(params, 0.1),
    "sparse_adam": lambda params: torch.optim.SparseAdam(list(params), 0.1),
}


@each("make", SPARSE)
@same_as_reference
def test_sparse_gradients(run, make):
    table, head = nn.Embedding(20, WIDTH, sparse=True), mlp()
    model = run.model(nn.Sequential(table, head))
    optimizers = run.wrap(make(table.parameters()), model), run.wrap(sgd(head), model)
    for step in run.steps():
        for _ in range(1 + step % 2):
            x = run.batch() if run.rank == step else table(run.tokens(20, 2 + run.rank))
            head(x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 1)
        run.note(table.weight)


@same_as_reference
def test_gradient_that_is_sparse_on_some_ranks_and_dense_on_others(run):
    table, optimizer = run.start(nn.Embedding(20, WIDTH, sparse=run.rank != 2))
    run.fit(optimizer, lambda: table(run.tokens(20, 3)).square().mean())
