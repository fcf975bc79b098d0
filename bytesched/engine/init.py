"""Initialisers. Each returns a NumPy array, to make a `Parameter` of.

`seed` is a number, or a `numpy.random.Generator` to share between the layers of a model.
"""

import math
from typing import Any

import numpy as np

from bytesched.errors import UsageError

Shape = int | tuple[int, ...]
Seed = int | np.random.Generator


def constant(shape: Shape, value: float = 0.0, *, dtype: Any = np.float32) -> np.ndarray:
    return np.full(shape, value, dtype)


def uniform(shape: Shape, limit: float, *, seed: Seed, dtype: Any = np.float32) -> np.ndarray:
    """Uniform between `-limit` and `limit`."""
    return np.random.default_rng(seed).uniform(-limit, limit, shape).astype(dtype)


def normal(shape: Shape, std: float, *, seed: Seed, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(seed).normal(0.0, std, shape).astype(dtype)


def glorot(shape: Shape, gain: float = 1.0, *, seed: Seed, dtype: Any = np.float32) -> np.ndarray:
    """Uniform, with variance `2 * gain**2 / (inputs + outputs)`. Those are the last two axes."""
    if isinstance(shape, int) or len(shape) < 2:
        raise UsageError(f"glorot needs a shape of two or more axes, not {shape}.")
    return uniform(shape, gain * math.sqrt(6 / max(sum(shape[-2:]), 1)), seed=seed, dtype=dtype)
