"""Cutting large arrays into partitions, and fusing small ones."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

MIN_SHARE_BYTES = 32 << 10
MIN_PARTITION_BYTES, MAX_PARTITION_BYTES = 512 << 10, 4 << 20
FAST_BYTES_PER_S = 400e6


def default_partition_bytes(total_bytes: int, fast_link: bool = False) -> int:
    """The partition size for a job that sends `total_bytes` a step. The same on every rank."""
    wanted = 1 << (total_bytes // (16 if fast_link else 256)).bit_length()
    return max(MIN_PARTITION_BYTES, min(MAX_PARTITION_BYTES, wanted))


def is_fast_link(bytes_per_s: float, was_fast: bool) -> bool:
    """Whether the cost of each message matters more than a fine order. Slow to change its mind."""
    return bytes_per_s > FAST_BYTES_PER_S * (0.75 if was_fast else 1)


def batch_bytes(total_bytes: float, bytes_per_s: float, pass_s: float) -> int:
    """How many ready bytes should gather before they are posted, after a pass that took `pass_s`.

    Between two layers the caches are cold, so posting several buckets costs little more than
    posting one. The link starts later, by at most a thirty-second of the pass.
    """
    return int(min(total_bytes / 8, bytes_per_s * pass_s / 32))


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
