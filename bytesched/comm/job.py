"""This process's place in the job, and the door to every transfer."""

from __future__ import annotations

import contextlib
import os
import pickle
import threading
import time
import timeit
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from bytesched import heap
from bytesched import settings as settings_module
from bytesched.comm.bootstrap import start_mpi
from bytesched.comm.device import DeviceArray, DeviceReduction, Event
from bytesched.comm.ending import Ending
from bytesched.comm.fetch import Address, Fetch, Fetches, Source
from bytesched.comm.fold import OPS
from bytesched.comm.gathers import Gathers
from bytesched.comm.gpus import Gpus
from bytesched.comm.link import Link
from bytesched.comm.nccl import Turn
from bytesched.comm.ordered import MpiCollectives, Ordered
from bytesched.comm.progress import Progress, Waiters
from bytesched.comm.pushpull import PushPull
from bytesched.comm.recorder import Recorder
from bytesched.comm.timeline import Timeline, pilot_for
from bytesched.comm.transfer import Gather, Plan, Reduction, Transfer
from bytesched.comm.watchdog import Carrier, Watchdog
from bytesched.core import CreditTuner, Topology, cut
from bytesched.errors import UsageError
from bytesched.lineage import SERVING, tell_keeper
from bytesched.settings import Settings

URGENT = -1e9  # the priority of small messages that a rank is about to wait for
LET_GO_S = 1.0


class Starter(Carrier, Protocol):
    def start(self, transfer: Any) -> None: ...


class World:
    """The ranks of one communicator.

    A transfer is named by a key: any picklable, hashable value that is the same on all ranks and
    is never used twice. Ranks may submit their transfers in any order, from any thread.
    """

    def __init__(self, mpi: Any, parent: Any, settings: Settings) -> None:
        self.settings = settings
        self.recorder = Recorder()
        # Front ends call it at the end of each step(). It returns settings to use from then on,
        # if any change, and does so on all ranks at the same step.
        self.pilot: Callable[[], dict[str, Any]] | None = pilot_for(self)
        self.has_offers = False  # whether a peer may fetch something from this rank
        self._pid = os.getpid()
        self._closed = False
        self._channels = self._largest_bytes = 0
        self._comm, request = parent.Idup()
        while not request.Test():  # a blocking Dup would spin while a peer is late
            time.sleep(1e-3)
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        host = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        self.topology = Topology(self._comm.allgather(host.bcast(self.rank)))
        self.local_rank: int = host.rank
        self.local_size: int = host.size
        host.Free()

        round_trip_s = min(timeit.repeat(self._comm.Barrier, number=2, repeat=3))
        self.link = Link(mpi, self._comm, self.recorder, CreditTuner(round_trip_s))
        self._waiters = Waiters()
        self._ending = Ending(mpi, self.rank, self.size, self.close)
        self._watchdog = Watchdog(self.link, settings.timeout, self._ending.doom)
        self._gathers = Gathers(self.link)
        self._fetches = Fetches(self.link)
        self._push_pull = PushPull(self.link, self.topology)
        collectives = MpiCollectives(mpi, self._comm.Dup(), self.link)
        self._ordered = Ordered("mpi", self.link, collectives, self.recorder)
        self.gpus = Gpus(self, self._waiters, self._post)
        self.timeline = Timeline(self)
        self._progress = Progress(self.link, self._waiters, self._watchdog.tick, self._fail)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Adopt the settings that belong to the link rather than to one transfer."""
        self.link.fixed_credit_bytes = settings.credit
        self._watchdog.timeout_s = settings.timeout
        self.timeline.configure(settings)

    def expect(self, step_bytes: int, host_bytes: Sequence[int]) -> None:
        """Prepare for steps of `step_bytes` of gradients, of which those on the host are listed."""
        self.link.tuner.step_bytes = step_bytes
        if host_bytes:
            self._largest_bytes = max(self._largest_bytes, *host_bytes)
            heap.keep_freed_memory(self._largest_bytes)

    def channel(self) -> int:
        """A new number to make keys from; the same on ranks that ask in the same order."""
        self._channels += 1
        return self._channels

    def reduce(
        self, key: Hashable, source: Any, out: Any, plan: Plan, ready: Event | None = None
    ) -> Reduction:
        """Start combining every rank's `source` into `out`; see `Reduction`.

        Both are NumPy arrays, or else `DeviceArray`s as they will be at the event `ready`: by
        default, once the current stream has done what it has been given.
        """
        assert plan.op in OPS
        settings = plan.settings or self.settings
        collective = settings.op == "allreduce" and plan.op in ("mean", "sum")
        collective = collective and not plan.needs_owners and out.dtype.kind != "b"
        cuts = plan.cuts
        if cuts is None:
            cuts = cut(out.size, out.itemsize, settings.partition_bytes(out.nbytes), self.size)
        fields = (self._waiters, key, source, out, plan, settings, cuts)
        if isinstance(out, DeviceArray):
            # Also without a source: the allocator gives out memory that queued kernels still use.
            reduction: Reduction = DeviceReduction(ready or out.device.record(), *fields)
            # Polling takes nothing from a model on a GPU.
            self._progress.eager, self.link.tuner.sleep_s = True, 0.0
            self._submit(reduction, self.gpus)
        else:
            reduction = Reduction(*fields)
            self._submit(reduction, self._ordered if collective else self._push_pull)
        return reduction

    def turn(self, ranks: tuple[int, ...], name: str) -> Turn:
        """Ask for a place in NCCL's order for another communicator's collective among `ranks`."""
        turn = self.gpus.turn(ranks, name)
        self._submit(turn, self.gpus)
        return turn

    def gather_bytes(
        self, key: Hashable, data: np.ndarray, name: str, priority: float = URGENT
    ) -> Gather:
        """Start giving every rank each rank's flat uint8 `data`."""
        gather = Gather(self._waiters, key, name, data, priority)
        self._submit(gather, self._gathers)
        return gather

    def gather_async(
        self, key: Hashable, value: Any, name: str, priority: float = URGENT
    ) -> Gather:
        """Start giving every rank each rank's picklable `value`; see `Gather.objects`."""
        data = np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8)
        return self.gather_bytes(key, data, name, priority)

    def gather(self, key: Hashable, value: Any, name: str = "a gather") -> list[Any]:
        """Every rank's `value`, in rank order. Blocks."""
        gather = self.gather_async(key, value, name)
        gather.wait()
        return gather.objects()

    def offer(self, address: Address, source: Source) -> None:
        """Let any peer `fetch` from `source`, whatever this rank's script is doing by then."""
        self.has_offers = True
        self._progress.call(lambda: self._fetches.offer(address, source))

    def fetch(
        self, peer: int, address: Address, detail: Hashable, name: str, priority: float = 0
    ) -> Fetch:
        """Start reading what `peer` offers at `address`. One rank calls it alone."""
        fetch = Fetch(self._waiters, name, peer, address, detail, priority)
        self._submit(fetch, self._fetches)
        return fetch

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Transfers that are submitted inside wake the progress thread once, at the end."""
        return self._progress.undisturbed()

    def promise(self, name: str) -> Transfer:
        """An open transfer for work of several stages: `release` it, or `fail` it, at the end."""
        transfer = Transfer(self._waiters, None, name)
        transfer.split()
        return transfer

    def work(self, chore: Iterator[None], priority: float = 0) -> None:
        """Run a generator on the progress thread, which polls the link whenever it yields."""
        self._progress.work(chore, priority)

    def doom(self, error: BaseException) -> None:
        """End the job with `error` soon, even if the training thread never looks."""
        self._ending.doom(error)

    def wait_until(self, predicate: Callable[[], object]) -> None:
        """Block until `predicate()` holds. It is tested whenever a transfer ends."""
        self._waiters.wait_until(predicate)

    def let_go(self) -> None:
        """Give the progress thread a moment to drop its views of transfers that have ended."""
        passed = self.promise("the progress thread")
        self._progress.call(passed.release)
        self._waiters.wait_until(lambda: passed.done, LET_GO_S)

    def before_exit(self, action: Callable[[], None]) -> None:
        """Run `action` when the script ends normally, while the peers can still be reached."""
        self._ending.actions.append(action)

    def close(self, drain: bool = True) -> None:
        """Serve the peers until all have finished, then stop the progress thread."""
        if self._closed:
            return
        self._closed = True
        tell_keeper(SERVING)
        watchdog, link = self._watchdog, self.link
        self._progress.call(watchdog.leave)

        def quiet() -> bool:
            return watchdog.all_left and not link.busy and not (drain and watchdog.open)

        # A rank that enters this barrier needs nothing more, and polls until all have entered.
        last = self.promise("the end of the job")
        self._progress.once(quiet, lambda: link.watch(self._comm.Ibarrier(), last.release))
        last.wait()
        self._progress.stop()
        self.gpus.close()
        if len(self.topology.hosts) > 1:
            # Over TCP, MPICH's Finalize hangs if a peer answers its flush before finalising too.
            self._comm.Barrier()
            time.sleep(0.25)

    def _post(self, action: Callable[[], None]) -> None:
        """Run `action` on the progress thread at once: a GPU may be idle until it has run."""
        self._progress.call(action)
        self._waiters.progress_bell.ring()

    def _submit(self, transfer: Transfer, carrier: Starter) -> None:
        if os.getpid() != self._pid:
            raise UsageError(
                f"{transfer.name} was started in a child process, such as a DataLoader worker. "
                "Only the rank's own process can communicate."
            )
        if self._waiters.failure is not None:
            transfer.fail(self._waiters.failure)
        elif self._closed and not self._progress.running:
            transfer.fail(UsageError(f"{transfer.name} was started after the job had ended."))
        else:
            self._progress.call(lambda: self._start(transfer, carrier))

    def _start(self, transfer: Transfer, carrier: Starter) -> None:
        def forget(_: Transfer) -> None:
            del self._watchdog.open[transfer.key]
            if transfer.error is None:  # messages may still come for one that failed
                carrier.forget(transfer.key)

        assert transfer.key not in self._watchdog.open, f"{transfer.key} is in use"
        self._watchdog.open[transfer.key] = (transfer, carrier)
        transfer.add_done_callback(forget)
        carrier.start(transfer)

    def _fail(self, error: BaseException) -> None:
        """The progress thread has died of `error`."""
        self._ending.doom(error)
        self._waiters.failure = error
        for transfer, _ in list(self._watchdog.open.values()):
            transfer.fail(error)
        self._waiters.notify()


_world: World | None = None
_creating = threading.Lock()


def start(comm: Any = None) -> World:
    """Start MPI, on `comm` or on all ranks. Optional: the first use does it. All ranks call it."""
    global _world
    with _creating:
        if _world is None:
            settings = settings_module.resolve()
            mpi = start_mpi()
            _world = World(mpi, mpi.COMM_WORLD if comm is None else comm, settings)
        elif comm is not None:
            raise UsageError("Call bytesched.init(comm=...) once, before any other use.")
    return _world


def started() -> World | None:
    return _world


def world() -> World:
    return _world or start()
