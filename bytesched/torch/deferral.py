"""Decides which part of a `step()` can wait for its gradients, and sets the guards for it."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from bytesched.torch import guard
from bytesched.torch.member import Member
from bytesched.torch.session import Session
from bytesched.torch.shipment import Shipment
from bytesched.torch.updates import Update, state_is_exposed, table_is_exposed

DEFERRING_S = 2e-5  # about what it costs to defer the update of one tensor


def defer_step(session: Session, member: Member) -> bool:
    """Update what has arrived and defer the rest. Returns False if a whole step is due instead."""
    settler, optimizer = session.settler, member.require_optimizer()
    shipments = member.shipments(settler.pending)
    settler.wait_all("other", [s for s in shipments if s.update is not None or s.zeroed])
    # Waiting as long as deferring would take costs at most as much again, and often saves it.
    late = [shipment for shipment in shipments if not shipment.arrival.done]
    tensors = sum(len(shipment.grads) for shipment in late)
    settler.block(
        lambda: all(s.arrival.done for s in late), "a step", "other", DEFERRING_S * tensors
    )
    settler.settle_arrived()
    if not member.shipments(settler.pending):
        return False
    if table_is_exposed(optimizer):
        settler.wait_all("alias", shipments)
        return False

    slots = session.layout.slots
    work: list[tuple[int, Tensor, Tensor]] = []
    for index, group in enumerate(optimizer.param_groups):
        for param in group["params"]:
            if (grad := param.grad) is not None:
                work.append((index, param, grad))
                shipment = slots[id(param)].shipment
                if shipment is None or shipment.grads[slots[id(param)].place] is not grad:
                    # The script has put another tensor there, and is free to change it later.
                    settler.wait_all("gradients", [shipment] if shipment else [])
                    guard.settle([grad, param])

    update = Update(optimizer, partial(session.synchronize, "weights"))
    exposed: dict[Shipment, None] = {}
    for index, param, grad in work:
        slot = slots[id(param)]
        if (shipment := slot.shipment) is not None:
            shipment.update = update
            shipment.weights[id(param)] = param
            if slot.is_exposed() or state_is_exposed(update.state, param):
                exposed[shipment] = None
        update.add(shipment, index, param, grad)
    for shipment in update.work:
        if shipment is not None and not guard.protect(shipment.weights.values(), shipment):
            exposed[shipment] = None
    update.defer()
    settler.update_now(update)
    settler.wait_all("alias", list(exposed))
    member.overlapped_steps += bool(update.work)
    return True
