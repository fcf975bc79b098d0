"""Keeps `GradScaler`s equal on ranks that have taken different numbers of steps.

Scales that differ would unscale the same mean differently, and the weights would drift apart.
"""

import functools
import gc
import weakref
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from bytesched.comm import World
from bytesched.errors import UsageError
from bytesched.torch.replicate import from_rank

_scalers: weakref.WeakKeyDictionary[Optimizer, GradScaler] = weakref.WeakKeyDictionary()
_step = GradScaler.step


@functools.wraps(_step)
def _noting_step(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if self.is_enabled():
        _scalers[optimizer] = self
    return _step(self, optimizer, *args, **kwargs)


GradScaler.step = _noting_step  # type: ignore[method-assign]


def copy_scaler(job: World, optimizer: Optimizer, root: int) -> None:
    """Give the scaler that steps `optimizer` the state of rank `root`'s. All ranks call it."""
    # A scaler is given some wrapper of the optimizer, which shares its groups.
    mine = [s for other, s in _scalers.items() if other.param_groups is optimizer.param_groups]
    state = from_rank(job, mine[-1].state_dict() if mine else None, root, "copying the loss scale")
    if state is not None and job.rank != root:
        for scaler in mine[-1:] or _unused(job.rank):
            scaler.load_state_dict(state)


def _unused(rank: int) -> list[GradScaler]:
    """The scaler of a rank that has had no data so far, if it has one."""
    gc.collect()
    found = [each for each in gc.get_objects() if issubclass(type(each), GradScaler)]
    found = [each for each in found if each.is_enabled() and each not in _scalers.values()]
    if len(found) > 1:
        raise UsageError(
            f"rank {rank} took no step inside join(), so it cannot tell which of its {len(found)} "
            "GradScalers should follow the other ranks'. Use one for all optimizers."
        )
    return found
