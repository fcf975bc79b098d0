"""Buffers follow rank 0: each round brings its values, to be written at their next use."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from bytesched.comm import Plan, World
from bytesched.torch import _private, guard, wire
from bytesched.torch.replicate import as_bytes, from_bytes, overwrite

Place = tuple[MutableMapping[str, Any], str]  # a module's table of buffers, and a name in it


def buffer_places(models: Iterable[nn.Module]) -> list[Place]:
    modules = {id(module): module for model in models for module in model.modules()}
    tables = map(_private.buffer_table, modules.values())
    return [(table, name) for table in tables for name, _ in table.items()]


class BufferSync:
    """One broadcast. The lowest rank that `offers` its values leads."""

    def __init__(self, job: World, key: Hashable, places: list[Place], offers: bool) -> None:
        self._places = [place for place in places if _is_dense(place[0][place[1]])]
        self._buffers: list[Tensor] = [table[name] for table, name in self._places]
        self._sizes = [buffer.numel() * buffer.itemsize for buffer in self._buffers]
        self._flat = torch.empty(sum(self._sizes), dtype=torch.uint8)
        if offers and self._buffers:
            torch.cat([as_bytes(buffer).cpu() for buffer in self._buffers], out=self._flat)
        plan = Plan("the model's buffers", "first", owner=0 if len(self._flat) < 1 << 20 else None)
        self.transfer = wire.reduce(job, key, self._flat if offers else None, self._flat, plan)
        if offers and job.rank == 0:
            self._buffers = []

    def defer(self) -> None:
        """Write the buffers at their next use, or now if such a use could go unseen."""
        seen = not any(_private.has_alias(b) or _private.native_holders(b) for b in self._buffers)
        if self.transfer.done or not (seen and guard.protect(self._buffers, self)):
            self.settle()

    def touched(self, tensor: Tensor, func: Any) -> bool:
        self.settle()
        return False

    def settle(self) -> None:
        with guard.lock:
            if self._buffers:
                self.transfer.wait()
            buffers, self._buffers = self._buffers, []
            parts = self._flat.split(self._sizes) if buffers else ()
            with _private.plain_context():
                replaced: dict[int, Tensor] = {}
                for (table, name), buffer, part in zip(self._places, buffers, parts, strict=False):
                    if not _private.native_holders(buffer):
                        overwrite(buffer, from_bytes(part, buffer))
                    elif table[name] is buffer and not torch.equal(as_bytes(buffer).cpu(), part):
                        # Autograd may have saved it for a backward pass that is still to come.
                        value = torch.empty_like(buffer).copy_(from_bytes(part, buffer))
                        table[name] = replaced.setdefault(id(buffer), value)
            guard.release(buffers, self)


def _is_dense(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
