"""Tensors on the transports."""

from collections.abc import Hashable

from torch import Tensor

from bytesched.arrays import tensor_view
from bytesched.comm import Plan, Reduction, World


def reduce(job: World, key: Hashable, source: Tensor | None, out: Tensor, plan: Plan) -> Reduction:
    """Start a reduction of flat tensors. See `World.reduce`."""
    return job.reduce(key, None if source is None else tensor_view(source), tensor_view(out), plan)
