"""The end barrier: waits for a shipment, and meanwhile settles the others that have arrived."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from bytesched.comm import Transfer, World
from bytesched.signals import UNDISTURBED
from bytesched.torch import _private, guard
from bytesched.torch.habits import Habits
from bytesched.torch.shipment import Shipment, Stage
from bytesched.torch.streams import Homes
from bytesched.torch.updates import Update


class Settler:
    def __init__(self, job: World, habits: Habits) -> None:
        self.pending: list[Shipment] = []  # sealed and not yet settled, in order of use
        self.homes = Homes()
        self._job, self._habits = job, habits

    def wait(self, shipment: Shipment, cause: str) -> None:
        """Settle `shipment`. `cause` is a key of `Habits`."""
        with guard.lock:
            recorder = self._job.recorder
            if recorder.enabled:
                now_s = time.perf_counter()
                recorder.emit("use", shipment.bucket.name, now_s, now_s)
            shipment.demand()
            while shipment.stage is Stage.SEALED:
                if shipment.arrival.error is not None:
                    raise shipment.arrival.error
                if not self.settle_arrived():
                    self.block(self._has_news, shipment.bucket.name, cause)

    def wait_all(self, cause: str, shipments: Sequence[Shipment] | None = None) -> None:
        for shipment in list(self.pending if shipments is None else shipments):
            self.wait(shipment, cause)

    def block(
        self, predicate: Callable[[], object], name: str, cause: str, limit_s: float = math.inf
    ) -> None:
        """Sleep until `predicate()` holds or `limit_s` is over, and account for the time."""
        if predicate():
            return
        start_s = time.perf_counter()
        self._job.promise(name).wait_until(predicate, limit_s)
        end_s = time.perf_counter()
        self._habits.charge(cause, end_s - start_s)
        if self._job.recorder.enabled:
            self._job.recorder.emit("wait", name, start_s, end_s)

    def block_on(self, transfer: Transfer, cause: str = "other") -> None:
        """Sleep until `transfer` has ended, and raise its error if it has one."""
        self.block(lambda: transfer.done, transfer.name, cause)
        transfer.wait()

    def settle_arrived(self) -> bool:
        """Deliver and update all that has arrived, in one batch. Returns whether anything had."""
        with guard.lock:
            if not any(shipment.has_arrived for shipment in self.pending):
                return False
            with UNDISTURBED, _private.plain_context(), self.homes.in_order():
                self._settle([shipment for shipment in self.pending if shipment.has_arrived])
        return True

    def settle_if_complete(self) -> None:
        """Once the least urgent is in, the guards only cost time, and the means memory."""
        if (last := self.pending[-1:]) and last[0].arrival.done:
            self.settle_arrived()

    def update_now(self, update: Update) -> None:
        """Run the part of `update` whose gradients are in place."""
        with UNDISTURBED, _private.plain_context():
            update.run([None])

    def _has_news(self) -> bool:
        return not self.pending or any(shipment.has_arrived for shipment in self.pending)

    def _settle(self, arrived: list[Shipment]) -> None:
        for shipment in arrived:
            if shipment.arrival.error is not None:
                raise shipment.arrival.error
        start_s = time.perf_counter()
        updates = {s.update: None for s in arrived if s.update is not None}
        try:
            for shipment in arrived:
                shipment.deliver()
            for update in updates:
                update.run([shipment for shipment in arrived if shipment.update is update])
        finally:
            for shipment in arrived:
                shipment.finish()
            self.pending = [s for s in self.pending if s.stage is not Stage.SETTLED]
        if updates and self._job.recorder.enabled:
            names = [shipment.bucket.name for shipment in arrived]
            self._job.recorder.emit("update", names[0], start_s, time.perf_counter(), names)
