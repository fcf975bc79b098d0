"""Reverse-mode differentiation, with dependency counting.

A backward pass first counts the uses of every node and leaf. A leaf's gradient is complete when
its count reaches zero, and its watcher hears of it then, while earlier layers are still to do.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from bytesched.engine.dependency import ENGINE, Var
from bytesched.engine.table import Primitive, Rule
from bytesched.errors import UsageError
from bytesched.signals import UNDISTURBED

_ages = itertools.count()


class Cell(Var):
    """A variable with a plain array in it.

    Whoever has been handed that array may keep it, or a view of it. So an operation that changes
    a cell puts a new array in, and never writes into the old one.
    """

    __slots__ = ("data",)

    def __init__(self, data: Any = None) -> None:
        super().__init__()
        self.data = data


class Follower(Protocol):
    """Follows one backward pass, on the thread that runs it."""

    def gradient_ready(self, leaf: Leaf) -> None: ...
    def end(self) -> None: ...


class Watcher(Protocol):
    def follow(self, leaves: Sequence[Leaf]) -> Follower | None:
        """A pass begins that will reach these leaves, of any watcher, listed by first use."""


class Leaf:
    """Where a parameter's gradient gathers. `gradient.data` is None while there is none."""

    __slots__ = ("gradient", "on_use", "watcher")

    def __init__(self) -> None:
        self.gradient = Cell()
        self.watcher: Watcher | None = None
        # For the timeline: told what else an operation on the parameter reads, bar parameters.
        self.on_use: Callable[[Sequence[Var]], None] | None = None


class Node:
    """One call of a primitive, with what its gradient rules need."""

    __slots__ = ("age", "edges", "layouts", "name", "options", "primitive", "saved")

    def __init__(
        self, name: str, primitive: Primitive, options: dict[str, Any], edges: list[Edge]
    ) -> None:
        self.age = next(_ages)
        self.name = name
        self.primitive = primitive
        self.options = options
        self.edges = edges
        self.saved: tuple[Any, ...] | None = None
        self.layouts: dict[int, tuple[tuple[int, ...], Any]] = {}

    def save(self, output: Any, inputs: Sequence[Any]) -> None:
        self.layouts = {at: (inputs[at].shape, inputs[at].dtype) for at, _, _ in self.edges}
        self.saved = (
            output if self.primitive.keeps_output else None,
            *(inputs if self.primitive.keeps_inputs else [None] * len(inputs)),
        )

    def __lt__(self, other: Node) -> bool:
        return self.age > other.age  # the newest goes first, so the pass mirrors the forward one


Edge = tuple[int, Rule, Node | Leaf]  # an input's position, its rule, and where it came from


def backward(root: Node | Leaf, head: Any, retain_graph: bool) -> None:
    """Add to every leaf under `root` its gradient. The forward pass must have ended."""
    uses, leaves = _survey(root)
    watcher = next((leaf.watcher for leaf in leaves if leaf.watcher), None)
    follower = watcher.follow([leaf for leaf in leaves if leaf.watcher]) if watcher else None
    try:
        with UNDISTURBED:  # a peer that has finished this pass needs all of our gradients
            _propagate(root, head, uses, retain_graph, follower)
    except Exception:
        if follower:  # so that ranks agree on the gradients, if the script carries on
            follower.end()
        raise
    if follower:
        follower.end()


def _propagate(
    root: Node | Leaf,
    head: Any,
    uses: Counter[Node | Leaf],
    retain_graph: bool,
    follower: Follower | None,
) -> None:
    sums = {root: _Sum(head)}
    ready: list[Node] = []

    def complete(target: Node | Leaf) -> None:
        if isinstance(target, Node):
            heapq.heappush(ready, target)
        else:
            _deliver(sums.pop(target), target)
            if follower and target.watcher:
                follower.gradient_ready(target)

    complete(root)
    while ready:
        node = heapq.heappop(ready)
        node_head = sums.pop(node)
        # Leaves first: their gradients can travel while the others are computed.
        for position, rule, target in sorted(node.edges, key=lambda e: isinstance(e[2], Node)):
            _add_share(node, position, rule, node_head, sums.setdefault(target, _Sum()))
            uses[target] -= 1
            if not uses[target]:
                complete(target)
        if not retain_graph:
            node.saved = None


class _Sum(Cell):
    """The shares of one gradient that a pass has computed so far."""

    __slots__ = ("shared",)

    def __init__(self, data: Any = None) -> None:
        super().__init__(data)
        self.shared = True  # whether anything else may refer to the array


def _survey(root: Node | Leaf) -> tuple[Counter[Node | Leaf], list[Leaf]]:
    """Count the uses of all that is under `root`, and list the leaves by first use."""
    uses: Counter[Node | Leaf] = Counter()
    if isinstance(root, Leaf):
        return uses, [root]
    nodes = [root]
    for node in nodes:
        if node.saved is None:
            raise UsageError(
                f"An earlier backward() has freed this graph, at {node.name!r}. "
                "Pass retain_graph=True to that call."
            )
        for _, _, target in node.edges:
            uses[target] += 1
            if uses[target] == 1 and isinstance(target, Node):
                nodes.append(target)
    nodes.sort(key=lambda node: node.age)
    leaves = {leaf: None for node in nodes for _, _, leaf in node.edges if isinstance(leaf, Leaf)}
    return uses, list(leaves)


def _add_share(node: Node, position: int, rule: Rule, head: _Sum, total: _Sum) -> None:
    saved = node.saved or ()

    def compute() -> Any:
        share = _fit(rule(head.data, *saved, **node.options), *node.layouts[position])
        total.shared = total.data is None and not node.primitive.allocates
        total.data = share if total.data is None else as_plain(total.data + share)
        return share

    ENGINE.push(compute, (head, total), (total,), name=f"{node.name} backward")
    if total.error:  # stop here: the gradients that were not reached keep their values
        ENGINE.wait_to_read(total)


def _deliver(total: _Sum, leaf: Leaf) -> None:
    # A new cell with an array that nobody else has: the watcher may average it in place.
    earlier, gradient = leaf.gradient, Cell()

    def accumulate() -> Any:
        data = total.data if earlier.data is None else as_plain(earlier.data + total.data)
        if (data is total.data and total.shared) or not data.flags.c_contiguous:
            data = data.copy(order="C")
        gradient.data = data
        return data

    ENGINE.push(accumulate, (earlier, total), (gradient,), name="accumulate", bulk=False)
    leaf.gradient = gradient


def _fit(gradient: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Undo broadcasting and type promotion."""
    if gradient.shape != shape:
        added = gradient.ndim - len(shape)
        if added < 0 or any(n not in (1, gradient.shape[added + i]) for i, n in enumerate(shape)):
            raise UsageError(
                f"A gradient rule returned shape {gradient.shape} for an input of shape {shape}."
            )
        stretched = [added + axis for axis, length in enumerate(shape) if length == 1]
        gradient = gradient.sum((*range(added), *stretched)).reshape(shape)
    return as_plain(gradient.astype(dtype, copy=False))


def as_plain(value: Any) -> Any:
    """NumPy returns scalars for results with no axes. Make arrays of them."""
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value
