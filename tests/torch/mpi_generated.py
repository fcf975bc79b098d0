"""Generated training scripts, each against the reference.

SCRIPTS=2000 pytest tests/torch/mpi_generated.py runs that many; FIRST_SEED moves them.
"""

import contextlib
import copy
import functools
import os
import random
import time

import pytest
import torch
import torch.nn.functional as F
from harness import ROUTES, compare, sgd
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import bytesched

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")
FIRST_SEED, SCRIPTS = int(os.environ.get("FIRST_SEED", 0)), int(os.environ.get("SCRIPTS", 60))
SYMBOLS = 520  # with a width of 64, large enough for rows, factors and the tied split

OPTIMIZERS = [
    lambda params: sgd(params, lr=0.02),
    lambda params: sgd(params, lr=0.02, nesterov=True, foreach=True),
    lambda params: optim.AdamW(params, 0.01, eps=0.01),
    lambda params: optim.Adam(params, 0.01, eps=0.01, amsgrad=True, fused=True),
    lambda params: optim.RMSprop(params, 0.002, eps=0.1, momentum=0.5),
    lambda params: optim.Adagrad(params, 0.01, eps=0.1),
    lambda params: optim.NAdam(params, 0.01, eps=0.01),
]


class Net(nn.Module):
    def __init__(self, width, tied, normalises):
        super().__init__()
        self.table = nn.Embedding(SYMBOLS, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.wide = nn.Sequential(nn.Linear(width, SYMBOLS), nn.Tanh(), nn.Linear(SYMBOLS, width))
        self.norm = nn.BatchNorm1d(width, eps=0.1) if normalises else nn.LayerNorm(width)
        self.gain = nn.Parameter(torch.ones(()))
        self.head = nn.Linear(width, SYMBOLS, bias=False)
        if tied:
            self.head.weight = self.table.weight


class Script:
    """`same` makes the choices that all ranks must share, and `own` those that each makes."""

    def __init__(self, seed, width, autocast, run):
        self.same, self.own = random.Random(seed), random.Random(f"{seed} {run.rank}")
        self.run, self.autocast = run, autocast
        self.model = run.model(Net(width, self.chance(0.5), self.chance(0.3)))
        self.params = list(self.model.parameters())
        self.kept = []
        self.optimizer = run.wrap(self.same.choice(OPTIMIZERS)(self.params), self.model)
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.alike = self.chance(0.4)  # whether the ranks' graphs are, as the encodings need
        for _ in range(1 if autocast else self.same.randint(2, 4)):
            self.step()

    def chance(self, share):
        return self.same.random() < share

    def step(self):
        self.same.choice((self.optimizer, self.model)).zero_grad(self.chance(0.8))
        for _ in range(self.same.choice((1, 1, 1, 2))):
            for _ in range(self.own.randint(0, 2) if self.chance(0.25) else 0):
                with self.optimizer.no_sync():
                    self.loss(self.own).backward()
            self.backward()
            self.act(self.read_gradient, self.read_weight, self.edit_gradient, self.pause)
        if self.chance(0.05):
            (self.loss(self.own) * (torch.nan if self.run.rank == 1 else 1)).backward()
            self.run.note([p.grad for p in self.params])
            return self.optimizer.zero_grad()
        self.act(self.fast_clip, self.fast_clip, self.stock_clip, self.read_gradient, self.pause)
        if self.chance(0.95):
            self.optimizer.step()
            self.scheduler.step()
        reads = (self.read_weight, self.read_gradient, self.read_state, self.evaluate, self.keep)
        self.act(*reads, self.edit_weight, self.reload, self.freeze, self.hook, self.pause)

    def backward(self):
        rng = random.Random(self.same.random()) if self.alike else self.own
        loss = self.loss(rng)
        if self.chance(0.1):
            loss.backward(retain_graph=True)
        loss.backward()

    def loss(self, rng):
        model, tokens = self.model, self.run.tokens(SYMBOLS, self.own.choice((2, 3, 3, 4, 40)))
        with torch.autocast(self.run.device.type, torch.bfloat16, enabled=self.autocast):
            x = model.table(tokens) * model.gain
            choices = [*model.layers, model.wide, model.wide, model.norm]
            for layer in rng.choices(choices, k=rng.randint(0, 4)):
                x = self.call(layer, x, rng).tanh()
            loss = F.cross_entropy(model.head(x), tokens) if rng.random() < 0.7 else x.mean()
        if rng.random() < 0.15:
            loss = loss + 1e-3 * rng.choice(self.params).square().sum()
        return loss

    def call(self, layer, x, rng):
        style = rng.random()
        if style < 0.2 and layer is not self.model.norm:
            return checkpoint(layer, x, use_reentrant=style < 0.12)
        if style < 0.35 and isinstance(layer, nn.Linear):
            return x @ layer.weight.T
        return layer(x)

    def act(self, *actions):
        for action in self.same.choices(actions, k=self.same.choice((0, 0, 1, 1, 2))):
            action(self.same.choice(self.params), self.own.random() < 0.5)

    # Each action gets a parameter, and whether this rank takes part if it is free not to.

    def read_gradient(self, param, here):
        self.run.note(here and param.grad)

    def read_weight(self, param, here):
        self.run.note(here and param, self.kept)

    def read_state(self, param, here):
        self.run.note(here and self.optimizer.state.get(param, {}))

    def evaluate(self, _, here):
        with torch.no_grad() if here else contextlib.nullcontext():
            self.run.note(self.loss(self.own))

    def keep(self, param, here):
        self.kept += [param.detach()] * here

    def pause(self, _, here):
        time.sleep(0.004 * here * self.run.scheduled)

    def edit_gradient(self, param, _):
        if param.grad is not None:
            self.same.choice((torch.Tensor.zero_, torch.Tensor.neg_, torch.Tensor.tanh_))(
                param.grad
            )

    def edit_weight(self, param, _):
        param.data.clamp_(-0.5, 0.5)

    def fast_clip(self, *_):
        self.run.note(self.optimizer.clip_grad_norm_(0.3))

    def stock_clip(self, *_):
        self.run.note(nn.utils.clip_grad_norm_(self.params, 0.3))

    def reload(self, *_):
        for part in (self.model, self.optimizer):
            part.load_state_dict(copy.deepcopy(part.state_dict()))

    def freeze(self, param, _):
        if param is not self.model.gain:
            param.requires_grad_(not param.requires_grad)

    def hook(self, param, here):
        if param.requires_grad and here and self.own.random() < 0.5:
            param.register_hook(lambda grad: grad if grad is None else grad * 0.5)
        elif param.requires_grad and here:
            param.register_post_accumulate_grad_hook(halve)


def halve(param):
    if param.grad is not None:
        param.grad.mul_(0.5)


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SCRIPTS))
def test_script_gives_the_reference(seed, monkeypatch):
    rng = random.Random(f"settings {seed}")
    own = random.Random(f"batches {seed} {bytesched.rank()}")  # timings decide, on each rank alone
    monkeypatch.setattr(
        "bytesched.torch.passes.batch_bytes", lambda total, *_: total * own.choice((0, 0.3, 2))
    )
    width, autocast = rng.choice((3, 64, 128)), rng.random() < 0.1
    compare(
        functools.partial(Script, seed, width, autocast),
        [rng.choice([*ROUTES, "push_pull"])],
        tolerance=1e-4 if autocast else 1e-9,
        dtype=torch.float32 if autocast else torch.float64,
        late=rng.randint(0, 3),
        partition=rng.choice((None, 500 * width, 4000 * width, 56 * width**2)),
        credit=rng.choice((None, 10_000)),
        shard_optimizer=rng.random() < 0.2,
    )
