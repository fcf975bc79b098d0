"""Each use of PyTorch's private API does what we rely on. A new PyTorch fails here first."""

import importlib
import inspect
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bytesched.torch import _private, pieces


class Spy(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **(kwargs or {}))


class Refusing(nn.Parameter):
    @classmethod
    def __torch_function__(cls, *_, **__):
        raise LookupError


def restore(monkeypatch, owner, *names):
    for name in names:
        monkeypatch.setattr(owner, name, getattr(owner, name))


def test_unguarded_skips_modes_and_subclasses():
    tensor = Refusing(torch.ones(1))
    with Spy() as spy:
        with _private.unguarded():
            tensor.neg()
        assert not spy.calls
        with _private.unguarded_subclasses():
            tensor.neg()
        assert spy.calls
    with pytest.raises(LookupError):
        tensor.neg()


def test_foreach_operations():
    tensors = [torch.zeros(2), torch.zeros(3)]
    _private.copy_each(tensors, [torch.ones(2), torch.ones(3)])
    _private.scale_each(tensors, torch.tensor(3.0))
    assert torch.cat(tensors).tolist() == [3] * 5


def test_plain_context_hides_the_callers_state():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise LookupError

    weight = nn.Parameter(torch.ones(2, 2))
    with torch.inference_mode(), torch.autocast("cpu"), Spy() as spy, Forbid():
        with _private.plain_context():
            product = weight @ weight
        assert not spy.calls
    assert product.dtype == torch.float32
    assert not product.requires_grad and not product.is_inference()


@pytest.mark.filterwarnings("ignore")
def test_plain_context_is_outside_transforms_and_traces():
    state = torch.zeros(1)

    def function(x):
        with _private.plain_context():
            state.add_(1)
        return x.sum()

    torch.func.grad(function)(torch.ones(2))
    torch.jit._trace.trace(function, torch.ones(2), check_trace=False)(torch.ones(2))
    assert state == 2


def test_version_counts_writes():
    tensor = torch.ones(2)
    before = _private.version(tensor)
    tensor[:1].zero_()
    assert _private.version(tensor) == before + 1


@pytest.mark.parametrize(
    "take", [torch.detach, torch.Tensor.numpy, lambda t: t[1:], lambda t: t.data]
)
def test_alias_is_seen_while_it_lives(take):
    tensor = torch.ones(2)
    assert not _private.has_alias(tensor)
    alias = take(tensor)
    assert _private.has_alias(tensor)
    del alias
    assert not _private.has_alias(tensor)
    assert _private.has_alias(tensor.share_memory_())


def test_native_holders():
    tensor, weight = torch.ones(2), nn.Parameter(torch.ones(2))
    assert _private.native_holders(tensor) == 0
    product = tensor * weight
    assert _private.native_holders(tensor) == 1
    del product
    assert _private.native_holders(tensor) == 0


def test_overrides_functions():
    kinds = (torch.Tensor, nn.Parameter, Refusing)
    assert [_private.overrides_functions(kind) for kind in kinds] == [False, False, True]


def test_allow_foreach(monkeypatch):
    class Kind(nn.Parameter):
        pass

    monkeypatch.setattr(_foreach_utils, "_foreach_supported_types", [])
    tensors = [Kind(torch.ones(1))]
    assert not _foreach_utils._has_foreach_support(tensors, torch.device("cpu"))
    _private.allow_foreach(Kind)
    assert _foreach_utils._has_foreach_support(tensors, torch.device("cpu"))


def test_mode_goes_below_the_scripts_and_above_the_default_device():
    ours = Spy()
    with torch.device("cpu") as device, Spy() as theirs:
        _private.insert_mode(ours)
        stack = _get_current_function_mode_stack()
        assert _private.remove_mode(ours)
        assert not _private.remove_mode(ours)
    assert stack[1:] == [ours, theirs] and stack[0].device == device
    assert not _get_current_function_mode_stack()


def test_only_the_outermost_backward_is_wrapped(monkeypatch):
    restore(monkeypatch, torch.autograd, "_engine_run_backward")
    events, weight = [], nn.Parameter(torch.ones(1))

    def wrapper(run, roots):
        events.append(("begin", len(roots), _private.in_backward()))
        run()
        events.append("end")

    def hook(_):
        events.append(("hook", _private.in_backward()))
        _private.after_backward(lambda: events.append("after"))

    _private.wrap_backward(wrapper)
    torch.autograd.grad(weight.sum(), weight)
    weight.register_post_accumulate_grad_hook(hook)
    checkpoint(torch.sin, weight * 2, use_reentrant=True).backward()
    assert events == [("begin", 1, False), ("hook", True), "after", "end"]


def test_arguments_of_a_bound_custom_function_are_seen(monkeypatch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    seen, x, apply = [], torch.ones(1), Double.apply
    restore(monkeypatch, torch.autograd.function.BackwardCFunction, "__init__")
    _private.before_custom_forward(seen.extend)
    assert apply(x) == 2 and seen[1] is x


def test_hooks_are_counted():
    weight = nn.Parameter(torch.ones(1))
    assert (_private.post_accumulate_hooks(weight), _private.has_tensor_hooks(weight)) == (0, False)
    weight.register_post_accumulate_grad_hook(print)
    weight.register_hook(print)
    assert (_private.post_accumulate_hooks(weight), _private.has_tensor_hooks(weight)) == (1, True)
    node = weight.sum().grad_fn
    handle = node.register_hook(print)
    assert _private.is_only_hook(handle)
    node.register_hook(print)
    assert not _private.is_only_hook(handle)


def test_product_input():
    x, bias, weight = torch.ones(3, 2), torch.ones(2), nn.Parameter(torch.ones(2, 2))
    for product in (x @ weight, torch.addmm(bias, x, weight)):
        found, edge = _private.product_input(product.grad_fn)
        assert found is x and product.grad_fn.next_functions[edge][0].variable is weight
    recomputed = checkpoint(torch.mm, x, weight, use_reentrant=False)
    for other in (weight * 2, torch.addmm(bias, x, weight, alpha=2), recomputed):
        assert _private.product_input(other.grad_fn) is None


def test_product_input_that_is_gone():
    x, weight = torch.ones(3, 2), nn.Parameter(torch.ones(2, 2))
    freed, overwritten = x @ weight, x @ weight
    freed.sum().backward()
    x.zero_()
    assert [_private.product_input(y.grad_fn) for y in (freed, overwritten)] == [None, None]


def test_buffer_table_is_the_modules_own():
    module, mean = nn.BatchNorm1d(1), torch.ones(1)
    _private.buffer_table(module)["running_mean"] = mean
    assert module.running_mean is mean


def sgd():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0, momentum=0.5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_script_modules_are_seen():
    seen = weakref.WeakSet()
    _private.on_script_module(seen.add)
    scripted = torch.jit._script.script(nn.Sequential(nn.BatchNorm1d(2)))
    assert set(scripted.modules()) <= set(seen)


def test_step_hooks_are_seen():
    optimizer = sgd()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    module = _private._optimizer_module
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        module.register_optimizer_step_pre_hook,
        module.register_optimizer_step_post_hook,
    ):
        assert not _private.has_step_hooks(optimizer)
        with register(print):
            assert _private.has_step_hooks(optimizer)
    optimizer.step = print
    assert _private.has_step_hooks(optimizer)


@pytest.mark.filterwarnings("error")
def test_scheduler_believes_a_marked_step():
    optimizer = sgd()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    _private.mark_stepped(optimizer)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_stand_in_steps_other_tensors_without_hooks():
    optimizer, other = sgd(), torch.ones(1)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("a hook ran"))
    other.grad, state = torch.full((1,), 3.0), {other: {}}
    _private.stand_in(optimizer, [{**optimizer.param_groups[0], "params": [other]}], state)()
    assert other == -2 and state[other]["momentum_buffer"] == 3 and not optimizer.state


# Dynamo


@pytest.fixture
def dynamo(monkeypatch):
    """Undoes what the test patches into Dynamo."""
    dynamo = torch._dynamo
    checks = ("tensor_match", "type_match", "torch_function_mode_stack")
    restore(monkeypatch, dynamo.eval_frame, "_callback_from_stance")
    restore(monkeypatch, dynamo.convert_frame.CatchErrorsWrapper, "__call__")
    restore(monkeypatch, dynamo.output_graph.OutputGraph, "call_user_compiler")
    restore(monkeypatch, dynamo.guards.GuardBuilder, "__init__")
    manager = torch._C._dynamo.guards.GuardManager
    restore(monkeypatch, manager, *(f"add_{check}_guard" for check in checks))
    yield
    torch.compiler.reset()


def on_graphs(on_graph):
    _private.gate_graphs(lambda compile, _: compile(), on_graph)


def test_entry_to_compiled_code_is_seen(dynamo):
    events = []

    @_private.never_compiled
    def look():
        events.append((_private.called_from_compiled_code(), torch.ones(1).neg() < inner()))

    def inner():
        return torch.tensor(-2 * torch.compiler.is_compiling())

    _private.before_compiled_code(lambda: events.append("enter"))
    look()
    torch.compile(look, backend="eager")()
    assert events == [(False, True), "enter", (True, True)]


def test_gating_sees_every_frame_and_graph(dynamo):
    events, scale = [], [2]

    def on_frame(compile, is_cached):
        events.append(is_cached())
        scale[0] = 2  # as it was when the cached code was compiled
        events.append(is_cached())
        assert compile()

    def on_graph(module, inputs, backend):
        run = backend(module, inputs)
        return lambda x: run(x + 1)

    function = torch.compile(lambda x: x * scale[0], backend="eager")
    assert function(torch.ones(1)) == 2
    assert _private.can_gate_graphs()
    _private.gate_graphs(on_frame, on_graph)
    assert function(torch.ones(1)) == function(torch.ones(1)) == 4
    assert events and not any(events)
    events[:], scale[0] = [], 3
    function(torch.ones(1))
    assert events == [False, True]


def test_gating_needs_all_its_parts(monkeypatch):
    with torch._dynamo.config.patch(caching_precompile=True):
        assert not _private.can_gate_graphs()
    monkeypatch.delattr(torch._C._dynamo.guards, "TENSOR_MATCH")
    assert not _private.can_gate_graphs()


def test_our_mode_and_class_alone_are_overlooked(dynamo):
    class Swapped(nn.Parameter):
        pass

    def compiles(weight):
        before = len(graphs)
        function(weight)
        return len(graphs) > before

    graphs, mode = [], Spy()
    on_graphs(lambda module, inputs, backend: graphs.append(module) or backend(module, inputs))
    _private.overlook(mode, {nn.Parameter: Swapped}.get)
    function = torch.compile(lambda weight: weight * 2, backend="eager")
    assert compiles(nn.Parameter(torch.ones(2)))
    with mode:
        assert not compiles(Swapped(torch.ones(2)))
    assert compiles(Swapped(torch.ones(3)))
    assert compiles(Swapped(torch.ones(2), requires_grad=False))
    with torch.device("cpu"):
        assert compiles(nn.Parameter(torch.ones(2)))


def cuts(function, *args, **options):
    """The first operation of each piece but the first, with a piece for each weight."""
    starts = []

    def on_graph(module, inputs, backend):
        nodes = module.graph.find_nodes(op="placeholder")
        weights = {n: 1 for n, x in zip(nodes, inputs, strict=True) if type(x) is nn.Parameter}
        if not _private.may_cut(module):
            return backend(module, inputs)
        piece_of = pieces.assign(module.graph, weights, 1)
        first = {piece: node for node, piece in reversed(piece_of.items()) if piece}
        starts.extend(first[piece].name for piece in sorted(first))
        return _private.compile_pieces(module, inputs, piece_of, backend)

    on_graphs(on_graph)
    result = torch.compile(function, backend="eager", fullgraph=True, **options)(*args)
    assert torch.equal(result, function(*args))
    return starts


def chain(x, a, b, c):
    first = x @ a
    second = first @ b
    third = second @ c
    return third


def writes(x, a, b, c):
    first = (x @ a).flatten()
    second = x @ b
    first += second.flatten()
    third = first.view_as(x) @ c
    return third


def in_a_region(x, a, b, c):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        first = torch.vmap(lambda row: row @ a)(x) @ b
    third = first @ c
    return third


@pytest.mark.parametrize(
    ("function", "dynamic", "expected"),
    [
        (chain, False, ["second", "third"]),
        (chain, True, ["second", "third"]),
        (writes, False, ["third"]),
        (in_a_region, False, ["third"]),
    ],
)
def test_cuts_go_only_where_they_are_safe(dynamo, function, dynamic, expected):
    weights = [nn.Parameter(torch.arange(4.0).view(2, 2) + k) for k in range(3)]
    assert cuts(function, torch.ones(3, 2), *weights, dynamic=dynamic) == expected


@pytest.mark.parametrize(
    "context", [torch.no_grad, lambda: torch._dynamo.config.patch(optimize_ddp=False)]
)
def test_no_cuts_in_evaluation_or_against_the_scripts_wish(dynamo, context):
    with context():
        assert not cuts(chain, *(nn.Parameter(torch.ones(2, 2)) for _ in range(4)))


def test_inductors_graphs_are_told_from_the_scripts():
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    assert _private.inductor_has_graphs()
    assert ".replay()" in inspect.getsource(trees.CUDAGraphNode.run_graph)
    assert _private.is_inductor(eval("__import__('sys')._getframe()", vars(trees)))
    assert not _private.is_inductor(inspect.currentframe())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_stream_address_follows_the_current_stream():
    index = torch.cuda.current_device()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert _private.stream_address(index) == side.cuda_stream
    assert _private.stream_address(index) == torch.cuda.current_stream().cuda_stream
