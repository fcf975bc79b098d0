"""Buffers follow rank 0: each round brings its values, to be written at their next use.

Small ones travel together. A large one travels only if some rank's copy differs, so that a
constant table or mask costs no bytes. One whose shape or type is not rank 0's stays as it is.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from bytesched.comm import Gather, Plan, Transfer, World
from bytesched.signals import UNDISTURBED
from bytesched.torch import _private, guard, wire
from bytesched.torch.replicate import as_bytes, from_bytes, overwrite

LARGE_BYTES = 128 << 10

Place = MutableMapping[str, Any]  # a module's table of buffers
Label = tuple[int, str, tuple[int, ...], torch.dtype]  # its place, name, shape and type

# Those that had buffers when they were wrapped, which is so on all ranks or on none.
models_with_buffers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


_scripted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_private.on_script_module(_scripted.add)


def _is_scripted(buffer: Tensor) -> bool:
    """Whether a TorchScript module holds it too, and would not see it replaced."""
    tables = map(_private.buffer_table, _scripted)
    return any(held is buffer for table in tables for _, held in table.items())


def buffer_places(model: nn.Module) -> list[Place]:
    return list(map(_private.buffer_table, model.modules())) if model in models_with_buffers else []


_originals = WeakIdKeyDictionary()  # for each buffer that stands in for one which a graph held
_viewed = WeakIdKeyDictionary()  # buffers of which the script, not a graph, holds a view


def note_views(buffers: Iterable[Tensor]) -> None:
    """Call this where no graph is waiting for its backward pass."""
    for buffer in buffers:
        held = buffer.layout == torch.strided and _private.native_holders(buffer)
        if held and _private.has_alias(buffer):
            _viewed[buffer] = True


def put_back(model: nn.Module | None) -> None:
    """Return to the buffers that the script may have kept. No graph outlives its model's step."""
    if model is None or not _originals:
        return
    with guard.lock, _private.plain_context():
        for table in buffer_places(model):
            guard.settle(buffer for _, buffer in table.items())
            for name, buffer in table.items():
                original = None if buffer is None else _originals.get(buffer)
                if original is not None and original.shape == buffer.shape:
                    overwrite(original, buffer)
                    table[name] = original
                    note_views([original])


class Offer(NamedTuple):
    """What a rank tells its peers."""

    digests: dict[Label, bytes | None]  # of its large buffers; None for one on a GPU
    groups: list[tuple[list[Label], np.ndarray]] | None  # its small ones, if it may lead


class BufferSync:
    """One broadcast. The lowest rank that `offers` its values leads."""

    def __init__(self, job: World, key: Hashable, places: list[Place], offers: bool) -> None:
        self._job, self._key, self._places = job, key, places
        self._buffers: dict[Label, Tensor] = {
            (index, name, tuple(buffer.shape), buffer.dtype): buffer
            for index, table in enumerate(places)
            for name, buffer in table.items()
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
        }
        self._groups: list[tuple[list[Label], np.ndarray]] = []  # the leader's
        self._large: dict[Label, Tensor] = {}  # as bytes: this rank's, and then the leader's
        self.transfer = job.promise("the model's buffers")
        gather = job.gather_async(key, self._offer(offers), self.transfer.name)
        if offers and job.rank == 0:
            self._buffers = {}
        self._due: list[Transfer] = []
        gather.add_done_callback(self._on_offers)

    def _offer(self, offers: bool) -> Offer:
        digests: dict[Label, bytes | None] = {}
        small: defaultdict[Hashable, list[Label]] = defaultdict(list)
        for label, buffer in self._buffers.items():
            if buffer.nbytes >= LARGE_BYTES:
                data = as_bytes(buffer)
                # After `numpy()`, the script could no longer resize it.
                on_host = np.from_dlpack(data).data if data.is_cpu else None
                digests[label] = None if on_host is None else xxhash.xxh3_128_digest(on_host)
                if offers:
                    self._large[label] = data.to("cpu", copy=True)
            elif offers:
                small[buffer.dtype, buffer.device].append(label)
        groups = []
        for labels in small.values():
            flat = torch.cat([self._buffers[label].reshape(-1) for label in labels])
            groups.append((labels, as_bytes(flat).cpu().numpy()))
        return Offer(digests, groups if offers else None)

    def _on_offers(self, gather: Gather) -> None:
        """On the progress thread."""
        if gather.error is not None:
            return self.transfer.fail(gather.error)
        offers: list[Offer] = gather.objects()
        mine, self._large = self._large, {}
        leader = next((rank for rank, offer in enumerate(offers) if offer.groups is not None), None)
        if leader is not None:
            self._groups = offers[leader].groups or []
            leads = leader == self._job.rank
            for index, (label, digest) in enumerate(offers[leader].digests.items()):
                if digest is None or any(o.digests.get(label, digest) != digest for o in offers):
                    nbytes = torch.Size(label[2]).numel() * label[3].itemsize
                    flat = mine[label] if leads else torch.empty(nbytes, dtype=torch.uint8)
                    self._large[label], plan = flat, Plan(self.transfer.name, "first")
                    key = (self._key, index)
                    self._due.append(
                        wire.reduce(self._job, key, flat if leads else None, flat, plan)
                    )
        self._on_large(gather)

    def _on_large(self, ended: Transfer) -> None:
        if ended.error is not None:
            self.transfer.fail(ended.error)
        elif self._due:
            self._due.pop().add_done_callback(self._on_large)
        else:
            self.transfer.release()

    def defer(self) -> None:
        """Write the buffers at their next use, or now if such a use could go unseen."""
        buffers = self._buffers.values()
        seen = not any(_private.has_alias(b) or _private.native_holders(b) for b in buffers)
        if self.transfer.done or not (seen and guard.protect(buffers, self)):
            self.settle()

    def touched(self, tensor: Tensor, func: Any) -> bool:
        self.settle()
        return False

    def settle(self) -> None:
        with guard.lock:
            if self._buffers:
                self.transfer.wait()
            buffers, self._buffers = self._buffers, {}
            with UNDISTURBED, _private.plain_context():
                if buffers:
                    self._write(buffers)
                guard.release(buffers.values(), self)

    def _write(self, buffers: dict[Label, Tensor]) -> None:
        values: dict[Label, Tensor] = {}
        for labels, data in self._groups:
            sizes = [torch.Size(label[2]).numel() for label in labels]
            flat = torch.tensor(data) if len(data) else torch.empty(0, dtype=torch.uint8)
            device = next((buffers[label].device for label in labels if label in buffers), None)
            parts = flat.to(device).view(labels[0][3]).split(sizes)
            values.update(zip(labels, parts, strict=True))
        for label in self._large.keys() & buffers.keys():
            values[label] = from_bytes(self._large[label], buffers[label])
        replaced: dict[int, Tensor] = {}
        for label in values.keys() & buffers.keys():
            place, name, shape, _ = label
            table, buffer, value = self._places[place], buffers[label], values[label].view(shape)
            if not _private.native_holders(buffer) or buffer in _viewed or _is_scripted(buffer):
                overwrite(buffer, value)
            elif table[name] is buffer and not torch.equal(buffer, value.to(buffer.device)):
                # Autograd may have saved it for a backward pass that is still to come.
                table[name] = replaced.setdefault(id(buffer), torch.empty_like(buffer).copy_(value))
                _originals[table[name]] = _originals.get(buffer, buffer)
