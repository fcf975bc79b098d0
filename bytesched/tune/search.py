"""Simulates a grid of settings, and picks the few that are worth trying in the job."""

import dataclasses
import math

from bytesched.tune.profile import BYTE_S, Cluster, Cycle, Profile
from bytesched.tune.simulation import Choice, Prediction, predict

OPS = ("push_pull", "allreduce")
PARTITIONS = [128 << 10 << n for n in range(9)]  # to 32 MiB
CREDITS = [512 << 10 << n for n in range(10)]  # to 256 MiB
MAX_GRID_PARTITIONS = 2048  # in a step: smaller partitions than that only add cost
SEARCHED_STEPS = 2
TIE = 0.003  # for each doubling away from the defaults, so that ties go to them
OUTSIDER = 1.1  # the other route gets a trial if it is predicted within this of the best


def sweep(profile: Profile) -> dict[Choice, Prediction]:
    """Every sensible choice, simulated on a few steps of ordinary length."""
    brief = profile._replace(steps=_ordinary(profile, SEARCHED_STEPS))
    total_bytes = profile.gradient_bytes
    usual = predict(brief, Choice())
    largest = max(flow.nbytes for step in brief.steps for cycle in step for flow in cycle.flows)
    least = min(usual.partition, total_bytes / MAX_GRID_PARTITIONS)
    partitions = [size for size in PARTITIONS if least <= size <= max(usual.partition, largest)]
    credits = [size for size in CREDITS if size <= max(usual.credit, 2 * total_bytes)]
    choices = [Choice(p, c, op) for op in OPS for p in partitions for c in credits if c >= 2 * p]
    return {choice: predict(brief, choice) for choice in choices}


def _ordinary(profile: Profile, count: int) -> list[list[Cycle]]:
    """The run of `count` steps whose work is the median."""
    runs = [profile.steps[i : i + count] for i in range(max(1, len(profile.steps) - count + 1))]
    runs.sort(key=lambda run: sum(cycle.work_s for step in run for cycle in step))
    return runs[len(runs) // 2]


def shortlist(grid: dict[Choice, Prediction], usual: Prediction, count: int) -> list[Choice]:
    """The best choices that differ enough, from the defaults too, for a trial to tell apart."""

    def doublings(choice: Choice, other: Prediction) -> float:
        one = grid[choice]
        ratios = one.partition / other.partition, one.credit / other.credit
        return sum(abs(math.log2(ratio)) for ratio in ratios)

    ranked = sorted(grid, key=lambda c: grid[c].step_s * (1 + TIE * doublings(c, usual)))
    best_by_op = [next(c for c in ranked if c.op == op) for op in {c.op: 0 for c in ranked}]
    close = [c for c in best_by_op if grid[c].step_s <= OUTSIDER * grid[ranked[0]].step_s]
    taken, chosen = [(Choice().op, usual)], []
    for choice in [*close, *ranked]:
        if all(choice.op != op or doublings(choice, other) >= 1.5 for op, other in taken):
            taken.append((choice.op, grid[choice]))
            chosen.append(choice)
    return chosen[:count]


def elsewhere(cluster: Cluster, ranks: int, bytes_per_s: float | None) -> Cluster:
    """A cluster like this one, with another number of ranks, and of bytes a second if given."""
    hosts = max(2, math.ceil(ranks / cluster.ranks_per_host))
    costs = dict(cluster.costs)
    for op, cost in costs.items():
        if bytes_per_s is not None:
            faster = bytes_per_s / cluster.costs["push_pull"].bytes_per_s
            # On a slow link, most of the measured cost of a byte is polling while it travels.
            byte_s = min(cost.byte_s, max(BYTE_S, cost.byte_s / faster))
            cost = cost._replace(bytes_per_s=cost.bytes_per_s * faster, byte_s=byte_s)
        if op == "allreduce":
            rounds = math.log2(hosts) / math.log2(cluster.hosts)
            cost = cost._replace(
                latency_s=cost.latency_s * rounds, message_s=cost.message_s * rounds
            )
        costs[op] = cost
    return dataclasses.replace(cluster, hosts=hosts, ranks_per_host=ranks / hosts, costs=costs)


def forecast(profile: Profile, choice: Choice, ranks: int, bytes_per_s: float | None) -> float:
    """The step time on another cluster, with the same work on each rank."""
    brief = profile._replace(steps=_ordinary(profile, SEARCHED_STEPS))
    if ranks == 1:
        cycles = [cycle for step in brief.steps for cycle in step]
        work_s = sum(c.work_s + sum(flow.update_s for flow in c.flows) for c in cycles)
        return work_s / len(brief.steps)
    return predict(brief, choice, elsewhere(profile.cluster, ranks, bytes_per_s)).step_s
