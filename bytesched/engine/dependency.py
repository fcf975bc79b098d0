"""The dependency engine: operations run as soon as the variables that they touch allow.

Invariants
- The result is that of running the operations one by one, in the order they were pushed.
- One thread at a time takes the *turn*, which guards every `Var` and `_Run`. Whoever has it runs
  all that is ready. That is nearly always the thread that pushes or waits, so an
  operation costs no thread switch.
- Other threads only report that an asynchronous operation has ended. If nobody is there to take
  the report, the stand-in thread does: a peer may need what follows from it, while our own
  thread sits in a barrier.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from bytesched.errors import UsageError
from bytesched.signals import UNDISTURBED

Monitor = Callable[[str, Any, float], None]


class Done(Protocol):
    """Ends an asynchronous operation. Call it once, from any thread."""

    def __call__(self, error: BaseException | None = None) -> None: ...


class Sleeper(Protocol):
    """Where a thread sleeps while all that it waits for is asynchronous."""

    def wait_until(self, predicate: Callable[[], bool], /) -> None: ...
    def wake(self) -> None: ...


class Var:
    """Something that operations read and write. It is an identity, and holds no data."""

    __slots__ = ("error", "readers", "writer")

    def __init__(self) -> None:
        self.writer: _Run | None = None  # the last unfinished run that writes it
        self.readers: set[_Run] = set()  # the unfinished runs that read it after that write
        self.error: BaseException | None = None


class _Operation(NamedTuple):
    name: str
    action: Callable[..., Any]
    reads: Sequence[Var]
    writes: Sequence[Var]


class _Run:
    """What the engine queues: one asynchronous operation, or ordinary ones to execute in bulk."""

    __slots__ = ("asynchronous", "blockers", "followers", "operations", "started_s", "ticket")

    def __init__(self, ticket: tuple[float, int], blockers: int, asynchronous: bool) -> None:
        self.ticket = ticket
        self.blockers = blockers
        self.asynchronous = asynchronous
        self.operations: list[_Operation] = []
        self.followers: list[_Run] = []
        self.started_s = 0.0

    def __lt__(self, other: _Run) -> bool:
        return self.ticket < other.ticket


class _LocalSleeper:
    def __init__(self) -> None:
        self._changed = threading.Condition()

    def wait_until(self, predicate: Callable[[], bool], /) -> None:
        with self._changed:
            self._changed.wait_for(predicate)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


class Engine:
    """Orders operations by the variables that they read and write. Any thread may call it."""

    def __init__(self, bulk_size: int = 16) -> None:
        self.bulk_size = bulk_size
        self.sleeper: Sleeper = _LocalSleeper()
        # Entered by the stand-in thread, which does not inherit the current GPU and stream.
        self.contexts: Sequence[contextlib.AbstractContextManager[Any]] = ()
        self.queued_runs = 0
        self._monitors: list[Monitor] = []
        self._turn = threading.Lock()
        self._turn_holder: int | None = None
        self._tickets = itertools.count()
        self._ready: list[_Run] = []
        self._open_run: _Run | None = None  # the newest run, while operations may still join it
        self._unreported: list[BaseException] = []
        self._ended: deque[tuple[_Run, BaseException | None]] = deque()
        self._asleep: list[Sleeper] = []
        self._unattended = threading.Event()
        self._stand_in: threading.Thread | None = None

    def push(
        self,
        action: Callable[[], Any],
        reads: Sequence[Var] = (),
        writes: Sequence[Var] = (),
        *,
        name: str = "operation",
        bulk: bool = True,
        priority: float = 0,
    ) -> None:
        """Run `action()` after the earlier writes of `reads` and the earlier uses of `writes`.

        It runs at once if it can, and never waits. A variable that is changed in place belongs
        in both lists. If the action raises, or a variable in `reads` has failed, then `writes`
        fail until they are overwritten. With `bulk=False` the operation is queued by itself, so
        that no later one holds back its result. Of those that are ready, a lower `priority`
        goes first.
        """
        operation = _Operation(name, action, reads, writes)

        def admit() -> None:
            blockers = _blockers(operation)
            run = self._open_run
            if not blockers:
                self._execute(operation)
            elif bulk and run and blockers == {run} and len(run.operations) < self.bulk_size:
                # Joining delays nothing: this operation waits for that run, and for no other.
                _enlist(run, operation)
            else:
                run = self._queue(operation, blockers, priority, asynchronous=False)
                self._open_run = run if bulk else None

        self._in_turn(admit)

    def push_async(
        self,
        start: Callable[[Done], Any],
        reads: Sequence[Var] = (),
        writes: Sequence[Var] = (),
        *,
        name: str = "operation",
    ) -> None:
        """Like `push`, but `start(done)` only begins the operation: `done()` ends it."""
        operation = _Operation(name, start, reads, writes)

        def admit() -> None:
            if self._stand_in is None:
                self._stand_in = threading.Thread(
                    target=self._attend, name="bytesched-engine", daemon=True
                )
                self._stand_in.start()
            self._queue(operation, _blockers(operation), 0, asynchronous=True)
            self._open_run = None

        self._in_turn(admit)

    def wait_to_read(self, var: Var) -> None:
        """Block until every write of `var` has ended. Raise the error that it depends on."""
        self._wait(lambda: var.writer is None)
        if (error := var.error) is not None:
            with contextlib.suppress(ValueError):
                self._unreported.remove(error)
            raise error

    def wait_all(self) -> None:
        """Block until every operation has ended. Raise the first error that no wait has raised."""
        self._wait(lambda: not self.queued_runs)
        if self._unreported:
            raise self._unreported.pop(0)

    @contextlib.contextmanager
    def monitor(self, callback: Monitor) -> Iterator[None]:
        """Call `callback(name, output, seconds)` for each operation that ends within the block."""
        self._monitors.append(callback)
        try:
            yield
        finally:
            self._monitors.remove(callback)

    def _in_turn(self, work: Callable[[], object] | None = None) -> None:
        """Take the turn, do `work`, and run all that is ready."""
        thread = threading.get_ident()
        if self._turn_holder == thread:
            raise UsageError(
                "An engine operation cannot push another, or wait. "
                "Inside one, use plain NumPy or CuPy arrays."
            )
        with UNDISTURBED:
            try:
                with self._turn:
                    try:
                        self._turn_holder = thread
                        if work:
                            work()
                        self._advance()
                    finally:
                        self._turn_holder = None
            finally:
                if self._asleep or self._ended or self._ready:
                    self._alert()

    def _alert(self) -> None:
        if asleep := tuple(self._asleep):
            for sleeper in asleep:
                sleeper.wake()
        elif not self._turn.locked():  # else its holder looks again as it leaves
            self._unattended.set()

    def _attend(self) -> None:
        while self._unattended.wait():
            self._unattended.clear()
            with contextlib.ExitStack() as stack:
                for context in self.contexts:
                    stack.enter_context(context)
                self._in_turn()

    def _wait(self, finished: Callable[[], bool]) -> None:
        self._in_turn()
        while not finished():
            sleeper = self.sleeper
            self._asleep.append(sleeper)
            try:
                sleeper.wait_until(lambda: bool(self._ended or self._ready) or finished())
            finally:
                self._asleep.remove(sleeper)
            self._in_turn()

    def _queue(
        self, operation: _Operation, blockers: set[_Run], priority: float, asynchronous: bool
    ) -> _Run:
        run = _Run((priority, next(self._tickets)), len(blockers), asynchronous)
        self.queued_runs += 1
        _enlist(run, operation)
        for blocker in blockers:
            blocker.followers.append(run)
        if not blockers:
            heapq.heappush(self._ready, run)
        return run

    def _advance(self) -> None:
        while self._ended or self._ready:
            if self._ended:
                run, error = self._ended.popleft()
                if run.operations:  # else it has ended before
                    self._conclude(run.operations[0], None, error, run.started_s)
                    self._retire(run)
            elif (run := heapq.heappop(self._ready)).asynchronous:
                self._begin(run)
            else:
                self._execute_run(run)

    def _execute_run(self, run: _Run) -> None:
        remaining = iter(run.operations)
        try:
            for operation in remaining:
                self._execute(operation)
        except BaseException as interrupt:
            for operation in remaining:
                _mark(operation.writes, interrupt)
            raise
        finally:
            self._retire(run)

    def _execute(self, operation: _Operation) -> None:
        if _inherit_failure(operation):
            return
        started_s = time.perf_counter()
        try:
            output = operation.action()
        except Exception as error:
            self._conclude(operation, None, error, started_s)
        except BaseException as interrupt:
            _mark(operation.writes, interrupt)
            raise
        else:
            self._conclude(operation, output, None, started_s)

    def _begin(self, run: _Run) -> None:
        def done(error: BaseException | None = None) -> None:
            self._ended.append((run, error))
            self._alert()

        operation = run.operations[0]
        if _inherit_failure(operation):
            self._retire(run)
            return
        run.started_s = time.perf_counter()
        try:
            operation.action(done)
        except BaseException as error:
            done(error)
            if not isinstance(error, Exception):
                raise

    def _conclude(
        self, operation: _Operation, output: Any, error: BaseException | None, started_s: float
    ) -> None:
        if error is None:
            try:
                for monitor in self._monitors:
                    monitor(operation.name, output, time.perf_counter() - started_s)
            except Exception as objection:
                error = objection
        if error is not None and error not in self._unreported:
            error.add_note(f"in the engine operation {operation.name!r}")
            self._unreported.append(error)
        _mark(operation.writes, error)

    def _retire(self, run: _Run) -> None:
        for operation in run.operations:
            for var in operation.reads:
                var.readers.discard(run)
            for var in operation.writes:
                if var.writer is run:
                    var.writer = None
        for follower in run.followers:
            follower.blockers -= 1
            if not follower.blockers:
                heapq.heappush(self._ready, follower)
        run.operations, run.followers = [], []
        self.queued_runs -= 1


def _blockers(operation: _Operation) -> set[_Run]:
    blockers = {var.writer for var in operation.reads if var.writer}
    for var in operation.writes:
        if var.writer:
            blockers.add(var.writer)
        blockers |= var.readers
    return blockers


def _enlist(run: _Run, operation: _Operation) -> None:
    run.operations.append(operation)
    for var in operation.reads:
        var.readers.add(run)
    for var in operation.writes:
        var.writer = run
        var.readers.clear()


def _inherit_failure(operation: _Operation) -> bool:
    for var in operation.reads:
        if var.error is not None:
            _mark(operation.writes, var.error)
            return True
    return False


def _mark(variables: Iterable[Var], error: BaseException | None) -> None:
    for var in variables:
        var.error = error


ENGINE = Engine()
