"""One order for the script's NCCL process groups and our communicator.

NCCL can deadlock when ranks launch two communicators' kernels in different orders, and ours are
launched whenever they are granted. So each collective of the script takes a `Turn` in our order,
which comes once every rank of its group has asked for it. Until then our transfers go on, and a
rank that needs them before it reaches the collective is served.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bytesched import devices
from bytesched.comm import World
from bytesched.torch import _private, streams

_job: World | None = None


def share_order(job: World, drain: Callable[[], None]) -> None:
    """From now on. All ranks call this between the same two collectives."""
    global _job
    if _job is None and job.size > 1 and dist.is_available():
        _job = job
        _private.wrap_process_groups(
            collective=functools.partial(_in_turn, job, drain),
            point_to_point=functools.partial(_alone, drain),
        )


def _uses_nccl(group: Any, first: Any) -> bool:
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, torch.Tensor) and devices.torch_index(first) is None:
        return False
    try:
        return "nccl" in dist.get_backend_config(group)
    except ValueError:  # a group that torch.distributed did not make
        return False


def _alone(drain: Callable[[], None], group: Any, first: Any, run: Callable[[], Any]) -> Any:
    """Sends and receives pair up in ways that one rank cannot see, so they follow all of ours."""
    if _uses_nccl(group, first):
        drain()
    return run()


def _in_turn(
    job: World, drain: Callable[[], None], group: Any, first: Any, run: Callable[[], Any]
) -> Any:
    if not _uses_nccl(group, first) or group.size() == 1:
        return run()
    if dist.get_world_size() != job.size:  # it may have ranks that we cannot ask
        return _alone(drain, group, first, run)
    ranks = tuple(sorted(dist.get_process_group_ranks(group)))
    turn = job.turn(ranks, "a collective of torch.distributed")
    signs: list[Callable[[], bool]] = []
    try:
        turn.wait()
        if turn.after is not None:
            turn.after.wait()  # the group's own stream waits for the current one
        work = run()
        # A blocking call runs on the current stream, and may return no work.
        signs = [devices.torch_gpu(index).record().query for index in tuple(streams.gpus)]
        signs += [] if work is None else [work.is_completed]
        return work
    finally:
        turn.hand_back(lambda: all(sign() for sign in signs))
