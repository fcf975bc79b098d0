"""Keeps the C library from handing a step's buffers back to the kernel.

Each step frees its gradients and their means together. glibc would then shrink the heap, and the
next step would pay a page fault for every page of it.
"""

import ctypes
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
KEPT_BYTES = 1 << 30
# Setting one threshold stops glibc adapting the other. This is where that would end.
MAPPED_FROM_BYTES = 32 << 20


def keep_freed_memory(largest_bytes: int) -> None:
    """Keep buffers of up to about that size from now on, unless the user has tuned malloc."""
    tuned = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if not tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_MMAP_THRESHOLD, MAPPED_FROM_BYTES)
        if MAPPED_FROM_BYTES < (wanted := largest_bytes + (1 << 20)) <= KEPT_BYTES // 4:
            mallopt(_MMAP_THRESHOLD, wanted)  # older versions of glibc refuse this
        mallopt(_TRIM_THRESHOLD, KEPT_BYTES)
