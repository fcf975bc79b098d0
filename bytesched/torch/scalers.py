"""Keeps `GradScaler`s equal on ranks that have taken different numbers of steps.

Scales that differ would unscale the same mean differently, and the weights would drift apart.
"""

import functools
import itertools
import weakref
from typing import Any

from torch.amp import GradScaler

from bytesched.comm import World
from bytesched.torch.replicate import from_rank

_numbers = itertools.count()
_scalers: weakref.WeakValueDictionary[int, GradScaler] = weakref.WeakValueDictionary()
_initialise = GradScaler.__init__


@functools.wraps(_initialise)
def _number(self: GradScaler, *args: Any, **kwargs: Any) -> None:
    _initialise(self, *args, **kwargs)
    if self.is_enabled():
        _scalers[next(_numbers)] = self


GradScaler.__init__ = _number  # type: ignore[method-assign]


def copy_scalers(job: World, root: int) -> None:
    """Give each scaler the state of the one that rank `root` made in the same turn."""
    mine = dict(_scalers)
    states = {number: scaler.state_dict() for number, scaler in mine.items()}
    for number, state in from_rank(job, states, root, "copying the loss scale").items():
        if number in mine and job.rank != root:
            mine[number].load_state_dict(state)
