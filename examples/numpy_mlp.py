"""Train an MLP to tell five interleaved spiral arms apart, with only NumPy and MPI.

python examples/numpy_mlp.py
bytesched run -np 4 python examples/numpy_mlp.py
"""

import argparse
from itertools import pairwise

import numpy as np

import bytesched
from bytesched import engine

ARMS = 5
WIDTHS = (2, 48, 48, 48, ARMS)
BATCH = 96  # over all ranks


def spirals(count, rng):
    """Noisy points on arms that wind one and a half times round the origin, and each one's arm."""
    arms = rng.integers(ARMS, size=count)
    radius = rng.uniform(0.15, 1, count)
    angle = 2 * np.pi * (arms / ARMS + 1.5 * radius) + rng.normal(0, 0.2, count)
    points = 3 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
    return points.astype(np.float32), arms


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save", metavar="FILE", help="write a checkpoint at the end")
    options = parser.parse_args()
    rank, size = bytesched.rank(), bytesched.size()

    rng = np.random.default_rng(0)
    points, arms = spirals(8000, rng)
    held_out_points, held_out_arms = spirals(2000, rng)
    parameters = {}
    for layer, shape in enumerate(pairwise(WIDTHS)):
        parameters[f"w{layer}"] = engine.Parameter(engine.init.glorot(shape, 2**0.5, seed=rng))
        parameters[f"b{layer}"] = engine.Parameter(engine.init.uniform(shape[1], 0.5, seed=rng))

    @engine.cached
    def model(x):
        for layer in range(len(WIDTHS) - 1):
            x = (engine.relu(x) if layer else x) @ parameters[f"w{layer}"] + parameters[f"b{layer}"]
        return x

    optimizer = engine.ScheduledOptimizer(engine.Adam(parameters))
    for step in range(options.steps):
        mine = rng.integers(len(points), size=(size, max(1, BATCH // size)))[rank]
        optimizer.lr = 0.01 * (1 - step / options.steps)
        optimizer.zero_grad()
        loss = engine.cross_entropy(model(points[mine]), arms[mine])
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 100 == 0:
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)

    if rank == 0:
        if options.save:
            engine.save(options.save, parameters, optimizer)
        with engine.no_grad():
            guesses = model(held_out_points).numpy().argmax(axis=1)
        print(f"accuracy {(guesses == held_out_arms).mean():.4f}")


if __name__ == "__main__":
    main()
