"""A gradient norm whose bits depend on neither the partition size nor who computes which part.

Squares are summed over fixed blocks of each tensor, and the blocks' sums are added exactly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from bytesched.arrays import to_host
from bytesched.torch import wire

BLOCK = 4096  # elements


def block_starts(offsets: Sequence[int]) -> np.ndarray:
    """Where blocks begin, in tensors that lie end to end between `offsets`."""
    ranges = (range(start, stop, BLOCK) for start, stop in itertools.pairwise(offsets))
    return np.fromiter(itertools.chain.from_iterable(ranges), np.int64)


def align(cuts: Sequence[int], starts: np.ndarray) -> list[int]:
    """`cuts`, moved back to the starts of blocks."""
    if not starts.size:
        return list(cuts)
    moved = starts[np.searchsorted(starts, cuts[:-1], side="right") - 1]
    return [*np.unique(moved).tolist(), cuts[-1]]


def block_sums(starts: np.ndarray, offset: int, values: np.ndarray) -> np.ndarray:
    """The sum of squares of each block in `values`, which begins at element `offset`."""
    first, last = np.searchsorted(starts, (offset, offset + values.size))
    local = starts[first:last] - offset
    if values.dtype.kind == "c":
        values, local = values.view(values.real.dtype), 2 * local
    dtype = np.float64 if values.itemsize == 8 else np.float32
    sums = [np.empty(0, dtype)]
    bounds = [*local[::32].tolist(), values.size]
    with np.errstate(all="ignore"):
        for index, (start, stop) in enumerate(itertools.pairwise(bounds)):  # to stay in cache
            squares = np.square(values[start:stop], dtype=dtype)
            sums.append(np.add.reduceat(squares, local[32 * index : 32 * index + 32] - start))
    return np.concatenate(sums)


def terms(piece: Tensor) -> np.ndarray:
    """What a flat part of one tensor, from the start of a block, adds to the squared norm."""
    if wire.is_on_gpu(piece):
        return wire.sums_of_squares([piece])
    return block_sums(block_starts((0, len(piece))), 0, to_host(piece))


def norm(sums: Iterable[np.ndarray]) -> float:
    try:
        return math.sqrt(math.fsum(itertools.chain.from_iterable(part.tolist() for part in sums)))
    except OverflowError:
        return math.inf
