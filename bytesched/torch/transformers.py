"""Hugging Face's trainers: `from bytesched.torch.transformers import Trainer`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from bytesched import settings as settings_module
from bytesched.comm import world
from bytesched.errors import UsageError
from bytesched.torch.trainers import Fit, export_rank_variables


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with a ScheduledOptimizer in the place of the DDP wrapper.

    All ranks construct it together. `settings` are bytesched's. For another library's subclass,
    write `class Mine(Trainer, Theirs): ...`.
    """

    def __init__(self, *args: Any, settings: Mapping[str, Any] | None = None, **kwargs: Any):
        self._settings = dict(settings or {})
        settings_module.resolve(**self._settings)
        self._fit: Fit | None = None
        self._last_stats: list[dict[str, Any]] = []
        super().__init__(*args, **kwargs)

    def optimizer_stats(self) -> list[dict[str, Any]]:
        """The optimizer's `stats()` in a list, from the `train()` under way or else the last."""
        return self._last_stats if self._fit is None else self._fit.stats()

    def create_accelerator_and_postprocess(self) -> None:
        _join_ranks(self.args)
        super().create_accelerator_and_postprocess()
        _refuse_other_schemes(self.args, self.accelerator)
        # The Trainer has no way to choose its accelerator's class.
        self.accelerator.__class__ = _Accelerator
        self.accelerator.trainer = self

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._end_fit()  # if an exception cut the last one short
        output = super().train(*args, **kwargs)
        self._end_fit()
        return output

    def _schedule(self, optimizer: Optimizer) -> Optimizer:
        assert self.model is not None
        self._fit = Fit(self.model, self._settings, self.args.ddp_broadcast_buffers is not False)
        self._fit.schedule([optimizer])
        return self._fit.optimizers[optimizer]

    def _end_fit(self) -> None:
        if self._fit is not None:
            for plain, scheduled in self._fit.optimizers.items():
                if getattr(self.optimizer, "optimizer", None) is scheduled:
                    self.optimizer = plain
            self._last_stats, self._fit = self._fit.end(), None


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, likewise."""


class _Accelerator(Accelerator):
    """Treats the trainer's model and optimizer our way, and anything else as before."""

    trainer: Trainer

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        # Evaluation mode leaves out the DDP wrapper, and keeps autocast and compilation.
        unwrapped = evaluation_mode or model is self.trainer.model
        return super().prepare_model(model, device_placement, unwrapped)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        trainer = self.trainer
        if trainer.is_in_train and optimizer is trainer.optimizer:
            trainer._end_fit()  # `auto_find_batch_size` starts again
            plain = trainer.optimizer
            while isinstance(plain, AcceleratedOptimizer):
                plain = plain.optimizer
            optimizer = trainer._schedule(plain)
        return super().prepare_optimizer(optimizer, device_placement)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        fit = self.trainer._fit
        with super().no_sync(model), contextlib.nullcontext() if fit is None else fit.no_sync():
            yield

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Tensor:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        fit = self.trainer._fit
        for optimizer in () if fit is None else fit.optimizers.values():
            stepped = (param for group in optimizer.param_groups for param in group["params"])
            if _trained(stepped) == _trained(params):
                self.unscale_gradients()
                return optimizer.clip_grad_norm_(max_norm, norm_type)
        return super().clip_grad_norm_(params, max_norm, norm_type)


def _trained(params: Iterable[Tensor]) -> set[int]:
    return {id(param) for param in params if param.requires_grad}


def _join_ranks(args: transformers.TrainingArguments) -> None:
    """Make `args` see all ranks.

    By themselves they see one under plain `mpirun` or `srun`, and on CPUs without `use_cpu`. Every
    rank would then train on all the data, and write every checkpoint.
    """
    size = world().size
    if size > 1:
        export_rank_variables()
    if args.world_size < size:
        args.use_cpu |= not torch.accelerator.is_available()
        vars(args).pop("_setup_devices", None)  # a cached property
        _ = args.device
    if args.world_size != size:
        raise UsageError(
            f"the TrainingArguments see {args.world_size} rank(s), but the job has {size}. "
            "Start it with `bytesched run -np N python ...`."
        )


def _refuse_other_schemes(args: transformers.TrainingArguments, accelerator: Accelerator) -> None:
    kind = accelerator.distributed_type.value
    split = accelerator.parallelism_config
    optim = str(getattr(args.optim, "value", args.optim))
    for name, is_used in {
        kind: kind != "NO" and not kind.startswith("MULTI_"),
        "model parallelism": split is not None and split.total_size != split.dp_replicate_size,
        f"optim={optim!r}": "lomo" in optim,  # it updates inside backward
    }.items():
        if is_used:
            raise UsageError(
                f"bytesched's Trainer takes the place of DDP, and does not work with {name}. "
                "Leave that out, or use transformers.Trainer."
            )
