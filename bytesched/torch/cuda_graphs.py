"""CUDA graphs use memory by its address, where no guard sees it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from bytesched.errors import UsageError
from bytesched.torch import _private

in_use = False  # whether the script has replayed a graph, which may hold a gradient's address
_capturing = False


@functools.cache
def watch(synchronize: Callable[[str], None], quiesce: Callable[[], None]) -> None:
    """A replay waits for every update. A capture also waits until our threads leave CUDA alone."""
    kind: Any = torch.cuda.CUDAGraph
    replay, begin, end = kind.replay, kind.capture_begin, kind.capture_end

    @functools.wraps(replay)
    def settled_replay(graph: Any) -> None:
        global in_use
        if not _private.is_inductor(sys._getframe(1)):  # whose graphs are behind gates
            in_use = True
            synchronize("graph")
        replay(graph)

    @functools.wraps(begin)
    def quiet_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _capturing
        quiesce()
        begin(graph, *args, **kwargs)
        _capturing = True

    @functools.wraps(end)
    def noted_end(graph: Any) -> None:
        global _capturing
        _capturing = False
        end(graph)

    kind.replay, kind.capture_begin, kind.capture_end = settled_replay, quiet_begin, noted_end


def is_capturing() -> bool:
    return _capturing and torch.cuda.is_current_stream_capturing()


def refusal(call: str) -> UsageError:
    return UsageError(
        f"{call} cannot be captured in a CUDA graph, since its replays would exchange no "
        "gradients. Use torch.compile(mode='reduce-overhead') or torch.cuda.make_graphed_callables."
    )
