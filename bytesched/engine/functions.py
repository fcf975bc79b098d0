"""The table's functions by name, and the way to add one."""

from collections.abc import Callable, Sequence
from typing import Any

from bytesched.engine.arrays import Array, apply
from bytesched.engine.table import TABLE, Primitive, Rule
from bytesched.errors import UsageError


def define(name: str, forward: Callable[..., Any], *gradients: Rule | None) -> Callable[..., Array]:
    """Add a function to the table, and return its form for `Array`s.

    `forward(*inputs, **options)` computes it on plain arrays. Each input has a rule in
    `gradients`, called as `rule(head, output, *inputs, **options)`, or None if it is not
    differentiable. None of them may change an array that it is given.
    """
    if name in TABLE:
        raise UsageError(f"The table already has {name!r}. Choose another name.")
    TABLE[name] = Primitive(forward, gradients)
    return lambda *inputs, **options: apply(name, *inputs, **options)


def _unary(name: str) -> Callable[[Any], Array]:
    return lambda x: apply(name, x)


def _binary(name: str) -> Callable[[Any, Any], Array]:
    return lambda a, b: apply(name, a, b)


exp, log, sqrt, abs = map(_unary, ["exp", "log", "sqrt", "abs"])
sin, cos, tanh, relu = map(_unary, ["sin", "cos", "tanh", "relu"])
sign, floor, ceil, round, trunc = map(_unary, ["sign", "floor", "ceil", "round", "trunc"])
matmul, power, maximum, minimum = map(_binary, ["matmul", "power", "maximum", "minimum"])


def expand_dims(x: Any, axis: int | tuple[int, ...]) -> Array:
    return apply("expand_dims", x, axis=axis)


def concatenate(parts: Sequence[Any], axis: int = 0) -> Array:
    return apply("concatenate", *parts, axis=axis)


def take_rows(table: Any, rows: Any) -> Array:
    """Look up `rows`, integers in any shape, along the first axis of `table`."""
    return apply("take_rows", table, rows)


def softmax(x: Any, axis: int = -1) -> Array:
    return apply("softmax", x, axis=axis)


def cross_entropy(logits: Any, labels: Any) -> Array:
    """The mean loss of integer `labels`, given `logits` whose last axis is the class."""
    return apply("cross_entropy", logits, labels)
