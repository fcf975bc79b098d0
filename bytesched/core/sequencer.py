"""One launch order for collectives, which must start in the same order on every rank."""

from collections.abc import Hashable, Sequence

from bytesched.core.scheduler import Core
from bytesched.core.task import ByteTask


class Launch(ByteTask):
    """One partition of the collective `key`."""

    def __init__(self, key: Hashable, index: int, nbytes: int, priority: float) -> None:
        super().__init__(f"{key}[{index}]", nbytes, priority)
        self.key = key
        self.index = index


class Sequencer:
    """Runs on one rank, and decides for all.

    Ranks announce each task once. Its partitions enter the Core when the last rank has, so no
    launch ever waits for a rank that is not ready, and any order of announcements is safe.
    """

    def __init__(self, size: int, credit_bytes: int) -> None:
        self.core: Core[Launch] = Core(credit_bytes)
        self._size = size
        self._announced: dict[Hashable, set[int]] = {}

    def announce(self, rank: int, key: Hashable, sizes: Sequence[int], priority: float) -> None:
        """`rank` is ready for `key`, whose partitions have `sizes` bytes."""
        ranks = self._announced.setdefault(key, set())
        ranks.add(rank)
        if len(ranks) == self._size:
            del self._announced[key]
            for index, nbytes in enumerate(sizes):
                self.core.submit(Launch(key, index, nbytes, priority))

    def missing(self, key: Hashable) -> set[int]:
        """The ranks that keep `key` from starting."""
        announced = self._announced.get(key)
        return set(range(self._size)) - announced if announced else set()

    def launches(self) -> list[Launch]:
        """What every rank must launch next, in order."""
        return list(iter(self.core.grant, None))

    def finish(self, launch: Launch) -> None:
        self.core.refund(launch.nbytes)
        launch.end()
