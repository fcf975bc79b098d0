"""Copying, saving and loading parameters.

A checkpoint is a NumPy `.npz` file with no pickle in it. Its entry "index" is JSON in which
`{"array": "7"}` stands for the entry "7", and which holds the format's version.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bytesched import files
from bytesched.engine.arrays import Array, Parameter, array
from bytesched.engine.optim import Optimizer, check_names, check_parameters
from bytesched.errors import UsageError

if TYPE_CHECKING:
    from bytesched.engine.scheduled import ScheduledOptimizer

FORMAT = 1


def copy_parameters(source: Mapping[str, Any], target: Mapping[str, Parameter]) -> None:
    """Give each of `target` the value that `source` has under its name, or change nothing."""
    for name, value in _fitted("The source", source, target).items():
        target[name].assign(value)


def save(
    path: str | os.PathLike[str],
    parameters: Mapping[str, Parameter],
    optimizer: Optimizer | ScheduledOptimizer | None = None,
) -> None:
    """Write a checkpoint, once pending updates have ended. One rank may call this alone.

    Whatever happens, `path` holds either what it held before or the whole checkpoint.
    """
    entries: dict[str, Any] = {}

    def refer(value: np.ndarray) -> dict[str, str]:
        entries[entry := str(len(entries))] = value
        return {"array": entry}

    contents = {
        "format": FORMAT,
        "parameters": {name: p.numpy() for name, p in check_parameters(parameters).items()},
        "optimizer": optimizer and optimizer.state_dict(),
    }
    index = np.frombuffer(json.dumps(contents, default=refer).encode(), np.uint8)
    with files.replacing(path) as file:
        np.savez(file, index=index, **entries)


def load(
    path: str | os.PathLike[str],
    parameters: Mapping[str, Parameter],
    optimizer: Optimizer | ScheduledOptimizer | None = None,
) -> None:
    """Read a checkpoint into `parameters` and `optimizer`. If it does not fit, change nothing."""
    contents = _read(path)
    values = _fitted(str(path), contents["parameters"], parameters)
    if optimizer is not None:
        if contents["optimizer"] is None:
            raise UsageError(f"{path} was saved without an optimizer. Load the parameters alone.")
        optimizer.load_state_dict(contents["optimizer"])
    copy_parameters(values, parameters)


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    def resolve(item: dict[str, Any]) -> Any:
        return entries[item["array"]] if isinstance(item.get("array"), str) else item

    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as entries:
                contents = json.loads(entries["index"].tobytes(), object_hook=resolve)
            newer = contents["format"] > FORMAT
            if not newer and contents.keys() != {"format", "parameters", "optimizer"}:
                raise ValueError("its index is incomplete")
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as e:
            raise UsageError(f"{path} is damaged, or is not a bytesched checkpoint ({e}).") from e
    if newer:
        raise UsageError(f"{path} has format {contents['format']}. Upgrade bytesched to read it.")
    return contents


def _fitted(
    source: str, values: Mapping[str, Any], target: Mapping[str, Parameter]
) -> dict[str, Array]:
    """The values as they are now, if they have the names and shapes of `target`."""
    check_names(source, values, check_parameters(target))
    fitted = {name: array(value).detach() for name, value in values.items()}
    for name, value in fitted.items():
        if value.shape != target[name].shape:
            raise UsageError(
                f"{source} has {name} in shape {value.shape}, "
                f"but the parameter has shape {target[name].shape}."
            )
    return fitted
