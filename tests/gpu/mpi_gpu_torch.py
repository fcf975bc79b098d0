"""The PyTorch cases on this machine's GPUs, and what only real streams show. See scripts/gpu."""

import pytest
import rig

if not rig.has_gpu():
    pytest.skip("needs a GPU, PyTorch and CuPy", allow_module_level=True)

import torch
import torch.distributed as dist
from torch import nn
from torch_cases import *  # noqa: F403
from torch_cases import STEPS, both_routes, build, flat, loss_of, reference, train

import bytesched
from bytesched.comm import world
from bytesched.torch import ScheduledOptimizer

RANKS = sorted({2, 3, max(2, torch.cuda.device_count())})
TIMEOUT_S = 180


@pytest.fixture(autouse=True, scope="module")
def on_gpu():
    rig.allow_sharing()
    bytesched.device()


@pytest.fixture(scope="module")
def process_group(on_gpu):
    dist.init_process_group("nccl", device_id=bytesched.device())
    yield
    dist.destroy_process_group()


def keep_busy(*_):
    torch.cuda._sleep(30_000_000)


def test_nccl_is_chosen_with_no_setting():
    train()
    assert world().gpus.backend == "nccl"


@both_routes
def test_a_slow_stream_of_the_scripts_own_and_a_reader_on_another(backend):
    expected = reference("plain", False, torch.float64)
    model, optimizer = build()
    for param in model.parameters():
        param.register_hook(keep_busy)  # so that hooks fire long before their gradients exist
    optimizer = ScheduledOptimizer(optimizer, model, backend=backend, partition=4096)
    home, reader = torch.cuda.Stream(), torch.cuda.Stream()
    home.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(home):
        for step in range(STEPS):
            optimizer.zero_grad()
            loss_of(model, step, bytesched.rank()).backward()
            optimizer.step()
        reader.wait_stream(home)
        keep_busy()
        optimizer.synchronize()
    with torch.cuda.stream(reader):
        torch.testing.assert_close(flat(model), expected, rtol=0, atol=1e-12)


def test_a_step_never_synchronises_the_scripts_stream():
    model, optimizer = build()
    optimizer = ScheduledOptimizer(optimizer, model)
    x = torch.randn(4, 33).to(model.layers[0].weight)
    try:
        for step in range(6):
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            optimizer.zero_grad()
            model(x, 0).backward()
            optimizer.clip_grad_norm_(0.1)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert flat(model).isfinite().all()


def test_sync_batch_norm_gives_what_ddp_gives(process_group):
    def run(scheduled):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 300), nn.SyncBatchNorm(300), nn.Linear(300, 300))
        model = model.to(bytesched.device(), torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        if scheduled:
            optimizer = ScheduledOptimizer(optimizer, model, partition=65536)
        else:
            model = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(1 + bytesched.rank())
        for _ in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(8, 9).double().cuda()).square().mean().backward()
            optimizer.step()
        return flat(model)

    torch.testing.assert_close(run(False), run(True), rtol=0, atol=1e-10)
