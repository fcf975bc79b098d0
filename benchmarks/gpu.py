"""Step times on GPUs, beside DDP over NCCL. It downloads nothing.

python -m benchmarks.gpu [--models gpt2 resnet50] [--steps 30] [--output FILE]
"""

import argparse
import copy
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

WARMUP_STEPS = 10
REPEATS = 3
BUCKETS_MB = (5, 25, 100)
MAX_NORM = 1.0
BATCH_COPIES = 8  # the models' own batches suit a CPU
LOSS_TOLERANCE = 0.02


def allow_sharing() -> None:
    """Let NCCL run among ranks that share a GPU, by telling it that each is a host of its own."""
    import torch

    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count() > 0:
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"


class Training:
    """`name` is "bare", "ddp", or a backend of bytesched."""

    def __init__(self, name: str, workload: Any, model: Any, clip: bool, bucket_mb: int = 25):
        import torch

        import bytesched
        from bytesched.torch import ScheduledOptimizer

        device = bytesched.device()
        self._model = copy.deepcopy(model).to(device)
        batches = itertools.islice(workload.batches(bytesched.rank()), 4)
        self._batches = itertools.cycle(
            [{k: torch.cat([v] * BATCH_COPIES).to(device) for k, v in b.items()} for b in batches]
        )
        self._autocast = partial(torch.autocast, device.type, torch.bfloat16, workload.autocast)
        self._optimizer = workload.optimizer(self._model.parameters())
        self._clip = partial(torch.nn.utils.clip_grad_norm_, list(self._model.parameters()))
        if name == "ddp":
            self._model = torch.nn.parallel.DistributedDataParallel(
                self._model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True
            )
        elif name != "bare":
            self._optimizer = ScheduledOptimizer(self._optimizer, self._model, backend=name)
            self._clip = self._optimizer.clip_grad_norm_
        self._clips, self._device = clip, device
        self.warm_loss = self._run(WARMUP_STEPS)

    def step_s(self, steps: int) -> float:
        """The host runs ahead, so only a whole run of steps can be timed."""
        start_s = time.perf_counter()
        self._run(steps)
        return (time.perf_counter() - start_s) / steps

    def _run(self, steps: int) -> float:
        for _ in range(steps):
            self._optimizer.zero_grad()
            with self._autocast():
                loss = self._model(**next(self._batches))["loss"]
            loss.backward()
            if self._clips:
                self._clip(MAX_NORM)
            self._optimizer.step()
        getattr(self._optimizer, "synchronize", lambda: None)()
        return loss.item()  # waits for the stream


def _one_rank(start: Callable[..., Training], steps: int) -> dict[str, Any]:
    bare, wrapped = start("bare", clip=False), start("auto", clip=False)
    pairs = [(bare.step_s(steps), wrapped.step_s(steps)) for _ in range(3 * REPEATS)]
    bare_s, wrapped_s = map(statistics.median, zip(*pairs, strict=True))
    overhead = statistics.median(second / first for first, second in pairs) - 1
    return {"bare_ms": 1e3 * bare_s, "bytesched_ms": 1e3 * wrapped_s, "overhead_%": 100 * overhead}


def _beside_ddp(start: Callable[..., Training], steps: int, backends: list[str]) -> dict[str, Any]:
    import bytesched

    def measure(name: str, **options: Any) -> tuple[float, float]:
        training = start(name, **options)
        step_s = statistics.median(training.step_s(steps) for _ in range(REPEATS))
        return 1e3 * bytesched.allreduce(step_s, op="max"), training.warm_loss

    row: dict[str, Any] = {"bare_ms": measure("bare")[0]}
    row["ddp_ms"], loss = min(measure("ddp", bucket_mb=size) for size in BUCKETS_MB)
    for backend in backends:
        row[f"{backend}_ms"], ours = measure(backend)
        if not abs(ours - loss) <= LOSS_TOLERANCE * max(1, abs(loss)):
            sys.exit(f"Over {backend} the loss is {ours}, but under DDP it is {loss}.")
    return row | {"speed_beside_ddp": row["ddp_ms"] / row[f"{backends[0]}_ms"]}


def _rank(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    import bytesched
    from benchmarks.models import WORKLOADS

    allow_sharing()
    on_gpu, size = bytesched.device().type == "cuda", bytesched.size()
    if size > 1:
        dist.init_process_group("nccl" if on_gpu else "gloo")
    setup = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "ranks": size,
        "ranks_take_turns_on_a_gpu": size > torch.cuda.device_count() > 0,
        "torch": torch.__version__,
    }
    for name, clip in itertools.product(options.models, (False, True)[:size]):
        start = partial(
            Training, workload=WORKLOADS[name], model=WORKLOADS[name].model(), clip=clip
        )
        if size == 1:
            row = _one_rank(start, options.steps)
        else:
            row = _beside_ddp(start, options.steps, ["nccl", "mpi"] if on_gpu else ["mpi"])
        if bytesched.rank() == 0:
            row = {key: round(value, 2) for key, value in row.items()}
            line = json.dumps({"format": 1, "model": name, "clip": clip, **row, **setup})
            print(line, flush=True)
            with open(options.output, "a") as file:
                print(line, file=file)
    if size > 1:
        dist.destroy_process_group()


def main() -> int:
    import torch

    from benchmarks.models import WORKLOADS

    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=["gpt2", "resnet50"])
    parser.add_argument("--steps", type=int, default=20, help="in each timed run")
    parser.add_argument("--output", default=os.devnull, help="a file to append JSON lines to")
    options = parser.parse_args()
    if "RANK" in os.environ:
        _rank(options)
        return 0
    if not torch.cuda.is_available():
        print("No GPU: nothing to time.")
        return 0
    for ranks in (1, max(2, torch.cuda.device_count())):
        launcher = [sys.executable, "-m", "bytesched", "run", "-np", str(ranks)]
        command = [*launcher, sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:]]
        if status := subprocess.call(command):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
