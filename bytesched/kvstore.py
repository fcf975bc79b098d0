"""A key-value store with no server: each key lives on every rank, and one of them owns it.

A round of a key is one push by every rank. Rounds are numbered by key, so ranks may push
different keys in different orders. A round is a chain of engine operations that ends by writing
the stored value, and a pull is a read of it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bytesched import arrays
from bytesched.comm import Plan
from bytesched.comm.fold import UFUNCS, fold
from bytesched.engine.arrays import Array
from bytesched.engine.autograd import Cell
from bytesched.engine.dependency import ENGINE
from bytesched.engine.transfers import connection
from bytesched.errors import UsageError
from bytesched.settings import resolve

Key = str | int
Updater = Callable[[Key, Any, Any], Any]
_WIDTH = {"b": 0, "i": 1, "u": 1, "c": 3}  # of NumPy's kinds of number; floats have 2


@dataclasses.dataclass
class _Entry:
    number: int
    owner: int
    stored: Cell  # in host memory
    example: Any  # an empty array of the kind and device that `init` was given
    in_engine: bool
    rounds: int = 0


class KVStore:
    """Arrays by key, shared by all ranks. All ranks make their stores in the same order.

    A value is an engine, NumPy, CuPy or PyTorch array, or a list of them, one for each local
    device. The pushes of a round are combined by `combine`: "sum", "mean", "max" or "min". That
    replaces the stored value, unless there is an `updater(key, combined, stored)`. It runs once a
    round, on the key's owner, and changes `stored` or returns the new value. Other keywords are
    settings.
    """

    def __init__(
        self, updater: Updater | None = None, *, combine: str = "sum", **settings: Any
    ) -> None:
        if combine not in UFUNCS:
            raise UsageError(f"combine is {combine!r}; expected one of {', '.join(UFUNCS)}.")
        self._updater, self._combine = updater, combine
        self._job = connection().job
        self._settings = resolve(self._job.settings, **settings)
        self._job.configure(self._settings)
        self._channel = self._job.channel()
        self._entries: dict[Key, _Entry] = {}
        self._inits = 0
        self._owned_bytes = [0] * self._job.size

    def init(self, key: Key, value: Any, priority: float = 0) -> None:
        """Store rank 0's `value`. All ranks call this for the same keys in the same order."""
        if key in self._entries:
            raise UsageError(f"The store already has the key {key!r}. Push to change its value.")
        first = _each(value)[0]
        plain = first.wait_to_read() if isinstance(first, Array) else first
        data = arrays.to_host(plain).copy(order="C")
        facts = {
            "the key": repr(key),
            f"the value of {key!r}": f"{data.dtype} of shape {data.shape}",
            "the store's combine": self._combine,
            "the store's updater": "given" if self._updater else "missing",
        }
        self._inits += 1
        remedy = "Make the same store, and init the same keys in the same order, on every rank."
        connection().agree((self._channel, self._inits), facts, self._settings, remedy)
        if self._combine == "mean" and data.dtype.kind in "biu":
            raise UsageError(f"{key!r} is {data.dtype}, which cannot hold a mean. Use floats.")
        owner = self._owned_bytes.index(min(self._owned_bytes))
        self._owned_bytes[owner] += data.nbytes
        example = arrays.like(np.empty(0, data.dtype), plain)
        entry = _Entry(self._inits, owner, Cell(data), example, isinstance(first, Array))
        self._entries[key] = entry
        self._post(entry, entry.stored, Plan(f"key {key!r}", "first", priority, owner=0))

    def push(self, key: Key, value: Any, priority: float = 0) -> None:
        """Give this rank's part of the key's next round. A lower `priority` goes first.

        It does not wait, and `value` may be changed at once. The arrays of a list are combined
        with each other first.
        """
        entry = self._entry(key)
        sources = [
            x.var if isinstance(x, Array) else Cell(arrays.to_host(x).copy())
            for x in self._checked(key, value, pushed=True)
        ]
        entry.rounds += 1
        combined, stored = Cell(), entry.stored

        def combine() -> None:
            combined.data = np.empty_like(stored.data)
            terms = [arrays.to_host(x.data).astype(stored.data.dtype, copy=False) for x in sources]
            fold([x.ravel() for x in terms], self._combine, combined.data.ravel(), len(terms))

        ENGINE.push(combine, sources, [combined], name=f"push {key!r}", priority=priority)
        plan = Plan(f"key {key!r}", self._combine, priority, turn=entry.number)
        if self._updater is None:
            self._post(entry, combined, plan)
        else:
            self._post(entry, combined, dataclasses.replace(plan, owner=entry.owner, pull=False))
            if entry.owner == self._job.rank:
                update = functools.partial(_update, self._updater, key, entry, combined)
                ENGINE.push(
                    update,
                    [combined, stored],
                    [combined],
                    name=f"update {key!r}",
                    priority=priority,
                )
            self._post(entry, combined, dataclasses.replace(plan, op="first", owner=entry.owner))
        ENGINE.push(
            lambda: setattr(stored, "data", combined.data), [combined], [stored], name="store"
        )

    def pull(self, key: Key, out: Any = None, priority: float = 0) -> Any:
        """The value once every round that this rank has pushed to is complete.

        It goes into `out`, or else into a new array of the kind given to `init`, and that is
        returned. With engine arrays this does not wait, and `priority` orders the pulls that are
        ready together; the bytes themselves travel at the priority of their push.
        """
        entry = self._entry(key)
        stored = entry.stored
        if out is None and not entry.in_engine:
            ENGINE.wait_to_read(stored)
            return arrays.like(stored.data.copy(), entry.example)
        if out is None:
            out = Array(Cell(arrays.like(stored.data, entry.example)))

        def deliver(target: Cell) -> Any:
            target.data = arrays.like(
                stored.data.astype(target.data.dtype, copy=False), target.data
            )
            return target.data

        for target in self._checked(key, out, pushed=False):
            if isinstance(target, Array):
                action = functools.partial(deliver, target.var)
                ENGINE.push(action, [stored], [target.var], name=f"pull {key!r}", priority=priority)
            else:
                ENGINE.wait_to_read(stored)
                _untracked(target)[...] = arrays.like(stored.data, target)
        return out

    def push_pull(self, key: Key, value: Any, out: Any = None, priority: float = 0) -> Any:
        """`push`, then `pull`. `out` may be `value`."""
        if out is not None:
            self._checked(key, out, pushed=False)
        self.push(key, value, priority)
        return self.pull(key, out, priority)

    def _entry(self, key: Key) -> _Entry:
        if key not in self._entries:
            raise UsageError(f"The store has no key {key!r}. Call init({key!r}, value) first.")
        return self._entries[key]

    def _checked(self, key: Key, value: Any, pushed: bool) -> list[Any]:
        stored, values = self._entry(key).stored.data, _each(value)
        for x in values:
            if tuple(x.shape) != stored.shape:
                raise UsageError(
                    f"{key!r} has shape {stored.shape}, "
                    f"but is {'pushed' if pushed else 'pulled'} with shape {tuple(x.shape)}."
                )
            dtype = x.dtype
            if not isinstance(dtype, np.dtype):  # PyTorch's
                dtype = arrays.to_host(x.new_empty(0)).dtype
            source, target = (dtype, stored.dtype) if pushed else (stored.dtype, dtype)
            if _WIDTH.get(source.kind, 2) > _WIDTH.get(target.kind, 2):
                raise UsageError(f"{key!r} cannot go from {source} into {target} without loss.")
        return values

    def _post(self, entry: _Entry, real: Cell, plan: Plan) -> None:
        if self._job.size > 1:
            like = entry.stored.data
            connection().post(
                (self._channel, entry.number, entry.rounds, plan.op),
                real,
                dataclasses.replace(plan, settings=self._settings),
                count=like.size,
                itemsize=like.itemsize,
                partition_bytes=self._settings.partition_bytes(like.nbytes),
                contributes=plan.op != "first" or plan.owner == self._job.rank,
            )


def _update(updater: Updater, key: Key, entry: _Entry, combined: Cell) -> None:
    """Put the key's new value where the round's result is."""
    stored = arrays.like(entry.stored.data.copy(), entry.example)
    returned = updater(key, arrays.like(combined.data, entry.example), stored)
    updated = arrays.to_host(stored if returned is None else returned)
    if updated.shape != combined.data.shape:
        raise UsageError(
            f"{key!r} has shape {combined.data.shape}, but the updater gave shape {updated.shape}."
        )
    combined.data = updated.astype(combined.data.dtype, order="C")  # a copy: it may keep its own


def _each(value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values or not all(hasattr(x, "dtype") for x in values):
        raise UsageError(f"Expected an array, or a list of arrays, but got {value!r:.60}.")
    return values


def _untracked(x: Any) -> Any:
    """A tensor's memory, which autograd would refuse to have written if it is a parameter's."""
    return x.detach() if hasattr(x, "detach") else x
