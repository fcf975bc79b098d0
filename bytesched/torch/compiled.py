"""Keeps both overlaps under `torch.compile`.

Compiled kernels read memory where no guard sees it, and a compiled backward pass releases all its
gradients at its end. So:

- Every graph that Dynamo captures gets a gate, which settles its inputs before it runs.
- A graph with many weights is cut into pieces, each with its own gate and backward pass.
- Dynamo compiles only while nothing is pending, and its checks on entry are made to overlook our
  guards. Those stay up, and cover whatever runs between graphs.

Only the gates keep a read from being stale. If Dynamo does notice a guard, it compiles once more,
and from then on all compiled code waits on entry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from bytesched.torch import _private, guard, pieces
from bytesched.torch.layout import Layout

PIECES = 16  # for the whole model: more would gain little overlap, and lose fusion
MIN_PIECE_BYTES = 1 << 20


class Gates:
    def __init__(self, layout: Layout, settle_all: Callable[[], None]) -> None:
        self._layout, self._settle_all = layout, settle_all
        self.waits_on_entry = not _private.can_gate_graphs()
        _private.before_compiled_code(self._enter)
        _private.before_saved_code(settle_all)  # it has no gates
        if not self.waits_on_entry:
            _private.gate_graphs(self._compile_frame, self._compile_graph)
            _private.overlook(guard.mode, guard.pending_class)

    def resume(self) -> None:
        """Call this on returning to a script that may be in the middle of compiled code."""
        if self.waits_on_entry and _private.called_from_compiled_code():
            self._settle_all()

    def _enter(self) -> None:
        if self.waits_on_entry:
            self._settle_all()

    def _compile_frame(self, compile: Callable[[], bool], is_cached: Callable[[], bool]) -> None:
        missed = guard.is_pending() and not is_cached()
        self._settle_all()
        if missed and is_cached():
            self.waits_on_entry = True
        if not compile():
            self.waits_on_entry = True

    def _compile_graph(
        self, module: fx.GraphModule, inputs: Sequence[Any], compile: _private.Backend
    ) -> Callable[..., Any]:
        def gated(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            return _gate(
                list(module.parameters()) + list(module.buffers()), compile(module, inputs)
            )

        slots = self._layout.slots
        weights = {
            node: value.nbytes
            for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
            if id(value) in slots and value.requires_grad
        }
        if weights and _private.may_cut(module):
            total_bytes = sum(s.param.nbytes for s in slots.values() if s.param.requires_grad)
            piece_bytes = max(MIN_PIECE_BYTES, total_bytes // PIECES)
            piece_of = pieces.assign(module.graph, weights, piece_bytes)
            if any(piece_of.values()):
                joined = _private.compile_pieces(module, inputs, piece_of, gated)
                if joined is not None:
                    return joined
        return gated(module, inputs)


def _gate(constants: list[Tensor], run: Callable[..., Any]) -> Callable[..., Any]:
    def gate(*args: Any) -> Any:
        with _private.unguarded():
            guard.settle((args, constants))
        if not guard.is_pending():
            guard.disarm()
        return run(*args)

    return gate
