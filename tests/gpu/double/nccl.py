"""`cupy.cuda.nccl`, over MPI. Where NCCL would hang or corrupt memory, this raises."""

import threading
import time
import uuid
from typing import NamedTuple

import ml_dtypes
import numpy as np

import bytesched

from . import lazy

available = True
NCCL_UINT8, NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = 1, 6, 7, 8, 9
NCCL_SUM, NCCL_AVG = 0, 4
_DTYPES = {1: np.uint8, 6: np.float16, 7: np.float32, 8: np.float64, 9: ml_dtypes.bfloat16}

launches = []  # each a list of Calls; tests add other communicators' launches
faults = []  # "error" or "stall": what the next launch meets
_group = threading.local()


class NcclError(RuntimeError):
    pass


class Call(NamedTuple):
    """What must be the same on all ranks."""

    name: str
    count: int
    datatype: int
    op: int | None = None
    root: int | None = None


def connect():
    global _world
    bytesched.init()
    from mpi4py import MPI

    _world = MPI.COMM_WORLD.Dup()


def _allgather(value, tag):
    """Unlike MPI's own, it sleeps while it waits."""
    sends = [_world.isend(value, peer, tag) for peer in range(_world.size)]
    values = []
    for peer in range(_world.size):
        while (message := _world.improbe(peer, tag)) is None:
            time.sleep(2e-4)
        values.append(message.recv())
    while not all(send.Test() for send in sends):
        time.sleep(2e-4)
    return values


def get_unique_id():
    return uuid.uuid4().bytes * 8


def groupStart():
    assert not hasattr(_group, "calls"), "groups are nested"
    _group.calls = []


def groupEnd():
    calls = vars(_group).pop("calls")
    if calls:
        comm, stream = calls[0][:2]
        assert all(call[:2] == (comm, stream) for call in calls), "a group mixes streams"
        comm._launch(stream, [call[2:] for call in calls])


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        ids, ranks, gpus = zip(*_allgather((commId, rank, lazy.gpu_name()), 1), strict=True)
        assert len(set(ids)) == 1 and ranks == tuple(range(ndev))
        if len(set(gpus)) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: duplicate GPU")
        self._rank, self._size, self._thread = rank, ndev, threading.current_thread()
        self._error, self._connected = None, set()

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._add(stream, Call("allReduce", count, datatype, op), sendbuf, recvbuf)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        self._add(stream, Call("reduce", count, datatype, op, root), sendbuf, recvbuf)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._add(stream, Call("broadcast", count, datatype, None, root), sendbuff, recvbuff)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        self._add(stream, Call("reduceScatter", recvcount, datatype, op), sendbuf, recvbuf)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._add(stream, Call("allGather", count, datatype), sendbuf, recvbuf)

    def check_async_error(self):
        self._check_caller()
        if self._error is not None:
            raise NcclError(self._error)

    def abort(self):
        self._check_caller()
        self._thread = None

    def _check_caller(self):
        assert threading.current_thread() is self._thread, "another thread, or after abort"

    def _add(self, stream, call, send, receive):
        self._check_caller()
        numbers = (stream, send, receive, call.count, call.datatype, call.op or 0, call.root or 0)
        assert all(type(number) is int for number in numbers), numbers
        dtype = np.dtype(_DTYPES[call.datatype])
        sent = call.count * (self._size if call.name == "reduceScatter" else 1)
        received = call.count * (self._size if call.name == "allGather" else 1)
        source, out = lazy.memory(send, sent, dtype), lazy.memory(receive, received, dtype)
        offset = self._rank * call.count * dtype.itemsize
        in_place = {"reduceScatter": offset, "allGather": -offset}.get(call.name, 0)
        assert receive - send == in_place or not np.shares_memory(source, out), "buffers overlap"
        if hasattr(_group, "calls"):
            _group.calls.append((self, stream, call, source, out))
        else:
            self._launch(stream, [(call, source, out)])

    def _launch(self, stream, work):
        calls = [call for call, _, _ in work]
        queue = lazy.BY_POINTER[stream]
        assert queue.priority < 0, "compute would hold up a stream of ordinary priority"
        if names := {call.name for call in calls} - self._connected:
            _allgather(None, 2)  # NCCL connects at first use, and blocks the caller
            self._connected |= names
        for index, (_, _, out) in enumerate(work):
            later = [array for _, *arrays in work[index + 1 :] for array in arrays]
            assert not any(np.may_share_memory(out, a) for a in later), "a group has no order"
        launches.append(calls)
        queue.put(lambda: self._run(calls, work))

    def _run(self, calls, work):
        if faults:
            self._error = "NCCL_ERROR_REMOTE_ERROR: a peer has gone" if "error" in faults else None
            threading.Event().wait()
        everyone = _allgather((calls, [source.tobytes() for _, source, _ in work]), 3)
        for rank, (theirs, _) in enumerate(everyone):
            if theirs != calls:
                self._error = f"rank {rank} launched {theirs}, but rank {self._rank} {calls}"
                threading.Event().wait()
        for index, (call, source, out) in enumerate(work):
            terms = [np.frombuffer(data[index], source.dtype) for _, data in everyone]
            if call.name != "reduce" or call.root == self._rank:
                out[:] = self._result(call, terms)

    def _result(self, call, terms):
        if call.name == "broadcast":
            return terms[call.root]
        if call.name == "allGather":
            return np.concatenate(terms)
        dtype = terms[0].dtype
        with np.errstate(all="ignore"):
            if call.op == NCCL_AVG:  # as NCCL does: a product, in the values' own type
                terms = [term * dtype.type(1 / self._size) for term in terms]
            total = sum(terms[1:], terms[0])
        return np.split(total, self._size)[self._rank] if call.name == "reduceScatter" else total
