"""The NumPy engine beside hand-written NumPy, on a deep MLP: `python -m benchmarks.engine`.

One rank is timed against the same arithmetic in plain NumPy. Two hosts are timed against a loop
that calls a blocking Allreduce after backward, and against the engine in FIFO order.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import bytesched
from benchmarks import link, timing
from bytesched import engine

LR, MOMENTUM = 0.01, 0.9


class Plain:
    """The training step, by hand. `average` runs on each gradient after the backward pass."""

    def __init__(self, options: argparse.Namespace, average: Callable[[np.ndarray], None]) -> None:
        self.weights = first_weights(options)
        self._velocities = {name: np.zeros_like(w) for name, w in self.weights.items()}
        self._batch, self._layers, self._average = batch(options), options.layers, average

    def step(self) -> None:
        (x, labels), weights, last = self._batch, self.weights, self._layers - 1
        inputs = []
        for layer in range(self._layers):
            inputs.append(x)
            x = x @ weights[f"w{layer}"] + weights[f"b{layer}"]
            x = np.maximum(x, 0) if layer < last else x - x.max(1, keepdims=True)
        head, chosen = np.exp(x), (np.arange(len(x)), labels)
        totals = head.sum(1, keepdims=True)
        self.loss = (np.log(totals[:, 0]) - x[chosen]).mean()
        head /= totals
        head[chosen] -= 1
        head /= len(x)
        gradients = {}
        for layer in reversed(range(self._layers)):
            x = inputs.pop()
            gradients[f"b{layer}"], gradients[f"w{layer}"] = head.sum(0), x.T @ head
            if layer:
                head = (head @ weights[f"w{layer}"].T) * (x > 0)
        for name, gradient in gradients.items():
            self._average(gradient)
            velocity = self._velocities[name]
            velocity *= MOMENTUM
            velocity += gradient
            weights[name] -= LR * velocity


class Scheduled:
    def __init__(self, options: argparse.Namespace, **settings: Any) -> None:
        self.weights = {name: engine.Parameter(w) for name, w in first_weights(options).items()}
        self._batch, self._layers = batch(options), options.layers
        optimizer = engine.SGD(self.weights, LR, MOMENTUM)
        self._optimizer = engine.ScheduledOptimizer(optimizer, **settings)

    def step(self) -> None:
        x, labels = self._batch
        for layer in range(self._layers):
            x = x @ self.weights[f"w{layer}"] + self.weights[f"b{layer}"]
            x = engine.relu(x) if layer < self._layers - 1 else x
        self._optimizer.zero_grad()
        engine.cross_entropy(x, labels).backward()
        self._optimizer.step()


def first_weights(options: argparse.Namespace) -> dict[str, np.ndarray]:
    rng, width = np.random.default_rng(0), options.width
    weights = {}
    for layer in range(options.layers):
        weights[f"w{layer}"] = engine.init.glorot((width, width), 2**0.5, seed=rng)
        weights[f"b{layer}"] = engine.init.constant(width)
    return weights


def batch(options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1 + bytesched.rank())
    inputs = rng.standard_normal((options.batch, options.width), np.float32)
    return inputs, rng.integers(options.width, size=options.batch)


def require_same_training(options: argparse.Namespace, plain: Plain, ours: Scheduled) -> None:
    first = first_weights(options)
    for name, reference in plain.weights.items():
        error = np.linalg.norm(ours.weights[name].numpy() - reference)
        if not error < 0.1 * np.linalg.norm(first[name] - reference):
            sys.exit(f"The engine's {name} differs from that of plain NumPy.")


def one_rank(options: argparse.Namespace) -> None:
    plain, ours = Plain(options, lambda _: None), Scheduled(options)
    theirs, mine = timing.time_pair(plain.step, ours.step, warmup=5, steps=options.steps)
    require_same_training(options, plain, ours)
    overhead = timing.paired_ratio(mine.times_s, theirs.times_s) - 1
    print(f"One rank\n  {'plain NumPy':<22}{theirs.step_s:.3f} s")
    print(f"  {'engine':<22}{mine.step_s:.3f} s  {overhead:+.1%}")


def two_hosts(options: argparse.Namespace) -> None:
    size = bytesched.size()
    from mpi4py import MPI  # after bytesched has started it

    def average(gradient: np.ndarray) -> None:
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient)
        gradient /= size

    def measure(training: Plain | Scheduled, warmup: int = 5) -> float:
        bytesched.barrier()
        step_s = timing.time_steps(training.step, warmup=warmup, steps=options.steps).step_s
        engine.wait_all()
        return statistics.mean(bytesched.allgather(step_s))

    plain, ours = Plain(options, average), Scheduled(options)
    fifo = Scheduled(options, order="fifo")
    alone_s = measure(Plain(options, lambda _: None))
    gradient_bytes = sum(weight.nbytes for weight in plain.weights.values())
    rate_bps = link.rate_for_load(options.load, gradient_bytes, size, alone_s)
    if bytesched.rank() == 0:
        link.set_rate(rate_bps)
    blocking_s, fifo_s, ours_s = map(measure, (plain, fifo, ours))
    require_same_training(options, plain, ours)
    require_same_training(options, plain, fifo)
    # There and back, since the machine drifts by as much as the two orders differ.
    ours_s, fifo_s = (ours_s + measure(ours, 1)) / 2, (fifo_s + measure(fifo, 1)) / 2
    times_s = {"blocking Allreduce": blocking_s, "engine, FIFO": fifo_s}
    if bytesched.rank() == 0:
        print(f"Two hosts, load {options.load:g} ({rate_bps / 1e6:.0f} Mb/s)")
        print(f"  {'no network':<22}{alone_s:.3f} s\n  {'engine':<22}{ours_s:.3f} s")
        for name, step_s in times_s.items():
            print(f"  {name:<22}{step_s:.3f} s  the engine is {step_s / ours_s:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    for name, default in {"layers": 40, "width": 512, "batch": 1024, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--load", type=float, default=1.0, help="default: 1")
    parser.add_argument("--ranks", type=int, choices=(1, 2), help="default: one, then two")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        return one_rank(options) if bytesched.size() == 1 else two_hosts(options)
    for ranks in [options.ranks] if options.ranks else [1, 2]:
        arguments = ["benchmarks.engine", "--as-rank", *sys.argv[1:]]
        if status := link.launch(*arguments, ranks=ranks, netlab=ranks > 1):
            sys.exit(status)


if __name__ == "__main__":
    main()
