"""Where to cut a captured graph, so that it needs its weights a few at a time.

A cut has the meaning of a graph break. It goes just before the first use of a weight, where
little is alive: between the residual blocks of a network, say.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from torch import SymInt, Tensor, fx

from bytesched.torch import _private

# Calls that change the thread's state. PyTorch carries grad mode and autocast over a cut, no more.
_CARRIED = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}
_OPENS = re.compile(r"_enter_|_increment_nesting|_hooks_disable|^_exchange_device")
_CLOSES = re.compile(r"_exit_|_decrement_nesting|_hooks_enable|^_maybe_exchange_device")
_TOGGLES = re.compile(r"^_?set_|^_sdpa_kernel")


def assign(graph: fx.Graph, weights: Mapping[fx.Node, int], piece_bytes: int) -> dict[fx.Node, int]:
    """The piece of each operation. `weights` are the inputs that count, with their bytes."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    index = {node: position for position, node in enumerate(nodes)}
    first_used = [0] * len(nodes)
    for weight, nbytes in weights.items():
        if uses := [index[user] for user in weight.users if user in index]:
            first_used[min(uses)] += nbytes
    before = [0, *accumulate(first_used)]
    options = [
        (position, alive)
        for position, alive in _safe_places(nodes, index)
        if first_used[position] and alive
    ]
    starts, done = set(), 0
    while later := [option for option in options if before[option[0]] - done >= piece_bytes / 2]:
        near = [option for option in later if before[option[0]] - done <= 1.5 * piece_bytes]
        start, _ = min(
            near or later[:1], key=lambda o: (o[1], abs(before[o[0]] - done - piece_bytes))
        )
        starts.add(start)
        done = before[start]
    pieces = accumulate(int(position in starts) for position in range(len(nodes)))
    return dict(zip(nodes, pieces, strict=True))


def _safe_places(nodes: list[fx.Node], index: Mapping[fx.Node, int]) -> Iterator[tuple[int, int]]:
    """Each position that a cut can come before, and how many elements would cross it."""
    last_write = {
        storage: position for position, node in enumerate(nodes) for storage in _written(node)
    }
    alive: dict[fx.Node, int] = {}  # the position of its last use
    depth, toggled = 0, Counter[str]()
    for position, node in enumerate(nodes):
        alive = {value: last for value, last in alive.items() if last >= position}
        values = [_private.traced_value(value) for value in alive]
        tensors = [value for value in values if isinstance(value, Tensor)]
        if (
            not depth
            and not any(count % 2 for count in toggled.values())
            and all(isinstance(value, Tensor | SymInt) for value in values)
            # The piece before may save it for its backward pass, or return it as a view.
            and all(last_write.get(_private.storage_id(t), -1) < position for t in tensors)
        ):
            yield position, sum(map(_private.traced_numel, tensors))
        name = getattr(node.target, "__name__", "")
        if name in _CARRIED:
            continue
        depth += bool(_OPENS.search(name)) - bool(_CLOSES.search(name))
        if _TOGGLES.search(name):
            toggled[name] += 1
        if node.users:
            alive[node] = max(index.get(user, len(nodes)) for user in node.users)


def _written(node: fx.Node) -> Iterator[int]:
    """The storages that `node` may write: it returns them or nothing, and some node wrote them."""
    result = _private.traced_value(node)
    for value in map(_private.traced_value, node.all_input_nodes):
        if isinstance(value, Tensor) and _private.version(value):
            storage = _private.storage_id(value)
            if not isinstance(result, Tensor) or _private.storage_id(result) == storage:
                yield storage
