"""A Lightning strategy: `Trainer(strategy=ScheduledStrategy())`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from bytesched import settings as settings_module
from bytesched.comm import world
from bytesched.torch.optimizer import ScheduledOptimizer
from bytesched.torch.trainers import Fit, export_rank_variables


class ScheduledStrategy(DDPStrategy):
    """Lightning's DDP strategy, with a ScheduledOptimizer in the place of the DDP wrapper.

    All ranks construct it together. The launcher, not the Trainer's `devices` and `num_nodes`,
    decides how many they are. `broadcast_buffers` is DDP's, and other keywords are settings.

    `trainer.optimizers` stay the plain ones, so that schedulers, loggers and callbacks see what
    they see under DDP. Their steps, clipping and checkpoints pass through here.
    """

    def __init__(
        self,
        *,
        broadcast_buffers: bool = True,
        process_group_backend: str | None = None,
        **settings: Any,
    ) -> None:
        settings_module.resolve(**settings)  # a misspelt one fails here, not after loading data
        export_rank_variables()
        super().__init__(
            cluster_environment=TorchElasticEnvironment(),  # which reads those variables
            process_group_backend=process_group_backend,
        )
        self._settings, self._broadcast_buffers = settings, broadcast_buffers
        self._fit: Fit | None = None
        self._last_stats: list[dict[str, Any]] = []

    def optimizer_stats(self) -> list[dict[str, Any]]:
        """Each optimizer's `stats()`, in the fit under way or else in the last."""
        return self._last_stats if self._fit is None else self._fit.stats()

    # Ranks

    def _configure_launcher(self) -> None:
        """The ranks exist already: make the Trainer's count of devices and nodes agree."""
        job, devices = world(), self.parallel_devices
        assert devices
        if (expected := len(devices) * self.num_nodes) > job.size:
            rank_zero_warn(
                f"The Trainer has {expected} devices, but the job has {job.size} rank(s). To use "
                f"them all, start it with `bytesched run -np {expected} python ...`."
            )
        self.parallel_devices = [devices[k % len(devices)] for k in range(job.local_size)]
        self.num_nodes = len(job.topology.hosts)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}  # hosts may be uneven

    # A fit

    def configure_ddp(self) -> None:
        """There is no wrapper."""

    def setup(self, trainer: Trainer) -> None:
        self.on_train_end()  # if an exception cut the last fit short
        super().setup(trainer)
        plugin = self.precision_plugin
        if type(plugin).clip_grad_by_norm is Precision.clip_grad_by_norm:
            plugin.clip_grad_by_norm = self._clip_grad_by_norm  # type: ignore[method-assign]
        if trainer.state.fn == "fit":
            self._schedule()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._schedule()  # a callback may have replaced `trainer.optimizers`

    def on_train_end(self) -> None:
        if self._fit is not None:
            self._last_stats, self._fit = self._fit.end(), None

    def _schedule(self) -> None:
        assert self.lightning_module is not None
        if self._fit is None:
            self._fit = Fit(self.lightning_module, self._settings, self._broadcast_buffers)
        self._fit.schedule(map(_plain, self.optimizers))

    def _scheduled(self, optimizer: Optimizer) -> Optimizer:
        """The wrapper of `optimizer`, or that itself where it has none."""
        plain = _plain(optimizer)
        return plain if self._fit is None else self._fit.optimizers.get(plain, plain)

    # A step

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._fit is None else self._fit.no_sync():
            yield

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        return super().optimizer_step(self._scheduled(optimizer), closure, model, **kwargs)

    def _clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        if isinstance(scheduled := self._scheduled(optimizer), ScheduledOptimizer):
            scheduled.clip_grad_norm_(clip_val)
        else:
            Precision.clip_grad_by_norm(self.precision_plugin, optimizer, clip_val)

    # Checkpoints

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        return super().optimizer_state(self._scheduled(optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._scheduled(optimizer).load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fit": None}


def _plain(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
