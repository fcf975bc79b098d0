"""Functions that are recorded once for each input shape, and replayed from then on."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from bytesched.engine.arrays import MODE, Array, apply, array, no_grad
from bytesched.errors import UsageError

MAX_GRAPHS = 256  # for each function; the one unused for longest is dropped

# A number names a value that each replay computes anew. An Array is one that the function
# captured, such as a parameter: every replay, for every shape, reads its current value.
Source = int | Array


class _Step(NamedTuple):
    name: str
    sources: list[Source]
    options: dict[str, Any]
    tracked: bool


class Graph:
    """The primitives that one call of a function applied."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._numbers: dict[Array, int] = {}
        self._last_use: dict[int, int] = {}
        self._outputs: Any = None
        self._no_grad_depth = MODE.no_grad_depth

    def record(self, call: Callable[[Sequence[Array]], Any], inputs: Sequence[Array]) -> Any:
        # Stand-ins tell an input apart from the same array passed twice, or captured.
        stand_ins = [apply("identity", x) for x in inputs]
        self._numbers = {x: number for number, x in enumerate(stand_ins)}
        MODE.recording = self
        try:
            result = call(stand_ins)
        finally:
            MODE.recording = None
        self._outputs = _map_nested(self._source, result)
        self._numbers = {}
        return result

    def computed(self, x: Array) -> bool:
        return x in self._numbers

    def add(
        self, name: str, inputs: Sequence[Array], options: dict[str, Any], output: Array
    ) -> None:
        tracked = MODE.no_grad_depth == self._no_grad_depth
        self._steps.append(_Step(name, [self._source(x) for x in inputs], options, tracked))
        self._numbers[output] = len(self._numbers)

    def replay(self, inputs: Sequence[Array]) -> Any:
        values = dict(enumerate(inputs))

        def fetch(source: Source) -> Array:
            return values[source] if isinstance(source, int) else source

        for index, step in enumerate(self._steps):
            with contextlib.nullcontext() if step.tracked else no_grad():
                result = apply(step.name, *map(fetch, step.sources), **step.options)
            values[len(inputs) + index] = result
            for source in step.sources:
                if isinstance(source, int) and self._last_use[source] == index:
                    values.pop(source, None)
        return _map_nested(fetch, self._outputs)

    def _source(self, x: Any) -> Source:
        if not isinstance(x, Array):
            raise UsageError(
                "A cached function must return Arrays, alone or in tuples, lists and dicts, "
                f"not {type(x).__name__}."
            )
        if x not in self._numbers:
            return x
        self._last_use[self._numbers[x]] = len(self._steps)
        return self._numbers[x]


def cached(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` once for each shape and type of its arrays, and replay that afterwards.

    Its other arguments must be hashable, and each value of them gets a graph too. Arrays that it
    captures stay live; any other Python that it runs, random draws included, is not repeated.
    """
    graphs: dict[Hashable, Graph] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if MODE.recording:
            return function(*args, **kwargs)
        inputs: list[Array] = []
        key = _describe((args, kwargs), inputs)

        def call_with(arrays: Sequence[Array]) -> Any:
            supply = iter(arrays)
            args_, kwargs_ = _map_nested(
                lambda x: next(supply) if _is_array(x) else x, (args, kwargs)
            )
            return function(*args_, **kwargs_)

        if graph := graphs.pop(key, None):
            graphs[key] = graph
            return graph.replay(inputs)
        graph = Graph()
        result = graph.record(call_with, inputs)
        graphs[key] = graph
        if len(graphs) > MAX_GRAPHS:
            del graphs[next(iter(graphs))]
        return result

    return call


def _is_array(value: Any) -> bool:
    return isinstance(value, Array) or hasattr(value, "__array_function__")


def _describe(value: Any, inputs: list[Array]) -> Hashable:
    """All that a recording may depend on in `value`. Its arrays are appended to `inputs`."""
    if _is_array(value):
        inputs.append(array(value))
        return Array, inputs[-1].shape, inputs[-1].dtype
    if type(value) is dict:
        return dict, *((name, _describe(item, inputs)) for name, item in value.items())
    if type(value) in (tuple, list):
        return type(value), *(_describe(item, inputs) for item in value)
    if not isinstance(value, Hashable):
        raise UsageError(
            f"A cached function takes arrays and hashable values, not {type(value).__name__}."
        )
    return type(value), value


def _map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {name: _map_nested(function, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_nested(function, item) for item in value)
    return function(value)
