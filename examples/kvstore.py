"""Fit a line as with a parameter server: ranks push gradients, and pull the weights back.

python examples/kvstore.py
bytesched run -np 3 python examples/kvstore.py
"""

import numpy as np

import bytesched

FEATURES, LR = 20, 0.2


def descend(key, gradient, weights):
    """Runs once a round, on the rank that owns the key, with the mean of all ranks' pushes."""
    weights -= LR * gradient


def main():
    true_slopes, true_offset = np.linspace(-1, 1, FEATURES), 0.5
    rng = np.random.default_rng(bytesched.rank())  # each rank has data of its own
    x = rng.normal(size=(500, FEATURES))
    y = x @ true_slopes + true_offset + rng.normal(0, 0.01, len(x))

    store = bytesched.KVStore(descend, combine="mean")
    slopes, offset = np.zeros(FEATURES), np.zeros(1)
    store.init("slopes", slopes)
    store.init("offset", offset)
    for _ in range(60):
        errors = x @ slopes + offset - y
        store.push("slopes", x.T @ errors / len(x), priority=0)
        store.push("offset", errors.mean(keepdims=True), priority=1)
        store.pull("slopes", out=slopes)
        store.pull("offset", out=offset)

    if bytesched.rank() == 0:
        print(f"offset {offset[0]:.4f} (truly {true_offset})")
        print(f"largest error of a slope {np.abs(slopes - true_slopes).max():.4f}")


if __name__ == "__main__":
    main()
