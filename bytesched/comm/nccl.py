"""Collectives on NCCL, through `cupy.cuda.nccl`.

One thread makes every NCCL call, in the order that `Ordered` gives to all ranks, in the same
groups. It is not the progress thread: NCCL blocks while it connects to its peers, and those may
be waiting for the very note that tells them to launch.

After a failure the communicator is left as it is until the process ends, a moment later. Aborting
it would let the streams that wait for it go on, with half-reduced values.
"""

from __future__ import annotations

import importlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from bytesched.comm.device import Device, DeviceArray, DeviceReduction, Event, Fence, Post, Worker
from bytesched.comm.link import Link
from bytesched.comm.ordered import Piece, owner_of
from bytesched.comm.progress import Waiters
from bytesched.comm.transfer import Reduction, Transfer
from bytesched.core import CreditTuner, cut
from bytesched.core.credit import QUEUE_S
from bytesched.errors import PeerError
from bytesched.settings import Settings

PARTITION_BYTES = 16 << 20  # unless it is set: a launch costs much more than a message
GROUP_BYTES = 32 << 20
MAX_CREDIT_BYTES = 512 << 20
ALIGNMENT_BYTES = 16  # of each rank's share, for NCCL's wide loads
POLL_S = 1e-4

_TYPES = {name: f"NCCL_{name.upper()}" for name in ("bfloat16", "float16", "float32", "float64")}
_TYPES |= {"complex64": "NCCL_FLOAT32", "complex128": "NCCL_FLOAT64"}  # as pairs


def load() -> Any:
    """`cupy.cuda.nccl`. Raises if CuPy or its NCCL cannot be loaded."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise ImportError("CuPy found no NCCL library")
    return nccl


def can_run(reduction: Reduction) -> bool:
    plan = reduction.plan
    if plan.op == "first":
        return plan.pull and plan.inspect is None
    plain = not plan.pull or plan.owner is None or plan.inspect is None
    return plain and plan.op in ("mean", "sum") and reduction.out.dtype.name in _TYPES


def partition_bytes(settings: Settings) -> int:
    return settings.partition or PARTITION_BYTES


def cuts_for(reduction: Reduction, size: int) -> Sequence[int]:
    """Partitions that divide evenly among the ranks, apart from the end of the last."""
    if not reduction.plan.pull:  # the caller relies on who owns what
        return reduction.cuts
    out = reduction.out
    grain = size * max(1, ALIGNMENT_BYTES // out.itemsize)
    cuts = cut(out.size // grain, grain * out.itemsize, partition_bytes(reduction.settings))
    return [*(grain * boundary for boundary in cuts[:-1]), out.size]


class Turn(Transfer):
    """A place in the launch order for one collective of another communicator.

    It ends when the place has come. Its holder makes the collective wait for `after`, launches
    it, and calls `hand_back`. Nothing of ours is launched until that collective is over.
    """

    def __init__(self, waiters: Waiters, key: Hashable, name: str, count: int) -> None:
        super().__init__(waiters, key, name)
        self.count = count  # of the ranks that take part
        self.after: Fence | None = None
        self.is_over: Callable[[], bool] = lambda: True
        self.handed_back = threading.Event()

    def hand_back(self, is_over: Callable[[], bool]) -> None:
        self.is_over = is_over
        self.handed_back.set()


class NcclCollectives:
    """Apart from `close`, only the progress thread calls the public methods."""

    def __init__(self, link: Link, post: Post, wake: Callable[[], None]) -> None:
        self.tuner = CreditTuner()
        self.tuner.sleep_s = 0.0
        self._link, self._post, self._wake = link, post, wake
        self._rank, self._size = link.rank, link.size
        self._launcher: Worker | None = None
        self._comm: Any = None
        self._last: Fence | None = None
        self._numbers = itertools.count()
        self._turns: list[Turn] = []  # whose collectives may still be running

    @property
    def credit_bytes(self) -> int:
        """As on the link, but links between GPUs can be far faster than its ceiling allows for."""
        wanted = min(MAX_CREDIT_BYTES, int(self.tuner.bytes_per_s * QUEUE_S))
        return self._link.fixed_credit_bytes or max(wanted, self.tuner.credit_bytes)

    @property
    def group_bytes(self) -> int:
        # A group ends as one, so the window must hold two.
        return min(GROUP_BYTES, self.credit_bytes // 2)

    def open(self, device: Device, unique_id: Any) -> None:
        """Connecting is a collective too, so it waits for the first launch."""
        self._nccl, self._unique_id = load(), unique_id
        self._watcher = Worker("nccl-events", device, self._post)
        self._launcher = Worker("nccl", device, self._post, idle=self._check)

    def launch(self, pieces: Sequence[Piece], ended: Callable[[], None]) -> None:
        assert self._launcher is not None
        self._launcher.do(partial(self._guarded, partial(self._launch, pieces, ended)))

    def grant(self, turn: Turn) -> None:
        """`turn` is next, after all that has been given to `launch`."""
        if self._launcher is None:
            self._others_running()
            self._turns.append(turn)
            turn.release()
        else:
            self._launcher.do(partial(self._give_way, turn))

    def close(self, limit_s: float) -> None:
        if self._launcher is not None:
            self._launcher.do(self._abort)
            self._launcher.stop(limit_s)
            self._watcher.stop(limit_s)

    # On the launching thread

    def _launch(self, pieces: Sequence[Piece], ended: Callable[[], None]) -> None:
        assert self._launcher is not None
        device, nccl = self._launcher.device, self._nccl
        while self._others_running():
            self._check()
            time.sleep(POLL_S)
        if self._comm is None:
            # CuPy has a CUDA runtime of its own, which must name the same GPU.
            importlib.import_module("cupy").cuda.runtime.setDevice(device.index)
            self._comm = nccl.NcclCommunicator(self._size, self._unique_id, self._rank)
        # Kernels that prepare values must be on the stream before the group is.
        calls = [_Calls(nccl, piece, self._rank, self._size) for piece in pieces]
        nccl.groupStart()
        try:
            for each in calls:
                each.issue(self._comm, self._launcher.stream)
        finally:
            nccl.groupEnd()
        for each in calls:
            each.inspect()
        self._last = fence = Fence(next(self._numbers), device, device.record())
        for piece in pieces:
            if piece.last and isinstance(piece.reduction, DeviceReduction):
                piece.reduction.fence = fence
        self._wake()
        self._watcher.do(partial(_hold_until, fence.event, calls), ended)

    def _give_way(self, turn: Turn) -> None:
        turn.after = self._last
        self._others_running()
        self._turns.append(turn)
        self._post(turn.release)
        turn.handed_back.wait()

    def _others_running(self) -> bool:
        self._turns = [t for t in self._turns if not (t.handed_back.is_set() and t.is_over())]
        return bool(self._turns)

    def _check(self) -> None:
        if self._comm is not None:
            self._guarded(self._comm.check_async_error)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except self._nccl.NcclError as error:
            raise PeerError(
                f"rank {self._rank}: NCCL failed with {error}. NCCL_DEBUG=WARN shows the cause, "
                "and BYTESCHED_BACKEND=mpi does without NCCL."
            ) from error

    def _abort(self) -> None:
        """Destroying a communicator can hang if anything went wrong, and aborting cannot."""
        comm, self._comm = self._comm, None
        if comm is not None:
            comm.abort()


def _hold_until(event: Event, arrays: object) -> None:
    event.synchronize()


class _Calls:
    """What one rank asks of NCCL for one piece. Only the pointers differ between ranks."""

    def __init__(self, nccl: Any, piece: Piece, rank: int, size: int) -> None:
        reduction = piece.reduction
        self._piece, self._plan, self._rank, self._size = piece, reduction.plan, rank, size
        self._start = reduction.cuts[piece.part]
        span = slice(self._start, reduction.cuts[piece.part + 1])
        self._out: DeviceArray = reduction.out[span]
        self._source = self._out if reduction.source is None else reduction.source[span]
        self._inspected: list[slice] = []
        out, device = self._out, self._out.device
        if self._plan.op == "first":
            self._type, self._scale = nccl.NCCL_UINT8, out.itemsize
        else:
            self._type = getattr(nccl, _TYPES[out.dtype.name])
            self._scale = 2 if out.dtype.kind == "c" else 1  # NCCL's elements in one of ours
        self._op = nccl.NCCL_AVG if self._plan.op == "mean" else nccl.NCCL_SUM
        if piece.pull or (self._plan.op == "first" and piece.root is not None):
            return
        if reduction.source is None:
            self._source = device.view(device.zeros_like(out.values))
        if self._plan.op == "mean" and out.itemsize == 2 and size & (size - 1):
            # NCCL would multiply by 1 / size in 16 bits, which for 3 ranks is 0.2% too much.
            self._source, self._op = device.view(self._source.values / size), nccl.NCCL_SUM

    def issue(self, comm: Any, stream: int) -> None:
        plan, out, kind, op = self._plan, self._out, self._type, self._op
        send, receive, count = self._source.pointer, out.pointer, out.size * self._scale
        if not count:
            return
        if plan.op == "first":
            comm.broadcast(send, receive, count, kind, self._piece.root or 0, stream)
        elif not plan.pull:
            owner = owner_of(plan, self._piece.part, self._size)
            comm.reduce(send, receive, count, kind, op, owner, stream)
            self._inspected = [slice(0, out.size)] if owner == self._rank else []
        elif plan.inspect is None:
            comm.allReduce(send, receive, count, kind, op, stream)
        else:
            self._push_or_pull(comm, stream)

    def _push_or_pull(self, comm: Any, stream: int) -> None:
        """Every rank owns an equal share. The few elements left over are all-reduced."""
        out, kind, op = self._out, self._type, self._op
        share = out.size // self._size
        first, even = share * self._rank, share * self._size
        mine, count = out.pointer + first * out.itemsize, share * self._scale
        if self._piece.pull:
            if share:
                comm.allGather(mine, out.pointer, count, kind, stream)
            return
        if share:
            comm.reduceScatter(self._source.pointer, mine, count, kind, op, stream)
            self._inspected.append(slice(first, first + share))
        if even < out.size:
            skipped, count = even * out.itemsize, (out.size - even) * self._scale
            send = self._source.pointer + skipped
            comm.allReduce(send, out.pointer + skipped, count, kind, op, stream)
            if self._rank == 0:
                self._inspected.append(slice(even, out.size))

    def inspect(self) -> None:
        """Show the owner its results, as the framework's arrays, with NCCL's stream current."""
        if self._plan.inspect is not None:
            for span in self._inspected:
                self._plan.inspect(self._start + span.start, self._out[span].values)
