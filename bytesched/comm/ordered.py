"""Reductions as collectives, which every rank must launch in one order.

Each rank tells rank 0 when it has submitted a reduction. Rank 0 runs the Sequencer and streams
its decisions to the others; notes between two ranks keep their order, so all ranks launch the
same sequence. That costs one note a reduction and a one-way stream that runs a credit window
ahead: no partition waits for a round trip.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from bytesched.comm.fold import accumulator, fold
from bytesched.comm.link import Link, Note
from bytesched.comm.recorder import Recorder
from bytesched.comm.transfer import Plan, Reduction
from bytesched.core import CreditTuner, Sequencer
from bytesched.core.sequencer import Launch
from bytesched.errors import UsageError

LEADER = 0


def owner_of(plan: Plan, index: int, size: int) -> int:
    return (plan.turn + index) % size if plan.owner is None else plan.owner


def _is_push_pull(plan: Plan) -> bool:
    """Whether each partition is two launches, so that its owners can look in between."""
    return plan.pull and plan.inspect is not None


class Piece(NamedTuple):
    """One launch for one partition."""

    reduction: Reduction
    part: int
    pull: bool
    root: int | None  # the lowest rank that has a value
    last: bool  # of its reduction

    @property
    def nbytes(self) -> int:
        cuts = self.reduction.cuts
        return (cuts[self.part + 1] - cuts[self.part]) * self.reduction.out.itemsize


class Collectives(Protocol):
    tuner: CreditTuner

    @property
    def credit_bytes(self) -> int: ...

    @property
    def group_bytes(self) -> int:
        """Pieces that are granted together are launched as one while they stay below this."""

    def launch(self, pieces: Sequence[Piece], ended: Callable[[], None]) -> None:
        """Start a group, and call `ended` on the progress thread when it is done."""


class MpiCollectives:
    """Sums with MPI's non-blocking all-reduce, on a communicator of its own."""

    group_bytes = 0

    def __init__(self, mpi: Any, comm: Any, link: Link) -> None:
        self._mpi, self._comm, self._link = mpi, comm, link
        self.tuner = link.tuner

    @property
    def credit_bytes(self) -> int:
        return self._link.credit_bytes

    def launch(self, pieces: Sequence[Piece], ended: Callable[[], None]) -> None:
        (piece,) = pieces
        reduction = piece.reduction
        span = slice(reduction.cuts[piece.part], reduction.cuts[piece.part + 1])
        out = reduction.out[span]
        dtype = accumulator(out.dtype, "sum")
        total = out if dtype == out.dtype else np.empty(out.size, dtype)
        total[...] = 0 if reduction.source is None else reduction.source[span]

        def finish() -> None:
            fold([total], reduction.plan.op, out, self._link.size)
            ended()

        self._link.watch(self._comm.Iallreduce(self._mpi.IN_PLACE, total), finish)


@dataclass
class _Open:
    reduction: Reduction
    unlaunched: int
    begun: bool = False


@dataclass
class _Heard:
    """What the leader has been told of one reduction."""

    first: int  # the rank whose signature this is
    signature: Any
    sources: set[int] = field(default_factory=set)


class Ordered:
    """Runs reductions as collectives. Only the progress thread calls this."""

    def __init__(self, name: str, link: Link, collectives: Collectives, recorder: Recorder) -> None:
        self._link, self._collectives, self._recorder = link, collectives, recorder
        self._sequencer = Sequencer(link.size, collectives.credit_bytes)
        self._open: dict[Hashable, _Open] = {}
        self._heard: dict[Hashable, _Heard] = {}
        self._meetings: dict[Hashable, Callable[[], None]] = {}
        self._name = name
        for kind in ("announce", "launch", "meet", "met"):
            link.handlers[f"{name} {kind}"] = getattr(self, f"_on_{kind}")

    def start(self, reduction: Reduction) -> None:
        parts = len(reduction.cuts) - 1
        launches = 2 * parts if _is_push_pull(reduction.plan) else parts
        self._open[reduction.key] = _Open(reduction, launches)
        for transfer, holds in ((reduction, launches), (reduction.owned, parts)):
            transfer.split()
            for _ in range(holds - 1):
                transfer.hold()
        has_value = reduction.source is not None
        self._tell(
            LEADER, "announce", reduction.key, reduction.name, reduction.signature, has_value
        )

    def meet(self, key: Hashable, count: int, action: Callable[[], None]) -> None:
        """Call `action` between the same two launches on the `count` ranks that ask for `key`."""
        self._meetings[key] = action
        self._tell(LEADER, "meet", key, count)

    def forget(self, key: Hashable) -> None:
        self._open.pop(key, None)
        self._heard.pop(key, None)

    def awaited(self, key: Hashable) -> set[int]:
        if self._link.rank == LEADER:
            return self._sequencer.missing(key)
        waiting = key in self._meetings or (key in self._open and not self._open[key].begun)
        return {LEADER} if waiting else set()

    def _tell(self, peer: int, kind: str, *fields: Any) -> None:
        note = (f"{self._name} {kind}", *fields)
        if peer == self._link.rank:
            self._link.handlers[note[0]](peer, note, 0)
        else:
            self._link.tell(peer, note)

    def _on_meet(self, peer: int, note: Note, _: int) -> None:
        for rank in sorted(self._sequencer.meet(peer, *note[1:]), reverse=True):
            self._tell(rank, "met", note[1])

    def _on_met(self, peer: int, note: Note, _: int) -> None:
        self._meetings.pop(note[1])()

    def _on_announce(self, peer: int, note: Note, _: int) -> None:
        key, name, signature, has_value = note[1:]
        heard = self._heard.setdefault(key, _Heard(peer, signature))
        if signature != heard.signature:
            raise UsageError(
                f"{name} has (elements, type, operation, cuts) = {signature} on rank {peer}, "
                f"but {heard.signature} on rank {heard.first}. Make the same calls on every rank."
            )
        if has_value:
            heard.sources.add(peer)
        if key not in self._open:  # it is, by the last announcement
            return self._sequencer.announce(peer, key, (), 0)
        reduction = self._open[key].reduction
        plan, pull_priority = reduction.plan, None
        if _is_push_pull(plan):
            pull_priority = reduction.priority if plan.pull_priority is None else plan.pull_priority
        sizes = [(b - a) * reduction.out.itemsize for a, b in pairwise(reduction.cuts)]
        self._sequencer.announce(peer, key, sizes, reduction.priority, pull_priority)
        self._lead()

    def _lead(self) -> None:
        self._sequencer.core.credit_bytes = self._collectives.credit_bytes
        for group in self._sequencer.launches(self._collectives.group_bytes):
            orders = [
                (each.key, each.index, each.pull, min(self._heard[each.key].sources, default=None))
                for each in group
            ]
            for peer in self._link.peers:
                self._tell(peer, "launch", orders)
            self._launch(orders, group)

    def _on_launch(self, peer: int, note: Note, _: int) -> None:
        self._launch(note[1], ())

    def _launch(self, orders: Sequence[tuple[Any, ...]], group: Sequence[Launch]) -> None:
        pieces = []
        for key, part, pull, root in orders:
            state = self._open[key]
            state.begun = True
            state.unlaunched -= 1
            pieces.append(Piece(state.reduction, part, pull, root, last=not state.unlaunched))
        ended = partial(self._on_ended, pieces, group, time.perf_counter())
        self._collectives.launch(pieces, ended)

    def _on_ended(self, pieces: Sequence[Piece], group: Sequence[Launch], start_s: float) -> None:
        link = self._link
        link.moved_s = now_s = time.perf_counter()
        for launch in group:
            self._sequencer.finish(launch)
        if group:
            if self._sequencer.core:  # a collective on its own shows the latency, not the rate
                self._collectives.tuner.observe(sum(each.nbytes for each in group), start_s, now_s)
            self._lead()
        for piece in pieces:
            reduction = piece.reduction
            one_way = reduction.plan.needs_owners or reduction.plan.op == "first"
            ring_bytes = (2 - one_way) * piece.nbytes * (link.size - 1) // link.size
            link.plain_bytes += ring_bytes
            link.sent_bytes += ring_bytes
            if self._recorder.enabled:
                self._recorder.emit("send", reduction.name, start_s, now_s, -1, ring_bytes, start_s)
            if not piece.pull:
                reduction.owned.release()
            reduction.release()
