"""Makes every rank's model and optimizer state equal to one rank's. All ranks call these."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from bytesched.comm import Plan, World
from bytesched.core import fuse
from bytesched.errors import UsageError
from bytesched.torch import _private, wire

GROUP_BYTES = 8 << 20


def from_rank(job: World, value: Any, root: int, name: str) -> Any:
    return job.gather(job.channel(), value if job.rank == root else None, name)[root]


def require_same(job: World, facts: Sequence[tuple[str, str]]) -> None:
    """Raise on every rank unless all have rank 0's `facts`: pairs of a subject and what it is."""
    complaint = None
    expected = from_rank(job, facts, 0, "wrapping the optimizer")
    for mine, theirs in zip_longest(facts, expected, fillvalue=("nothing", "more")):
        if mine[1] != theirs[1]:  # names alone may differ, as under a wrapper on one rank
            there = theirs[1] if mine[0] == theirs[0] else " ".join(theirs)
            complaint = f"rank {job.rank}: {' '.join(mine)}, but on rank 0: {there}."
            break
    complaints = [c for c in job.gather(job.channel(), complaint, "wrapping the optimizer") if c]
    if complaints:
        raise UsageError(
            f"{' '.join(complaints[:3])} Build the same model and optimizer, with the same "
            "settings, on every rank before wrapping."
        )


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().resolve_conj().reshape(-1).contiguous().view(torch.uint8)


def from_bytes(data: Tensor, example: Tensor) -> Tensor:
    aligned = data if data.storage_offset() % example.itemsize == 0 else data.clone()
    return aligned.view(example.dtype).view(example.shape)


def copy_tensors(job: World, tensors: Sequence[Tensor], root: int) -> None:
    """Overwrite `tensors` with rank `root`'s, a few megabytes at a time."""
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors]
    for indices in fuse(sizes, [None] * len(sizes), GROUP_BYTES):
        lengths = [sizes[index] for index in indices]
        flat = torch.empty(sum(lengths), dtype=torch.uint8)
        if job.rank == root:
            torch.cat([as_bytes(tensors[index]).cpu() for index in indices], out=flat)
        plan = Plan(f"copying the model from rank {root}", "first")
        wire.reduce(job, job.channel(), flat if job.rank == root else None, flat, plan).wait()
        for index, data in zip(indices, flat.split(lengths), strict=True):
            if job.rank != root:
                overwrite(tensors[index], from_bytes(data, tensors[index]))


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Through `.data`, so that a graph which saved the tensor stays usable."""
    if tensor.is_sparse:
        tensor.data = value.to_sparse(tensor.sparse_dim()).to(tensor.device)
    elif 0 in tensor.stride():  # an expanded tensor cannot be written to
        tensor.data = value.to(tensor.device, copy=True)
    else:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(value)


class _Blank(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _map(value: Any, kind: type, change: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _map(item, kind, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(item, kind, change) for item in value)
    return value


def copy_optimizer(job: World, optimizer: Optimizer, root: int) -> None:
    """Give `optimizer` rank `root`'s state and options."""
    tensors: list[Tensor] = []

    def strip(tensor: Tensor) -> _Blank:
        tensors.append(tensor)
        return _Blank(tuple(tensor.shape), tensor.dtype)

    def restore(blank: _Blank) -> Tensor:
        tensors.append(torch.empty(blank.shape, dtype=blank.dtype))
        return tensors[-1]

    skeleton = _map(optimizer.state_dict(), Tensor, strip) if job.rank == root else None
    skeleton = from_rank(job, skeleton, root, "copying the optimizer's state")
    state = None if job.rank == root else _map(skeleton, _Blank, restore)
    copy_tensors(job, tensors, root)
    if state is None:
        return
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    # The script may hold the groups, or a tensor `lr` in one: keep those objects.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        for name, value in loaded.items():
            if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                overwrite(group[name], value)
            else:
                group[name] = value
    optimizer.param_groups = groups
    with _private.unguarded():
        params = [param for group in groups for param in group["params"]]
        for index, sent in state.get("state", {}).items():
            if isinstance(index, int) and params[index] in optimizer.state:
                _restore_types(params[index], optimizer.state[params[index]], sent)


def _restore_types(param: Tensor, loaded: dict[str, Any], sent: dict[str, Any]) -> None:
    """Loading casts state to its parameter's type, which the rank that sent it has not done."""
    for name, value in sent.items():
        if isinstance(value, Tensor) and isinstance(loaded.get(name), Tensor):
            if value.ndim > 1 and value.shape == param.shape:
                # Fused kernels take state to be laid out as its parameter is.
                loaded[name] = torch.empty_like(param, dtype=value.dtype).copy_(value)
            elif loaded[name].dtype != value.dtype:
                loaded[name] = value.to(loaded[name].device)
