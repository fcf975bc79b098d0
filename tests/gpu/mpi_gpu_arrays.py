"""The CuPy cases on this machine's GPUs. scripts/gpu runs them."""

import pytest
import rig

if not rig.has_gpu():
    pytest.skip("needs a GPU, PyTorch and CuPy", allow_module_level=True)

import cupy
from array_cases import *  # noqa: F403

import bytesched
from bytesched.comm import world

RANKS = (2, 3)
TIMEOUT_S = 180


@pytest.fixture(autouse=True, scope="module")
def on_gpu():
    rig.allow_sharing()
    cupy.cuda.Device(bytesched.device().index).use()


def test_nccl_is_chosen_with_no_setting():
    assert bytesched.allreduce(cupy.ones(9000)).get().all()
    assert world().gpus.backend == "nccl"
