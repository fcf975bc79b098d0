"""The automatic credit: enough to keep the link full, and little enough to keep priority."""

MIN_CREDIT_BYTES = 2 << 20
MAX_CREDIT_BYTES = 64 << 20
QUEUE_S = 0.03


class CreditTuner:
    """Sets the credit to what the link delivers in `QUEUE_S` plus two round trips.

    Bytes that were granted can no longer be overtaken, so that time is also how long an urgent
    task may wait. Times are arguments: the simulation drives this with its own.
    """

    def __init__(self, round_trip_s: float = 0.0) -> None:
        self.credit_bytes = MIN_CREDIT_BYTES
        self.bytes_per_s = 0.0  # zero until the link has been the limit
        self._round_trip_s = round_trip_s
        self._since_s: float | None = None
        self._delivered = 0

    def observe(self, nbytes: int, sent_s: float, now_s: float, backlog: bool) -> None:
        """Note a receipt. `backlog` says whether more bytes wait for the link."""
        if self._since_s is None:
            self._since_s, self._delivered = sent_s, 0
        self._delivered += nbytes
        enough = self._delivered >= 2 * self.credit_bytes or now_s - self._since_s > 4 * QUEUE_S
        if enough and now_s > self._since_s:
            rate = self._delivered / (now_s - self._since_s)
            self.bytes_per_s = (self.bytes_per_s + rate) / 2 if self.bytes_per_s else rate
            wanted = int(self.bytes_per_s * (QUEUE_S + 2 * self._round_trip_s))
            self.credit_bytes = max(MIN_CREDIT_BYTES, min(MAX_CREDIT_BYTES, wanted))
            self._since_s, self._delivered = now_s, 0
        if not backlog:
            self._since_s = None
