"""Which rank owns which elements, under `shard_optimizer`.

Ownership belongs to the parameter, so it outlasts any change of buckets or partition size. A large
parameter is cut, in the order of the wire, into one range for each rank; a small one has one owner.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bytesched.torch import _private

if TYPE_CHECKING:
    from bytesched.torch.buckets import Slot

MAX_WHOLE = 1 << 16  # elements of a parameter that has one owner
MIN_WHOLES = 32  # in a rank's share, which keeps the shares within a few percent of each other


class Piece(NamedTuple):
    """One rank's range of one parameter."""

    slot: Slot
    start: int
    stop: int


class Ownership:
    """The owners of one optimizer's parameters. Every rank makes the same."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.slots: dict[int, Slot] = {}  # by number
        self._sole_owners: dict[int, int] = {}
        # Frozen parameters may never get any state, so they are balanced apart.
        self._loads = {trains: [0] * ranks for trains in (False, True)}

    def assign(self, slots: Sequence[Slot]) -> None:
        """Find owners for those that have none."""
        new = [slot for slot in slots if slot.number not in self.slots]
        self.slots.update((slot.number, slot) for slot in new)
        total = sum(slot.param.numel() for slot in slots if slot.param.requires_grad)
        limit = min(MAX_WHOLE, max(self.ranks, total // (self.ranks * MIN_WHOLES)))
        for slot in new:
            if slot.param.numel() <= limit:
                loads = self._loads[slot.param.requires_grad]
                self._sole_owners[slot.number] = owner = loads.index(min(loads))
                loads[owner] += slot.param.numel()

    def piece(self, slot: Slot, rank: int) -> Piece | None:
        count, owner = slot.param.numel(), self._sole_owners.get(slot.number)
        if owner is not None:
            return Piece(slot, 0, count) if rank == owner else None
        return Piece(slot, count * rank // self.ranks, count * (rank + 1) // self.ranks)

    def pieces(self, slot: Slot) -> dict[int, Piece]:
        """By owner."""
        return {rank: piece for rank in range(self.ranks) if (piece := self.piece(slot, rank))}


class Split:
    """Parameters that lie end to end in a flat tensor, sorted into one part for each owner."""

    def __init__(self, ownership: Ownership, slots: Sequence[Slot]) -> None:
        self.ownership = ownership
        self.pieces: dict[int, list[Piece]] = {}  # by owner
        self._spans: dict[int, list[slice]] = {}  # of the flat tensor
        offsets = accumulate((slot.param.numel() for slot in slots), initial=0)
        for slot, offset in zip(slots, offsets, strict=False):
            for owner, piece in ownership.pieces(slot).items():
                self.pieces.setdefault(owner, []).append(piece)
                spans = self._spans.setdefault(owner, [])
                start = offset + piece.start
                if spans and spans[-1].stop == start:
                    start = spans.pop().start
                spans.append(slice(start, offset + piece.stop))

    def owners(self, rank: int) -> list[int]:
        """Those after `rank` first, so that the ranks do not all send to one owner at once."""
        return sorted(self.pieces, key=lambda owner: (owner - rank - 1) % self.ownership.ranks)

    def count(self, owner: int) -> int:
        return sum(span.stop - span.start for span in self._spans[owner])

    def take(self, flat: Tensor, owner: int) -> Tensor:
        """The owner's part of `flat`: a view if it lies in one run, and otherwise a copy."""
        runs = [flat[span] for span in self._spans[owner]]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def put(self, flat: Tensor, owner: int, part: Tensor) -> None:
        runs = [flat[span] for span in self._spans[owner]]
        if runs[0].data_ptr() != part.data_ptr() or len(runs) > 1:
            _private.copy_each(runs, part.to(flat.device).split([len(run) for run in runs]))

    def divide(self, part: Tensor, owner: int) -> tuple[Tensor, ...]:
        """Views of the owner's `part`, one for each of its pieces."""
        return part.split([piece.stop - piece.start for piece in self.pieces[owner]])


def from_host(data: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)
