"""The automatic credit: enough to keep the link full, and little enough to keep priority."""

import math
import statistics
from collections import deque

from bytesched.core.layout import FAST_BYTES_PER_S

MIN_CREDIT_BYTES = 2 << 20
MAX_CREDIT_BYTES = 64 << 20
QUEUE_S = 0.03
MAX_SLEEP_S = 0.008  # between polls, while a transfer is under way and the model computes
SAMPLES = 5


class CreditTuner:
    """Sets the credit to what the link delivers in `QUEUE_S`, two round trips and two sleeps.

    Bytes that were granted can no longer be overtaken, so that time is also how long an urgent
    task may wait. On a slow link that could be much of a short step, so there the queue also keeps
    to a sixth of `step_bytes`. Times are arguments: the simulation drives this with its own.
    """

    def __init__(self, round_trip_s: float = 0.0) -> None:
        self.credit_bytes = MIN_CREDIT_BYTES
        self.bytes_per_s = 0.0  # zero until enough has been delivered
        self.step_bytes = math.inf  # of gradients, once a front end knows
        self.sleep_s = MAX_SLEEP_S  # how late a payload is seen, and then its receipt
        self._round_trip_s = round_trip_s
        self._rates: deque[float] = deque(maxlen=SAMPLES)
        self._delivered, self._busy_s, self._last_s = 0, 0.0, 0.0

    def observe(self, nbytes: int, began_s: float, now_s: float) -> None:
        """Note a delivery. The link counts as busy while any is under way."""
        self._delivered += nbytes
        self._busy_s += max(0.0, now_s - max(began_s, self._last_s))
        self._last_s = now_s
        enough = self._delivered >= 4 * self.credit_bytes or self._busy_s > 4 * QUEUE_S
        if enough and self._busy_s:
            self._rates.append(self._delivered / self._busy_s)
            self._delivered, self._busy_s = 0, 0.0
            self.bytes_per_s = statistics.median(self._rates)
            queue_bytes = self.bytes_per_s * (QUEUE_S + 2 * self.sleep_s)
            if self.bytes_per_s < FAST_BYTES_PER_S:
                queue_bytes = min(queue_bytes, self.step_bytes / 6)
            wanted = int(queue_bytes + 2 * self._round_trip_s * self.bytes_per_s)
            self.credit_bytes = max(MIN_CREDIT_BYTES, min(MAX_CREDIT_BYTES, wanted))
