"""The engine's `ScheduledOptimizer`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

from bytesched import collectives
from bytesched.engine.arrays import Parameter
from bytesched.engine.averaging import Group, averager
from bytesched.engine.dependency import ENGINE, Var
from bytesched.engine.optim import Optimizer
from bytesched.engine.transfers import connection
from bytesched.errors import UsageError
from bytesched.settings import resolve


class ScheduledOptimizer:
    """Wraps an optimizer, so that every `backward()` leaves gradients averaged over the ranks.

    All ranks make one at the same point, and take rank 0's parameters, options and state.
    Keywords are settings. Every attribute of the wrapped optimizer can be read and set here.
    """

    __slots__ = ("_group", "_job", "optimizer")

    def __init__(self, optimizer: Optimizer, **settings: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"Expected an optimizer of bytesched.engine, not {type(optimizer).__name__}. "
                "PyTorch's are wrapped by bytesched.torch.ScheduledOptimizer."
            )
        self.optimizer = optimizer
        self._job = job = connection().job
        self._group: Group | None = None
        resolved = resolve(job.settings, **settings)
        if resolved.shard_optimizer:
            raise UsageError("shard_optimizer is for PyTorch. Leave it off with bytesched.engine.")
        job.configure(resolved)
        if job.size > 1:
            channel = job.channel()
            connection().agree(
                (channel, "wrap"),
                self._facts(),
                resolved,
                "Build the same model and optimizer on every rank before wrapping it.",
            )
            self._follow_rank_0()
            self._group = Group(optimizer, resolved, channel)

    def step(self) -> None:
        """Push the updates and return. Each runs when its gradient has arrived."""
        started_s, group, recorder = time.perf_counter(), self._group, self._job.recorder
        if group:
            averager().catch_up(group)
            group.steps += 1
            self._trace(group)
        self.optimizer.step()
        if recorder.enabled:
            recorder.emit("step", "step", started_s, time.perf_counter())
        if self._job.pilot is not None and (changes := self._job.pilot()):
            for each in list(averager().groups.values()):
                each.adopt(dataclasses.replace(each.settings, **changes))
                self._job.configure(each.settings)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in the block only add up. The next outside it, or `step()`, averages."""
        return averager().no_sync()

    def synchronize(self) -> None:
        """Wait for the pending updates. Only timings need this: reads wait by themselves."""
        for parameter in self.optimizer.parameters.values():
            ENGINE.wait_to_read(parameter.leaf.gradient)
            ENGINE.wait_to_read(parameter.var)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ScheduledOptimizer.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    def _facts(self) -> dict[str, str]:
        facts = {"the optimizer": type(self.optimizer).__name__}
        for name, p in self.optimizer.parameters.items():
            facts[f"parameter {name}"] = f"{p.dtype} of shape {p.shape}"
        return facts

    def _follow_rank_0(self) -> None:
        # By name: ranks may have filled their dicts in different orders.
        parameters = [p for _, p in sorted(self.optimizer.parameters.items())]
        copies = [collectives.broadcast_async(p.wait_to_read()) for p in parameters]
        for parameter in parameters:
            parameter.assign(copies.pop(0).wait())
        self.optimizer.load_state_dict(collectives.broadcast_object(self.optimizer.state_dict()))

    def _trace(self, group: Group) -> None:
        """While the job is recorded, tell it of each update, and of each bucket's next use."""
        recorder = self._job.recorder
        unused = {bucket.name for bucket in group.buckets.values()} if recorder.enabled else set()

        def used(name: str) -> None:
            now_s = time.perf_counter()
            recorder.emit("use", name, now_s, now_s)

        def on_use(name: str, other_inputs: Sequence[Var]) -> None:
            if name in unused:
                unused.remove(name)
                # The script runs ahead. The use is when the computation has got this far.
                ENGINE.push(functools.partial(used, name), other_inputs, name="use")

        def on_update(parameter: Parameter, started_s: float) -> None:
            if bucket := group.buckets.get(parameter.leaf):
                recorder.emit("update", bucket.name, started_s, time.perf_counter(), [bucket.name])

        if self.optimizer.clip_norm is not None:  # the norm is the first use of every gradient
            while unused:
                used(unused.pop())
        self.optimizer.on_update = on_update if recorder.enabled else None
        for leaf, bucket in group.buckets.items():
            leaf.on_use = functools.partial(on_use, bucket.name) if unused else None
