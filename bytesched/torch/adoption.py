"""Taking on an optimizer's parameters: at wrap time, and again when its groups change."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn.parameter import is_lazy

from bytesched.errors import UsageError
from bytesched.torch import _private, ddp, guard, replicate, wire
from bytesched.torch.buckets import memory_order
from bytesched.torch.buffers import models_with_buffers, note_views
from bytesched.torch.member import Member, plain_options

if TYPE_CHECKING:
    from bytesched.torch.session import Session

WRAPPING = "wrapping the optimizer"


def adopt(session: Session, member: Member) -> None:
    """Check that the ranks agree, and give them rank 0's values. All ranks call it."""
    job, layout = session.job, session.layout
    is_new = member not in layout.members
    with guard.lock:
        session.drain()
        named = member.named_params()
        buffers = member.named_buffers()
        for name, tensor in (*named, *buffers):
            if is_lazy(tensor) or tensor.is_meta:
                raise UsageError(
                    f"{name} has no values yet. Materialise the model, with one forward pass "
                    "for lazy modules, before wrapping the optimizer."
                )
        replicate.require_same(job, _facts(member, named, buffers))
        wire.prepare(job, [param for _, param in named], member.settings, session.quiesce)

        # Garbage collection runs at different times on different ranks.
        numbers = {other.number for other in layout.members}
        alive = job.gather(job.channel(), numbers - set(layout.dead_members()), WRAPPING)
        session.drop(numbers - set.intersection(*alive))

        with _private.plain_context():
            tensors = [param for _, param in named if is_new or id(param) not in layout.slots]
            replicate.copy_tensors(job, tensors + [buffer for _, buffer in buffers], 0)
            if is_new:
                replicate.copy_optimizer(job, member.require_optimizer(), 0)
        orders = replicate.from_rank(job, [memory_order(p) for _, p in named], 0, WRAPPING)
        layout.add(member, named, orders)
        if member.shards is not None:
            slots = [layout.slots[id(param)] for param in member.group_params()]
            try:
                member.shards.adopt(member.number, slots)
            except UsageError:
                session.drop({member.number})
                raise
        if is_new:
            member.rounds_at_step = session.rounds
        if buffers and member.model is not None:
            models_with_buffers.add(member.model)
            note_views(buffer for _, buffer in buffers)
        session.prepare()


def follow_changes(session: Session, member: Member) -> None:
    """Follow a script that changed the wrapped optimizer's groups behind our back."""
    if member.has_changed():
        known = set(session.layout.slots)
        ddp.schedule(member.group_params(), None)
        adopt(session, member)
        for key, slot in session.layout.slots.items():
            if key not in known and slot.bucket is not None:
                slot.bucket.unsynced = True


def _facts(
    member: Member, named: list[tuple[str, Tensor]], buffers: list[tuple[str, Tensor]]
) -> list[tuple[str, str]]:
    optimizer = member.require_optimizer()
    settings = dataclasses.asdict(member.settings)
    del settings["timeline"]
    facts = [(f"the setting {name}", f"is {value}") for name, value in settings.items()]
    facts.append(("the optimizer", f"is {type(optimizer).__name__}"))
    # The constructor's arguments only: the groups may differ where rank 0 alone has resumed.
    defaults = plain_options(getattr(optimizer, "defaults", {}), optimizer)
    facts += [
        ("the learning rate (lr)" if name == "lr" else f"the optimizer's {name}", f"is {value}")
        for name, value in defaults.items()
        if value is not None and value is not False  # loading a state adds such defaults
    ]
    group_of = {
        id(param): index
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    for name, tensor in (*named, *buffers):
        what = f"has shape {tuple(tensor.shape)}, type {tensor.dtype} on {tensor.device.type}"
        what += "" if tensor.requires_grad else ", needs no gradient"
        what += f", in group {group_of[id(tensor)]}" if id(tensor) in group_of else ""
        facts.append((name, what))
    return facts
