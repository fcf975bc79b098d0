"""One launch order for collectives, which must start in the same order on every rank."""

from collections.abc import Hashable, Sequence

from bytesched.core.scheduler import Core
from bytesched.core.task import ByteTask


class Launch(ByteTask):
    """One partition of the collective `key`, or the pull that follows its push."""

    def __init__(
        self, key: Hashable, index: int, nbytes: int, priority: float, pull: bool = False
    ) -> None:
        super().__init__(f"{key}[{index}]", nbytes, priority)
        self.key = key
        self.index = index
        self.pull = pull
        self.sequel: Launch | None = None  # enters the Core when this one has ended


class Sequencer:
    """Runs on one rank, and decides for all.

    Ranks announce each task once. Its partitions enter the Core when the last rank has, so no
    launch ever waits for a rank that is not ready, and any order of announcements is safe.
    """

    def __init__(self, size: int, credit_bytes: int) -> None:
        self.core: Core[Launch] = Core(credit_bytes)
        self._size = size
        self._announced: dict[Hashable, set[int]] = {}

    def meet(self, rank: int, key: Hashable, count: int) -> set[int]:
        """`rank` is ready for `key`. Returns its ranks once there are `count`, and else none."""
        ranks = self._announced.setdefault(key, set())
        ranks.add(rank)
        return self._announced.pop(key) if len(ranks) == count else set()

    def announce(
        self,
        rank: int,
        key: Hashable,
        sizes: Sequence[int],
        priority: float,
        pull_priority: float | None = None,
    ) -> None:
        """`rank` is ready for `key`, whose partitions have `sizes` bytes.

        With `pull_priority`, each partition is two launches: a push, and then a pull.
        """
        if self.meet(rank, key, self._size):
            for index, nbytes in enumerate(sizes):
                launch = Launch(key, index, nbytes, priority)
                if pull_priority is not None:
                    launch.sequel = Launch(key, index, nbytes, pull_priority, pull=True)
                self.core.submit(launch)

    def missing(self, key: Hashable) -> set[int]:
        """The ranks that keep `key` from starting."""
        announced = self._announced.get(key)
        return set(range(self._size)) - announced if announced else set()

    def launches(self, group_bytes: int = 0) -> list[list[Launch]]:
        """What every rank must launch next, in order, in groups of at most `group_bytes`."""
        groups: list[list[Launch]] = []
        filled = 0
        for launch in iter(self.core.grant, None):
            filled += launch.nbytes
            if not groups or filled >= group_bytes:
                groups.append([])
                filled = launch.nbytes
            groups[-1].append(launch)
        return groups

    def finish(self, launch: Launch) -> None:
        self.core.refund(launch.nbytes)
        launch.end()
        if launch.sequel is not None:
            self.core.submit(launch.sequel)
