"""The one line that a script adds."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bytesched import settings as settings_module
from bytesched.comm import world
from bytesched.errors import UsageError
from bytesched.torch import _private, adoption, clipping, ddp, stepping
from bytesched.torch.member import Member
from bytesched.torch.session import Session, session
from bytesched.torch.shard_state import Shards, require_shardable

_OWN = {"_inner", "_model", "_member", "_session", "_job", "_at_wrap"}


class ScheduledOptimizer(Optimizer):
    """Makes `optimizer` train `model` on the mean of all ranks' gradients.

    All ranks construct it together, and take rank 0's parameters, buffers and optimizer state.
    Keywords are settings. Attributes that it lacks are the wrapped optimizer's.
    """

    _inner: Optimizer
    _session: Session | None  # None on one rank

    def __init__(self, optimizer: Optimizer, model: nn.Module | None = None, **settings: Any):
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, ScheduledOptimizer):
            raise UsageError(
                f"ScheduledOptimizer wraps a plain torch optimizer, not {type(optimizer).__name__}."
            )
        if model is not None and not isinstance(model, nn.Module):
            raise UsageError(
                f"ScheduledOptimizer's second argument is the model, not {type(model).__name__}. "
                "For several modules, pass torch.nn.ModuleList([...])."
            )
        self._inner, self._model = optimizer, model  # the member holds neither
        self._job = job = world()
        self._member = Member(optimizer, model, settings_module.resolve(job.settings, **settings))
        self._session = session() if job.size > 1 else None
        if self._member.settings.shard_optimizer:
            require_shardable(optimizer)
            self._member.shards = Shards(job) if job.size > 1 else None
        ddp.schedule([param for _, param in self._member.named_params()], model)
        if self._session is not None:
            adoption.adopt(self._session, self._member)
        job.configure(self._member.settings)
        self._at_wrap = self._counts()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Return at once; each parameter is updated before its next use. All ranks call it."""
        job, member, start_s = self._job, self._member, time.perf_counter()
        if self._session is not None:
            with self._session.preemption.event():
                loss = stepping.step(self._session, member, closure, args, kwargs)
        else:
            loss = stepping.whole_step(self._inner, closure, args, kwargs)
        member.steps += 1
        if job.recorder.enabled:
            job.recorder.emit("step", "step", start_s, time.perf_counter())
        stepping.obey_pilot(job, self._session)
        return loss

    @torch.compiler.disable
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._session is not None:
            self._session.may_be_mispaired |= self._session.unsure
        pending = self._session is not None and self._session.settler.pending
        if pending and type(self._inner).zero_grad is Optimizer.zero_grad:
            _zero_grad(self._inner, *args, **kwargs)
        else:
            self._inner.zero_grad(*args, **kwargs)

    @torch.compiler.disable
    def clip_grad_norm_(
        self,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        """`torch.nn.utils.clip_grad_norm_` on this optimizer's parameters, keeping the overlap.

        It waits for the norm of the mean gradient, which it returns, but not for the gradient.
        """
        if self._session is not None and float(norm_type) == 2:
            return clipping.clip(self._session, self._member, float(max_norm), error_if_nonfinite)
        params = self._member.group_params()
        return nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite, foreach)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside accumulate locally; the next one outside sends the sum."""
        self._member.no_sync_depth += 1
        try:
            yield
        finally:
            self._member.no_sync_depth -= 1

    def join(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a rank that has run out of data counts as zero. All ranks enter it.

        On leaving, all take the weights and optimizer state of the last to finish.
        """
        return stepping.join()

    @torch.compiler.disable
    def synchronize(self) -> None:
        """Wait until gradients, weights and state are up to date. One rank may call it alone."""
        if self._session is not None:
            self._session.synchronize()

    def stats(self) -> dict[str, Any]:
        """This rank's figures since wrapping; docs/reference.md lists them. It does not wait."""
        link, settings = self._job.link, self._member.settings
        waits = {name: count - self._at_wrap.get(name, 0) for name, count in self._counts().items()}
        sent, plain = waits.pop("sent"), waits.pop("plain")
        waits = {cause: seconds for cause, seconds in waits.items() if seconds}
        shards = self._member.shards
        fast_link = self._session is not None and self._session.layout.fast_link
        large = fast_link or self._job.gpus.in_use
        return {
            "steps": self._member.steps,
            "overlapped_steps": self._member.overlapped_steps,
            "bytes_sent": sent,
            "bytes_saved": plain - sent,
            "wait_s": sum(waits.values()),
            "wait_s_by_cause": waits,
            "partition": settings.partition_bytes(self._member.gradient_bytes(), large),
            "credit": link.credit_bytes,
            **self._job.gpus.sizes(settings),
            "op": settings.op,
            "state_bytes": None if shards is None else shards.nbytes,
        }

    def _counts(self) -> dict[str, float]:
        """The process's bytes, and its waits by cause."""
        link, waits = self._job.link, {} if self._session is None else self._session.habits.wait_s
        return {"sent": link.sent_bytes, "plain": link.plain_bytes, **waits}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """All ranks call it, and take rank 0's values of parameters that are new."""
        self.synchronize()
        self._inner.add_param_group(param_group)
        ddp.schedule(self._member.group_params(), None)
        if self._session is not None:
            adoption.adopt(self._session, self._member)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.synchronize()
        return self._inner.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.synchronize()
        self._inner.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        if name == "state":
            self.synchronize()
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or name in vars(ScheduledOptimizer):  # schedulers patch `step`
            object.__setattr__(self, name, value)
        else:
            setattr(self._inner, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._inner, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is the plain optimizer, which loads without bytesched."""
        self.synchronize()
        return copy.copy, (self._inner,)

    def __repr__(self) -> str:
        return f"ScheduledOptimizer({self._inner!r})"


def _zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
    """The stock method, without waiting: a guard takes `zero_` upon itself, but no foreach call."""
    with _private.unguarded():
        if set_to_none:
            return optimizer.zero_grad()
        params = (param for group in optimizer.param_groups for param in group["params"])
        grads = [param.grad for param in params if param.grad is not None]
        for grad in grads:
            if grad.requires_grad:
                grad.detach_()
    for grad in grads:
        grad.zero_()
