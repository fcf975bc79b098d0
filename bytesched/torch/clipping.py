"""Clipping by norm that waits for the pushes alone; see `norms` for why its bits are steady."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bytesched.arrays import to_host
from bytesched.torch import _private, guard, norms, stepping
from bytesched.torch.buckets import Bucket
from bytesched.torch.member import Member
from bytesched.torch.session import Session


def clip(session: Session, member: Member, max_norm: float, error_if_nonfinite: bool) -> Tensor:
    with guard.lock, _private.plain_context():
        member.clipped = True
        if session.unsure and not member.no_sync_depth:
            stepping.catch_up(session, member)
        buckets = member.buckets(session.layout.buckets)
        measured = _measured_by_owners(session, buckets)
        sums = [part for parts in measured.values() for part in parts]
        for bucket in buckets:
            if bucket not in measured:
                if bucket.shipment is not None:
                    session.settler.wait(bucket.shipment, "clip")
                sums += _measure(bucket)
        dtype = functools.reduce(torch.promote_types, (b.dtype for b in buckets), torch.float32)
        total = torch.tensor(norms.norm(sums), dtype=dtype.to_real(), device="cpu")
        if error_if_nonfinite and not total.isfinite():
            raise RuntimeError(
                "The total norm of order 2.0 for gradients from `parameters` is non-finite, so it "
                "cannot be clipped. To scale them anyway, set `error_if_nonfinite=False`."
            )
        scale = torch.clamp(max_norm / (total + 1e-6), max=1.0)
        for bucket in buckets if scale != 1 else ():
            if bucket.shipment is not None:
                bucket.shipment.scale = scale
            elif grads := [param.grad for param in bucket.params if param.grad is not None]:
                _private.scale_each(grads, scale.to(bucket.device))
    session.leave()
    return total.to(buckets[0].device) if buckets else total


def _measured_by_owners(session: Session, buckets: list[Bucket]) -> dict[Bucket, list[np.ndarray]]:
    round = session.round
    untouched = [b for b in buckets if b.shipment is not None and b.shipment.is_untouched]
    if round is None or not round.clipping or not untouched:
        return {}
    session.settler.block(lambda: round.measured.done, round.measured.name, "clip")
    round.measured.wait()
    return {
        bucket: round.block_sums[bucket.index]
        for bucket in untouched
        if bucket.index in round.block_sums
        and not any(slot.number in round.sparse for slot in bucket.slots)
    }


def _measure(bucket: Bucket) -> Iterator[np.ndarray]:
    for slot in bucket.slots:
        if (grad := slot.param.grad) is not None:
            guard.settle([grad])  # the script may have moved it here from another parameter
            values = grad.coalesce().values().reshape(-1) if grad.is_sparse else slot.flatten(grad)
            yield norms.block_sums(norms.block_starts((0, len(values))), 0, to_host(values))
