"""No way of reading or writing a weight, a gradient or optimizer state sees a pending value."""

import collections
import concurrent.futures
import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import WIDTH, each, mlp, same_as_reference, sgd
from reference import allgather
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bytesched

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")
Pair = collections.namedtuple("Pair", "first second")


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        with torch._C.DisableTorchFunction():  # as a C++ or Triton kernel would read it
            return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


apply_product = Product.apply  # bound before anything is wrapped


def product(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    return x @ weights[0]


class Multiplier(nn.Module):
    def forward(self, x, weight):
        return x @ weight


def under_a_mode(model, weight, x):
    with torch.device(x.device), FlopCounterMode(display=False):
        return model(x)


def offloading(model, weight, x):
    with torch.autograd.graph.save_on_cpu():
        return model(x)


FORWARDS = {
    "functional": lambda model, weight, x: F.linear(x, model[4].weight),
    "kept": lambda model, weight, x: F.linear(x, weight),
    "keyword": lambda model, weight, x: F.linear(input=x, weight=weight),
    "operator": lambda model, weight, x: torch.ops.aten.mm.default(x, weight),
    "named_tuple": lambda model, weight, x: torch.cat(Pair(x, weight)),
    "forward": lambda model, weight, x: model[2].forward(x),
    "reversed": lambda model, weight, x: model[0](model[2](model[4](x))),
    "penalty": lambda model, weight, x: sum(p.abs().sum() for p in model.parameters()) * x / 9,
    "function": lambda model, weight, x: Product.apply(x, weight),
    "checkpoint": lambda model, weight, x: checkpoint(F.linear, x, weight, use_reentrant=True),
    "vmap": lambda model, weight, x: torch.vmap(lambda row: x @ row)(weight),
    "functional_call": lambda model, weight, x: torch.func.functional_call(
        model, dict(model.named_parameters()), x
    ),
    "mode": under_a_mode,
    "offloading": offloading,
}


@each("forward", FORWARDS)
@same_as_reference
def test_weight_read_outside_its_modules_call(run, forward):
    model, optimizer = run.start()
    weight = model[4].weight
    run.fit(optimizer, lambda: forward(model, weight, run.batch()).square().mean())


def tied():
    model = mlp()
    model[4].weight = model[0].weight
    return model


def reparametrized(change):
    def build():
        model = mlp()
        change(model[2])
        return model

    return build


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(WIDTH, WIDTH, 2), nn.GRUCell(WIDTH, WIDTH)

    def forward(self, x):
        return self.cell(self.lstm(x)[0])


MODELS = {
    "attention": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True),
    "tied": tied,
    "recurrent": Recurrent,
    "weight_norm": reparametrized(parametrizations.weight_norm),
    "old_weight_norm": reparametrized(nn.utils.weight_norm),
    "spectral_norm": reparametrized(parametrizations.spectral_norm),
    "old_spectral_norm": reparametrized(nn.utils.spectral_norm),
    "orthogonal": reparametrized(parametrizations.orthogonal),
    "pruned": reparametrized(lambda layer: prune.l1_unstructured(layer, "weight", 0.3)),
}


@each("build", MODELS)
@same_as_reference
def test_layer_that_reads_weights_in_its_own_way(run, build):
    model, optimizer = run.start(build())
    for _ in run.train(optimizer, model):
        with torch.no_grad():
            run.note(model.eval()(run.batch()))
        model.train()


def saved(value):
    torch.save(value, file := io.BytesIO())
    assert b"bytesched" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def on_a_thread(action):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result()


def assigned(tensor):
    other = torch.empty_like(tensor, requires_grad=False)
    other.data = tensor
    return other


def inferred(tensor):
    with torch.inference_mode():
        return tensor + 0


READS = {
    "data": lambda t: t.data,
    "tensor": torch.tensor,
    "as_tensor": lambda t: torch.as_tensor(t, dtype=torch.complex128),
    "asarray": lambda t: torch.asarray(t, copy=True, requires_grad=False),
    "new_tensor": lambda t: torch.ones(1).new_tensor(t),
    "legacy_constructor": lambda t: torch.Tensor(t),
    "variable": torch.autograd.Variable,
    "parameter": nn.Parameter,
    "buffer": nn.Buffer,
    "subclass": lambda t: t.as_subclass(torch.Tensor),
    "assigned": assigned,
    "dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)),
    "storage": lambda t: torch.empty(0, device=t.device).set_(t.untyped_storage()),
    "list": lambda t: t.tolist(),
    "text": lambda t: repr(t),
    "rows": lambda t: list(t),
    "copy": copy.copy,
    "deepcopy": lambda t: [
        (other := copy.deepcopy(t)),
        type(other) in (nn.Parameter, torch.Tensor),
    ],
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": saved,
    "foreach": lambda t: torch._foreach_norm([t]),
    "nested": lambda t: torch.nested.nested_tensor([t]).unbind(),
    "inference": inferred,
    "thread": lambda t: on_a_thread(lambda: t * 1),
    "func_grad": lambda t: torch.func.grad(lambda w: w.square().sum())(t),
    "jvp": lambda t: torch.func.jvp(torch.sin, (t,), (torch.ones(WIDTH, WIDTH).to(t.device),)),
    "bound_function": lambda t: apply_product(torch.eye(WIDTH).to(t.device), t),
    "script": lambda t: torch.jit._script.script(product)(torch.eye(WIDTH).to(t.device), [t]),
    "script_method": lambda t: torch.jit._script.script(Multiplier())(
        torch.eye(WIDTH).to(t.device), t
    ),
}


@each("read", READS)
@same_as_reference
def test_read_of_a_gradient_or_a_weight(run, read):
    model, optimizer = run.start()
    weight = model[2].weight
    for step in run.steps(2):
        optimizer.zero_grad()
        run.loss(model).backward()
        if step:
            run.note(read(weight.grad))
        optimizer.step()
        if not step:
            run.note(read(weight))


def state_of(optimizer):
    return [dict(state) for state in optimizer.state.values()]


def clamp(run, model, optimizer, inner):
    for param in model.parameters():
        param.data.clamp_(-0.2, 0.2)


def replace_data(run, model, optimizer, inner):
    for param in model.parameters():
        param.data = torch.full(param.shape, 0.1, device=param.device)


def zero_weights(run, model, optimizer, inner):
    with torch.no_grad():
        next(model.parameters()).zero_()


def initialise(run, model, optimizer, inner):
    nn.init.eye_(next(model.parameters()))


def load_model(run, model, optimizer, inner):
    values = {name: torch.full(p.shape, 0.1) for name, p in model.named_parameters()}
    model.load_state_dict(values)


def load_optimizer(run, model, optimizer, inner):
    optimizer.load_state_dict(sgd(mlp(), lr=0.3).state_dict())


def load_inner_optimizer(run, model, optimizer, inner):
    inner.load_state_dict(sgd(mlp(), lr=0.3).state_dict())


def reset_state(run, model, optimizer, inner):
    optimizer.state = collections.defaultdict(dict)


def clear_inner_state(run, model, optimizer, inner):
    inner.state.clear()


def scale_momentum(run, model, optimizer, inner):
    for param in model.parameters():
        inner.state[param]["momentum_buffer"].mul_(0.5)


def change_options(run, model, optimizer, inner):
    optimizer.param_groups[0].update(lr=0.03, momentum=0.5, weight_decay=0.2)


def convert(run, model, optimizer, inner):
    model.to(torch.complex128).to(torch.float64)


def move(run, model, optimizer, inner):
    model.cpu().to(run.device)


def share_memory(run, model, optimizer, inner):
    model.share_memory()


def flatten(run, model, optimizer, inner):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 0.9, model.parameters())


def parametrize_and_undo(run, model, optimizer, inner):
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    parametrize.remove_parametrizations(model[0], "weight")


def step_twice(run, model, optimizer, inner):
    optimizer.step()


def step_inner(run, model, optimizer, inner):
    type(inner).step(inner)


def scale_gradients(run, model, optimizer, inner):
    for param in model.parameters():
        param.grad *= 3


def look(run, model, optimizer, inner):
    run.note(param.grad for param in model.parameters())


def save_state_dicts(run, model, optimizer, inner):
    run.note(saved(optimizer.state_dict()), saved(model.state_dict()))


def save_inner(run, model, optimizer, inner):
    run.note(saved(inner.state_dict()))


def save_whole_model(run, model, optimizer, inner):
    run.note(saved(model).state_dict())


def save_whole_optimizer(run, model, optimizer, inner):
    run.note(state_of(saved(optimizer)))


def copy_both(run, model, optimizer, inner):
    other_optimizer, other = copy.deepcopy((inner, model))
    run.note(state_of(other_optimizer), other.state_dict())
    assert {type(param) for param in other.parameters()} == {nn.Parameter}


def read_state(run, model, optimizer, inner):
    run.note(state_of(optimizer), isinstance(inner.state, dict))


def copy_inner_state(run, model, optimizer, inner):
    run.note(isinstance(inner.state, dict), list(inner.state.copy().values()))


def evaluate_on_a_thread(run, model, optimizer, inner):
    x = run.batch()
    run.note(on_a_thread(lambda: model(x)))


def trace(run, model, optimizer, inner):
    x = run.batch()
    run.note(torch.jit._trace.trace(model, x)(x))


def script(run, model, optimizer, inner):
    run.note(torch.jit._script.script(model)(run.batch()))


def fork(run, model, optimizer, inner):
    if run.device.type == "cpu":
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        child = context.Process(target=lambda: theirs.send(model[0].bias.tolist()))
        child.start()
        run.note(ours.recv())
        child.join()


ACTIONS = [
    *(clamp, replace_data, zero_weights, initialise, load_model, load_optimizer),
    *(load_inner_optimizer, reset_state, clear_inner_state, scale_momentum, change_options),
    *(convert, move, share_memory, flatten, parametrize_and_undo, step_twice, step_inner),
    *(scale_gradients, look, save_state_dicts, save_inner, save_whole_model, save_whole_optimizer),
    *(copy_both, read_state, copy_inner_state, evaluate_on_a_thread, trace, script, fork),
]


@each("action", ACTIONS)
@same_as_reference
def test_right_after_step(run, action):
    model = run.model()
    optimizer = run.wrap(inner := sgd(model), model)
    for step in run.train(optimizer, model):
        if step == 1:
            action(run, model, optimizer, inner)


ALIASES = {
    "state_dict": lambda model, optimizer: model.state_dict(),
    "data": lambda model, optimizer: model[0].weight.data,
    "view": lambda model, optimizer: model[2].weight[1],
    "gradient": lambda model, optimizer: model[0].weight.grad,
    "gradient_view": lambda model, optimizer: model[0].weight.grad.view(-1),
    "optimizer_state_dict": lambda model, optimizer: optimizer.state_dict(),
    "state_table": lambda model, optimizer: optimizer.state.values(),
    "state_entry": lambda model, optimizer: optimizer.state[model[0].weight],
    "momentum": lambda model, optimizer: optimizer.state[model[0].weight]["momentum_buffer"],
    "momentum_view": lambda model, optimizer: state_of(optimizer)[0]["momentum_buffer"].T,
}


@each("take", ALIASES)
@same_as_reference
def test_alias_kept_from_earlier(run, take):
    model, optimizer = run.start()
    run.fit(optimizer, model, 1)
    alias = take(model, optimizer)
    for _ in run.steps(2):
        optimizer.zero_grad(set_to_none=False)
        run.loss(model).backward()
        optimizer.step()
        run.note(list(alias) if isinstance(alias, type({}.values())) else alias)


@same_as_reference
def test_numpy_view_and_storage_kept_from_earlier(run):
    model, optimizer = run.start()
    array, storage = model[0].weight.detach().cpu().numpy(), model[2].weight.untyped_storage()
    for _ in run.train(optimizer, model):
        run.note(torch.empty(0, device=run.device).set_(storage), np.array(array).tolist())


@same_as_reference
def test_moving_averages(run):
    model, optimizer = run.start()
    stock, by_hand = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)), run.model()
    for step in run.train(optimizer, model, 4):
        if step % 2:
            stock.update_parameters(model)
            continue
        for mean, param in zip(by_hand.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(param.data, 0.5)
    run.note(stock.state_dict(), by_hand.state_dict())


@pytest.mark.parametrize("barrier", [lambda: allgather(None), lambda: bytesched.barrier()])
@pytest.mark.parametrize("worker", [0, 2])
@same_as_reference
def test_work_on_one_rank_while_the_others_sit_in_a_barrier(run, barrier, worker):
    model, optimizer = run.start(nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH)))
    for step in run.steps():
        optimizer.zero_grad()
        run.loss(model).backward()
        if run.rank == worker and step == 0:
            run.note(nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        barrier()
        optimizer.step()
        if run.rank == worker:
            run.note(saved(model.state_dict()), saved(optimizer.state_dict()))
            x = torch.ones(2, WIDTH, device=run.device, requires_grad=True)
            run.note(torch.autograd.grad(model.eval()(x).sum(), x))
            model.train()
        barrier()
