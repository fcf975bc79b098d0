"""A stand-in for PyTorch's DistributedDataParallel, for scripts that were written for it."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from bytesched.errors import UsageError

shells: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# Parameters that some ScheduledOptimizer has taken, by id.
scheduled: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class DistributedDataParallel(nn.Module):
    """Keeps DDP's `.module`, `no_sync()` and checkpoint keys. A ScheduledOptimizer does the work.

    Of DDP's arguments, `device_ids` moves the inputs and `broadcast_buffers` is honoured. Those
    that tune DDP's own buckets are accepted and ignored.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: Any = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        group = process_group or options.get("device_mesh")
        if group is not None and group.size() != torch.distributed.get_world_size():
            raise UsageError(
                "DistributedDataParallel got a group of some ranks only. Give those ranks' "
                "mpi4py communicator to bytesched.init(comm=...) instead."
            )
        if options.get("mixed_precision") is not None:
            raise UsageError("DDP's mixed_precision is not supported; use torch.autocast.")
        self.module = module
        self.device_ids, self.output_device, self.dim = device_ids, output_device, dim
        self.process_group = process_group
        self.find_unused_parameters = find_unused_parameters
        self.broadcast_buffers = options.get("forward_sync_buffers", broadcast_buffers) is not False
        self.require_backward_grad_sync = True
        # As under DDP, what counts for a backward pass is the flag at its forward pass.
        self.sync_at_forward: bool | None = None
        self.device = next(module.parameters(), torch.empty(0)).device
        self._register()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self.sync_at_forward = self.require_backward_grad_sync
        if self.device_ids:
            args, kwargs = _to(args, self.device), _to(kwargs, self.device)
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally, for passes that start inside the block."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def join(self, *_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
        """The same as `ScheduledOptimizer.join()`."""
        from bytesched.torch.stepping import join  # which imports this module

        return join()

    def _register(self) -> None:
        shells.add(self)
        for name, param in self.module.named_parameters():
            if param.requires_grad and id(param) not in scheduled:
                check = functools.partial(_require_scheduler, name)
                _checks[id(param)] = param.register_post_accumulate_grad_hook(check)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        shells.add(self)


_checks: dict[int, Any] = {}


def _require_scheduler(name: str, param: Tensor) -> None:
    if id(param) not in scheduled:
        raise UsageError(
            f"{name} got a gradient that nothing synchronises: bytesched's "
            "DistributedDataParallel does no communication itself. Wrap the optimizer too: "
            "optimizer = ScheduledOptimizer(optimizer, model)."
        )


def _to(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) is dict:
        return {key: _to(item, device) for key, item in value.items()}
    return (
        type(value)(_to(item, device) for item in value) if type(value) in (list, tuple) else value
    )


def schedule(params: Collection[Tensor], model: nn.Module | None) -> None:
    """Note that a ScheduledOptimizer takes `params`. Refuses those that PyTorch's DDP has."""
    ids = set(map(id, params))
    wrappers: list[Any] = [] if model is None else list(model.modules())
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The script may have passed `ddp.module`.
        wrappers += [each for each in gc.get_objects() if issubclass(type(each), TorchDDP)]
    for wrapper in wrappers:
        if issubclass(type(wrapper), TorchDDP) and "module" in dir(wrapper):
            _refuse_if(ids, wrapper)
    _watch_torch_ddp()
    for param in params:
        scheduled[id(param)] = param
        if (check := _checks.pop(id(param), None)) is not None:
            check.remove()


def local_buffers() -> set[int]:
    """The ids of the buffers that a shell with `broadcast_buffers=False` keeps to each rank."""
    return {id(b) for shell in shells if not shell.broadcast_buffers for b in shell.buffers()}


def unschedule(params: Collection[Tensor]) -> None:
    for param in params:
        scheduled.pop(id(param), None)


def _refuse_if(ids: Collection[int], module: nn.Module) -> None:
    if any(id(param) in ids for param in module.parameters()):
        raise UsageError(
            "The model is wrapped in PyTorch's DistributedDataParallel as well, which would send "
            "every gradient twice. Remove that wrapper, or import DistributedDataParallel from "
            "bytesched.torch instead."
        )


@functools.cache
def _watch_torch_ddp() -> None:
    original: Callable[..., None] = TorchDDP.__init__

    @functools.wraps(original)
    def checked(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _refuse_if(scheduled.keys(), module)  # type: ignore[arg-type]
        original(self, module, *args, **kwargs)

    TorchDDP.__init__ = checked  # type: ignore[assignment,method-assign]
