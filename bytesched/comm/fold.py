"""The arithmetic of a reduction."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

UFUNCS: dict[str, np.ufunc] = {"mean": np.add, "sum": np.add, "max": np.maximum, "min": np.minimum}
OPS = (*UFUNCS, "first")
_HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def accumulator(dtype: np.dtype[Any], op: str) -> np.dtype[Any]:
    """The type in which values are combined: fp32 for 16-bit floats, which would overflow."""
    return np.dtype(np.float32) if dtype in _HALVES and op != "first" else dtype


def fold(terms: Sequence[np.ndarray], op: str, out: np.ndarray, ranks: int = 1) -> None:
    """Combine `terms`, left to right, into `out`. A mean is over `ranks`.

    `out` may be one of the terms. With no terms it is zero.
    """
    if not terms:
        out[...] = 0
        return
    total = terms[0]
    if op != "first":
        dtype = accumulator(out.dtype, op)
        in_place = dtype == out.dtype and not any(term is out for term in terms[2:])
        work = out if in_place else np.empty(out.shape, dtype)
        for term in terms[1:]:
            total = UFUNCS[op](total, term, out=work, dtype=dtype)
        if op == "mean" and ranks > 1:
            if ranks & (ranks - 1) or dtype.kind == "c":
                total = np.divide(total, ranks, out=work, dtype=dtype)
            else:  # the same bits, sooner
                total = np.multiply(total, 1 / ranks, out=work, dtype=dtype)
    if total is not out:
        np.copyto(out, total, casting="unsafe")
