"""Runs a training script twice, on the reference and on bytesched, and compares all that it saw.

    @same_as_reference
    def test_something(run):
        model = run.model()
        optimizer = run.wrap(sgd(model), model)
        for _ in run.steps():
            run.loss(model).backward()
            optimizer.step()
            run.note(model[0].weight)

Under bytesched one rank starts each backward pass late, so that the others leave `step()` with
every update pending, and a read that is not guarded gets a stale value.
"""

import contextlib
import functools
import gc
import inspect
import time
from collections.abc import Mapping

import pytest
import torch
import xxhash
from reference import Reference, allgather, own, pack
from torch import nn

import bytesched
from bytesched.torch import ScheduledOptimizer

ROUTES = ("push_pull", "allreduce")
WIDTH = 6
DELAY_S = 0.008


def sgd(model_or_params, **options):
    is_model = isinstance(model_or_params, nn.Module)
    params = model_or_params.parameters() if is_model else model_or_params
    return torch.optim.SGD(params, **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, **options})


def mlp(width=WIDTH):
    layers = [nn.Linear(width, width) for _ in range(3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def normalised():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), mlp())


def snapshot(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().resolve_conj().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or inspect.isgenerator(value):
        return [snapshot(item) for item in value]
    return value


def assert_close(actual, expected, tolerance, where="seen"):
    if isinstance(expected, dict | list):
        keys = expected.keys() if isinstance(expected, dict) else range(len(expected))
        assert len(actual) == len(expected), f"{where}: {actual} is not {expected}"
        for key in keys:
            assert_close(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, torch.Tensor | float):
        assert actual is not None, f"{where} is None"
        limits = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        torch.testing.assert_close(actual, expected, **limits, msg=lambda text: f"{where}: {text}")
    else:
        assert type(actual) is type(expected) and actual == expected, f"{where}: {actual}"


def digest(tensors):
    return xxhash.xxh3_128(b"".join(pack(tensor)[0] for tensor in tensors)).hexdigest()


class Run:
    """What a script gets. Ranks start from different weights, and draw different data."""

    def __init__(self, wrap, settings):
        self.scheduled = wrap is ScheduledOptimizer
        self.rank, self.size, self.device = bytesched.rank(), bytesched.size(), bytesched.device()
        self.notes, self.optimizers, self.models = [], [], []
        self._wrap, self._settings = wrap, settings
        torch.manual_seed(self.rank)

    def wrap(self, optimizer, model=None, keep=True):
        wrapped = self._wrap(optimizer, model, **self._settings)
        if keep:
            self.optimizers.append(wrapped)
        self.models.append(model)
        return wrapped

    def model(self, model=None):
        return (mlp() if model is None else model).to(self.device)

    def start(self, model=None, make=sgd):
        """A model and its wrapped optimizer."""
        model = self.model(model)
        return model, self.wrap(make(model), model)

    def batch(self, *shape):
        return torch.randn(shape or (4, WIDTH)).to(self.device)

    def tokens(self, vocabulary, *shape):
        return torch.randint(vocabulary, shape).to(self.device)

    def loss(self, model, *shape):
        return model(self.batch(*shape)).square().mean()

    def steps(self, count=3):
        return range(count)

    def train(self, optimizer, loss, count=3):
        """The usual loop. It yields right after each `step()`."""
        for step in range(count):
            optimizer.zero_grad()
            (self.loss(loss) if isinstance(loss, nn.Module) else loss()).backward()
            optimizer.step()
            yield step

    def fit(self, optimizer, loss, count=3):
        for _ in self.train(optimizer, loss, count):
            pass

    def note(self, *values):
        """Compare these, as they are now, with the reference's."""
        self.notes.append(snapshot(values))

    def outcome(self):
        modules = nn.ModuleList(self.models)
        params = [*modules.parameters(), *(p for each in self.optimizers for p in own(each))]
        seen = {
            "notes": self.notes,
            "weights": snapshot(params),
            "buffers": snapshot(modules.buffers()),
            "state": [snapshot(each.state_dict()) for each in self.optimizers],
        }
        return seen


@contextlib.contextmanager
def late_backward(is_late, delay_s=DELAY_S):
    stock = torch.autograd.backward

    def backward(*args, **options):
        if is_late:
            time.sleep(delay_s)
        stock(*args, **options)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = stock


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@functools.cache
def _spare_the_collector():
    gc.collect()
    gc.freeze()  # or each collection walks all of PyTorch


def outcome(script, wrap=ScheduledOptimizer, dtype=torch.float64, **settings):
    """Run `script`, once the optimizers of earlier ones have gone."""
    _spare_the_collector()
    gc.collect()
    run = Run(wrap, settings)
    with default_dtype(dtype):
        script(run)
        seen = run.outcome()
    # A parameter's hook that holds `run` would keep them alive, and later tests would then wait
    # for their gradients where they should overlap.
    run.optimizers.clear()
    return seen


def compare(script, routes=ROUTES, *, tolerance=1e-10, late=1, dtype=torch.float64, **settings):
    """Assert that `script` sees on each route what it sees on the reference."""
    with Reference() as plain:
        expected = outcome(script, plain.wrap, dtype)
    del plain
    settings.setdefault("partition", 96)
    seen = {}
    for op in routes:
        with late_backward(bytesched.rank() == late):
            seen[op] = outcome(script, dtype=dtype, op=op, **settings)
    digests = allgather([digest(each["weights"]) for each in seen.values()])
    for op in routes:
        assert_close(seen[op], expected, tolerance, op)
    assert all(theirs == digests[0] for theirs in digests), "the ranks' weights differ"


def same_as_reference(script=None, **options):
    """Make a test of `script(run, ...)`. The options are `compare`'s."""
    if script is None:
        return functools.partial(same_as_reference, **options)

    @functools.wraps(script)
    def test(**arguments):
        compare(functools.partial(script, **arguments), **options)

    signature = inspect.signature(script)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


def each(name, cases):
    """Parametrize over a dict's values, or over functions, by name."""
    cases = cases if isinstance(cases, dict) else {case.__name__: case for case in cases}
    return pytest.mark.parametrize(name, cases.values(), ids=cases)
