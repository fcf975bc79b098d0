"""The Core: a priority queue behind a credit window."""

import heapq

from bytesched.core.task import ByteTask, Event


class Core[T: ByteTask]:
    """Starts the most urgent queued task while the bytes in flight fit the credit.

    Nothing overtakes a more urgent task that does not fit yet, and a task larger than the whole
    credit goes alone, so no task starves. Equal priorities go in order of submission.
    """

    def __init__(self, credit_bytes: int) -> None:
        self.credit_bytes = credit_bytes
        self.in_flight_bytes = 0
        self._queue: list[tuple[float, int, T]] = []
        self._submitted = 0

    def __len__(self) -> int:
        """How many tasks are queued."""
        return len(self._queue)

    def submit(self, task: T) -> None:
        task.advance(Event.READY)
        self._submitted += 1
        heapq.heappush(self._queue, (task.priority, self._submitted, task))

    def grant(self) -> T | None:
        """Start the next task, if there is one and it fits."""
        if not self._queue:
            return None
        task = self._queue[0][2]
        if self.in_flight_bytes and self.in_flight_bytes + task.nbytes > self.credit_bytes:
            return None
        heapq.heappop(self._queue)
        task.advance(Event.GRANTED)
        self.in_flight_bytes += task.nbytes
        return task

    def refund(self, nbytes: int) -> None:
        """Return credit for granted bytes that have arrived, or that an encoding saved."""
        self.in_flight_bytes -= nbytes
        assert self.in_flight_bytes >= 0
