"""Messages between ranks, over a private communicator. Only the progress thread calls this.

A message is a small pickled note and, optionally, a payload. Notes to one peer are batched and
arrive in order. A payload follows its note on a second tag; the receiver posts its receives in
the order of the notes, which MPI's non-overtaking rule matches with the order of the sends.

Payloads wait in the Core for credit, which comes back with the peer's receipt: a send completes
as soon as it reaches the socket's buffer, where priority no longer applies. A peer takes every
payload whether or not it has reached that point of the program, so credit cannot deadlock.
"""

from __future__ import annotations

import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bytesched.comm.encodings import Encoder
from bytesched.comm.recorder import Recorder
from bytesched.core import ByteTask, Core, CreditTuner, Event

NOTE_TAG, PAYLOAD_TAG = 1, 2
INLINE_BYTES = 4 << 10  # payloads up to this ride inside their note, and need no credit

Note = tuple[Any, ...]  # its first field names its handler
Packer = Callable[[], tuple[Note, np.ndarray | None]]
# A handler takes the peer, the note and the payload's size. For a payload it returns the bytes to
# fill and what to call when they are full.
Landing = tuple[np.ndarray, Callable[[], None]]
Handler = Callable[[int, Note, int], Landing | None]


class Send(ByteTask):
    """One message. `pack` runs when it is granted, so that few encoded copies exist at a time."""

    def __init__(
        self, parent: ByteTask, peer: int, nbytes: int, priority: float, pack: Packer
    ) -> None:
        super().__init__(parent.name, nbytes, priority, parent)
        self.peer = peer
        self.pack = pack
        self.queued_s = time.perf_counter()


class Link:
    def __init__(self, mpi: Any, comm: Any, recorder: Recorder, tuner: CreditTuner) -> None:
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.tuner = tuner
        self.encoder = Encoder(tuner)
        self.fixed_credit_bytes: int | None = None
        self.core: Core[Send] = Core(self.tuner.credit_bytes)
        self.handlers: dict[str, Handler] = {"receipt": self._on_receipt}
        self.plain_bytes = 0  # payloads before encoding
        self.sent_bytes = 0  # and after
        self.moved_s = time.perf_counter()  # when a transfer last made headway
        self._mpi, self._comm, self._recorder = mpi, comm, recorder
        self._outbox: defaultdict[int, list[tuple[Note, int, Any]]] = defaultdict(list)
        self._payloads: list[tuple[Send, np.ndarray]] = []
        self._unreceipted: dict[int, tuple[int, int, str, float, float]] = {}
        self._tickets = self._sending = 0
        self._status = mpi.Status()
        self._batches: defaultdict[int, deque[list[Any]]] = defaultdict(deque)
        # Parallel lists. An action's partial holds the request's buffer, which MPI does not.
        self._requests: list[Any] = []
        self._actions: list[Callable[[], None]] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._unreceipted or self._outbox)

    @property
    def backlogged(self) -> bool:
        """Whether bytes wait for credit or for room in a socket."""
        return bool(self.core or self._sending)

    @property
    def is_carrying(self) -> bool:
        """Whether payloads of this rank's are on their way."""
        return bool(self._unreceipted)

    @property
    def credit_bytes(self) -> int:
        return self.fixed_credit_bytes or self.tuner.credit_bytes

    def unresponsive(self) -> set[int]:
        """The peers that owe a receipt."""
        return {peer for peer, *_ in self._unreceipted.values()}

    def tell(self, peer: int, note: Note) -> None:
        self._outbox[peer].append((note, 0, None))

    def send(self, task: Send) -> None:
        if task.nbytes > INLINE_BYTES:
            self.core.submit(task)
        else:
            task.advance(Event.READY)
            task.advance(Event.GRANTED)
            self._start(task)

    def watch(self, request: Any, action: Callable[[], None]) -> None:
        """Call `action` when `request` completes."""
        self._requests.append(request)
        self._actions.append(action)

    def flush(self) -> None:
        """Start what the credit allows, and send the notes that have gathered."""
        self.core.credit_bytes = self.credit_bytes
        while (task := self.core.grant()) is not None:
            self.core.refund(task.nbytes - self._start(task))
        while self._outbox:
            peer, notes = self._outbox.popitem()
            batch = pickle.dumps(notes, pickle.HIGHEST_PROTOCOL)
            self.watch(self._comm.Isend(batch, peer, NOTE_TAG), partial(_keep, batch))
        payloads, self._payloads = self._payloads, []
        for task, payload in payloads:
            self._sending += 1
            request = self._comm.Isend(payload, task.peer, PAYLOAD_TAG)
            self.watch(request, partial(self._on_sent, task, payload))

    def poll(self) -> bool:
        """Let MPI advance once, and act on what completed. Returns whether anything did."""
        # Not a standing receive: one from ANY_SOURCE can stay pending for ever under MPICH.
        message = self._comm.Improbe(self._mpi.ANY_SOURCE, NOTE_TAG, self._status)
        if message is not None:
            peer, buffer = self._status.source, bytearray(self._status.Get_count())
            self._batches[peer].append(batch := [buffer, False])
            self.watch(message.Irecv(buffer), partial(self._on_batch, peer, batch))
        completed = self._mpi.Request.Testsome(self._requests) if self._requests else None
        if not completed:
            return message is not None
        completed.sort()
        actions = [self._actions[index] for index in completed]
        for index in reversed(completed):
            del self._requests[index], self._actions[index]
        for action in actions:
            action()
        return True

    def _start(self, task: Send) -> int:
        """Pack a granted task. Returns the bytes that stay in flight."""
        note, values = task.pack()
        nbytes = 0 if values is None else values.nbytes
        self.plain_bytes += task.nbytes
        self.sent_bytes += nbytes
        if values is None or nbytes <= INLINE_BYTES:
            data = None if values is None else values.tobytes()
            self._outbox[task.peer].append((note, nbytes, data))
            task.end()
            return 0
        self._tickets += 1
        now_s = time.perf_counter()
        self._unreceipted[self._tickets] = (task.peer, nbytes, task.name, task.queued_s, now_s)
        self._outbox[task.peer].append((note, nbytes, self._tickets))
        self._payloads.append((task, values.view(np.uint8)))
        return nbytes

    def _on_batch(self, peer: int, batch: list[Any]) -> None:
        """A short batch may complete before a long one that was sent first."""
        batch[1] = True
        batches = self._batches[peer]
        while batches and batches[0][1]:
            self._on_notes(peer, pickle.loads(batches.popleft()[0]))

    def _on_notes(self, peer: int, notes: list[tuple[Note, int, Any]]) -> None:
        for note, nbytes, ticket_or_data in notes:
            landing = self.handlers[note[0]](peer, note, nbytes)
            if landing is None:
                continue
            self.moved_s = now_s = time.perf_counter()
            buffer, arrived = landing
            if nbytes > INLINE_BYTES:
                request = self._comm.Irecv(buffer, peer, PAYLOAD_TAG)
                self.watch(request, partial(self._on_payload, peer, ticket_or_data, landing, now_s))
                continue
            if nbytes:
                buffer[:] = np.frombuffer(ticket_or_data, np.uint8)
            arrived()

    def _on_payload(self, peer: int, ticket: int, landing: Landing, began_s: float) -> None:
        self.moved_s = now_s = time.perf_counter()
        # Timed here, from its note: a receipt would also count the time that both ends slept.
        self.tuner.observe(landing[0].nbytes, began_s, now_s)
        self.tell(peer, ("receipt", ticket, self.encoder.has_time))
        landing[1]()

    def _on_sent(self, task: Send, payload: np.ndarray) -> None:
        self._sending -= 1
        task.end()

    def _on_receipt(self, peer: int, note: Note, _: int) -> None:
        peer, nbytes, name, queued_s, sent_s = self._unreceipted.pop(note[1])
        self.moved_s = now_s = time.perf_counter()
        self.core.refund(nbytes)
        (self.encoder.busy_peers.discard if note[2] else self.encoder.busy_peers.add)(peer)
        if self._recorder.enabled:
            self._recorder.emit("send", name, sent_s, now_s, peer, nbytes, queued_s)


def ready_made(note: Note, payload: np.ndarray) -> Packer:
    return lambda: (note, payload)


def _keep(buffer: object) -> None:
    """Do nothing; as a partial, keep `buffer` alive."""
