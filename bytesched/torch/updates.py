"""A `step()` that runs bucket by bucket, as the gradients arrive."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bytesched.torch import _private

if TYPE_CHECKING:
    from bytesched.torch.shipment import Shipment

_NAMES = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD"
# These treat each tensor alone. Subclasses may not, so the type must match exactly.
PER_TENSOR = {getattr(torch.optim, name) for name in (*_NAMES.split(), "SparseAdam")}


def can_defer(optimizer: Optimizer) -> bool:
    """Whether stepping the optimizer's parameters a few at a time gives the same result."""
    return (
        type(optimizer) in PER_TENSOR
        and not optimizer.defaults.get("differentiable")
        and "found_inf" not in vars(optimizer)  # GradScaler sets it for one call only
        and not _private.has_step_hooks(optimizer)
    )


def _references(table: Any, key: Any) -> int:
    return sys.getrefcount(table[key])


_UNSHARED = _references({0: []}, 0)


def state_is_exposed(state: Any, param: Tensor) -> bool:
    """Whether the script holds a part of `param`'s state, from an earlier `state_dict()` say."""
    if param not in state:
        return False
    return _references(state, param) > _UNSHARED or any(
        isinstance(state[param][name], Tensor)
        and (_references(state[param], name) > _UNSHARED or _private.has_alias(state[param][name]))
        for name in state[param]
    )


def table_is_exposed(optimizer: Optimizer) -> bool:
    return _references(vars(optimizer), "state") > _UNSHARED


class Update:
    """One call of `step()`, with the options as they were then."""

    def __init__(self, optimizer: Optimizer, settle: Callable[[], None]) -> None:
        self.optimizer, self.state = optimizer, optimizer.state
        self.work: dict[Shipment | None, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
        self._options = [
            {name: _snapshot(value) for name, value in group.items() if name != "params"}
            for group in optimizer.param_groups
        ]
        self._pending_state = PendingState(optimizer, settle)

    def add(self, shipment: Shipment | None, group: int, param: Tensor, grad: Tensor) -> None:
        self.work[shipment].append((group, param, grad))
        self.state[param]  # entries are then in the order that a whole step would give

    def defer(self) -> None:
        if self.work:
            vars(self.optimizer)["state"] = self._pending_state

    def run(self, shipments: Sequence[Shipment | None]) -> None:
        """Update the parameters of these shipments; None stands for those that are in none.

        The optimizer gets aliases of the parameters, so that `.grad` stays the script's own.
        """
        groups: dict[int, dict[str, Any]] = {}
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        work = [item for shipment in shipments for item in self.work.pop(shipment, ())]
        for group, param, grad in work:
            if group not in groups:
                groups[group] = {**self._options[group], "params": []}
            alias = param.detach()
            alias.grad = grad
            groups[group]["params"].append(alias)
            state[alias] = self.state[param]
        if work:
            _private.stand_in(self.optimizer, list(groups.values()), state)()
        for _, param, _ in work:
            if not self.state[param]:
                del self.state[param]
        if not self.work and vars(self.optimizer)["state"] is self._pending_state:
            self.optimizer.state = self.state


def _snapshot(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


class PendingState(MutableMapping[Any, Any]):
    """Stands in for the wrapped optimizer's `state` until its update has run."""

    def __init__(self, optimizer: Optimizer, settle: Callable[[], None]) -> None:
        self._state, self._settle = optimizer.state, settle

    def _current(self) -> Any:
        self._settle()
        return self._state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._state)  # for isinstance

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __repr__(self) -> str:
        return repr(self._current())

    def __getitem__(self, key: Any) -> Any:
        return self._current()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._current()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._current()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._current())

    def __contains__(self, key: Any) -> bool:
        return key in self._current()

    def get(self, key: Any, default: Any = None) -> Any:
        return self._current().get(key, default)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._current().__reduce_ex__(protocol)
