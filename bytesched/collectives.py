"""The array calls. Every rank makes the same ones, in the same order.

They take NumPy, CuPy and PyTorch arrays, or numbers, leave them unchanged, and return a new one
of the same kind. Each call first gathers what the ranks mean to do, so that a mismatch is an
error on every rank; a small array rides along with that and needs nothing more.
"""

import dataclasses
import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytesched import arrays
from bytesched.comm import Gather, Plan, Transfer, world
from bytesched.comm.device import DeviceArray
from bytesched.comm.fold import UFUNCS, fold
from bytesched.errors import UsageError

SMALL_BYTES = 2 << 10
_calls = itertools.count()


class Handle:
    """An array call under way."""

    def __init__(self, transfer: Transfer, result: Callable[[], Any]) -> None:
        self._transfer, self._result = transfer, result

    def done(self) -> bool:
        return self._transfer.done

    def wait(self) -> Any:
        """Block until the call has ended, and return its result."""
        self._transfer.wait()
        return self._result()


def _start(name: str, op: str, x: Any, priority: float, root: int | None, copy: bool) -> Handle:
    """`op` is an operation of `Plan`, or "stack"."""
    job = world()
    key = ("call", next(_calls))
    if op != "stack" and _stays_on_gpu(x):
        return _start_on_gpu(key, Plan(name, op, priority, turn=key[1]), x, root, blocks=not copy)
    values = arrays.to_host(x)
    if op == "mean" and values.dtype.kind in "biu":
        values = values.astype(np.float64)
    elif op == "sum" and values.dtype.kind == "b":
        values = values.astype(np.int64)
    shape, dtype = values.shape, values.dtype
    out = np.empty((job.size, *shape) if op == "stack" else shape, dtype)
    source = None
    if root in (None, job.rank):
        source = values.flatten() if copy else values.ravel()
    small = values.nbytes <= SMALL_BYTES
    intent = f"{name} of a {dtype.name} array of shape {shape}"
    rider = source.tobytes() if small and source is not None else None
    promise = job.promise(name)

    def combine(parts: list[Any]) -> None:
        terms = [np.frombuffer(part, dtype) for part in parts if part is not None]
        if op == "stack":
            np.concatenate(terms, out=out.reshape(-1))
        else:
            with np.errstate(all="ignore"):
                fold(terms, op, out.reshape(-1), job.size)

    def finish(transfer: Transfer) -> None:
        if transfer.error is not None:
            return promise.fail(transfer.error)
        if op == "stack" and isinstance(transfer, Gather):
            combine(transfer.parts)
        promise.release()

    def agree(gather: Gather) -> None:
        if gather.error is not None:
            return promise.fail(gather.error)
        intents, riders = zip(*gather.objects(), strict=True)
        if error := _mismatch(intents):
            promise.fail(error)
        elif small:
            combine(list(riders))
            promise.release()
        elif op == "stack" and source is not None:
            data = source.view(np.uint8)
            job.gather_bytes((key, "data"), data, name, priority).add_done_callback(finish)
        else:
            plan = Plan(name, op, priority, turn=key[1])
            job.reduce((key, "data"), source, out.reshape(-1), plan).add_done_callback(finish)

    job.gather_async(key, (intent, rider), name).add_done_callback(agree)
    return Handle(promise, lambda: arrays.like(out, x))


def _stays_on_gpu(x: Any) -> bool:
    """Whether `x` is a large array of floats on a GPU. Others are copied to the host."""
    if arrays.gpu_of(x) is None or math.prod(x.shape) * x.itemsize <= SMALL_BYTES:
        return False
    return str(x.dtype).removeprefix("torch.") in ("float16", "bfloat16", "float32", "float64")


def _start_on_gpu(key: Any, plan: Plan, x: Any, root: int | None, blocks: bool) -> Handle:
    job, result = world(), arrays.gpu_copy(x)
    out = arrays.flat_view(result)
    assert isinstance(out, DeviceArray)
    copied = out.device.record()
    intent = f"{plan.name} of a {out.dtype.name} array of shape {tuple(x.shape)} on a GPU"
    # While a call that does not block runs, the script may use a communicator of its own.
    fits_nccl = blocks and job.gpus.serves(out.device)
    promise = job.promise(plan.name)

    def finish(transfer: Transfer) -> None:
        promise.release() if transfer.error is None else promise.fail(transfer.error)

    def agree(gather: Gather) -> None:
        if gather.error is not None:
            return promise.fail(gather.error)
        intents, fits = zip(*gather.objects(), strict=True)
        if error := _mismatch(intents):
            return promise.fail(error)
        settings = job.settings if all(fits) else dataclasses.replace(job.settings, backend="mpi")
        source = out if root in (None, job.rank) else None
        agreed = dataclasses.replace(plan, settings=settings)
        job.reduce((key, "data"), source, out, agreed, copied).add_done_callback(finish)

    job.gather_async(key, (intent, fits_nccl), plan.name).add_done_callback(agree)
    return Handle(promise, lambda: result)


def _mismatch(intents: Sequence[str]) -> UsageError | None:
    for rank, intent in enumerate(intents):
        if intent != intents[0]:
            return UsageError(
                f"rank {rank} called {intent}, but rank 0 called {intents[0]}. "
                "Make the same calls on every rank."
            )
    return None


def _allreduce(x: Any, op: str, priority: float, copy: bool) -> Handle:
    if op not in UFUNCS:
        raise UsageError(f"allreduce's op is {op!r}; expected one of {', '.join(UFUNCS)}.")
    return _start(f"allreduce(op={op!r})", op, x, priority, None, copy)


def _broadcast(x: Any, root: int, priority: float, copy: bool) -> Handle:
    _check_root(root)
    return _start(f"broadcast(root={root})", "first", x, priority, root, copy)


def _check_root(root: int) -> None:
    if root not in range(world().size):
        raise UsageError(f"root is {root!r}, but the ranks are 0 to {world().size - 1}.")


def allreduce(x: Any, op: str = "mean") -> Any:
    """The "mean", "sum", "max" or "min" of `x` over the ranks, with the same bits on each."""
    return _allreduce(x, op, 0, copy=False).wait()


def broadcast(x: Any, root: int = 0) -> Any:
    """Rank `root`'s `x`. The other ranks give an array of the same shape and type."""
    return _broadcast(x, root, 0, copy=False).wait()


def allgather(x: Any) -> Any:
    """Every rank's `x`, stacked along a new first axis."""
    return _start("allgather", "stack", x, 0, None, copy=False).wait()


def allreduce_async(x: Any, op: str = "mean", priority: float = 0) -> Handle:
    """Start `allreduce` on a copy of `x`. A lower `priority` goes first; gradients have 1 up."""
    return _allreduce(x, op, priority, copy=True)


def broadcast_async(x: Any, root: int = 0, priority: float = 0) -> Handle:
    """Start `broadcast` on a copy of `x`."""
    return _broadcast(x, root, priority, copy=True)


def allgather_async(x: Any, priority: float = 0) -> Handle:
    """Start `allgather` on a copy of `x`."""
    return _start("allgather", "stack", x, priority, None, copy=True)


def broadcast_object(value: Any = None, root: int = 0) -> Any:
    """Rank `root`'s picklable `value`."""
    _check_root(root)
    job = world()
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if job.rank == root else b""
    _start(f"broadcast_object(root={root})", "sum", 0, 0, None, copy=False).wait()
    gather = job.gather_bytes(("call", next(_calls)), np.frombuffer(data, np.uint8), "an object")
    gather.wait()
    return value if job.rank == root else pickle.loads(gather.parts[root].data)


def barrier() -> None:
    """Wait, asleep, until every rank has called this."""
    _start("barrier()", "sum", 0, 0, None, copy=False).wait()
