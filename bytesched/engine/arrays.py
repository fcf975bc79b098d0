"""Arrays whose arithmetic goes through the dependency engine, and is recorded for autograd."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bytesched.engine import autograd
from bytesched.engine.autograd import Cell, Leaf, Node, as_plain
from bytesched.engine.dependency import ENGINE
from bytesched.engine.table import TABLE
from bytesched.errors import UsageError

if TYPE_CHECKING:
    from bytesched.engine.graphs import Graph

Axes = int | tuple[int, ...] | None


class _Mode(threading.local):
    no_grad_depth = 0
    recording: Graph | None = None


MODE = _Mode()


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Within the block, results on this thread do not remember how they were computed."""
    MODE.no_grad_depth += 1
    try:
        yield
    finally:
        MODE.no_grad_depth -= 1


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """The plain, reflected and in-place forms of a binary operator."""

    def in_place(self: Array, other: Any) -> Array:
        result = apply(name, self, other)
        in_graph = result.origin or (MODE.recording and MODE.recording.computed(self))
        if in_graph and not isinstance(self, Parameter):
            return result
        self.assign(result)
        return self

    return (lambda a, b: apply(name, a, b)), (lambda a, b: apply(name, b, a)), in_place


class Array:
    """A NumPy or CuPy array whose value may still be on its way. Make one with `array`.

    Arithmetic never waits. Reading the value does, and raises any error that it depends on.
    """

    __slots__ = ("origin", "var")
    __array_ufunc__ = None  # so that `ndarray * Array` is ours to compute

    def __init__(self, var: Cell, origin: Node | Leaf | None = None) -> None:
        self.var = var
        self.origin = origin

    def wait_to_read(self) -> Any:
        """Wait for the value and return it, on its own device. It is not a copy: only read it."""
        _refuse_in_recording("reads an array's value")
        ENGINE.wait_to_read(self.var)
        return self.var.data

    def numpy(self) -> np.ndarray:
        """Wait for the value and return a copy of it in host memory."""
        data = self.wait_to_read()
        return data.copy() if isinstance(data, np.ndarray) else data.get()

    def item(self) -> Any:
        return self.wait_to_read().item()

    def assign(self, value: Any) -> None:
        """Replace the value by another of the same shape. Earlier results keep the old one."""
        _refuse_in_recording("changes an array")
        source, target = array(value), self.var
        if source.shape != self.shape:
            raise UsageError(f"Cannot assign shape {source.shape} to shape {self.shape}.")
        if not np.can_cast(source.dtype, self.dtype, "same_kind"):
            raise UsageError(f"Cannot assign {source.dtype} to {self.dtype} without loss.")
        ENGINE.wait_to_read(source.var)  # a failed value must not spoil a weight
        data = np.asarray(source.var.data, dtype=self.dtype, like=target.data)
        ENGINE.push(lambda: setattr(target, "data", data), (), (target,), name="assign")

    def backward(self, head: Any = None, *, retain_graph: bool = False) -> None:
        """Add this array's gradient to the `grad` of each parameter that it depends on.

        `head` is the gradient of the array itself, ones by default. This waits for the forward
        pass and computes the backward one, but does not wait for gradients to travel.
        """
        data = self.wait_to_read()
        if self.origin is None:
            raise UsageError("backward() needs an array computed from a Parameter, not in no_grad.")
        if head is None:
            head = np.ones_like(data)
        else:
            head = np.asarray(array(head).wait_to_read(), dtype=data.dtype, like=data)
        if head.shape != data.shape:
            raise UsageError(f"The head gradient has shape {head.shape}, not {data.shape}.")
        autograd.backward(self.origin, head, retain_graph)

    def _example(self) -> Any:
        """An array of our shape and type. Those never change, so any version will do."""
        if self.var.data is None:
            ENGINE.wait_to_read(self.var)
        return self.var.data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._example().shape

    @property
    def dtype(self) -> np.dtype:
        return self._example().dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Array:
        return self.transpose()

    def transpose(self, axes: Sequence[int] | None = None) -> Array:
        return apply("transpose", self, axes=None if axes is None else tuple(axes))

    def reshape(self, *shape: Any) -> Array:
        return apply("reshape", self, shape=tuple(np.ravel(shape).tolist()))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return apply("sum", self, axis=axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return apply("mean", self, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return apply("max", self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Array:
        return apply("min", self, axis=axis, keepdims=keepdims)

    def detach(self) -> Array:
        return apply("detach", self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")[:2]

    def __neg__(self) -> Array:
        return apply("negative", self)

    def __abs__(self) -> Array:
        return apply("abs", self)

    def __len__(self) -> int:
        return len(self._example())

    def __bool__(self) -> bool:
        return bool(self.wait_to_read())

    def __float__(self) -> float:
        return float(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        make = Parameter if isinstance(self, Parameter) else array
        return make, (self.wait_to_read(),)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.wait_to_read()!r})"


class Parameter(Array):
    """An array that gets a gradient. It starts as a copy of `value`."""

    __slots__ = ("leaf",)

    def __init__(self, value: Any) -> None:
        _refuse_in_recording("makes a Parameter")
        data = array(value).wait_to_read()
        if data.dtype not in (np.float16, np.float32, np.float64):
            raise UsageError(f"A Parameter must be float16, float32 or float64, not {data.dtype}.")
        self.leaf = Leaf()
        super().__init__(Cell(data), self.leaf)

    @property
    def requires_grad(self) -> bool:
        return self.origin is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.origin = self.leaf if wanted else None

    @property
    def grad(self) -> Array | None:
        """The gradient so far, or None. Under a scheduler this waits for the mean to arrive."""
        _refuse_in_recording("reads a gradient")
        gradient = self.leaf.gradient
        ENGINE.wait_to_read(gradient)
        return None if gradient.data is None else Array(gradient)

    @grad.setter
    def grad(self, value: Any) -> None:
        gradient = Cell()
        if value is not None:
            gradient.data = self.var.data  # lends its shape, type and device
            Array(gradient).assign(value)
        self.leaf.gradient = gradient


def array(value: Any, dtype: Any = None) -> Array:
    """Copy a NumPy or CuPy array, a list or a number into an `Array`. One is returned as it is."""
    if isinstance(value, Array):
        return value if dtype is None else array(value.wait_to_read(), dtype)
    if type(value).__module__.partition(".")[0] == "cupy":
        import cupy

        ENGINE.contexts = (cupy.cuda.Device(value.device.id), cupy.cuda.get_current_stream())
        return Array(Cell(cupy.array(value, dtype, order="C")))
    data = np.array(value, dtype, order="C")
    if data.dtype.kind in "OSU":
        raise UsageError(f"Expected an array of numbers, but got {type(value).__name__}.")
    return Array(Cell(data))


def apply(name: str, *operands: Any, **options: Any) -> Array:
    """Push the function that the table has under `name`, and return its future result."""
    primitive = TABLE[name]
    # Python's numbers stay as they are: as arrays they would turn float32 into float64.
    inputs = [Array(Cell(x)) if type(x) in (int, float) else array(x) for x in operands]
    edges = [
        (position, rule, x.origin)
        for position, x in enumerate(inputs)
        if x.origin and not MODE.no_grad_depth and (rule := primitive.rule(position))
    ]
    node = Node(name, primitive, options, edges) if edges else None
    cells, output = [x.var for x in inputs], Cell()
    for _, _, origin in edges:
        if isinstance(origin, Leaf) and origin.on_use:
            origin.on_use([x.var for x in inputs if not isinstance(x, Parameter)])

    def compute() -> Any:
        values = [cell.data for cell in cells]
        output.data = as_plain(primitive.forward(*values, **options))
        if node:
            node.save(output.data, values)
        return output.data

    ENGINE.push(compute, cells, (output,), name=name)
    result = Array(output, node)
    if MODE.recording:
        MODE.recording.add(name, inputs, options, result)
    return result


def _refuse_in_recording(deed: str) -> None:
    if MODE.recording:
        raise UsageError(
            f"A cached function {deed}, which a replay would not do. Do that outside the function."
        )
