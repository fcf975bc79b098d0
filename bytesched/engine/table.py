"""The one table of differentiable functions: how each is computed, and its gradients.

Everything here takes and returns plain arrays, and changes none that it is given. NumPy's
functions hand CuPy arrays over to CuPy, so one spelling serves both.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Rule = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Primitive:
    """A row of the table.

    `forward(*inputs, **options)` gives the output. `gradients` has a rule for each input, or is
    a function from an input's position to its rule. `rule(head, output, *inputs, **options)`
    gives that input's gradient; the axes that broadcasting added are summed for it. An input
    without a rule is not differentiable.
    """

    forward: Callable[..., Any]
    gradients: Sequence[Rule | None] | Callable[[int], Rule] = ()
    keeps_inputs: bool = True  # if not, the rules get None for them, and they are freed early
    keeps_output: bool = True
    allocates: bool = False  # the rules return new arrays, which a parameter need not copy

    def rule(self, position: int) -> Rule | None:
        if callable(self.gradients):
            return self.gradients(position)
        return self.gradients[position] if position < len(self.gradients) else None


def _from_head(forward: Callable[..., Any], *rules: Rule) -> Primitive:
    return Primitive(forward, rules, keeps_inputs=False, keeps_output=False)


def _from_inputs(forward: Callable[..., Any], *rules: Rule, allocates: bool = False) -> Primitive:
    return Primitive(forward, rules, keeps_output=False, allocates=allocates)


def _from_output(forward: Callable[..., Any], rule: Rule) -> Primitive:
    return Primitive(forward, [rule], keeps_inputs=False)


def _as_matrices(g: Any, a: Any, b: Any) -> tuple[Any, Any, Any]:
    if b.ndim == 1:
        g, b = g[..., None], b[:, None]
    if a.ndim == 1:
        g, a = g[..., None, :], a[None]
    return g, a, b


def _matmul_left(g: Any, _: Any, a: Any, b: Any) -> Any:
    g, _, b = _as_matrices(g, a, b)
    return g @ b.swapaxes(-1, -2)


def _matmul_right(g: Any, _: Any, a: Any, b: Any) -> Any:
    g, a, matrix = _as_matrices(g, a, b)
    if matrix.ndim == 2 and a.ndim > 2:  # one product, not a weight-sized one for each batch
        rows = math.prod(a.shape[:-1])
        g, a = g.reshape(rows, g.shape[-1]), a.reshape(rows, a.shape[-1])
    gradient = a.swapaxes(-1, -2) @ g
    return gradient[..., 0] if b.ndim == 1 else gradient


def _power_base(g: Any, _: Any, a: Any, b: Any) -> Any:
    return g * b * a ** (b - 1 + (b == 0))  # x**0 is flat, also at x = 0


def _power_exponent(g: Any, out: Any, a: Any, _: Any) -> Any:
    base = a + (a == 0)
    return g * out * (math.log(base) if isinstance(base, int | float) else np.log(base))


def _to_larger(g: Any, a: Any, b: Any) -> Any:
    return g * (a > b) + g * (a == b) / 2


def _spread(g: Any, _: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Give a reduction's result the shape of what was reduced."""
    return np.broadcast_to(g if keepdims or axis is None else np.expand_dims(g, axis), x.shape)


def _mean(g: Any, out: Any, x: Any, **options: Any) -> Any:
    return _spread(g * (g.size / max(x.size, 1)), out, x, **options)


def _extreme(g: Any, out: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Ties share the gradient equally."""
    chosen = (x == _spread(out, out, x, axis, keepdims)).astype(g.dtype)
    return _spread(g, out, x, axis, keepdims) * chosen / chosen.sum(axis, keepdims=True)


def _transpose(g: Any, *_: Any, axes: Sequence[int] | None = None) -> Any:
    if axes is None:
        return g.T
    return g.transpose(np.argsort([axis % g.ndim for axis in axes]).tolist())


def _reshape(g: Any, _: Any, x: Any, **__: Any) -> Any:
    return g.reshape(x.shape)


def _concatenated(position: int) -> Rule:
    def rule(g: Any, _: Any, *parts: Any, axis: int = 0) -> Any:
        start = sum(part.shape[axis] for part in parts[:position])
        stop = start + parts[position].shape[axis]
        return g[(slice(None),) * (axis % g.ndim) + (slice(start, stop),)]

    return rule


def _check_indices(what: str, indices: Any, count: int) -> None:
    # NumPy would wrap a negative index round, and CuPy any index.
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {indices.dtype}")
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < count:
        raise IndexError(
            f"{what} must be from 0 to {count - 1}, "
            f"but are from {int(indices.min())} to {int(indices.max())}"
        )


def _take_rows(table: Any, rows: Any) -> Any:
    rows = np.asarray(rows, like=table)
    _check_indices("row numbers", rows, len(table))
    return table[rows]


def _scatter_rows(g: Any, _: Any, table: Any, rows: Any) -> Any:
    gradient = np.zeros_like(table)
    np.add.at(gradient, rows, g)
    return gradient


def _softmax(x: Any, axis: int = -1) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _softmax_input(g: Any, out: Any, _: Any, axis: int = -1) -> Any:
    return out * (g - (g * out).sum(axis, keepdims=True))


def _cross_entropy(logits: Any, labels: Any) -> Any:
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}, "
            f"not {labels.shape}"
        )
    _check_indices("labels", labels, logits.shape[-1])
    shifted = logits - logits.max(-1, keepdims=True)
    chosen = np.take_along_axis(shifted, labels[..., None], -1)[..., 0]
    return (np.log(np.exp(shifted).sum(-1)) - chosen).mean()


def _cross_entropy_logits(g: Any, _: Any, logits: Any, labels: Any) -> Any:
    rows = _softmax(logits).reshape(-1, logits.shape[-1])
    rows[np.arange(labels.size, like=labels), labels.ravel()] -= 1
    return (rows * (g / labels.size)).reshape(logits.shape)


def _same(g: Any, *_: Any) -> Any:
    return g


def _opposite(g: Any, *_: Any) -> Any:
    return -g


def _zero(g: Any, *_: Any) -> Any:
    return np.zeros_like(g)


TABLE: dict[str, Primitive] = {
    "identity": _from_head(_same, _same),
    "detach": _from_head(_same),
    "matmul": _from_inputs(np.matmul, _matmul_left, _matmul_right, allocates=True),
    "negative": _from_head(np.negative, _opposite),
    "add": _from_head(np.add, _same, _same),
    "subtract": _from_head(np.subtract, _same, _opposite),
    "multiply": _from_inputs(np.multiply, lambda g, _, a, b: g * b, lambda g, _, a, b: g * a),
    "divide": Primitive(np.divide, [lambda g, _, a, b: g / b, lambda g, out, a, b: -g * out / b]),
    "power": Primitive(lambda a, b: a**b, [_power_base, _power_exponent]),
    "maximum": _from_inputs(
        np.maximum, lambda g, _, a, b: _to_larger(g, a, b), lambda g, _, a, b: _to_larger(g, b, a)
    ),
    "minimum": _from_inputs(
        np.minimum, lambda g, _, a, b: _to_larger(g, b, a), lambda g, _, a, b: _to_larger(g, a, b)
    ),
    "exp": _from_output(np.exp, lambda g, out, _: g * out),
    "log": _from_inputs(np.log, lambda g, _, x: g / x),
    "sqrt": _from_output(np.sqrt, lambda g, out, _: g / (2 * out)),
    "abs": _from_inputs(np.abs, lambda g, _, x: g * np.sign(x)),
    "sin": _from_inputs(np.sin, lambda g, _, x: g * np.cos(x)),
    "cos": _from_inputs(np.cos, lambda g, _, x: -g * np.sin(x)),
    "tanh": _from_output(np.tanh, lambda g, out, _: g * (1 - out * out)),
    "relu": _from_output(lambda x: np.maximum(x, 0), lambda g, out, _: g * (out > 0)),
    "sum": _from_inputs(np.sum, _spread),
    "mean": _from_inputs(np.mean, _mean),
    "max": Primitive(np.max, [_extreme]),
    "min": Primitive(np.min, [_extreme]),
    "transpose": _from_head(np.transpose, _transpose),
    "reshape": _from_inputs(lambda x, shape: x.reshape(shape), _reshape),
    "expand_dims": _from_inputs(np.expand_dims, _reshape),
    "concatenate": Primitive(lambda *parts, axis=0: np.concatenate(parts, axis), _concatenated),
    "take_rows": _from_inputs(_take_rows, _scatter_rows, allocates=True),
    "softmax": _from_output(_softmax, _softmax_input),
    "cross_entropy": _from_inputs(_cross_entropy, _cross_entropy_logits),
    "sign": _from_head(np.sign, _zero),
    "floor": _from_head(np.floor, _zero),
    "ceil": _from_head(np.ceil, _zero),
    "round": _from_head(np.rint, _zero),
    "trunc": _from_head(np.trunc, _zero),
}
