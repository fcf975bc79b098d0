"""Time training steps."""

import dataclasses
import statistics
import time
from collections.abc import Callable

Step = Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Timing:
    times_s: list[float]
    step_bytes: float
    cpu_s: float = 0.0  # of this thread in a step: it shows how fast the machine was then

    @property
    def step_s(self) -> float:
        return statistics.median(self.times_s)


def time_steps(
    step: Step, *, warmup: int, steps: int, sent_bytes: Callable[[], int] = lambda: 0
) -> Timing:
    """Time the steady state.

    Nothing waits between steps, so work that one step defers is counted in the next.
    """
    for _ in range(warmup):
        step()
    before, before_s = sent_bytes(), time.thread_time()
    times_s = [_seconds(step) for _ in range(steps)]
    cpu_s = (time.thread_time() - before_s) / steps
    return Timing(times_s, (sent_bytes() - before) / steps, cpu_s)


def time_pair(first: Step, second: Step, *, warmup: int, steps: int) -> tuple[Timing, Timing]:
    """Time two steps in turns, so that the machine's drift hits both alike.

    Each must finish its own work before it returns. Compare them with `paired_ratio`.
    """
    times_s: tuple[list[float], list[float]] = ([], [])
    for turn in range(warmup + steps):
        for which in (0, 1) if turn % 2 else (1, 0):
            times_s[which].append(_seconds((first, second)[which]))
    return Timing(times_s[0][warmup:], 0), Timing(times_s[1][warmup:], 0)


def paired_ratio(first_s: list[float], second_s: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(first_s, second_s, strict=True))


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
