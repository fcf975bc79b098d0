"""However a script makes, reads or changes its gradients, it gets the reference's result."""

import contextlib
import math

import pytest
import torch
from harness import WIDTH, each, same_as_reference, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

RANKS = (3,)
JOB = "torch"
pytestmark = pytest.mark.filterwarnings("ignore")


def each_gradient(change):
    def edit(model, optimizer):
        for param in model.parameters():
            change(param)

    return edit


def swap(model, optimizer):
    model[0].bias.grad, model[2].bias.grad = model[2].bias.grad, model[0].bias.grad


def clip_twice(model, optimizer):
    return optimizer.clip_grad_norm_(0.05), optimizer.clip_grad_norm_(0.02)


def scale_then_clip(model, optimizer):
    model[2].weight.grad.mul_(7)
    return optimizer.clip_grad_norm_(0.05)


def drop_then_clip(model, optimizer):
    model[2].weight.grad = None
    model[4].weight.grad.zero_()
    return optimizer.clip_grad_norm_(0.05)


def clip_then_read(model, optimizer):
    optimizer.clip_grad_norm_(0.05)
    return model[0].weight.grad


def write_weights(model, optimizer):
    with torch.no_grad():
        model[0].weight.mul_(0.9)


EDITS = {
    "clip_norm": lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.05),
    "clip_some": lambda model, _: nn.utils.clip_grad_norm_(model[2].parameters(), 0.01),
    "clip_value": lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "fast_clip": lambda _, optimizer: optimizer.clip_grad_norm_(0.05),
    "idle_clip": lambda _, optimizer: optimizer.clip_grad_norm_(math.inf),
    "max_clip": lambda _, optimizer: optimizer.clip_grad_norm_(0.01, math.inf),
    "in_place": each_gradient(lambda p: p.grad.data.tanh_().add_(p.data, alpha=0.1)),
    "replaced": each_gradient(lambda p: setattr(p, "grad", p.grad.sign())),
    "constant": each_gradient(lambda p: setattr(p, "grad", torch.full_like(p, 0.1))),
    "new_data": each_gradient(lambda p: setattr(p.grad, "data", torch.full_like(p, 0.1))),
    "one_none": lambda model, _: setattr(model[2].weight, "grad", None),
    "one_row": lambda model, _: model[2].weight.grad.__setitem__(1, 0.0),
    "zeroed": lambda model, _: model[2].zero_grad(set_to_none=False),
    "all_zeroed": lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    "all_none": lambda _, optimizer: optimizer.zero_grad(),
    "is_none": lambda model, _: [p.grad is None for p in model.parameters()],
    **{f.__name__: f for f in (swap, clip_twice, scale_then_clip, drop_then_clip, clip_then_read)},
    "write_weights": write_weights,
}


@each("edit", EDITS)
@same_as_reference
def test_between_backward_and_step(run, edit):
    model, optimizer = run.start()
    for _ in run.steps():
        optimizer.zero_grad()
        run.loss(model).backward()
        run.note(edit(model, optimizer))
        optimizer.step()


CLEARINGS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "optimizer_zeros": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    "model": lambda model, optimizer: model.zero_grad(),
    "model_zeros": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "by_hand": each_gradient(lambda p: p.grad.data.zero_()),
    "never": lambda model, optimizer: None,
}


@each("clear", CLEARINGS)
@same_as_reference
def test_clearing_gradients_after_a_step_or_in_its_place(run, clear):
    model, optimizer = run.start()
    for step in run.steps(4):
        run.loss(model).backward()
        if step != 1:
            optimizer.step()
        clear(model, optimizer)
    run.note(param.grad for param in model.parameters())


@pytest.mark.parametrize(("fused", "clips"), [(False, False), (True, False), (True, True)])
@same_as_reference(dtype=torch.float32, tolerance=1e-4)
def test_all_ranks_skip_when_one_overflows(run, fused, clips):
    model, optimizer = run.start(make=lambda m: torch.optim.AdamW(m.parameters(), fused=fused))
    scaler = torch.amp.GradScaler(run.device.type, growth_interval=2)
    for step in run.steps(4):
        optimizer.zero_grad()
        scaler.scale(run.loss(model) * (math.inf if (step, run.rank) == (1, 2) else 1)).backward()
        if clips:
            scaler.unscale_(optimizer)
            optimizer.clip_grad_norm_(0.05)
        scaler.step(optimizer)
        scaler.update()
        run.note(scaler.get_scale())


# For each rank and step, the layers that it uses, in order.
USES = {
    "some_ranks": lambda rank, step: [0, *([2] if rank == step else []), 4],
    "no_rank": lambda rank, step: [0, 2, 4] if step == 1 else [0, 4],
    "disjoint": lambda rank, step: [2 * ((rank + step) % 3)],
    "own_order": lambda rank, step: [2 * ((rank + step + k) % 3) for k in range(3)],
    "idle_rank": lambda rank, step: [] if rank == step else [0, 2, 4],
    "one_busy_rank": lambda rank, step: [0, 2] if rank == step else [],
}


@each("uses", USES)
@pytest.mark.parametrize("clip", ["none", "stock", "fast"])
@same_as_reference
def test_unused_parameters(run, uses, clip):
    model, optimizer = run.start()
    for step in run.steps():
        optimizer.zero_grad(set_to_none=step != 2)
        x = run.batch().requires_grad_()
        for index in uses(run.rank, step):
            x = model[index](x).tanh()
        x.square().sum().backward()
        if clip == "stock":
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        elif clip == "fast":
            run.note(optimizer.clip_grad_norm_(0.5))
        optimizer.step()
        run.note([param.grad is None for param in model.parameters()])


@pytest.mark.parametrize("quiet", ["never", "all_but_last", "always", "uneven"])
@same_as_reference
def test_accumulation_with_a_branch_in_the_first_pass_only(run, quiet):
    model, optimizer = run.start()
    for step in run.steps():
        passes = 1 + (step + (run.rank if quiet == "uneven" else 1)) % 3
        for index in range(passes):
            held = quiet == "always" or (quiet != "never" and index < passes - 1)
            with optimizer.no_sync() if held else contextlib.nullcontext():
                run.loss(model[:3] if index else model).backward()
        optimizer.step()
        optimizer.zero_grad()


def reused(reentrant):
    def backward(run, model, optimizer):
        x = run.batch().requires_grad_()
        for _ in range(1 + run.rank):
            x = checkpoint(model, x, use_reentrant=reentrant)
        model[0](x).square().mean().backward()

    return backward


def nested_checkpoints(run, model, optimizer):
    def inner(x):
        return model[2](checkpoint(model, x, use_reentrant=True))

    checkpoint(inner, run.batch().requires_grad_(), use_reentrant=True).square().mean().backward()


def retained(run, model, optimizer):
    out = model(run.batch())
    out[:, 0].square().mean().backward(retain_graph=True)
    run.note(model[0].bias.grad)
    out[:, 1].abs().mean().backward()


def gradient_penalty(run, model, optimizer):
    x = run.batch().requires_grad_()
    loss = model(x).square().mean()
    slopes = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
    (loss + sum(slope.square().sum() for slope in slopes)).backward()


def create_graph(run, model, optimizer):
    run.loss(model).backward(create_graph=True)


def chosen_inputs(run, model, optimizer):
    run.loss(model).backward(inputs=list(model[2].parameters()))


def several_roots(run, model, optimizer):
    outputs = [model(run.batch()), model[0].weight]
    torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])


def in_two_stages(run, model, optimizer):
    hidden = model[:2](run.batch())
    cut = hidden.detach().requires_grad_()
    model[2:](cut).square().mean().backward()
    hidden.backward(cut.grad)


def by_hand(run, model, optimizer):
    grads = torch.autograd.grad(run.loss(model), list(model.parameters()))
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = grad


def adversarial(run, model, optimizer):
    x = run.batch().requires_grad_()
    model(x).square().mean().backward(inputs=[x])
    model(x.detach() + 0.1 * x.grad.sign()).square().mean().backward()


def sharpness_aware(run, model, optimizer):
    x = run.batch()
    model(x).square().mean().backward()
    moves = [0.5 * param.grad for param in model.parameters()]
    for param, move in zip(model.parameters(), moves, strict=True):
        param.data += move
    optimizer.zero_grad()
    model(x).square().mean().backward()
    for param, move in zip(model.parameters(), moves, strict=True):
        param.data -= move


def retry_after_an_error(run, model, optimizer):
    hidden = model[:2](run.batch())
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2:](hidden).sum().backward()
    optimizer.zero_grad()
    run.loss(model).backward()


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: x @ weight)
    backward = staticmethod(lambda ctx, grad: (grad, None))


def function_that_gives_none(run, model, optimizer):
    x = NoGradient.apply(model[0](run.batch()), model[2].weight)
    (x if run.rank else x @ model[2].weight).square().mean().backward()


def joined_weights(run, model, optimizer):
    weights = torch.cat([model[0].weight, model[2].weight])  # their gradients share one storage
    (run.batch() @ weights.T).square().mean().backward()


PASSES = {
    "reentrant": reused(True),
    "not_reentrant": reused(False),
    **{
        function.__name__: function
        for function in (
            *(nested_checkpoints, retained, gradient_penalty, create_graph, chosen_inputs),
            *(several_roots, in_two_stages, by_hand, adversarial, sharpness_aware),
            *(retry_after_an_error, function_that_gives_none, joined_weights),
        )
    },
}


@each("backward", PASSES)
@same_as_reference
def test_unusual_backward_pass(run, backward):
    model, optimizer = run.start()
    for _ in run.steps():
        optimizer.zero_grad()
        backward(run, model, optimizer)
        optimizer.step()


@same_as_reference
def test_joined_weights_keep_the_overlap(run):
    model, optimizer = run.start()
    for step in run.steps(4):
        optimizer.zero_grad(set_to_none=step < 2)
        joined_weights(run, model, optimizer)
        run.loss(model).backward()
        optimizer.step()
    if run.scheduled:
        assert "alias" not in optimizer.stats()["wait_s_by_cause"]


@same_as_reference
def test_hook_gives_gradients_slices_of_the_scripts_buffer(run):
    model, optimizer = run.start()
    flat = torch.zeros(2, WIDTH, WIDTH, device=run.device)

    def provide(_):
        model[0].weight.grad, model[2].weight.grad = flat.zero_()

    model[4].bias.register_hook(provide)
    for _ in run.train(optimizer, model):
        run.note(flat)


def clamping(run, model):
    for param in model.parameters():
        param.register_hook(lambda grad: grad.clamp(-0.01, 0.01))


def after_accumulation(run, model):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda p: p.grad.clamp_(-0.01, 0.01).numel() and None
        )


def replacing(run, model):
    model[2].weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.sign()))


def on_one_rank(run, model):
    if run.rank == 2:
        after_accumulation(run, model)


def reading_a_later_layer(run, model):
    model[0].weight.register_hook(lambda _: run.note(model[4].weight.grad))


def changing_a_later_layer(run, model):
    model[0].weight.register_hook(lambda _: model[4].weight.grad.clamp_(min=0).numel() and None)


def on_the_accumulator(run, model):
    model.node = torch.autograd.graph.get_gradient_edge(model[2].weight).node
    model.node.register_hook(lambda *_: model[2].weight.grad.clamp_(min=0).numel() and None)


def on_a_module(run, model):
    model[2].register_full_backward_hook(lambda _, given, __: (given[0].sign(),))


def when_all_are_ready(run, model):
    torch.autograd.graph.register_multi_grad_hook(list(model.parameters()), run.note)


def keeping_an_alias(run, model):
    run.kept = []
    model[0].weight.register_hook(lambda _: run.kept.append(model[4].weight.grad.data))


def writing_through_an_alias(run, model):
    views = []
    model[2].weight.register_hook(lambda _: views.append(model[4].weight.grad.view(-1)))
    model[0].weight.register_hook(lambda _: views.pop().mul_(0.5).numel() and None)


HOOKS = [
    *(clamping, after_accumulation, replacing, on_one_rank, reading_a_later_layer),
    *(changing_a_later_layer, on_the_accumulator, on_a_module, when_all_are_ready),
    *(keeping_an_alias, writing_through_an_alias),
]


@each("hook", HOOKS)
@pytest.mark.parametrize("batch_bytes", [0, 600, 1 << 30])
@same_as_reference
def test_hooks_see_and_change_local_gradients(run, hook, batch_bytes, monkeypatch):
    monkeypatch.setattr("bytesched.torch.passes.batch_bytes", lambda *_: batch_bytes)
    model, optimizer = run.start()
    run.fit(optimizer, model, 1)
    hook(run, model)
    for _ in run.steps(2):
        optimizer.zero_grad()
        run.loss(model).backward()
        run.note(getattr(run, "kept", [])[-1:])
        optimizer.step()


@same_as_reference
def test_hook_writes_through_an_alias_from_before_the_pass(run):
    model, optimizer = run.start()
    run.fit(optimizer, model, 2)
    alias = model[4].weight.grad.data
    model[0].weight.register_hook(lambda _: alias.mul_(0.5).numel() and None)
    for _ in run.steps():
        run.loss(model).backward()
        optimizer.step()


@same_as_reference(partition=None)
def test_hook_writes_through_an_alias_taken_while_its_bucket_was_incomplete(run):
    first, views = run.model(nn.Linear(WIDTH, WIDTH)), []
    first_optimizer = run.wrap(sgd(first), first)
    model, optimizer = run.start()
    model[2].weight.register_hook(lambda _: views.append(model[4].weight.grad.data))
    first.weight.register_hook(lambda _: views.pop().mul_(0.5).numel() and None)
    for _ in run.train(optimizer, nn.Sequential(first, model)):
        first_optimizer.step()


@same_as_reference(partition=None)
def test_hook_takes_an_alias_of_a_tied_gradient_whose_share_has_left(run):
    model, optimizer = run.start(nn.Sequential(nn.Embedding(1024, 64), nn.Linear(64, 1024)))
    model[1].weight, views = model[0].weight, []
    model[0].weight.register_post_accumulate_grad_hook(lambda p: views.append(p.grad.data[1:]))
    for _ in run.steps():
        optimizer.zero_grad()
        model(run.tokens(1024, 2)).square().mean().backward()
        run.note(views.pop())
        optimizer.step()


@same_as_reference(partition=None)
def test_hook_takes_an_alias_in_a_bucket_that_never_completes(run):
    model, optimizer = run.start()
    run.fit(optimizer, model, 2)
    model[0].bias.register_hook(lambda _: views.append(model[4].weight.grad.data[1:]))
    views = []
    for _ in run.steps():
        optimizer.zero_grad()
        model[4](model[0](run.batch()).tanh()).square().mean().backward()
        run.note(views.pop())
        optimizer.step()


@same_as_reference
def test_gradients_that_are_views_of_one_buffer(run):
    model, optimizer = run.start()
    sizes = [param.numel() for param in model.parameters()]
    flat = torch.zeros(sum(sizes), device=run.device)
    for param, part in zip(model.parameters(), flat.split(sizes), strict=True):
        param.grad = part.view_as(param)
    for _ in run.steps():
        flat.zero_()
        run.loss(model).backward()
        flat.clamp_(-0.01, 0.01)
        optimizer.step()


@pytest.mark.parametrize("then", ["skip", "clip", "scale"])
@same_as_reference
def test_loss_of_zero_on_a_rank_that_has_no_data(run, then):
    model, optimizer = run.start()
    scaler = torch.amp.GradScaler(run.device.type, 4.0, enabled=then == "scale")
    for step in run.steps(4):
        optimizer.zero_grad()
        nothing = torch.zeros((), device=run.device, requires_grad=True)
        scaler.scale(nothing if (step, run.rank) == (1, 1) else run.loss(model)).backward()
        if then == "clip":
            run.note(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        if (step, then) != (1, "skip"):
            scaler.step(optimizer)
            scaler.update()


@same_as_reference
def test_batch_is_skipped_after_errors_at_different_depths_of_backward(run):
    def fail(_):
        raise MemoryError

    model, optimizer = run.start()
    for step in run.steps(4):
        optimizer.zero_grad()
        depth = 5 if run.rank else 2
        hidden = model[:depth](run.batch())
        if step == 1:
            hidden.register_hook(fail)
        try:
            model[depth:](hidden).square().mean().backward()
        except MemoryError:
            continue
        optimizer.step()
