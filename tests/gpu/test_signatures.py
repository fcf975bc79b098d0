"""The double takes what CuPy and PyTorch take, so that what passes on it is a valid call."""

import importlib.util
import json
import operator
import sys
from pathlib import Path

import cupy_api
import pytest
from double import cupy as double
from ranks import run_command

RECORDED = json.loads(Path(cupy_api.__file__).with_suffix(".json").read_text())


def assert_fits(ours, theirs, name):
    """Ours may lack optional parameters at the end."""
    assert ours == theirs[: len(ours)], name
    assert all(extra.endswith("=") or extra == "kwargs" for extra in theirs[len(ours) :]), name


def assert_double_fits(real):
    ours = cupy_api.describe(double.cuda)
    assert ours["constants"].items() <= real["constants"].items()
    if real["cupy"].startswith("13."):
        ours["calls"]["Stream"].remove("priority=")
    for name, parameters in ours["calls"].items():
        assert_fits(parameters, real["calls"][name], name)


def test_the_double_fits_cupy_as_recorded():
    assert_double_fits(RECORDED)


@pytest.mark.skipif(importlib.util.find_spec("cupy") is None, reason="CuPy is not installed")
def test_the_double_fits_the_installed_cupy():
    assert_double_fits(json.loads(run_command([sys.executable, cupy_api.__file__]).stdout))


def test_the_double_fits_torch_cuda():
    real = pytest.importorskip("torch").cuda
    from double import torch_cuda

    names = "Stream.wait_event Stream.wait_stream Event.record Event.wait Event.query stream device"
    names += " Event.synchronize Event Stream current_stream set_stream set_device"
    for name in (*names.split(), "get_device_properties"):
        ours, theirs = (operator.attrgetter(name)(module) for module in (torch_cuda, real))
        assert_fits(cupy_api.parameters(ours), cupy_api.parameters(theirs), name)
