"""Reads the autograd graph, before each backward pass, for gradients that have a cheaper form.

Whether factors are used changes the last bits of the mean, so it depends only on the graph, the
shapes and the number of ranks: never on timings, or on earlier steps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bytesched.torch import _private
from bytesched.torch.buckets import MAX_FUSION_BYTES, Bucket

MAX_TOKENS = 128  # over all ranks: rebuilding more costs more than a 10 Gb/s link saves
MIN_SAVING = 8  # how many times fewer bytes the factors must be

Edge = tuple[Any, int]  # a node, and which of its outputs


class Product(NamedTuple):
    factors: Tensor
    storage: Any  # of the product that autograd computed


def is_candidate(bucket: Bucket) -> bool:
    # At this size it has a bucket to itself, whatever the partition size.
    slot, settings = bucket.slots[0], bucket.settings
    return (
        2 * bucket.nbytes >= MAX_FUSION_BYTES
        and len(bucket.slots) == 1
        and slot.param.ndim == 2
        and slot.order is None
        and bucket.device.type == "cpu"
        and settings.encodings
        and settings.op == "push_pull"
    )


class Survey:
    """Hooks on one graph. `on_share` gets a tied embedding's early share when it is ready."""

    def __init__(
        self,
        roots: Sequence[Any],
        buckets: Sequence[Bucket],
        ranks: int,
        on_share: Callable[[Bucket, Tensor], None],
    ) -> None:
        self._ranks, self._on_share = ranks, on_share
        self._products: dict[Bucket, Product] = {}
        self._handles: dict[Bucket, Any] = {}
        feeders = _feeders(roots) if buckets else {}
        for bucket in buckets:
            edges = feeders.get(bucket.slots[0].node, [])
            others = [edge for edge in edges if edge[0].name() != "EmbeddingBackward0"]
            if len(others) == 1 and len(edges) > 1 and bucket.worth_sharing:
                node, index = others[0]
                self._handles[bucket] = node.register_hook(partial(self._share, bucket, index))
            elif len(others) == len(edges) == 1 and self._is_plain(bucket):
                transposed = edges[0][0].name() == "TBackward0"
                edges = feeders[edges[0][0]] if transposed else edges
                if len(edges) == 1:
                    self._watch_product(bucket, edges[0], transposed)

    def factors(self, bucket: Bucket) -> Tensor | None:
        """The factors of the bucket's gradient, if that is exactly the product that was seen."""
        product, grad = self._products.pop(bucket, None), bucket.params[0].grad
        if product is None or grad is None or not grad.is_contiguous():
            return None
        same = grad.data_ptr() == product.storage.data_ptr() and not _private.version(grad)
        return product.factors if same else None

    def has_product(self, bucket: Bucket) -> bool:
        return bucket in self._products

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._products.clear()

    @staticmethod
    def _is_plain(bucket: Bucket) -> bool:
        param = bucket.params[0]
        return (
            param.grad is None
            and param.dtype in (torch.float32, torch.float64)
            and not _private.has_tensor_hooks(param)
            and _private.post_accumulate_hooks(param) == 1
        )

    def _watch_product(self, bucket: Bucket, edge: Edge, transposed: bool) -> None:
        node, index = edge
        found = _private.product_input(node)
        if found is None or found[1] != index or found[0].layout != torch.strided:
            return
        rows, columns = bucket.params[0].shape
        tokens = len(found[0]) * self._ranks
        saves = MIN_SAVING * tokens * (rows + columns) <= 2 * rows * columns
        if 0 < tokens <= MAX_TOKENS and saves:
            hook = partial(self._product, bucket, found[0], index, transposed)
            self._handles[bucket] = node.register_hook(hook)

    def _product(
        self, bucket: Bucket, inputs: Tensor, index: int, transposed: bool, made: Any, given: Any
    ) -> None:
        product, output_grad = made[index], given[0]
        if product is None or not _private.is_only_hook(self._handles[bucket]):
            return
        if type(output_grad) is type(inputs.detach()) is Tensor and not output_grad.is_sparse:
            pair = [output_grad.detach(), inputs.detach()]
            factors = torch.cat(pair if transposed else pair[::-1], dim=1)
            plain = not torch.is_autocast_enabled("cpu") and factors.dtype == bucket.dtype
            if plain and factors.isfinite().all():
                self._products[bucket] = Product(factors, product.untyped_storage())

    def _share(self, bucket: Bucket, index: int, made: Any, given: Any) -> None:
        share, earlier = made[index], bucket.params[0].grad
        if type(share) is not Tensor or share.is_sparse or share.dtype != bucket.dtype:
            return
        if earlier is None:
            self._on_share(bucket, share.detach().contiguous())
        elif not earlier.is_sparse:
            self._on_share(bucket, (earlier.detach() + share.detach()).contiguous())


def leaves(roots: Sequence[Any]) -> list[Tensor]:
    """The tensors in which the graph accumulates gradients."""
    return [node.variable for node in _feeders(roots) if hasattr(node, "variable")]


def _feeders(roots: Sequence[Any]) -> dict[Any, list[Edge]]:
    """For each node of the graph, the edges along which it gets its gradient."""
    feeders: defaultdict[Any, list[Edge]] = defaultdict(list)
    stack: list[Any] = list(
        {root.grad_fn if isinstance(root, Tensor) else root.node for root in roots} - {None}
    )
    for root in stack:
        feeders[root] = [(root, -1)] * 2  # a root has a gradient of its own: never a sole feeder
    while stack:
        node = stack.pop()
        for index, (target, _) in enumerate(node.next_functions):
            if target is not None:
                if target not in feeders:
                    stack.append(target)
                feeders[target].append((node, index))
    return feeders
