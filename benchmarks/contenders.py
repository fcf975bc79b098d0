"""One model in training, under one contender's way of averaging gradients."""

import contextlib
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks import bf16
from benchmarks.models import Workload
from benchmarks.plan import VARIANTS, Loop

MAX_NORM = 1.0


class Training:
    """Takes over `model`. All ranks construct it, and call `step`, together."""

    def __init__(
        self, name: str, workload: Workload, model: nn.Module, loop: Loop, bucket_mb: float | None
    ) -> None:
        self.losses: list[float] = []
        self._loop = loop
        self._autocast = loop.autocast or workload.autocast
        if self._autocast and not bf16.is_native():
            bf16.emulate()
        self._batches = workload.batches(dist.get_rank())
        self._scaler = torch.amp.GradScaler("cpu", enabled=loop.scaler)
        self._no_sync = contextlib.nullcontext
        self._scheduled = name in VARIANTS

        if loop.compile == "blocks":
            for block in workload.blocks(model):
                block.compile()

        if name == "fsdp2":
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*workload.blocks(model), model):
                fully_shard(module, mesh=mesh, reshard_after_forward=False)
            self._no_sync = partial(_fsdp_no_sync, model)
        elif name.startswith("ddp") or name == "zero":
            tuned = {"bucket_cap_mb": bucket_mb, "gradient_as_bucket_view": True}
            model = DistributedDataParallel(model, **({} if name == "ddp-default" else tuned))
            if name == "ddp-bf16":
                model.register_comm_hook(None, _bf16_hook)
            self._no_sync = model.no_sync

        parameters = list(model.parameters())
        self._clip = partial(nn.utils.clip_grad_norm_, parameters)
        if name == "zero":
            self._optimizer = ZeroRedundancyOptimizer(
                parameters,
                workload.optimizer.func,
                parameters_as_bucket_view=True,
                **workload.optimizer.keywords,
            )
        else:
            self._optimizer = workload.optimizer(parameters)

        if self._scheduled:
            # Imported here, so that it adds nothing to a peer's peak memory.
            from bytesched.torch import ScheduledOptimizer

            self._optimizer = ScheduledOptimizer(self._optimizer, model, **VARIANTS[name])
            self._no_sync = self._optimizer.no_sync
            if loop.clip == "fast":
                self._clip = self._optimizer.clip_grad_norm_

        self._model = torch.compile(model) if loop.compile == "model" else model

    def step(self) -> None:
        self._optimizer.zero_grad()
        for _ in range(self._loop.passes - 1):
            with self._no_sync():
                self._forward_backward()
        self.losses.append(self._forward_backward())
        if self._loop.clip:
            self._scaler.unscale_(self._optimizer)
            self._clip(MAX_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def finish(self) -> None:
        """Wait for whatever the last step deferred."""
        if self._scheduled:
            self._optimizer.synchronize()

    def stats(self) -> dict:
        return self._optimizer.stats() if self._scheduled else {}

    def _forward_backward(self) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocast):
            loss = self._model(**next(self._batches))["loss"]
        self._scaler.scale(loss / self._loop.passes).backward()
        return loss.item()


@contextlib.contextmanager
def _fsdp_no_sync(model: nn.Module):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def _bf16_hook(group, bucket):
    """PyTorch's hook. DDP takes it by its own name only with NCCL, though Gloo sums bf16 too."""
    return bf16_compress_hook(group, bucket)
