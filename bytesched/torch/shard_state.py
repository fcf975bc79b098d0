"""An optimizer's state under `shard_optimizer`: in pieces while it trains, whole when it is read.

The optimizer's `state` is a stand-in, whose first use after a step fetches the other ranks' pieces.
This rank then has the plain optimizer's state, to read, change or replace, and the next step cuts
its own pieces out of that. The pieces on offer change only in a step that every rank has entered,
so a rank that is outside `step()` always finds those of one and the same step.
"""

from __future__ import annotations

import copy
import math
import pickle
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from bytesched.arrays import to_host
from bytesched.comm import World
from bytesched.comm.fetch import Address, Fetch
from bytesched.errors import UsageError
from bytesched.torch import _private, guard
from bytesched.torch.buckets import Slot
from bytesched.torch.shard_split import Ownership, Piece, from_host
from bytesched.torch.updates import PendingState

_NAMES = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
# These treat each element alone. Subclasses may not, so the type must match exactly.
ELEMENT_WISE = {getattr(torch.optim, name) for name in _NAMES.split()}
_PER_TENSOR_STATE = {"step", "mu_product", "eta", "mu"}
_STATE = "the optimizer's state"
WINDOW_BYTES = 64 << 20  # of parameters whose state is fetched at a time

State = dict[int, dict[str, Any]]  # by slot number


def require_shardable(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if kind not in ELEMENT_WISE:
        raise UsageError(
            f"shard_optimizer needs an element-wise optimizer, and {kind.__module__}."
            f"{kind.__name__} is not known to be one. Turn the setting off, or use one of "
            f"torch.optim's {', '.join(_NAMES.split())}."
        )
    if optimizer.defaults.get("differentiable"):
        raise UsageError(f"shard_optimizer cannot run {kind.__name__} with differentiable=True.")
    if _private.is_step_replaced(optimizer):
        raise UsageError(
            f"shard_optimizer cannot call the function that has replaced this {kind.__name__}'s "
            "`step`. Use register_step_pre_hook and register_step_post_hook instead."
        )


class _Cut(NamedTuple):
    """In an outline, a tensor that is in pieces."""

    dtype: torch.dtype


class _OnDevice(NamedTuple):
    """In an outline, a value that belongs on its parameter's device."""

    value: Tensor


class Shards:
    """This rank's pieces of one optimizer's state."""

    def __init__(self, job: World) -> None:
        self.ownership = Ownership(job.size)
        self.local: State = {}
        self.edition = 0  # how many sharded steps have been taken
        self._job = job
        self._topic: Hashable = None
        self._stand_in: PendingState | None = None
        self._whole: defaultdict[Any, Any] = defaultdict(dict)
        self._is_whole = True
        self._closed = False

    @property
    def nbytes(self) -> int:
        values = (value for state in self.local.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))

    def adopt(self, number: int, slots: Sequence[Slot]) -> None:
        """Take the parameters of the member with this `number`."""
        _require_apart(slots)
        self._topic = ("state", number)
        self.ownership.assign(slots)

    def take_over(self, optimizer: Optimizer) -> None:
        """Keep only this rank's pieces. Every rank must be inside `step()`."""
        if optimizer.state is self._stand_in and not self._is_whole:
            return
        whole = dict(optimizer.state)
        self.local = {}
        for number, slot in self.ownership.slots.items():
            state, piece = whole.pop(slot.param, None), self.ownership.piece(slot, self._job.rank)
            if state and piece is not None:
                self.local[number] = {name: _cut(piece, name, v) for name, v in state.items()}
        self._whole.clear()
        self._whole.update(whole)  # what the script keeps there under keys of its own
        if self._stand_in is None:
            optimizer.state = self._whole
            self._stand_in = PendingState(optimizer, self._make_whole)
        vars(optimizer)["state"], self._is_whole = self._stand_in, False

    def hand_back(self, optimizer: Optimizer) -> None:
        """Give the optimizer its whole state, for steps that not every rank takes."""
        optimizer.state = defaultdict(dict, optimizer.state)
        self._whole.clear()

    def publish(self) -> None:
        """A step has ended."""
        self.edition += 1
        self._job.offer(Address(self._topic, self.edition), partial(_serve, self.local))

    def close(self) -> None:
        """Some rank has let go of the optimizer."""
        self.local, self._closed = {}, True
        self._job.offer(Address(self._topic, math.inf), partial(_serve, {}))

    def _make_whole(self) -> None:
        with guard.lock, _private.plain_context():
            if self._is_whole:
                return
            if self._closed:
                raise UsageError(
                    "This sharded optimizer's state is gone, because another rank has let go of "
                    "its optimizer. Keep it on every rank until state_dict() has been taken."
                )
            fetches = {peer: self._fetch(peer, None) for peer in self._job.link.peers}
            outlines = [_serve(self.local, None), *map(_bytes_of, fetches.values())]
            outline: State = {}
            for data in outlines:
                outline |= pickle.loads(data.data)
            whole = {}
            for slots in self._windows(sorted(outline)):
                asked = [self._ask(slot, outline[slot.number]) for slot in slots]
                for slot, parts in zip(slots, asked, strict=True):
                    whole[slot.param] = self._assemble(slot, outline[slot.number], parts)
            self._whole.update(whole)
            self._is_whole = True

    def _windows(self, numbers: list[int]) -> list[list[Slot]]:
        windows: defaultdict[int, list[Slot]] = defaultdict(list)
        position = 0
        for slot in map(self.ownership.slots.__getitem__, numbers):
            windows[position // WINDOW_BYTES].append(slot)
            position += slot.param.nbytes
        return list(windows.values())

    def _fetch(self, peer: int, detail: Hashable) -> Fetch:
        return self._job.fetch(peer, Address(self._topic, self.edition), detail, _STATE)

    def _ask(self, slot: Slot, outline: dict[str, Any]) -> dict[str, list[Fetch | Tensor]]:
        return {
            name: [
                self.local[slot.number][name]
                if owner == self._job.rank
                else self._fetch(owner, (slot.number, name))
                for owner in self.ownership.pieces(slot)
            ]
            for name, value in outline.items()
            if isinstance(value, _Cut)
        }

    @staticmethod
    def _assemble(
        slot: Slot, outline: dict[str, Any], parts: dict[str, list[Fetch | Tensor]]
    ) -> dict[str, Any]:
        state, device = dict(outline), slot.param.device
        for name, value in outline.items():
            if isinstance(value, _OnDevice):
                state[name] = value.value.to(device)
            elif isinstance(value, _Cut):
                tensors = [
                    part if isinstance(part, Tensor) else from_host(_bytes_of(part), value.dtype)
                    for part in parts[name]
                ]
                state[name] = slot.unflatten(torch.cat([part.to(device) for part in tensors]))
        return state


def _bytes_of(fetch: Fetch) -> np.ndarray:
    fetch.wait()
    return fetch.data


def _is_element_wise(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and name not in _PER_TENSOR_STATE


def _cut(piece: Piece, name: str, value: Any) -> Any:
    slot = piece.slot
    if not _is_element_wise(name, value):
        return copy.deepcopy(value)
    if value.shape != slot.param.shape:
        raise UsageError(
            f"shard_optimizer cannot divide {name!r} in the state of {slot.name}: it has shape "
            f"{tuple(value.shape)}, and the parameter {tuple(slot.param.shape)}."
        )
    value = value.to_dense() if slot.order is None else value.to_dense().permute(slot.order)
    return value.reshape(-1)[piece.start : piece.stop].clone()


def _serve(local: State, detail: Any) -> np.ndarray:
    """One piece, or for None the outline: the state without the values of its pieces."""
    if detail is not None:
        return to_host(local[detail[0]][detail[1]])
    outline = {
        number: {name: _outline(name, value) for name, value in state.items()}
        for number, state in local.items()
        if state
    }
    return np.frombuffer(pickle.dumps(outline), np.uint8)


def _outline(name: str, value: Any) -> Any:
    if _is_element_wise(name, value):
        return _Cut(value.dtype)
    return _OnDevice(value.cpu()) if isinstance(value, Tensor) and not value.is_cpu else value


def _require_apart(slots: Sequence[Slot]) -> None:
    """Owners of two parameters with the same memory would overwrite each other's updates."""
    filled = [slot for slot in slots if slot.param.numel()]
    filled.sort(key=lambda slot: slot.param.data_ptr())
    for low, high in pairwise(filled):
        if high.param.data_ptr() < low.param.data_ptr() + low.param.nbytes:
            raise UsageError(
                f"shard_optimizer cannot update {low.name} and {high.name}, which share memory. "
                "Tie them by using one Parameter in both places."
            )
