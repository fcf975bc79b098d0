"""What the session knows of one wrapped optimizer."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from bytesched.settings import Settings
from bytesched.torch import ddp

if TYPE_CHECKING:
    from bytesched.torch.buckets import Bucket
    from bytesched.torch.buffers import Place
    from bytesched.torch.shard_state import Shards
    from bytesched.torch.shipment import Shipment


class Member:
    """Its parameters are synchronised for as long as the wrapped optimizer lives."""

    def __init__(self, optimizer: Optimizer, model: nn.Module | None, settings: Settings) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._model = None if model is None else weakref.ref(model)  # it may hold its optimizer
        self.places: list[Place] = []  # its buffers, which peers may send after the model has gone
        self.settings = settings
        self.shards: Shards | None = None  # under `shard_optimizer`
        self.number = -1  # the same on all ranks
        self.stepped: set[int] = set()  # ids of the parameters in the optimizer's groups
        self._checked: list[Tensor] = []  # the same parameters, which compare faster
        self.no_sync_depth = 0
        self.rounds_at_step = 0
        self.steps = self.overlapped_steps = 0
        self.clipped = self.clipped_before = False  # by the fast clip: in this step, in the last

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def require_optimizer(self) -> Optimizer:
        optimizer = self.optimizer()
        assert optimizer is not None
        return optimizer

    def take_groups(self) -> None:
        self._checked = self.group_params()
        self.stepped = set(map(id, self._checked))

    def end_step(self, rounds: int) -> None:
        self.rounds_at_step = rounds
        self.clipped, self.clipped_before = False, self.clipped

    def buckets(self, buckets: Iterable[Bucket]) -> list[Bucket]:
        """Those that this optimizer updates. It updates all of a bucket or none of it."""
        return [bucket for bucket in buckets if id(bucket.params[0]) in self.stepped]

    def shipments(self, shipments: Iterable[Shipment]) -> list[Shipment]:
        return [each for each in shipments if id(each.bucket.params[0]) in self.stepped]

    def gradient_bytes(self) -> int:
        return sum(param.nbytes for _, param in self.named_params() if param.requires_grad)

    def group_params(self) -> list[Tensor]:
        optimizer = self.optimizer()
        groups = [] if optimizer is None else optimizer.param_groups
        return [*chain.from_iterable(group["params"] for group in groups)]

    def named_params(self) -> list[tuple[str, Tensor]]:
        """The model's parameters, then the optimizer's others."""
        named: dict[int, tuple[str, Tensor]] = {}
        for name, param in self.model.named_parameters() if self.model is not None else ():
            named[id(param)] = (name, param)
        for index, tensor in enumerate(self.group_params()):
            named.setdefault(id(tensor), (f"the optimizer's parameter {index}", tensor))
        return list(named.values())

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Those that follow rank 0."""
        named = () if self.model is None else self.model.named_buffers()
        local = ddp.local_buffers()
        return [(name, buffer) for name, buffer in named if id(buffer) not in local]

    def has_changed(self) -> bool:
        """Whether the optimizer has other parameters than it had."""
        params = self.group_params()
        if len(params) == len(self._checked) and all(map(operator.is_, params, self._checked)):
            return False
        return bool(params) and set(map(id, params)) != self.stepped


def plain_options(options: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """The hyperparameters in `options` that can be compared between ranks without a wait."""
    plain = {}
    for name in getattr(optimizer, "defaults", ("lr",)):  # wrappers may have none
        value = options.get(name)
        values = value if isinstance(value, tuple | list) else (value,)
        numbers = [v.tolist() if isinstance(v, Tensor) and v.is_cpu else v for v in values]
        if all(isinstance(number, int | float | list | None) for number in numbers):
            plain[name] = tuple(numbers) if values is value else numbers[0]
    return plain
