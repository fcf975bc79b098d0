"""Reads the signatures that bytesched relies on from an installed CuPy, which needs no GPU.

python tests/gpu/cupy_api.py > tests/gpu/cupy_api.json
"""

import inspect
import json
import operator
import re

import numpy as np

NCCL_METHODS = "allReduce reduce broadcast reduceScatter allGather check_async_error abort"
CALLS = [
    *(f"nccl.{name}" for name in ("get_unique_id", "groupStart", "groupEnd", "NcclCommunicator")),
    *(f"nccl.NcclCommunicator.{name}" for name in NCCL_METHODS.split()),
    *("Device.use", "Stream", "Stream.use", "Stream.wait_event", "get_current_stream"),
    *("Event", "Event.record", "Event.synchronize", "alloc_pinned_memory", "runtime.setDevice"),
    *("MemoryPointer.copy_to_host_async", "MemoryPointer.copy_from_host_async"),
]


def parameters(function):
    """Names, with "=" after those that have a default."""
    try:
        found = inspect.signature(function).parameters.values()
        return [p.name + "=" * (p.default is not p.empty) for p in found]
    except ValueError:  # Cython gives them, with their C types, in the docstring
        listed = re.search(r"\((.*?)\)", function.__doc__)[1]
        return re.findall(r"(\w+=?)[^, ]*(?:,|$)", listed)


def describe(cuda):
    """`cuda` is `cupy.cuda` or its double, with `nccl` in it."""
    return {
        "calls": {name: parameters(operator.attrgetter(name)(cuda)) for name in CALLS},
        "constants": {k: v for k, v in sorted(vars(cuda.nccl).items()) if k.startswith("NCCL_")},
    }


def installed():
    import cupy
    import cupy.cuda.nccl

    functions = [name for name in dir(np) if name[0] != "_" and callable(vars(cupy).get(name))]
    return {
        "format": 1,
        "cupy": cupy.__version__,
        **describe(cupy.cuda),
        "functions": " ".join([*functions, "add.at"]),
    }


if __name__ == "__main__":
    print(json.dumps(installed(), indent=1))
