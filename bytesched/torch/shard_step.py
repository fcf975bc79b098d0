"""`step()` under `shard_optimizer`: each rank updates its pieces, and sends the new weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bytesched.comm import Plan, Reduction, Transfer, World
from bytesched.errors import UsageError
from bytesched.signals import UNDISTURBED
from bytesched.torch import _private, guard, wire
from bytesched.torch.buckets import Bucket
from bytesched.torch.forms import AFTER_PUSHES
from bytesched.torch.member import Member
from bytesched.torch.session import Session
from bytesched.torch.shard_forms import Scattered
from bytesched.torch.shard_split import Split
from bytesched.torch.shard_state import Shards, require_shardable
from bytesched.torch.shipment import Shipment, Stage


def step(session: Session, member: Member) -> None:
    """Update this rank's pieces, between the optimizer's hooks. All ranks are inside `step()`."""
    optimizer = member.require_optimizer()
    require_shardable(optimizer)
    guard.arm()
    Optimizer.profile_hook_step(lambda *_, **__: _step(session, member))(optimizer)


def _step(session: Session, member: Member) -> None:
    shards, settler, optimizer = member.shards, session.settler, member.require_optimizer()
    assert shards is not None
    settler.wait_all("other", [each for each in member.shipments(settler.pending) if each.weights])
    # From here on no handler can ask for a checkpoint, which the peers are about to change.
    with UNDISTURBED, _private.plain_context():
        key = ("weights", member.number, shards.edition)
        _commit(session, member, key)
        shards.take_over(optimizer)
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        todo = [_Task(session, shards, bucket) for bucket in _buckets(session, member)]
        exposed = []
        while todo:
            settler.block(lambda: any(task.is_ready for task in todo), todo[0].bucket.name, "other")
            task = next(task for task in todo if task.is_ready)
            todo.remove(task)
            weights = Weights(session, task.bucket, task.split)
            task.update(optimizer, groups, weights)
            if not weights.send((key, task.bucket.slots[0].number)):
                exposed.append(weights)
        shards.publish()
        _unscale(optimizer, member)
    settler.wait_all("alias", exposed)
    member.overlapped_steps += any(each.weights for each in settler.pending)
    _private.mark_stepped(optimizer)
    guard.arm()


def _commit(session: Session, member: Member, key: Hashable) -> None:
    """Wait until no rank can read the state any more, and check that all will update the same."""
    slots = [session.layout.slots[id(param)] for param in member.group_params()]
    idle = {slot.number for slot in slots if slot.param.grad is None}
    gather = session.job.gather_async(key, (session.layout.digest, idle), "a step")
    session.settler.block_on(gather)
    digests, idles = zip(*gather.objects(), strict=True)
    for rank, theirs in enumerate(idles):
        if theirs != idles[0]:
            slot = next(slot for slot in slots if slot.number in theirs ^ idles[0])
            has, lacks = (0, rank) if slot.number in theirs else (rank, 0)
            raise UsageError(
                f"{slot.name} has a gradient on rank {has}, but none on rank {lacks}. With "
                "shard_optimizer, change gradients in the same way on every rank."
            )
    if len(set(digests)) > 1:  # a pass that sent nothing has renewed some rank's buckets
        session.prepare()


def _buckets(session: Session, member: Member) -> list[Bucket]:
    """Those with something to update, in order of use."""
    buckets = member.buckets(session.layout.buckets)
    for param in member.group_params():
        slot = session.layout.slots[id(param)]
        if slot.bucket is None and param.grad is not None:  # frozen, with a gradient set by hand
            buckets.append(Bucket(0, [slot], member.settings, param.nbytes, 1))
            slot.bucket = None
    return [bucket for bucket in buckets if any(p.grad is not None for p in bucket.params)]


def _unscale(optimizer: Optimizer, member: Member) -> None:
    """A fused optimizer leaves the gradients unscaled for GradScaler; it saw only copies."""
    scale, found_inf = vars(optimizer).get("grad_scale"), vars(optimizer).get("found_inf")
    if scale is not None and not found_inf:
        for grad in (param.grad for param in member.group_params() if param.grad is not None):
            guard.settle([grad])
            grad.div_(scale.to(grad.device))


class _Task:
    """The update of this rank's pieces of one bucket."""

    def __init__(self, session: Session, shards: Shards, bucket: Bucket) -> None:
        self.bucket, self._shards, self._session = bucket, shards, session
        is_ours = bucket.split is not None and bucket.split.ownership is shards.ownership
        self.split = (
            bucket.split if bucket.split and is_ours else Split(shards.ownership, bucket.slots)
        )
        self._form: Scattered | None = None  # set if the gradients are the mean that it holds
        self._scale: float | None = None
        self._gate: Transfer | None = None
        if (shipment := bucket.shipment) is None:
            return
        shipment.round.resolved.wait()
        if is_ours and isinstance(shipment.final, Scattered) and _is_as_sent(shipment):
            self._form, self._scale = shipment.final, shipment.scale
            self._gate = shipment.final.pushed
        else:
            shipment.demand()
            self._gate = shipment.arrival

    @property
    def is_ready(self) -> bool:
        return self._gate is None or self._gate.done

    def update(self, optimizer: Optimizer, groups: dict[int, Any], weights: Weights) -> None:
        if self._gate is not None:
            self._gate.wait()
        rank, split = self._session.job.rank, self.split
        if rank not in split.pieces:
            return
        ours: dict[int, dict[str, Any]] = {}
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        values = split.divide(weights.parts[rank], rank)
        for piece, value, grad in zip(split.pieces[rank], values, self._grads(rank), strict=True):
            if grad is None:
                continue
            group = groups[id(piece.slot.param)]
            # These write to the gradient, which the peers or the script may still read.
            writes = group.get("nesterov") or "grad_scale" in vars(optimizer)
            value = value.detach()
            value.grad = grad.clone() if writes else grad
            ours.setdefault(id(group), {**group, "params": []})["params"].append(value)
            state[value] = self._shards.local.setdefault(piece.slot.number, {})
        if ours:
            _private.stand_in(optimizer, list(ours.values()), state)()

    def _grads(self, rank: int) -> list[Tensor | None]:
        pieces = self.split.pieces[rank]
        grads = [piece.slot.param.grad for piece in pieces]
        if self._form is None:
            guard.settle(grads)
            return [
                None if grad is None else slot.flatten(grad.to_dense())[start:stop]
                for grad, (slot, start, stop) in zip(grads, pieces, strict=True)
            ]
        mean = self._form.mean
        assert mean is not None
        means = self.split.divide(mean if self._scale is None else mean * self._scale, rank)
        return [None if grad is None else part for grad, part in zip(grads, means, strict=True)]


def _is_as_sent(shipment: Shipment) -> bool:
    """Whether each gradient is the mean that is on its way, perhaps clipped, or else None."""
    return not shipment.zeroed and all(
        slot.number not in shipment.round.sparse
        and (slot.param.grad is None or slot.param.grad is grad)
        for slot, grad in zip(shipment.bucket.slots, shipment.grads, strict=True)
    )


class Weights(Shipment):
    """One bucket's new weights, on their way from their owners.

    A large parameter is sent from, and lands in, its own memory: until the last part has come, and
    this rank's has left, every use of it waits.
    """

    def __init__(self, session: Session, bucket: Bucket, split: Split) -> None:
        self.bucket, self._split, self._wait = bucket, split, session.settler.wait
        self._job: World = session.job
        self._settler = session.settler
        self.stage, self.arrival = Stage.SEALED, session.job.promise(bucket.name)
        self.grads, self.zeroed, self.update, self.final = [], [], None, None
        self.weights = {id(param): param for param in bucket.params}
        for slot in bucket.slots:
            if slot.dtype != slot.param.dtype:
                raise UsageError(
                    f"shard_optimizer cannot update {slot.name}, whose grad_dtype is not its dtype."
                )
        self._exposed = any(slot.is_exposed() for slot in bucket.slots)  # before our own aliases
        flats = [slot.flatten(slot.param) for slot in bucket.slots]
        self._flat = flats[0] if len(flats) == 1 else torch.cat(flats)
        self.parts = {
            owner: split.take(self._flat, owner) for owner in split.owners(self._job.rank)
        }

    def send(self, key: Any) -> bool:  # type: ignore[override]
        """Exchange the parts. Returns False if the weights cannot be guarded meanwhile."""
        job, bucket = self._job, self.bucket
        torch.autograd.graph.increment_version([p for p in bucket.params if p.grad is not None])
        transfers = []
        for owner, part in self.parts.items():
            priority, cuts = bucket.priority + AFTER_PUSHES, bucket.cuts_of(len(part))
            plan = Plan(bucket.name, "first", priority, bucket.settings, cuts, owner=owner)
            source = part if owner == job.rank else None
            transfers.append(wire.reduce(job, (key, owner), source, part, plan))
        _end_after(transfers, self.arrival)
        self._settler.pending.append(self)
        return guard.protect(bucket.params, self) and not self._exposed

    def demand(self) -> None:
        """Weights come unasked."""

    def deliver(self) -> None:
        for owner, part in self.parts.items():
            self._split.put(self._flat, owner, part)
        params = self.bucket.params
        if len(params) > 1 or self._flat.data_ptr() != params[0].data_ptr():
            _private.copy_each([param.data for param in params], self.bucket.views(self._flat))

    def finish(self) -> None:
        guard.release(self.weights.values(), self)
        self.stage, self.weights, self.parts = Stage.SETTLED, {}, {}
        del self._flat
        gradients = self.bucket.shipment
        if gradients is not None and isinstance(gradients.final, Scattered):
            gradients.final.drop_if_unwanted()


def _end_after(transfers: list[Reduction], promise: Transfer) -> None:
    while transfers and transfers[-1].done:
        if (error := transfers.pop().error) is not None:
            return promise.fail(error)
    if transfers:
        transfers[-1].add_done_callback(lambda _: _end_after(transfers, promise))
    else:
        promise.release()
