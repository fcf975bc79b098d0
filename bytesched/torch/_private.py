"""Every use of PyTorch's private API. tests/torch/test_private.py checks each."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import FrameType
from typing import Any

import torch
import torch._dynamo.eval_frame as eval_frame
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils import _foreach_utils
from torch.utils._device import DeviceContext

_C: Any = torch._C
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


def _storage_users(tensor: Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


_probe = torch.empty(1)
_SOLE_STORAGE_USER, _SOLE_HOLDER = _storage_users(_probe), _probe._use_count()


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor, array or process shares its memory."""
    return _storage_users(tensor) > _SOLE_STORAGE_USER or (tensor.is_cpu and tensor.is_shared())


def native_holders(tensor: Tensor) -> int:
    """How many C++ objects hold it: TorchScript modules, autograd nodes, views, a `.grad`."""
    return int(tensor._use_count() - _SOLE_HOLDER)


def overrides_functions(kind: type) -> bool:
    function = kind.__torch_function__  # type: ignore[attr-defined]
    return kind is not Tensor and function is not _C._disabled_torch_function_impl


def allow_foreach(kind: type) -> None:
    """Let PyTorch's utilities use their fast kernels on a subclass."""
    _foreach_utils._foreach_supported_types.append(kind)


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
    if kind == "AddmmBackward0" and node._saved_alpha == 1:
        return None if node._raw_saved_mat1.unpack_hook else (node._saved_mat1, 2)
    if kind == "MmBackward0":
        return None if node._raw_saved_self.unpack_hook else (node._saved_self, 1)
    return None


def is_only_hook(handle: Any) -> bool:
    return len(handle.hooks_dict_ref()) == 1


# Modules and optimizers


def buffer_table(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    return module._buffers


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether anything expects one whole call of `step`, with the real parameters."""
    patched = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizer_module._global_optimizer_pre_hooks
        or _optimizer_module._global_optimizer_post_hooks
        or (patched is not None and not hasattr(patched, "_wrapped_by_lr_sched"))
    )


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


# Dynamo


def before_compiled_code(action: Callable[[], None]) -> None:
    """Call `action` whenever compiled code is entered, before Dynamo checks its guards."""
    original = eval_frame._callback_from_stance

    def callback_from_stance(callback: Any) -> Any:
        if callback is not None:  # None: code that Dynamo must leave alone
            action()
        return original(callback)

    eval_frame._callback_from_stance = callback_from_stance


def called_from_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None
