"""The Core, under seeded random orders of events."""

import random
from itertools import chain, pairwise

import numpy as np
import pytest

from bytesched.core import (
    ByteTask,
    Core,
    CreditTuner,
    Event,
    Phase,
    Sequencer,
    Topology,
    avatars,
    cut,
    fuse,
)
from bytesched.core.credit import MAX_CREDIT_BYTES, MAX_SLEEP_S, MIN_CREDIT_BYTES, QUEUE_S

SEEDS = range(150)
WINDOW_S = QUEUE_S + 2 * MAX_SLEEP_S


def test_every_byte_is_sent_once_within_credit_and_by_priority():
    for rng in map(random.Random, SEEDS):
        core, partition = Core(rng.randint(1, 400)), rng.randint(1, 200)
        arrays = [np.zeros(rng.randint(0, 120), np.int16) for _ in range(rng.randint(1, 8))]
        parents = [ByteTask("tensor", a.nbytes, rng.randint(0, 4)) for a in arrays]
        unready = rng.sample(list(zip(parents, arrays, strict=True)), len(arrays))
        queued, flying = {}, []
        while unready or queued or flying:
            if unready and (not flying or rng.random() < 0.3):
                parent, array = unready.pop()
                parent.split()
                for avatar in avatars(array, cut(array.size, array.itemsize, partition)):
                    child = ByteTask("part", avatar.nbytes, parent.priority, parent)
                    queued[child] = avatar
                    core.submit(child)
                parent.release()
            else:
                assert flying, "deadlock: tasks are queued and nothing is in flight"
                child = flying.pop(rng.randrange(len(flying)))
                assert child.parent.phase is Phase.SPLIT
                core.refund(child.nbytes)
                child.end()
            for child in iter(core.grant, None):
                assert child is min(queued, key=lambda task: task.priority)  # the first of equals
                avatar = queued.pop(child)
                avatar += 1
                flying.append(child)
            sizes = [child.nbytes for child in flying if child.nbytes]
            assert sum(sizes) == core.in_flight_bytes
            assert sum(sizes) <= core.credit_bytes or len(sizes) == 1
        assert all((array == 1).all() for array in arrays)
        assert all(parent.phase is Phase.DONE for parent in parents)


def test_avatars_share_their_arrays_memory():
    array = np.arange(1000.0)
    parts = avatars(array, cut(array.size, array.itemsize, 808))
    assert len(parts) == 10 and all(np.shares_memory(part, array) for part in parts)
    assert not any(np.shares_memory(a, b) for a, b in pairwise(parts))
    parts[3][0] = -1
    assert array[300] == -1


def test_partitions_are_even_and_within_the_size():
    for rng in map(random.Random, SEEDS):
        count, itemsize = rng.randint(0, 1 << rng.randint(0, 32)), rng.choice((1, 2, 4, 16))
        partition = rng.randint(count * itemsize // 500 + 1, 1 << 36)
        cuts = cut(count, itemsize, partition, rng.randint(1, 9))
        sizes = np.diff(cuts)
        assert (cuts[0], cuts[-1]) == (0, count) and np.ptp(sizes) <= 1
        assert sizes.max() * itemsize <= max(partition, itemsize)


def test_fusion_keeps_kinds_apart_and_large_tensors_alone():
    for rng in map(random.Random, SEEDS):
        sizes = [rng.randint(0, 1 << rng.randint(0, 10)) for _ in range(rng.randint(0, 60))]
        kinds, limit = rng.choices("ab", k=len(sizes)), rng.randint(1, 600)
        buckets = fuse(sizes, kinds, limit)
        assert sorted(chain(*buckets)) == list(range(len(sizes))) and buckets == sorted(buckets)
        for bucket in (bucket for bucket in buckets if len(bucket) > 1):
            assert len({kinds[index] for index in bucket}) == 1
            assert sum(sizes[i] for i in bucket) <= limit > 2 * max(sizes[i] for i in bucket)


def test_a_task_cannot_skip_a_phase():
    with pytest.raises(AssertionError, match="GRANTED while CREATED"):
        ByteTask("early", 1).advance(Event.GRANTED)


def test_collectives_launch_once_and_only_when_every_rank_is_ready():
    for rng in map(random.Random, SEEDS):
        size, keys = rng.randint(1, 5), range(rng.randint(1, 6))
        sequencer = Sequencer(size, rng.randint(1, 300))
        parts = {key: [rng.randint(0, 100) for _ in range(rng.randint(1, 4))] for key in keys}
        unsaid = [(rank, key) for rank in range(size) for key in keys]
        rng.shuffle(unsaid)
        flying, ended = [], []
        while unsaid or flying:
            if unsaid and (not flying or rng.random() < 0.6):
                rank, key = unsaid.pop()
                sequencer.announce(rank, key, parts[key], key, 10 if key % 2 else None)
            else:
                sequencer.finish(launch := flying.pop(rng.randrange(len(flying))))
                ended.append((launch.key, launch.index, launch.pull))
            for launch in chain(*sequencer.launches(rng.choice((0, 150)))):
                assert launch.key not in (key for _, key in unsaid)
                assert not launch.pull or (launch.key, launch.index, False) in ended
                flying.append(launch)
        assert sorted(ended) == [
            (key, index, pull)
            for key in keys
            for index in range(len(parts[key]))
            for pull in (False, True)[: 1 + key % 2]
        ]


def test_a_route_brings_every_rank_each_value_once_in_one_order_whatever_the_owner():
    def summed(routes, rank, depth):
        """The ranks whose values `rank` holds after `depth` tiers, in the order of the sum."""
        if not depth:
            return [rank]
        tier = routes[rank].tiers[depth - 1]
        assert rank in tier.sinks
        return [r for p in tier.group for r in summed(routes, p, routes[p].tiers.index(tier))]

    for rng in map(random.Random, SEEDS):
        size = rng.randint(2, 9)
        topology = Topology(rng.choices(range(rng.randint(1, 4)), k=size))
        for owner in range(size):
            exchange = rng.random() < 0.5
            routes = [topology.route(rank, owner, exchange) for rank in range(size)]
            for rank in range(size):
                while (source := routes[rank].pull_from) is not None:
                    assert rank in routes[source].pull_to
                    rank = source
                assert summed(routes, rank, len(routes[rank].tiers)) == [*chain(*topology.hosts)]


@pytest.mark.parametrize("bytes_per_s", [1e6, 4e8, 1e11])
def test_credit_follows_the_link(bytes_per_s):
    tuner, each_s = CreditTuner(), (1 << 20) / bytes_per_s
    for index in range(500):
        tuner.observe(1 << 20, index * each_s, (index + 1) * each_s)
    wanted = np.clip(bytes_per_s * WINDOW_S, MIN_CREDIT_BYTES, MAX_CREDIT_BYTES)
    assert tuner.credit_bytes == pytest.approx(wanted, rel=0.01)


def test_the_rate_leaves_out_idle_time_and_counts_overlapping_deliveries_once():
    tuner = CreditTuner()
    for second in range(100):
        for index in range(4):
            tuner.observe(1 << 20, second, second + (index + 1) / 100)
    assert tuner.bytes_per_s == pytest.approx(100 << 20)


@pytest.mark.parametrize(("bytes_per_s", "credit_bytes"), [(2e8, 3e6), (1e9, 1e9 * WINDOW_S)])
def test_a_slow_link_queues_only_a_part_of_a_step(bytes_per_s, credit_bytes):
    tuner, each_s = CreditTuner(), (1 << 20) / bytes_per_s
    tuner.step_bytes = 18e6
    for index in range(500):
        tuner.observe(1 << 20, index * each_s, (index + 1) * each_s)
    assert tuner.credit_bytes == pytest.approx(credit_bytes, rel=0.01)
