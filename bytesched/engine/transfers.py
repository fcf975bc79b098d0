"""The five operations by which an array travels, and the engine's tie to the job.

    start barrier   writes the real array: runs once that is computed, and cuts it into avatars
    start           writes one avatar: tells the Core
    comm            writes one avatar: asynchronous, ends when the transport is through with it
    end             writes one avatar: lets go of the finished task
    end barrier     reads every avatar and writes the real array

Whatever is pushed later on the real array waits for the end barrier, like for any other write.
The Core alone decides what goes when. It takes its credit back on the progress thread, which
does not have to wait for the engine's turn.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from bytesched import arrays
from bytesched.comm import Plan, Reduction, World, world
from bytesched.core import avatars, cut
from bytesched.engine.autograd import Cell
from bytesched.engine.dependency import ENGINE, Done
from bytesched.errors import UsageError
from bytesched.settings import Settings

SHARED_SETTINGS = ("partition", "credit", "op", "backend", "encodings", "order")


class _Avatar(Cell):
    """One partition of a travelling array: a view of its memory, with a variable of its own."""

    __slots__ = ("task",)
    task: Reduction


class Connection:
    """The engine's way to the other ranks. A thread that waits in the engine sleeps in here."""

    def __init__(self, job: World) -> None:
        self.job = job
        self._travelling: dict[Hashable, Plan] = {}
        ENGINE.sleeper = self
        job.before_exit(ENGINE.wait_all)  # peers may need operations that nothing here waits for

    def wait_until(self, predicate: Callable[[], bool], /) -> None:
        recorder, started_s = self.job.recorder, time.perf_counter()
        plans = list(self._travelling.values()) if recorder.enabled else []
        self.job.wait_until(predicate)
        if plans:
            awaited = min(plans, key=lambda plan: plan.priority)
            recorder.emit("wait", awaited.name, started_s, time.perf_counter())

    def wake(self) -> None:
        self.job.promise("the engine").release()  # waiters look again whenever a transfer ends

    def post(
        self,
        key: Hashable,
        real: Cell,
        plan: Plan,
        *,
        count: int,
        itemsize: int,
        partition_bytes: int,
        contributes: bool = True,
    ) -> None:
        """Push the operations that combine `real` over the ranks.

        They work in place, so the array that `real` will hold must be contiguous, with `count`
        elements, and known to nobody else.
        """
        cuts = cut(count, itemsize, partition_bytes, self.job.size if plan.owner is None else 1)
        parts = [_Avatar() for _ in cuts[1:]]

        def start_barrier() -> None:
            self._travelling[key] = plan
            if isinstance(real.data, np.generic):  # a NumPy scalar cannot be written to
                real.data = np.array(real.data)
            for part, view in zip(parts, avatars(arrays.flat_view(real.data), cuts), strict=True):
                part.data = view

        def start(index: int, part: _Avatar) -> None:
            its_plan = dataclasses.replace(plan, cuts=(0, part.data.size), turn=plan.turn + index)
            source = part.data if contributes else None
            part.task = self.job.reduce((key, index), source, part.data, its_plan)

        def comm(part: _Avatar, done: Done) -> None:
            part.task.add_done_callback(lambda task: done(task.error))

        def end(part: _Avatar) -> None:
            del part.task, part.data

        def end_barrier() -> Any:
            del self._travelling[key]
            return real.data

        name = plan.name
        ENGINE.push(start_barrier, [real], [real, *parts], name=f"start barrier {name}")
        for index, part in enumerate(parts):
            own = (part,)
            ENGINE.push(functools.partial(start, index, part), own, own, name=f"start {name}")
            ENGINE.push_async(functools.partial(comm, part), own, own, name=f"comm {name}")
            ENGINE.push(functools.partial(end, part), own, own, name=f"end {name}")
        ENGINE.push(end_barrier, [real, *parts], [real], name=f"end barrier {name}")

    def agree(
        self, key: Hashable, facts: Mapping[str, Any], settings: Settings, remedy: str
    ) -> None:
        """Raise on every rank, unless all have the same `facts` and settings. Blocks."""
        shared = {f"the setting {name}": getattr(settings, name) for name in SHARED_SETTINGS}
        require_same(
            self.job.gather(key, {**facts, **shared}, "the check that ranks agree"), remedy
        )


def require_same(facts_by_rank: list[Mapping[str, Any]], remedy: str) -> None:
    first = facts_by_rank[0]
    for rank, facts in enumerate(facts_by_rank):
        for name in {**first, **facts}:
            here, there = facts.get(name, "missing"), first.get(name, "missing")
            if here != there:
                raise UsageError(f"rank {rank}: {name} is {here}, but {there} on rank 0. {remedy}")


@functools.cache
def connection() -> Connection:
    return Connection(world())
