"""Every use of PyTorch's private API. tests/torch/test_private.py checks each."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import logging
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.split_module import split_module
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _foreach_utils
from torch.utils._device import DeviceContext

_C: Any = torch._C
_dynamo: Any = importlib.import_module("torch._dynamo")
_optimizer_module = importlib.import_module("torch.optim.optimizer")

# Within it, this thread's operations see neither our guards nor any other function override.
unguarded: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
unguarded_subclasses: Callable[[], contextlib.AbstractContextManager[None]]
unguarded_subclasses = _C.DisableTorchFunctionSubclass
copy_each = torch._foreach_copy_
scale_each = torch._foreach_mul_


@contextlib.contextmanager
def plain_context() -> Iterator[None]:
    """Run as a top-level `optimizer.step()` would, whatever the caller is in the middle of."""
    tracing = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        with (
            unguarded(),
            torch.inference_mode(False),
            torch.no_grad(),
            _C._DisableAutocast(),
            _C._DisableTorchDispatch(),
            _C._DisableFuncTorch(),
        ):
            yield
    finally:
        _C._set_tracing_state(tracing)


# Who else holds a tensor


def version(tensor: Tensor) -> int:
    return tensor._version


_probe: Any = torch.empty(1)
_SOLE_STORAGE_USER = _C._storage_Use_Count(_probe.untyped_storage()._cdata)
_SOLE_HOLDER = _probe._use_count()


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor, array or process shares its memory."""
    storage = tensor.untyped_storage()
    users = _C._storage_Use_Count(storage._cdata)
    return bool(users > _SOLE_STORAGE_USER or (tensor.is_cpu and _C.StorageBase.is_shared(storage)))


def native_holders(tensor: Any) -> int:
    """How many C++ objects hold it: TorchScript modules, autograd nodes, views, a `.grad`."""
    return int(tensor._use_count() - _SOLE_HOLDER)


def overrides_functions(kind: type) -> bool:
    function = kind.__torch_function__  # type: ignore[attr-defined]
    return kind is not Tensor and function is not _C._disabled_torch_function_impl


def allow_foreach(kind: type[Tensor]) -> None:
    """Let PyTorch's utilities use their fast kernels on a subclass."""
    _foreach_utils._foreach_supported_types.append(kind)


def wrap_nested_tensor(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Its native constructor reads tensors with no look at their class, or at modes."""
    _C._nested.nested_tensor = wrap(_C._nested.nested_tensor)


# The stack of function modes


def _restack(change: Callable[[list[Any]], list[Any]]) -> None:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for mode in change(modes[::-1]):
        _C._push_on_torch_function_stack(mode)


def insert_mode(mode: TorchFunctionMode) -> None:
    """Put `mode` below the user's, which pop from the top. A default device must stay lowest."""

    def change(modes: list[Any]) -> list[Any]:
        lowest = int(bool(modes) and isinstance(modes[0], DeviceContext))
        return [*modes[:lowest], mode, *modes[lowest:]]

    _restack(change)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """Returns False if `mode` is off the stack for now, as it is while its own handler runs."""
    depth = _C._len_torch_function_stack()
    _restack(lambda modes: [other for other in modes if other is not mode])
    return bool(_C._len_torch_function_stack() < depth)


# Autograd


def wrap_backward(wrapper: Callable[[Callable[[], Any], Any], Any]) -> None:
    """Route every outermost `backward()` through `wrapper(run, roots)`."""
    autograd: Any = torch.autograd
    original = autograd._engine_run_backward

    @torch.compiler.disable
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad") or in_backward():
            return original(roots, *args, **kwargs)
        return wrapper(lambda: original(roots, *args, **kwargs), roots)

    autograd._engine_run_backward = run_backward


def before_custom_forward(action: Callable[[Iterable[Any]], None]) -> None:
    """Call `action` with the arguments of each custom autograd function's `forward`.

    An `apply` that the script keeps bound is native, and a wrapped `forward` would fail Dynamo's
    checks. So the interpreter reports the call.
    """
    monitoring = sys.monitoring
    ids = (3, 4, 5, 2, 1, 0)  # first those that no kind of tool claims
    tool = next(each for each in ids if monitoring.get_tool(each) is None)
    monitoring.use_tool_id(tool, "bytesched")

    @never_compiled
    def started(*_: Any) -> None:
        action(sys._getframe(1).f_locals.values())

    @never_compiled
    def init(context: Any) -> None:  # `apply` makes one just before it calls `forward`
        with contextlib.suppress(AttributeError):  # it may not be Python code
            code = context._forward_cls.forward.__code__
            monitoring.set_local_events(tool, code, monitoring.events.PY_START)

    monitoring.register_callback(tool, monitoring.events.PY_START, started)
    torch.autograd.function.BackwardCFunction.__init__ = init  # type: ignore[assignment]


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def post_accumulate_hooks(param: Tensor) -> int:
    return len(param._post_accumulate_grad_hooks or ())


def has_tensor_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks)


def product_input(node: Any) -> tuple[Tensor, int] | None:
    """For the node of `x @ w` or `bias + x @ w`: `x`, and which of its edges leads to `w`.

    None for other nodes, and where reading `x` would run a hook, such as a recomputation.
    """
    kind = type(node).__name__
    # `x` may have been freed or overwritten, if the pass is not going to reach this node.
    with contextlib.suppress(RuntimeError):
        if kind == "AddmmBackward0" and node._saved_alpha == 1:
            return None if _has_hook(node._raw_saved_mat1) else (node._saved_mat1, 2)
        if kind == "MmBackward0":
            return None if _has_hook(node._raw_saved_self) else (node._saved_self, 1)
    return None


def _has_hook(saved: Any) -> bool:
    return bool(getattr(saved, "unpack_hook", True))  # a PyTorch that cannot tell may have one


def is_only_hook(handle: Any) -> bool:
    return len(handle.hooks_dict_ref()) == 1


# Modules and optimizers


def buffer_table(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    return module._buffers


def on_script_module(action: Callable[[nn.Module], None]) -> None:
    """Call `action` with each module that TorchScript makes from now on."""
    kind: Any = torch.jit.RecursiveScriptModule
    original = kind._finalize_scriptmodule

    def finalize(module: nn.Module) -> None:
        original(module)
        action(module)

    kind._finalize_scriptmodule = staticmethod(finalize)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether anything expects one whole call of `step`, with the real parameters."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer_module._global_optimizer_pre_hooks
        or _optimizer_module._global_optimizer_post_hooks
        or is_step_replaced(optimizer)
    )


def is_step_replaced(optimizer: Optimizer) -> bool:
    """By anything but a scheduler, whose wrapper only notes the call."""
    patched = vars(optimizer).get("step")
    return patched is not None and not hasattr(patched, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell a scheduler that was made before wrapping that `step` has been called."""
    vars(optimizer)["_opt_called"] = True


def stand_in(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Callable[[], Any]:
    """The optimizer's own `step`, without hooks, on other groups and state."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups, state=state)
    step = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return lambda: step(other)


# Process groups

_COLLECTIVES = re.compile(r"_?(all|broadcast|reduce|gather|scatter|barrier)")
_POINT_TO_POINT = re.compile(r"send$|recv")
GroupCall = Callable[[Any, Any, Callable[[], Any]], Any]  # the group, its first argument, the call


def wrap_process_groups(collective: GroupCall, point_to_point: GroupCall) -> None:
    """Route each call that Python makes on a process group through one of these."""

    def wrapped(original: Any, wrapper: GroupCall) -> Any:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            first = args[0] if args else None
            return wrapper(group, first, lambda: original(group, *args, **kwargs))

        return call

    kind = torch.distributed.ProcessGroup
    for name in dir(kind):
        for pattern, wrapper in ((_COLLECTIVES, collective), (_POINT_TO_POINT, point_to_point)):
            if pattern.match(name):
                setattr(kind, name, wrapped(getattr(kind, name), wrapper))


# Dynamo: entering compiled code


def never_compiled[F: Callable[..., Any]](function: F) -> F:
    """Keep Dynamo out of `function` and all that it calls, at no cost for each call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def before_compiled_code(action: Callable[[], None]) -> None:
    """Call `action` whenever compiled code is entered, before Dynamo checks its guards."""
    original = _dynamo.eval_frame._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        if callback is not None:  # None: code that Dynamo must leave alone
            action()
        return original(callback)

    _dynamo.eval_frame._callback_from_stance = callback_from_stance


_AHEAD_OF_TIME = """_dynamo.aot_compile:aot_compile_fullgraph _precompile.Capture:__call__
    _dynamo.aot_compile.AOTCompiledFunction:__call__ _dynamo.aot_compile.AOTCompiledModel:__call__
    _precompile.PrecompiledModule:__call__"""


def before_saved_code(action: Callable[[], None]) -> None:
    """Call `action` before code is compiled ahead of time, and before such code runs."""

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        return call

    for path, name in (entry.split(":") for entry in _AHEAD_OF_TIME.split()):
        with contextlib.suppress(AttributeError):  # these are prototypes, which come and go
            owner = operator.attrgetter(path)(torch)
            setattr(owner, name, wrapped(getattr(owner, name)))


def called_from_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


# CUDA


def stream_address(index: int) -> int:
    """Of a GPU's current stream, in a twentieth of the time that `current_stream` takes."""
    return int(_C._cuda_getCurrentRawStream(index))


def is_inductor(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def inductor_has_graphs() -> bool:
    """Whether compiled code may return memory that its next forward pass takes back."""
    return "torch._inductor.cudagraph_trees" in sys.modules


# Dynamo: compiling

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
_DYNAMO_NAMES = """convert_frame.CatchErrorsWrapper output_graph.OutputGraph.call_user_compiler
    eval_frame._debug_get_cache_entry_list reset_code_caches utils.set_torch_function_mode_stack
    guards.GuardBuilder"""
_GUARD_NAMES = """TENSOR_MATCH GuardManager.add_tensor_match_guard GuardManager.add_type_match_guard
    GuardManager.add_torch_function_mode_stack_guard"""


class _Compiling(threading.local):
    gated = False  # whether the graphs of the frame at hand go through `on_graph`
    root: Any = None  # of the checks that are being built for it


_compiling = _Compiling()


def can_gate_graphs() -> bool:
    """Whether this PyTorch has what `gate_graphs` and `overlook` use, and loads no saved graphs."""
    try:
        operator.attrgetter(*_DYNAMO_NAMES.split())(_dynamo)
        operator.attrgetter(*_GUARD_NAMES.split())(_C._dynamo.guards)
        return not _dynamo.config.caching_precompile
    except AttributeError:
        return False


def gate_graphs(
    on_frame: Callable[[Callable[[], bool], Callable[[], bool]], None],
    on_graph: Callable[[fx.GraphModule, Sequence[Any], Backend], Callable[..., Any]],
) -> None:
    """Forget what has been compiled, and take part in all that will be.

    `on_frame(compile, is_cached)` is called for a frame that no compiled code fits. `compile`
    returns False if the new code must not be entered while anything is pending.
    `on_graph(module, inputs, backend)` returns what is to run for each graph in that frame.
    """
    wrapper, output = _dynamo.convert_frame.CatchErrorsWrapper, _dynamo.output_graph.OutputGraph
    convert, call_backend = wrapper.__call__, output.call_user_compiler

    def convert_frame(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        results = []

        def compile() -> bool:
            before, _compiling.gated = _compiling.gated, True
            try:
                results.append(convert(self, frame, *args, **kwargs))
                made = results[0].guarded_code
                names = () if made is None else made.code.co_names
                return _compiling.gated and "set_torch_function_mode_stack" not in names
            finally:
                _compiling.gated, _compiling.root = before, None

        def is_cached() -> bool:
            entries = _dynamo.eval_frame._debug_get_cache_entry_list(frame.f_code)
            roots = (getattr(entry.guard_manager, "root", None) for entry in entries)
            return any(root is not None and root.check(frame.f_locals) for root in roots)

        on_frame(compile, is_cached)
        return results[0]

    def call_user_compiler(self: Any, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if self.package is not None or self.shape_env.specializations:
            _compiling.gated = False  # it is to be saved, or compiled again at run time
        if self.export or not _compiling.gated:
            return call_backend(self, module, inputs)
        return on_graph(module, inputs, functools.partial(call_backend, self))

    wrapper.__call__, output.call_user_compiler = convert_frame, call_user_compiler
    _dynamo.reset_code_caches()


def overlook(mode: TorchFunctionMode, other_class: Callable[[type], type | None]) -> None:
    """Let gated code be entered with `mode` on the stack, and with tensors of `other_class`."""
    guards = _C._dynamo.guards

    def tensor_check(value: Tensor, *args: Any) -> Any:
        size, stride, name, code, stack, kind, *rest = args
        # Inputs keep PyTorch's own check, which explains a recompilation better.
        held = isinstance(value, nn.Parameter) or "._buffers[" in name or name.endswith(".grad")
        if not held or (other := other_class(kind)) is None:
            return None
        common = (_compiling.root, value, size, stride, name, code, stack)
        plain, swapped = (guards.TENSOR_MATCH(*common, each, *rest) for each in (kind, other))
        return lambda tensor: plain(tensor) or swapped(tensor), code, stack

    def type_check(type_id: int, *notes: Any) -> Any:
        kind = {id(Tensor): Tensor, id(nn.Parameter): nn.Parameter}.get(type_id)
        kinds = kind and (kind, other_class(kind))
        return kinds and (lambda value: type(value) in kinds, *notes)

    def mode_check(modes: list[Any], *notes: Any) -> Any:
        def kinds(modes: list[Any]) -> list[type]:
            return [type(each) for each in modes if each is not mode]

        expected = kinds(modes)
        return lambda _: kinds(_get_current_function_mode_stack()) == expected, *notes

    def replace(name: str, make_check: Callable[..., Any]) -> None:
        original = getattr(guards.GuardManager, name)

        def add(manager: Any, *args: Any) -> Any:
            # With other signatures than these, PyTorch's own check stays, and notices us.
            with contextlib.suppress(TypeError, ValueError):
                if _compiling.gated and (check := make_check(*args)):
                    return manager.add_lambda_guard(*check)
            return original(manager, *args)

        setattr(guards.GuardManager, name, add)

    def init(builder: Any, *args: Any, **kwargs: Any) -> None:
        init_builder(builder, *args, **kwargs)
        _compiling.root = builder.guard_manager.root

    init_builder = _dynamo.guards.GuardBuilder.__init__
    _dynamo.guards.GuardBuilder.__init__ = init
    replace("add_tensor_match_guard", tensor_check)
    replace("add_type_match_guard", type_check)
    replace("add_torch_function_mode_stack_guard", mode_check)


# Dynamo: cutting a graph


def traced_value(node: fx.Node) -> Any:
    """The fake tensor, symbol or other value that stood for the node's result."""
    return node.meta.get("example_value")


def traced_numel(tensor: Tensor) -> int:
    """In the call that was traced. Unlike `int`, it does not make a dynamic size static."""
    return math.prod(n if isinstance(n, int) else n.node.hint or 1 for n in tensor.shape)


def storage_id(tensor: Tensor) -> int:
    return int(_C._storage_id(tensor)) if _C._has_storage(tensor) else id(tensor)


def may_cut(module: fx.GraphModule) -> bool:
    """For a graph that will have a backward pass, unless the script forbids DDP's cuts too."""
    nodes = module.graph.nodes
    return (
        torch.is_grad_enabled()
        and _dynamo.config.optimize_ddp in (True, "ddp_optimizer")
        and next(module.parameters(), None) is None
        and not any(
            n.meta.get("unbacked_bindings") or n.target is torch.autograd.grad for n in nodes
        )
    )


def compile_pieces(
    module: fx.GraphModule, inputs: Sequence[Any], piece_of: Mapping[fx.Node, int], backend: Backend
) -> Callable[..., Any] | None:
    """Compile each piece alone, as Dynamo does for DDP. Returns None if that fails."""
    try:
        return _compile_pieces(module, inputs, piece_of, backend)
    except _dynamo.exc.RestartAnalysis:
        raise
    except Exception:
        logging.getLogger("bytesched").debug("A graph could not be cut.", exc_info=True)
        return None


def _compile_pieces(
    module: fx.GraphModule, inputs: Sequence[Any], piece_of: Mapping[fx.Node, int], backend: Backend
) -> Callable[..., Any]:
    ddp: Any = importlib.import_module("torch._dynamo.backends.distributed")
    whole = torch._guards.TracingContext.get()
    joined = split_module(module, module, piece_of.__getitem__)
    placeholders = module.graph.find_nodes(op="placeholder")
    sources = {node.name: node.meta["grapharg"].source for node in placeholders}
    for call in joined.graph.find_nodes(op="call_module"):
        piece: Any = joined.get_submodule(call.target)
        piece.meta = module.meta
        for node in piece.graph.find_nodes(op="placeholder"):
            node._dynamo_source = sources.get(node.name)

    class Compiler(ddp.SubmodCompiler):
        def run_node(self, node: fx.Node) -> Any:
            if node.op != "call_module":
                return super().run_node(node)
            # A backward graph is compiled late, and finds its metadata in the context. DDP's
            # shared one is right only if every piece's is compiled once, from last to first.
            context = copy.copy(whole)
            context.ddp_optimizer_ctx = ddp.DDPOptimizerContext()
            with torch._guards.tracing(context):
                result = super().run_node(node)
            context.ddp_optimizer_ctx = None
            return result

    compiler = Compiler(joined, backend, whole.fake_mode)
    whole.ddp_optimizer_ctx = None
    with _dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        compiler.run(*inputs)
    joined.recompile()
    return joined
