"""Optimizers. `step()` pushes one operation for each parameter, so each waits for its own gradient.

The arithmetic is that of `torch.optim`. Before it, a gradient is scaled, clipped by the norm of
all gradients, clipped by value, and given its weight decay, in that order.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from bytesched.engine.arrays import Array, Parameter
from bytesched.engine.autograd import Cell, as_plain
from bytesched.engine.dependency import ENGINE
from bytesched.errors import UsageError
from bytesched.signals import UNDISTURBED, wrap_handlers

Options = dict[str, Any]
State = dict[str, Any]  # one parameter's arrays, and the number of its "steps"


class Optimizer:
    """What SGD and Adam share. Options are attributes, and `step()` takes them as they are then."""

    SLOTS: ClassVar[tuple[str, ...]]  # the names of the arrays in a parameter's state
    OPTIONS: ClassVar[tuple[str, ...]] = (
        "lr",
        "weight_decay",
        "grad_scale",
        "clip_norm",
        "clip_value",
    )

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        lr: float,
        *,
        weight_decay: float = 0.0,
        grad_scale: float = 1.0,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        names: dict[Parameter, str] = {}
        for name, parameter in check_parameters(parameters).items():
            names.setdefault(parameter, name)  # a tied parameter is updated once
        self.parameters = {name: parameter for parameter, name in names.items()}
        self.lr = lr
        self.weight_decay = weight_decay
        self.grad_scale = grad_scale
        self.clip_norm = clip_norm
        self.clip_value = clip_value
        self.grad_norm: Array | None = None  # at the last step with `clip_norm`, before clipping
        self.on_update: Callable[[Parameter, float], None] | None = None  # for the timeline
        self._states = {name: Cell({}) for name in self.parameters}
        self.options()
        wrap_handlers()

    def options(self) -> Options:
        """The options as they are now. Raises if one is out of range."""
        options: Options = {}
        for name in self.OPTIONS:
            value = getattr(self, name)
            if value is not None or not name.startswith("clip_"):
                value = float(value)
                limit = 1 if name.startswith("beta") else math.inf
                if not (0 <= value < limit or (value == limit and name.startswith("clip_"))):
                    raise UsageError(f"{name} must be at least 0 and below {limit}, not {value}.")
            options[name] = value
        return options

    def zero_grad(self) -> None:
        """Drop the gradients. Until then, those of successive backward passes add up."""
        wrap_handlers()
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient, once that has arrived. It does not wait."""
        wrap_handlers()
        options = self.options()
        norm = Cell() if self.clip_norm is None else self._push_norm(options["grad_scale"])
        with UNDISTURBED:
            for name, parameter in self.parameters.items():
                gradient, state = parameter.leaf.gradient, self._states[name]
                ENGINE.push(
                    functools.partial(self._update, parameter, gradient, state, norm, options),
                    (gradient, norm, parameter.var, state),
                    (parameter.var, state),
                    name=f"update {name}",
                    bulk=False,
                )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options and of each parameter's state, in NumPy arrays."""
        states = {}
        for name, cell in self._states.items():
            ENGINE.wait_to_read(cell)
            states[name] = {
                slot: value if slot == "steps" else Array(Cell(value)).numpy()
                for slot, value in cell.data.items()
            }
        return {"kind": type(self).__name__, "options": self.options(), "states": states}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave. If that does not fit, raise and change nothing."""
        if saved["kind"] != type(self).__name__ or set(saved["options"]) != set(self.OPTIONS):
            raise UsageError(f"The saved state is {saved['kind']}'s, not {type(self).__name__}'s.")
        check_names("The optimizer's saved state", saved["states"], self.parameters)
        states = {}
        for name, parameter in self.parameters.items():
            state, weight = dict(saved["states"][name]), parameter.var.data
            for slot in state.keys() - {"steps"}:
                if slot not in self.SLOTS or state[slot].shape != weight.shape:
                    raise UsageError(
                        f"The saved {slot} of {name} has shape {state[slot].shape}, "
                        f"which does not fit a parameter of shape {weight.shape}."
                    )
                state[slot] = np.asarray(state[slot], _wide(weight), like=weight).copy()
            states[name] = Cell(state)
        self._states = states
        vars(self).update(saved["options"])

    def _change(self, gradient: Any, state: State, options: Options) -> Any:
        """What to add to a weight, in a new array. It may change `state` in place."""
        raise NotImplementedError

    def _update(
        self, parameter: Parameter, cell: Cell, state: Cell, norm: Cell, options: Options
    ) -> Any:
        if cell.data is None:
            return None
        started_s = time.perf_counter()
        weight, scale = parameter.var.data, options["grad_scale"]
        gradient = cell.data.astype(_wide(weight), copy=False)
        if norm.data is not None:
            shrink = np.minimum(options["clip_norm"] / (norm.data + 1e-6), 1.0)
            gradient = gradient * (shrink * scale).astype(gradient.dtype)
        elif scale != 1:
            gradient = gradient * scale
        if (limit := options["clip_value"]) is not None:
            gradient = gradient.clip(-limit, limit)
        if options["weight_decay"]:
            gradient = gradient + options["weight_decay"] * weight
        state.data["steps"] = state.data.get("steps", 0) + 1
        updated = self._change(as_plain(gradient), state.data, options)
        updated += weight
        parameter.var.data = as_plain(updated.astype(weight.dtype, copy=False))
        if self.on_update:
            self.on_update(parameter, started_s)
        return parameter.var.data

    def _push_norm(self, scale: float) -> Cell:
        def square(gradient: Cell, result: Cell) -> None:
            if gradient.data is not None:
                # Not a dot product: its bits follow the BLAS and its threads, which ranks may
                # not share.
                result.data = np.square(gradient.data, dtype=np.float64).sum()

        def total() -> Any:
            norm.data = as_plain(sum(s.data for s in squares if s.data is not None) ** 0.5 * scale)
            return norm.data

        norm, squares = Cell(), [Cell() for _ in self.parameters]
        for parameter, result in zip(self.parameters.values(), squares, strict=True):
            gradient = parameter.leaf.gradient
            action = functools.partial(square, gradient, result)
            ENGINE.push(action, (gradient,), (result,), name="square")
        ENGINE.push(total, squares, (norm,), name="norm")
        self.grad_norm = Array(norm)
        return norm


class SGD(Optimizer):
    """Gradient descent with momentum. Other keywords are those of `Optimizer`."""

    SLOTS = ("velocity",)
    OPTIONS = (*Optimizer.OPTIONS, "momentum")

    def __init__(
        self, parameters: Mapping[str, Parameter], lr: float, momentum: float = 0.0, **common: Any
    ) -> None:
        self.momentum = momentum
        super().__init__(parameters, lr, **common)

    def _change(self, gradient: Any, state: State, options: Options) -> Any:
        if not options["momentum"]:
            return gradient * -options["lr"]
        velocity = _slot(state, "velocity", gradient)
        velocity *= options["momentum"]
        velocity += gradient
        return velocity * -options["lr"]


class Adam(Optimizer):
    """Adam. Other keywords are those of `Optimizer`."""

    SLOTS = ("mean", "square")
    OPTIONS = (*Optimizer.OPTIONS, "beta1", "beta2", "eps")

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **common: Any,
    ) -> None:
        self.beta1, self.beta2 = betas
        self.eps = eps
        super().__init__(parameters, lr, **common)

    def _change(self, gradient: Any, state: State, options: Options) -> Any:
        beta1, beta2, steps = options["beta1"], options["beta2"], state["steps"]
        mean, square = _slot(state, "mean", gradient), _slot(state, "square", gradient)
        mean *= beta1
        mean += (1 - beta1) * gradient
        square *= beta2
        square += (1 - beta2) * gradient * gradient
        correction = math.sqrt(1 - beta2**steps)
        change = mean / (np.sqrt(square) + options["eps"] * correction)
        change *= -options["lr"] * correction / (1 - beta1**steps)
        return change


def check_parameters(parameters: Mapping[str, Parameter]) -> Mapping[str, Parameter]:
    if not isinstance(parameters, Mapping):
        raise UsageError(f"Expected a dict of Parameters by name, not {type(parameters).__name__}.")
    for name, parameter in parameters.items():
        if not isinstance(name, str) or not isinstance(parameter, Parameter):
            raise UsageError(
                f"Expected Parameters with names that are strings, "
                f"but {name!r} is a {type(parameter).__name__}."
            )
    return parameters


def check_names(source: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    missing, extra = sorted(wanted.keys() - found.keys()), sorted(found.keys() - wanted.keys())
    faults = [
        f"{fault} {', '.join(names[:5])}{', ...' if len(names) > 5 else ''}"
        for fault, names in (("lacks", missing), ("has an unknown", extra))
        if names
    ]
    if faults:
        raise UsageError(f"{source} does not match the parameters: it {', and '.join(faults)}.")


def _wide(weight: Any) -> np.dtype:
    """The type that updates are computed in: Adam's squares would vanish in float16."""
    return np.promote_types(weight.dtype, np.float32)


def _slot(state: State, slot: str, like: Any) -> Any:
    if slot not in state:
        state[slot] = np.zeros_like(like)
    return state[slot]
