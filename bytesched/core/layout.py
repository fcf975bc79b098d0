"""Cutting large arrays into partitions, and fusing small ones."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

MIN_SHARE_BYTES = 32 << 10


def default_partition_bytes(total_bytes: int) -> int:
    """The partition size for a job that sends `total_bytes` a step. The same on every rank."""
    wanted = 1 << (total_bytes // 256).bit_length()
    return max(512 << 10, min(4 << 20, wanted))


def cut(count: int, itemsize: int, partition_bytes: int, owners: int = 1) -> list[int]:
    """Boundaries, in elements, of near-equal partitions of at most `partition_bytes`.

    As far as the pieces do not get tiny, their number is a multiple of `owners`, so that each
    owner has the same work. An empty array is one empty partition.
    """
    pieces = max(1, -(-count // max(1, partition_bytes // itemsize)))
    even = -(-pieces // owners) * owners
    pieces = max(pieces, min(even, count * itemsize // MIN_SHARE_BYTES))
    return [count * index // pieces for index in range(pieces + 1)]


def avatars(flat: Any, cuts: Sequence[int]) -> list[Any]:
    """Views of the same memory as the flat array, one for each partition."""
    return [flat[start:stop] for start, stop in pairwise(cuts)]


def fuse(sizes: Sequence[int], kinds: Sequence[Hashable], limit_bytes: int) -> list[list[int]]:
    """Group tensors, given in order of use, into buckets that travel as one.

    Small neighbours of one kind share a bucket of at most `limit_bytes`. A tensor of half that
    or more travels alone, since fusing would copy it. Buckets come in order of first use.
    """
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int, int]] = {}  # bucket, its bytes, its position
    position = 0
    for index, (size, kind) in enumerate(zip(sizes, kinds, strict=True)):
        if 2 * size >= limit_bytes:
            buckets.append([index])
        else:
            bucket, filled, opened_at = filling.get(kind, ([], 0, position))
            # A bucket leaves when its last gradient is ready, so it must not span the model.
            if filled + size > limit_bytes or position - opened_at > 16 * limit_bytes:
                bucket, filled, opened_at = [], 0, position
            if not bucket:
                buckets.append(bucket)
            bucket.append(index)
            filling[kind] = (bucket, filled + size, opened_at)
        position += size
    return buckets
