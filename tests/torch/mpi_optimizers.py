"""Any optimizer and schedule, on a changing set of parameters."""

import functools
import gc
import weakref

import pytest
import torch
from harness import WIDTH, digest, each, normalised, outcome, same_as_reference, sgd
from reference import allgather
from torch import nn, optim
from torch.optim import lr_scheduler

from bytesched import UsageError
from bytesched.torch import ScheduledOptimizer

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")


class Normalised(optim.SGD):
    """It looks at all gradients at once, and keeps state across tensors."""

    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        norm = nn.utils.get_total_norm([param.grad for param in params])
        self.state["norm"] = self.state.get("norm", 0) + norm
        for param in params:
            param.grad /= self.state["norm"]
        return super().step(closure)


class Lookahead(optim.Optimizer):
    """Like many such wrappers, it never calls the base class's constructor."""

    def __init__(self, params):
        self.base = sgd(params)
        self.param_groups, self.state = self.base.param_groups, self.base.state
        self.slow = None

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        params = self.param_groups[0]["params"]
        self.slow = self.slow or [param.detach().clone() for param in params]
        self.base.step()
        for slow, param in zip(self.slow, params, strict=True):
            param.data.copy_(slow.lerp_(param.data, 0.5))


STOCK = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop"
OPTIMIZERS = {
    **{name: getattr(optim, name) for name in STOCK.split()},
    "Muon": lambda params: optim.Muon([param for param in params if param.ndim == 2]),
    "nesterov_foreach": functools.partial(sgd, nesterov=True, foreach=True),
    "amsgrad_foreach": functools.partial(optim.Adam, amsgrad=True, maximize=True, foreach=True),
    "fused_sgd": functools.partial(sgd, fused=True),
    "fused_adamw": functools.partial(optim.AdamW, fused=True),
    "across_tensors": functools.partial(Normalised, lr=0.1),
    "wrapper": Lookahead,
}


@each("make", OPTIMIZERS)
@same_as_reference(tolerance=1e-8)
def test_optimizer(run, make):
    model, optimizer = run.start(make=lambda model: make(model.parameters()))
    run.fit(optimizer, model)


CLOSURES = {
    "sgd": sgd,
    "lbfgs": lambda m: optim.LBFGS(m.parameters(), max_iter=2, line_search_fn="strong_wolfe"),
}


@each("make", CLOSURES)
@same_as_reference(tolerance=1e-7)
def test_closure(run, make):
    model, optimizer = run.start(make=make)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    for _ in run.steps(2):
        x = run.batch()
        run.note(optimizer.step(closure))


SCHEDULES = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@each("schedule", SCHEDULES)
@pytest.mark.parametrize("made", ["before", "after"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
@same_as_reference
def test_scheduler(run, schedule, made, rate):
    model = run.model()
    inner = optim.AdamW(model.parameters(), rate(0.1), foreach=False)
    scheduler = schedule(inner) if made == "before" else None
    optimizer = run.wrap(inner, model)
    scheduler = scheduler or schedule(optimizer)
    for _ in run.train(optimizer, model):
        scheduler.step()
    run.note(scheduler.get_last_lr())


@same_as_reference
def test_step_hooks(run):
    model, optimizer = run.start()
    optimizer.register_step_post_hook(lambda *_: run.note(model[0].weight))
    run.fit(optimizer, model)


@pytest.mark.parametrize("loads", ["rank_0_before", "all_before", "all_after"])
@same_as_reference
def test_resume(run, loads):
    torch.manual_seed(7)
    model = run.model()
    earlier = optim.AdamW(model.parameters(), 0.03)
    model.zero_grad()
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    earlier.step()
    torch.manual_seed(run.rank)
    inner = optim.AdamW(model.parameters())
    if loads == "all_before" or (loads, run.rank) == ("rank_0_before", 0):
        inner.load_state_dict(earlier.state_dict())
    optimizer = run.wrap(inner, model)
    if loads == "all_after":
        optimizer.load_state_dict(earlier.state_dict())
    run.fit(optimizer, model)


class MasterWeights(optim.Optimizer):
    """Its state is wider than its parameters, which `load_state_dict` does not preserve."""

    def __init__(self, params):
        super().__init__(params, {})
        for param in self.param_groups[0]["params"]:
            self.state[param]["master"] = param.detach().double() + 1e-9

    def step(self):
        for param, state in self.state.items():
            param.data.copy_(state["master"].sub_(param.grad, alpha=0.1))


@same_as_reference(dtype=torch.float32, tolerance=1e-5)
def test_state_keeps_its_type_when_copied_from_rank_0(run):
    model, optimizer = run.start(make=lambda model: MasterWeights(model.parameters()))
    run.fit(optimizer, model)


@same_as_reference
def test_freezing_and_unfreezing(run):
    model = run.model()
    model[0].requires_grad_(False)
    optimizer = run.wrap(sgd(model), model)
    for step in run.train(optimizer, model, 4):
        model[0].requires_grad_(step != 1)
        model[4].requires_grad_(step != 0)


@pytest.mark.parametrize("through", ["wrapper", "inner", "list"])
@same_as_reference
def test_adding_parameters(run, through):
    model = run.model()
    model[0].requires_grad_(False)
    optimizer = run.wrap(inner := sgd(model[1:]), model)
    run.fit(optimizer, model, 1)
    torch.manual_seed(run.rank if through == "wrapper" else 0)
    head = run.model(nn.Linear(WIDTH, 2))
    torch.manual_seed(run.rank)
    added = [*model[0].requires_grad_().parameters(), *head.parameters()]
    if through == "list":
        optimizer.param_groups[0]["params"] += added
    else:
        (optimizer if through == "wrapper" else inner).add_param_group({"params": added, "lr": 0.2})
    for _ in run.steps(2):
        optimizer.zero_grad()
        run.loss(nn.Sequential(model, head)).backward()
        nn.utils.clip_grad_norm_([*model.parameters(), *head.parameters()], 0.05)
        optimizer.step()


@pytest.mark.parametrize("given", [True, False], ids=["with_model", "without"])
@same_as_reference
def test_parameters_outside_the_model(run, given):
    model, temperature = run.model(), run.batch(1).requires_grad_()
    optimizer = run.wrap(sgd([temperature, *model.parameters()]), model if given else None)
    run.fit(optimizer, lambda: (temperature * model(run.batch())).square().mean())


@same_as_reference
def test_model_has_parameters_that_the_optimizer_lacks(run):
    model = run.model()
    optimizer = run.wrap(sgd(model[2:]), model)
    for _ in run.steps():
        optimizer.zero_grad()
        run.loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()


@pytest.mark.parametrize("style", ["detached", "frozen", "one_backward"])
@same_as_reference
def test_two_optimizers_in_a_gan(run, style):
    (generator, forger), (critic, judge) = run.start(), run.start()
    for _ in run.steps():
        fake = generator(run.batch())
        judge.zero_grad()
        if style == "one_backward":
            forger.zero_grad()
            critic(fake).square().mean().backward()
            judge.step()
            forger.step()
            continue
        (critic(run.batch()) - critic(fake.detach())).square().mean().backward()
        judge.step()
        forger.zero_grad()
        critic.requires_grad_(style != "frozen")
        critic(fake).mean().backward()
        critic.requires_grad_()
        forger.step()


def test_step_during_a_backward_pass_is_refused():
    def script(run):
        model, optimizer = run.start()
        hook = model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        with hook, pytest.raises(UsageError, match="during a backward pass"):
            run.loss(model).backward()

    outcome(script)


@same_as_reference
def test_two_optimizers_on_the_same_parameters(run):
    model, first = run.start()
    second = run.wrap(sgd(model[2:], lr=0.01), model)
    for _ in run.train(first, model):
        second.step()


@same_as_reference
def test_new_optimizer_each_epoch(run):
    model = run.model()
    for epoch in range(3):
        optimizer = run.wrap(sgd(model, lr=0.1 / (1 + epoch)), model, keep=epoch == 2)
        run.fit(optimizer, model, 2)


def test_model_that_holds_its_optimizer_is_freed():
    def script(run):
        model, optimizer = run.start(normalised())
        old = run.model(normalised())
        old.optimizer = ScheduledOptimizer(sgd(old), old)
        run.fit(old.optimizer, old)
        weight = weakref.ref(old[0].weight)
        del old
        for step in run.train(optimizer, model, 5):
            if step == run.rank:
                gc.collect()
        gc.collect()
        assert weight() is None

    assert len(set(allgather(digest(outcome(script)["weights"])))) == 1


@same_as_reference
def test_changing_the_models_type(run):
    model, optimizer = run.start(make=lambda model: sgd(model, momentum=0))
    run.fit(optimizer, model, 1)
    model.to(torch.complex128)
    run.fit(optimizer, lambda: model(run.batch().cdouble()).abs().mean(), 2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["script", "trace"])
@same_as_reference
def test_torchscript(run, kind, when):
    def convert(model):
        # Libraries still reach TorchScript, though its public entry points are gone.
        if kind == "script":
            return torch.jit._script.script(model)
        return torch.jit._trace.trace(model, run.batch())

    model = run.model(normalised())
    model = convert(model) if when == "before" else model
    optimizer = run.wrap(sgd(model), model)
    run.fit(optimizer, model, 1)
    model = convert(model) if when == "after" else model
    for _ in run.train(optimizer, model):
        run.note(model.eval()(run.batch()))
        model.train()
