"""Makes any use of a pending tensor wait for it.

Three nets, all taken down when nothing is pending:

- A pending tensor's class is swapped for a subclass with `__torch_function__`. That catches
  operators, `.data`, copying and pickling, on any thread.
- A function mode catches what skips that protocol, such as `torch.tensor(p)`, and the uses of
  what `Variable(p)`, DLPack and `torch.func` make of a tensor without asking it.
- `Module.__getattr__` settles what it hands out, which covers C++ kernels that are given
  `self.weight`. Custom autograd functions and TorchScript settle their arguments.

None of them sees an earlier alias or a C++ holder. Callers check for those, and do not defer then.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bytesched.torch import _private


class Keeper(Protocol):
    def touched(self, tensor: Tensor, func: Any) -> bool:
        """`func` is about to use `tensor`: make it current, and release it.

        Returns True if instead it has taken `func`, an in-place method, upon itself.
        """


# Held while pending tensors are settled, so that another thread never sees half an update.
lock = threading.RLock()
_keepers: dict[int, Keeper] = {}  # by id of tensor; the keeper keeps the tensor alive
_by_address: dict[int, Tensor] = {}  # the same tensors, by where their values begin
_addresses: dict[int, int] = {}  # by id of tensor
between_layers: Callable[[], object] = bool  # a chance to settle tensors ahead of their use
_PROPERTIES = "shape dtype device layout ndim requires_grad grad grad_fn is_leaf retains_grad "
_PROPERTIES += "is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mkldnn itemsize nbytes"
_METHODS = "size dim numel nelement stride element_size is_floating_point is_complex __len__ "
_METHODS += "is_contiguous requires_grad_ get_device"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}


_SEQUENCES = (list, tuple)
_address = Tensor.data_ptr


def is_pending() -> bool:
    return bool(_keepers)


@_private.never_compiled
def settle(values: Iterable[Any], func: Any = None) -> bool:
    """Settle the pending tensors among `values`. Returns whether `func` has been taken over."""
    taken = False
    for value in values:
        if id(value) in _keepers:
            with lock:
                keeper = _keepers.get(id(value))
                taken = keeper is not None and keeper.touched(value, func)
        elif type(value) is Tensor:
            _settle_original(value)
        elif isinstance(value, _SEQUENCES):
            settle(value)
    return taken


def _settle_original(tensor: Tensor) -> None:
    """Settle the pending tensor whose memory `tensor` reads, if there is one."""
    try:
        original = _by_address.get(_address(tensor))
    except RuntimeError:  # it has no memory of its own
        original = torch.func.debug_unwrap(tensor)
    if original is not None and original is not tensor:
        settle([original])


class _Pending:
    """The methods of a pending tensor's class."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return _plain[cls](*args, **kwargs)  # `type(p)(...)` must not make a pending tensor

    @classmethod
    @_private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            with _private.unguarded_subclasses():
                return func(*args, **(kwargs or {}))
        return _use(func, args, kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        settle([self])
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        settle([self])
        return self.__reduce_ex__(protocol)

    def as_subclass(self, kind: type) -> Any:
        settle([self])
        return self.as_subclass(kind)


def _use(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    with _private.unguarded():  # the script's own modes must not see us look at addresses
        if settle(args, func):
            return args[0]
        if kwargs:
            settle(kwargs.values())
    return func(*args, **kwargs) if kwargs else func(*args)


_plain: dict[type, type] = {}


@functools.cache
def pending_class(kind: type) -> type | None:
    if kind in _plain or _private.overrides_functions(kind):
        return None
    members = {name: value for name, value in vars(_Pending).items() if name != "__module__"}
    pending = type(kind)(kind.__name__, (kind,), {**members, "__module__": kind.__module__})
    _plain[pending] = kind
    _private.allow_foreach(pending)
    return pending  # type: ignore[no-any-return]


def can_protect(tensor: Tensor) -> bool:
    return pending_class(type(tensor)) is not None


def protect(tensors: Iterable[Tensor | None], keeper: Keeper) -> bool:
    """Send uses of `tensors` to `keeper`. Returns False if some cannot be guarded."""
    complete = True
    with _private.unguarded():
        for tensor in tensors:
            if tensor is None or _keepers.get(id(tensor)) is keeper:
                continue
            if (pending := pending_class(type(tensor))) is None:
                complete = False
                continue
            if tensor.layout is torch.strided and (address := _address(tensor)):
                _by_address[address], _addresses[id(tensor)] = tensor, address
            _keepers[id(tensor)] = keeper
            tensor.__class__ = pending
    return complete


def release(tensors: Iterable[Tensor | None], keeper: Keeper) -> None:
    for tensor in tensors:
        if _keepers.get(id(tensor)) is keeper:
            tensor.__class__ = _plain[type(tensor)]
            del _keepers[id(tensor)]
            _by_address.pop(_addresses.pop(id(tensor), 0), None)


class _Mode(TorchFunctionMode):
    @_private.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _keepers and func not in _NEEDS_NO_VALUES:
            return _use(func, args, kwargs)
        return func(*args, **(kwargs or {}))


mode = _Mode()
_thread = threading.local()  # modes belong to a thread
_module_getattr: Callable[[nn.Module, str], Any] = nn.Module.__getattr__
_parameter_new = vars(nn.Parameter)["__new__"]


@_private.never_compiled
def _guarded_getattr(module: nn.Module, name: str) -> Any:
    value = _module_getattr(module, name)
    if id(value) in _keepers:
        settle([value])
    elif _keepers:
        between_layers()
    if not _keepers:
        disarm()
    return value


@_private.never_compiled
def _guarded_new(cls: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    settle([data])  # Parameter refuses a tensor that changes class under it
    return _parameter_new(cls, data, *args, **kwargs)


def _settle_arguments(values: Iterable[Any]) -> None:
    if _keepers:
        with _private.unguarded():
            for value in values:
                settle(value.values() if isinstance(value, dict) else [value])


def _settling(function: Callable[..., Any]) -> Callable[..., Any]:
    @_private.never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        _settle_arguments((*args, *kwargs.values()))
        return function(*args, **kwargs)

    return call


@functools.cache
def _watch_native_calls() -> None:
    """These hand tensors to C++ with no look at their class."""
    for kind in (torch.ScriptFunction, torch.ScriptMethod):
        kind.__call__ = _settling(kind.__call__)  # type: ignore[method-assign]
    _private.wrap_nested_tensor(_settling)
    _private.before_custom_forward(_settle_arguments)


_apply = vars(torch.autograd.Function)["apply"]
# For a `forward` that the interpreter does not report, as when Dynamo has rewritten it.
_guarded_apply = _settling(lambda cls, *args, **kwargs: _apply.__get__(None, cls)(*args, **kwargs))
# Methods that are ours only while something is pending: class, name, theirs and ours.
_REPLACEMENTS: list[tuple[type, str, Any, Any]] = [
    (nn.Module, "__getattr__", _module_getattr, _guarded_getattr),
    (nn.Parameter, "__new__", _parameter_new, _guarded_new),
    (torch.autograd.Function, "apply", _apply, classmethod(_guarded_apply)),
]


def arm() -> None:
    """Put up the wider nets, if anything is pending. Not from inside a backward pass."""
    if not _keepers:
        return disarm()
    _watch_native_calls()
    for kind, name, _, ours in _REPLACEMENTS:
        if vars(kind)[name] is not ours:  # setting one empties every subclass's caches
            setattr(kind, name, ours)
    if not getattr(_thread, "armed", False):
        _private.insert_mode(mode)
        _thread.armed = True


def disarm() -> None:
    """Take down the wider nets, as far as that is possible from here."""
    # Autograd restores the mode stack after each node, and would put the mode back.
    if getattr(_thread, "armed", False) and not _private.in_backward():
        _thread.armed = not _private.remove_mode(mode)
        for kind, name, theirs, _ in () if _thread.armed else _REPLACEMENTS:
            setattr(kind, name, theirs)
