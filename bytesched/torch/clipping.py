"""Clipping by norm that waits for the pushes alone; see `norms` for why its bits are steady."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bytesched.torch import _private, guard, norms, stepping, wire
from bytesched.torch.buckets import Bucket
from bytesched.torch.member import Member
from bytesched.torch.session import Session

SAME_NORM_EPSILONS = 256

Sums = list[np.ndarray]


def clip(session: Session, member: Member, max_norm: float, error_if_nonfinite: bool) -> Tensor:
    with guard.lock, _private.plain_context():
        member.clipped = True
        if session.unsure and not member.no_sync_depth:
            stepping.catch_up(session, member)
        buckets = member.buckets(session.layout.buckets)
        norm = norms.norm(_squares(session, buckets))
        dtype = functools.reduce(torch.promote_types, (b.dtype for b in buckets), torch.float32)
        total = torch.tensor(norm, dtype=dtype.to_real(), device="cpu")
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                "The total norm of order 2.0 for gradients from `parameters` is non-finite, so it "
                "cannot be clipped. To scale them anyway, set `error_if_nonfinite=False`."
            )
        scale = torch.clamp(max_norm / (total + 1e-6), max=1.0).item()
        for bucket in buckets if scale != 1 else ():
            if bucket.shipment is not None:
                bucket.shipment.scale = scale
            elif grads := [param.grad for param in bucket.params if param.grad is not None]:
                _private.scale_each(grads, scale)
        device = buckets[0].device if buckets else "cpu"
        result = torch.full((), total.item(), dtype=total.dtype, device=device)  # with no copy
    session.leave()
    return result


def _squares(session: Session, buckets: list[Bucket]) -> Sums:
    """The terms of the squared norm: the owners', unless the script has touched the gradients."""
    by_owners = _measured_by_owners(session, buckets)
    sums: Sums = []
    on_gpu: dict[Bucket, list[Tensor]] = {}
    for bucket in buckets:
        shipment = bucket.shipment
        if bucket in by_owners and shipment is not None and shipment.is_untouched:
            sums += by_owners[bucket]
            continue
        if shipment is not None:
            session.settler.wait(shipment, "clip")
        pieces = _pieces(bucket, by_owner=not session.joining)
        if wire.is_on_gpu(bucket.params[0]):
            on_gpu[bucket] = list(pieces)
        else:
            sums += map(norms.terms, pieces)
    terms = iter(wire.sums_of_squares([piece for pieces in on_gpu.values() for piece in pieces]))
    for bucket, pieces_there in on_gpu.items():
        mine = np.fromiter(terms, np.float64, len(pieces_there))
        # A GPU's sum depends on how the values are divided, so a rank that has only read its
        # gradients must take the owners' sum, as its peers do.
        theirs = by_owners.get(bucket, [mine])
        epsilon = torch.finfo(torch.promote_types(bucket.dtype, torch.float32)).eps
        same = math.isclose(
            norms.norm(theirs), norms.norm([mine]), rel_tol=SAME_NORM_EPSILONS * epsilon
        )
        sums += theirs if same else [mine]
    return sums


def _measured_by_owners(session: Session, buckets: list[Bucket]) -> dict[Bucket, Sums]:
    round = session.round
    if round is None or not round.clipping:
        return {}
    session.settler.block_on(round.measured, "clip")
    return {
        bucket: round.block_sums[bucket.index]
        for bucket in buckets
        if bucket.index in round.block_sums
        and not any(slot.number in round.sparse for slot in bucket.slots)
    }


def _pieces(bucket: Bucket, by_owner: bool) -> Iterator[Tensor]:
    """The bucket's gradients, flat, and divided as they are among a sharded optimizer's owners."""
    for slot in bucket.slots:
        if (grad := slot.param.grad) is None:
            continue
        guard.settle([grad])  # the script may have moved it here from another parameter
        if grad.is_sparse:
            yield grad.coalesce().values().reshape(-1)
        elif bucket.split is not None and by_owner:
            flat = slot.flatten(grad)
            yield from (flat[a:b] for _, a, b in bucket.split.ownership.pieces(slot).values())
        else:
            yield slot.flatten(grad)
