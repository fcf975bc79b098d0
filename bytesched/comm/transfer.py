"""What callers ask for and get back: reductions and gathers, as tasks that they can wait for."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bytesched.core import ByteTask, Event, Phase
from bytesched.settings import Settings

if TYPE_CHECKING:
    from bytesched.comm.progress import Waiters


@dataclass(frozen=True)
class Plan:
    """How to run one reduction. All ranks give the same, apart from `name` and `inspect`."""

    name: str
    op: str = "mean"  # or sum, max, min, first (the value of the one rank that has one)
    priority: float = 0  # lower goes first
    settings: Settings | None = None  # the world's by default
    cuts: Sequence[int] | None = None  # partition boundaries in elements; by default from settings
    turn: int = 0  # partition i belongs to rank (turn + i) % size
    owner: int | None = None  # one owner for all partitions instead
    pull: bool = True  # False leaves each partition's result on its owner alone
    pull_priority: float | None = None
    # Called on the owner with each partition's start and result, before that is pulled.
    inspect: Callable[[int, Any], None] | None = None

    @property
    def needs_owners(self) -> bool:
        return self.owner is not None or not self.pull or self.inspect is not None


class Transfer(ByteTask):
    """A ByteTask that other threads can wait for. Only the progress thread advances it."""

    def __init__(
        self, waiters: Waiters, key: Hashable, name: str, nbytes: int = 0, priority: float = 0
    ) -> None:
        super().__init__(name, nbytes, priority)
        self.key = key
        self.error: BaseException | None = None
        self._waiters = waiters
        self._callbacks: list[Callable[[Any], None]] = []

    @property
    def done(self) -> bool:
        """Whether it has ended, well or not."""
        return self.phase >= Phase.DONE

    def wait(self) -> None:
        """Block until it has ended, and raise if it failed."""
        if not self.done:
            self._waiters.wait_until(lambda: self.done)
        if self.error is not None:
            raise self.error

    def wait_until(self, predicate: Callable[[], object], limit_s: float) -> None:
        """Block until `predicate()` holds, or for `limit_s`. It is tested as transfers end."""
        self._waiters.wait_until(predicate, limit_s)

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        """Call `callback(self)` when it ends or fails: on the progress thread, or here if it has.

        A callback may submit further transfers but must not wait.
        """
        self._callbacks.append(callback)
        if self.done:
            self._run_callbacks()

    def end(self) -> None:
        super().end()
        self._run_callbacks()

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self.advance(Event.FAILED)
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            callback = None
            # Two threads may be here at once; the atomic pop gives each callback to one of them.
            with contextlib.suppress(IndexError):
                callback = self._callbacks.pop(0)
            if callback is not None:
                callback(self)
        self._waiters.notify()


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out in Python


class Reduction(Transfer):
    """Combines every rank's `source` into `out`. Neither may be touched until it is done.

    Both are flat and contiguous, and may be the same array. A rank with no value gives None.
    """

    def __init__(
        self,
        waiters: Waiters,
        key: Hashable,
        source: Any,
        out: Any,
        plan: Plan,
        settings: Settings,
        cuts: Sequence[int],
    ) -> None:
        priority = plan.priority if settings.order == "priority" else 0
        super().__init__(waiters, key, plan.name, out.nbytes, priority)
        self.source = source
        self.out = out
        self.plan = plan
        self.settings = settings
        self.cuts = cuts
        self.signature = (out.size, _type_name(out.dtype), plan.op, len(cuts))
        # Ends once this rank has computed every partition that it owns.
        self.owned = Transfer(waiters, key, plan.name)

    def end(self) -> None:
        self.source = None
        super().end()

    def fail(self, error: BaseException) -> None:
        self.owned.fail(error)
        super().fail(error)


class Gather(Transfer):
    """Gives every rank each rank's bytes, of any length, in `parts`."""

    def __init__(
        self, waiters: Waiters, key: Hashable, name: str, data: np.ndarray, priority: float
    ) -> None:
        super().__init__(waiters, key, name, data.nbytes, priority)
        self.data = data
        self.parts: list[np.ndarray] = []

    def objects(self) -> list[Any]:
        """The parts, unpickled."""
        return [pickle.loads(part.data) for part in self.parts]
