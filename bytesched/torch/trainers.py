"""What the Lightning strategy and the Hugging Face Trainer share.

Both libraries keep their `torch.distributed` process group for metrics, samplers and barriers.
Only the gradients change hands.
"""

from __future__ import annotations

import contextlib
import os
import socket
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from bytesched.collectives import broadcast_object
from bytesched.comm import world
from bytesched.torch import guard
from bytesched.torch.ddp import DistributedDataParallel
from bytesched.torch.optimizer import ScheduledOptimizer
from bytesched.torch.session import session


def export_rank_variables() -> None:
    """Set torchrun's variables, which plain `mpirun` and `srun` leave out. All ranks call it."""
    job = world()
    with socket.socket() as probe:
        probe.bind(("", 0))
        free_port = str(probe.getsockname()[1])
    host = "127.0.0.1" if job.local_size == job.size else socket.gethostname()
    master = os.environ.get("MASTER_ADDR", host), os.environ.get("MASTER_PORT", free_port)
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = broadcast_object(master)
    os.environ.update(
        RANK=str(job.rank),
        WORLD_SIZE=str(job.size),
        LOCAL_RANK=str(job.local_rank),
        LOCAL_WORLD_SIZE=str(job.local_size),
        GROUP_RANK=str(job.topology.hosts.index(job.topology.host_of(job.rank))),
    )


class Fit:
    """One run of a trainer's loop, in which its optimizers are scheduled.

    Afterwards the model is an ordinary one again, as it is when a trainer drops its DDP wrapper.
    """

    def __init__(
        self, model: nn.Module, settings: Mapping[str, Any], broadcast_buffers: bool
    ) -> None:
        self.optimizers: dict[Optimizer, ScheduledOptimizer] = {}  # by the plain optimizer
        self._model, self._settings = model, settings
        # Never called: that it exists is what keeps the buffers to each rank.
        self._shell = DistributedDataParallel(model, broadcast_buffers=broadcast_buffers)

    def schedule(self, optimizers: Iterable[Optimizer]) -> None:
        """Schedule these plain optimizers, and no others. All ranks call it."""
        before = self.optimizers
        self.optimizers = {
            plain: before.pop(plain)
            if plain in before
            else ScheduledOptimizer(plain, self._model, **self._settings)
            for plain in optimizers
        }
        if before and world().size > 1:
            with guard.lock:
                session().drain()
                for plain, gone in before.items():
                    member = gone._member
                    if member.shards is not None:  # its state stays readable while it lives
                        weakref.finalize(plain, member.shards.close).atexit = False
                        member.shards = None
                    session().drop({member.number})

    def end(self) -> list[dict[str, Any]]:
        """Finish the updates, let go of the model, and return each optimizer's `stats()`."""
        optimizers = list(self.optimizers.values())
        self.schedule([])
        return [optimizer.stats() for optimizer in optimizers]

    def stats(self) -> list[dict[str, Any]]:
        return [optimizer.stats() for optimizer in self.optimizers.values()]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers.values():
                stack.enter_context(optimizer.no_sync())
            yield
