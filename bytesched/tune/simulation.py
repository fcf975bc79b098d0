"""Replays a profile through the real Core, with a model of the link and of the training thread.

Hosts are alike and work in step, so one stands for all: what it receives mirrors what it sends.
That keeps the cost of a replay nearly the same for any number of ranks. Under push/pull it carries
its share of every partition, and a partition also has to fit through its owner's link.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bytesched.comm.trace import Trace
from bytesched.core import ByteTask, Core, CreditTuner, cut, default_partition_bytes, is_fast_link
from bytesched.settings import Settings
from bytesched.tune.profile import Cluster, Cycle, Flow, Profile, extract, ring_share, typical_s

MAX_PARTITIONS = 8192  # in a cycle; beyond this, several are replayed as one
AFTER_PUSHES = 1e6
IDLE_LATENCY_S = 2e-4


class Choice(NamedTuple):
    """The settings that are tuned. None is automatic."""

    partition: int | None = None
    credit: int | None = None
    op: str = "push_pull"
    order: str = "priority"


class Prediction(NamedTuple):
    step_s: float
    waiting_s: float  # the part of it in which the training thread is blocked
    partition: int
    credit: int  # where it is automatic, what it came to


def calibrate(trace: Trace) -> Profile | None:
    """The trace's profile, with what a replay of its own settings misses, to add to predictions."""
    if (profile := extract(trace)) is None:
        return None
    missed_s = profile.measured_s - predict(profile, Choice(**trace.settings)).step_s
    return profile._replace(unexplained_s=max(0.0, min(missed_s, profile.measured_s / 8)))


def predict(profile: Profile, choice: Choice, cluster: Cluster | None = None) -> Prediction:
    """A step under `choice`, on the cluster of the recording or on another."""
    cluster = cluster or profile.cluster
    fast = is_fast_link(cluster.costs[choice.op].bytes_per_s, False)
    partition = Settings(**choice._asdict()).partition_bytes(profile.gradient_bytes, fast)
    choice, tuner = choice._replace(partition=partition), CreditTuner(cluster.round_trip_s)
    tuner.step_bytes = profile.gradient_bytes
    settling = [] if choice.credit else profile.steps[:1]
    replays = [
        [_Replay(cycle, choice, cluster, tuner).run() for cycle in step]
        for step in settling + profile.steps
    ][len(settling) :]
    return Prediction(
        typical_s([sum(replay.now_s for replay in step) for step in replays])
        + profile.unexplained_s,
        typical_s([sum(replay.waited_s for replay in step) for step in replays]),
        partition,
        choice.credit or tuner.credit_bytes,
    )


class _Message(ByteTask):
    def __init__(self, parent: ByteTask, nbytes: float, priority: float) -> None:
        super().__init__(parent.name, math.ceil(nbytes), priority, parent)
        self.wire_bytes = nbytes  # out of this host, after encoding
        self.summed = False  # whether it carries a result, which the norm does not wait for
        self.count = 1.0  # of real messages that it stands for
        self.funnel: tuple[str, int] | None = None  # the owner's link that all copies share
        self.funnel_bytes = 0.0
        self.then: Callable[[], None] | None = None


class _Replay:
    """One cycle."""

    def __init__(self, cycle: Cycle, choice: Choice, cluster: Cluster, tuner: CreditTuner) -> None:
        self.now_s = self.waited_s = 0.0
        self._cycle, self._choice, self._cluster, self._tuner = cycle, choice, cluster, tuner
        self._costs = cluster.costs[choice.op]
        self._core: Core[_Message] = Core(0)
        self._events: list[tuple[float, int, float, Callable[[], None]]] = []
        self._tickets = itertools.count()
        self._owners = itertools.cycle(range(cluster.hosts))
        self._link_free_s = 0.0
        self._blocked = False  # whether the training thread waits, so that polls come at once
        self._funnel_free_s: dict[tuple[str, int], float] = {}
        self._arrived: list[Flow] = []  # and not yet updated
        self._pending: set[str] = set()  # posted, and not yet updated
        self._unsummed = 0  # messages that the norm waits for
        self._total_bytes = sum(flow.nbytes for flow in cycle.flows)

    # The training thread

    def run(self) -> "_Replay":
        cycle = self._cycle
        marks = [(flow.ready_s, 0, partial(self._post, flow)) for flow in cycle.flows]
        marks += [(flow.needed_s, 2, partial(self._need, flow)) for flow in cycle.flows]
        if cycle.norm_s is not None:
            marks.append((cycle.norm_s, 1, partial(self._wait_for_norm)))
        own_s = 0.0
        for at_s, _, action in sorted(marks, key=lambda mark: mark[:2]):
            self._work(at_s - own_s)
            own_s = at_s
            action()
        self._work(max(0.0, cycle.work_s - own_s))
        return self

    def _work(self, seconds: float) -> None:
        """The progress thread shares the processor, so each message makes the work take longer."""
        end_s = self.now_s + seconds
        while self._events and self._events[0][0] <= end_s:
            end_s += self._next_event()
        self.now_s = end_s

    def _sleep(self) -> None:
        before_s = self.now_s
        self._blocked = True
        self._next_event()
        self._blocked = False
        self.waited_s += self.now_s - before_s

    def _need(self, flow: Flow) -> None:
        while flow.name in self._pending:
            if self._arrived:
                batch = self._arrived.copy()
                self._arrived.clear()
                self._pending.difference_update(each.name for each in batch)
                self._work(sum(each.update_s for each in batch))
            else:
                self._sleep()

    def _wait_for_norm(self) -> None:
        while self._unsummed:
            self._sleep()

    # The progress thread

    def _at(self, time_s: float, action: Callable[[], None], cost_s: float = 0.0) -> None:
        heapq.heappush(self._events, (time_s, next(self._tickets), cost_s, action))

    def _next_event(self) -> float:
        self.now_s, _, cost_s, action = heapq.heappop(self._events)
        action()
        self._grant()
        return cost_s

    def _post(self, flow: Flow) -> None:
        self._pending.add(flow.name)
        bucket = _Bucket(flow, self._arrived.append)
        bucket.split()
        cluster, choice = self._cluster, self._choice
        hosts, local = cluster.hosts, cluster.ranks_per_host
        priority = flow.priority if choice.order == "priority" else 0
        gathered = flow.gathered * local * local * (hosts - 1)
        if 0 < gathered < flow.nbytes * ring_share(hosts):
            for nbytes, count in self._parts(round(gathered), default_partition_bytes(0), 1):
                self._submit(_Message(bucket, nbytes, priority), nbytes, count)
        else:
            assert choice.partition
            for nbytes, count in self._parts(flow.nbytes, choice.partition, round(hosts * local)):
                self._post_partition(bucket, nbytes, count, priority)
        bucket.release()
        self._grant()

    def _parts(self, nbytes: int, partition_bytes: int, owners: int) -> list[tuple[int, float]]:
        """Each part's bytes, and the number of real partitions that it stands for."""
        least_bytes = max(4, self._total_bytes // MAX_PARTITIONS)
        cuts = cut(nbytes, 1, max(partition_bytes, least_bytes), owners)
        merge = max(1, least_bytes * (len(cuts) - 1) // max(1, nbytes)) if nbytes else 1
        sizes = [b - a for a, b in itertools.pairwise([*cuts[:-1:merge], nbytes])]
        count = max(min(merge, len(cuts) - 1), least_bytes / partition_bytes)
        return [(size, count) for size in sizes]

    def _post_partition(
        self, bucket: "_Bucket", nbytes: int, count: float, priority: float
    ) -> None:
        hosts, kept, clips = self._cluster.hosts, bucket.flow.kept, self._cycle.norm_s is not None
        if self._choice.op == "allreduce":
            self._submit(_Message(bucket, nbytes, priority), nbytes * ring_share(hosts), count)
            return
        if hosts == 2 and not clips:
            self._submit(_Message(bucket, nbytes, priority), nbytes * kept, count)
            return
        owner, share = next(self._owners), nbytes * (hosts - 1) / hosts
        push = _Message(bucket, share, priority)
        pull = _Message(bucket, share, AFTER_PUSHES + bucket.flow.priority if clips else priority)
        pulled = min(1.0, kept * hosts)
        push.funnel, push.funnel_bytes = ("in", owner), share * hosts * kept / count
        pull.funnel, pull.funnel_bytes = ("out", owner), share * hosts * pulled / count
        count *= (hosts - 1) / hosts
        push.then = partial(self._submit, pull, share * pulled, count, summed=True)
        self._submit(push, share * kept, count)

    def _submit(
        self, message: _Message, wire_bytes: float, count: float, summed: bool = False
    ) -> None:
        message.wire_bytes, message.count, message.summed = wire_bytes, count, summed
        self._unsummed += not summed
        self._core.submit(message)

    def _grant(self) -> None:
        core, costs = self._core, self._costs
        sharing = 1 if self._choice.op == "allreduce" else self._cluster.ranks_per_host
        core.credit_bytes = round((self._choice.credit or self._tuner.credit_bytes) * sharing)
        while (message := core.grant()) is not None:
            held = min(message.nbytes, math.ceil(message.wire_bytes))
            core.refund(message.nbytes - held)
            cost_s = message.count * costs.message_s + message.wire_bytes * costs.byte_s
            cost_s /= self._cluster.ranks_per_host
            start_s = max(self.now_s, self._link_free_s)
            end_s = start_s + max(message.wire_bytes / costs.bytes_per_s, cost_s)
            self._link_free_s = mean_end_s = end_s
            if message.funnel is not None:
                start_s = max(start_s, self._funnel_free_s.get(message.funnel, 0.0))
                through_s = message.funnel_bytes / costs.bytes_per_s
                self._funnel_free_s[message.funnel] = start_s + through_s
                end_s = max(end_s, start_s + through_s)
                mean_end_s = max(mean_end_s, start_s + through_s / 2)
            self._at(mean_end_s, partial(self._on_sent, message, held, self.now_s), cost_s)
            if self._choice.op != "allreduce":
                self._at(end_s, partial(self._on_arrived, message))

    def _on_sent(self, message: _Message, held: int, sent_s: float) -> None:
        """The receipt, like a collective's second half, queues behind what the peer has sent."""
        latency_s = self._costs.latency_s
        if self._blocked:
            latency_s = min(latency_s, self._cluster.round_trip_s + IDLE_LATENCY_S)
        at_s = max(self.now_s, self._link_free_s) + latency_s
        self._at(at_s, partial(self._on_receipt, message, held, sent_s))

    def _on_receipt(self, message: _Message, held: int, sent_s: float) -> None:
        self._core.refund(held)
        mine = held // round(self._cluster.ranks_per_host)
        self._tuner.observe(mine, sent_s, self.now_s)
        if self._choice.op == "allreduce":
            self._on_arrived(message)

    def _on_arrived(self, message: _Message) -> None:
        self._unsummed -= not message.summed
        if message.then is not None:
            message.then()
        message.end()


class _Bucket(ByteTask):
    def __init__(self, flow: Flow, arrived: Callable[[Flow], None]) -> None:
        super().__init__(flow.name, flow.nbytes)
        self.flow, self._arrived = flow, arrived

    def end(self) -> None:
        super().end()
        self._arrived(self.flow)
