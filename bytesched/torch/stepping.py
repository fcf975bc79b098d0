"""`step()` and `join()`: where ranks meet outside a backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from bytesched.comm import World, world
from bytesched.errors import UsageError
from bytesched.torch import (
    _private,
    adoption,
    cuda_graphs,
    deferral,
    guard,
    replicate,
    scalers,
    shard_step,
)
from bytesched.torch.buckets import Bucket
from bytesched.torch.buffers import put_back
from bytesched.torch.member import Member, plain_options
from bytesched.torch.records import Kind, Record, common_kind
from bytesched.torch.session import Session, session
from bytesched.torch.updates import PER_TENSOR, can_defer

Closure = Callable[[], Any] | None


def whole_step(optimizer: Optimizer, closure: Closure, args: Any, kwargs: Any) -> Any:
    given: Any = () if closure is None and not args else (closure, *args)
    return optimizer.step(*given, **kwargs)


def step(session: Session, member: Member, closure: Closure, args: Any, kwargs: Any) -> Any:
    if session.in_pass:
        raise UsageError(
            "step() was called during a backward pass, where gradients have not been averaged "
            "yet. Call it after backward(): each update still runs as its gradient arrives."
        )
    if cuda_graphs.is_capturing():
        raise cuda_graphs.refusal("step()")
    optimizer = member.require_optimizer()
    shards = member.shards is not None and not session.joining
    defers = shards or (can_defer(optimizer) and not args and not kwargs)
    loss = None
    if closure is not None and not defers:
        with guard.lock:
            adoption.follow_changes(session, member)
            session.synchronize("optimizer")
        loss = whole_step(optimizer, _averaging(session, member, closure), args, kwargs)
        with guard.lock, _private.unguarded():
            _announce(session, member)
    else:
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with guard.lock:
            with _private.unguarded():
                adoption.follow_changes(session, member)
                catch_up(session, member)
                _announce(session, member)
                deferred = defers and not shards and deferral.defer_step(session, member)
            if shards:
                shard_step.step(session, member)
            elif deferred:
                _private.mark_stepped(optimizer)
            else:
                session.settler.wait_all("optimizer", member.shipments(session.settler.pending))
                guard.arm()
                result = whole_step(optimizer, None, args, kwargs)
                loss = result if closure is None else loss
    put_back(member.model)
    member.end_step(session.rounds)
    session.habits.step()
    session.leave()
    return loss


def obey_pilot(job: World, session: Session | None) -> None:
    """Take the settings that `bytesched tune` wants tried. Called after each step."""
    if job.pilot is not None and (changes := job.pilot()) and session is not None:
        session.layout.change_settings(changes)
        job.configure(session.layout.members[-1].settings)


def catch_up(session: Session, member: Member) -> None:
    """Send the gradients that no round has.

    They come from `no_sync()` or were set by hand, or this rank's pass reached no parameter.
    """
    buckets = member.buckets(session.layout.buckets)
    fresh = _has_been_sent(member, buckets)
    if not fresh and session.rounds > member.rounds_at_step:  # those may have been another's
        if session.round is not None:
            session.settler.block_on(session.round.resolved)
        fresh = _has_been_sent(member, buckets)
        if not fresh and all(param.grad is None for param in member.group_params()):
            session.unsure = True  # a peer that has gradients will begin the round
            return
    unsynced = any(bucket.unsynced for bucket in buckets)
    if fresh and not unsynced:
        return
    with _private.plain_context():
        record = Record(Kind.ROUND, late=True, by_hand=not unsynced)
        session.prepare()
        for bucket in member.buckets(session.layout.buckets):
            bucket.unsynced |= not fresh
        session.close_round(session.open_round(session.next_key()), record)
    session.unsure = True


def _has_been_sent(member: Member, buckets: list[Bucket]) -> bool:
    return any(slot.round > member.rounds_at_step for bucket in buckets for slot in bucket.slots)


def _announce(session: Session, member: Member) -> None:
    """Tell the peers of this step. Only a rank that may have missed a round waits for theirs."""
    optimizer = member.require_optimizer()
    record = Record(Kind.STEP, digest=str(member.number).encode(), patient=session.unsure)
    if not session.joining:
        record.options = [plain_options(group, optimizer) for group in optimizer.param_groups]
    if session.round is not None and session.round.speaks_for_late_ranks():
        # They had nothing to clip or scale when the script did that here.
        session.synchronize()
        grads = (param.grad for param in member.group_params())
        record.gradients = [None if grad is None else grad.detach().cpu() for grad in grads]
    if not record.patient:
        return session.check_later(record)
    session.unsure = False
    for theirs in _meet(session, record):
        if theirs.gradients is not None and record.gradients is None:
            session.synchronize()
            for param, grad in zip(member.group_params(), theirs.gradients, strict=True):
                param.grad = None if grad is None else grad.to(param.device)
    session.may_be_mispaired = False


def _meet(session: Session, record: Record) -> list[Record]:
    """Publish `record`, and take part in the peers' rounds until they do something else."""
    while True:
        key = session.next_key()
        gather = session.publish(record)
        session.settler.block_on(gather)
        records = gather.objects()
        if common_kind(records) is not Kind.ROUND:
            return records
        if record.kind is Kind.STEP and session.may_be_mispaired:
            raise UsageError(
                f"rank {session.job.rank} ran a backward pass that reached no parameter, in a step "
                "that was skipped, so its next one was averaged with the wrong one of its peers. "
                "Give a rank that has no data a loss of zero."
            )
        record.followed += 1
        with _private.plain_context():
            session.follow(key, records, as_zero=record.kind is Kind.FOLLOW)


def _averaging(session: Session, member: Member, closure: Callable[[], Any]) -> Callable[[], Any]:
    """A closure that returns the mean loss, since optimizers such as LBFGS decide by it."""

    def averaged() -> Any:
        loss = closure()
        with guard.lock, _private.unguarded():
            catch_up(session, member)
            is_number = isinstance(loss, float) or (isinstance(loss, Tensor) and loss.numel() == 1)
            value = float(loss.detach() if isinstance(loss, Tensor) else loss) if is_number else 0.0
            records = _meet(session, Record(Kind.LOSS, loss=value, patient=True))
            member.rounds_at_step, session.unsure = session.rounds, False
            session.synchronize("optimizer")
        if not is_number or type(member.optimizer()) in PER_TENSOR:
            return loss
        mean = sum(record.loss for record in records) / len(records)
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

    return averaged


@contextlib.contextmanager
def join() -> Iterator[None]:
    if world().size == 1 or session().joining:
        yield
        return
    current = session()
    current.synchronize()
    for member in current.layout.members:
        if member.shards is not None and (optimizer := member.optimizer()) is not None:
            member.shards.hand_back(optimizer)
    current.joining = True
    try:
        yield
        with guard.lock, _private.plain_context():
            _outlast(current)
    finally:
        current.joining = False
    guard.disarm()


def _outlast(session: Session) -> None:
    """Count as zero until every rank has run out, then take the state of the last to do so."""
    session.drain()
    record = Record(Kind.FOLLOW, patient=True)
    while common_kind(records := _meet(session, record)) is not Kind.FOLLOW:
        record.followed += 1
        if common_kind(records) is Kind.STEP:
            obey_pilot(session.job, session)
    session.drain()
    session.unsure = False
    followed = [theirs.followed for theirs in records]
    job, root = session.job, followed.index(min(followed))
    optimizers = {member.number: member.optimizer() for member in session.layout.members}
    alive = [number for number, optimizer in optimizers.items() if optimizer is not None]
    everywhere = set(alive).intersection(*job.gather(job.channel(), alive, "leaving join()"))
    for member in session.layout.members:
        member.rounds_at_step = session.rounds
        optimizer = optimizers[member.number]
        # Also if none ran out: schedulers that an earlier join left apart have drifted by now.
        if member.number in everywhere and optimizer is not None:
            buffers = [buffer for _, buffer in member.named_buffers()]
            replicate.copy_tensors(job, [p for _, p in member.named_params()] + buffers, root)
            replicate.copy_optimizer(job, optimizer, root)
            scalers.copy_scaler(job, optimizer, root)
