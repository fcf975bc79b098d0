"""Time Lightning and Hugging Face's Trainer with bytesched, beside their own DDP.

python -m benchmarks.trainers lightning
"""

import argparse
import gc
import itertools
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks import link, results, timing
from benchmarks.contenders import MAX_NORM, Training
from benchmarks.models import WORKLOADS, Batch, Workload, gradient_bytes
from benchmarks.plan import BUCKETS_MB, Cell, Loop

RANKS = 2
DDP_WARMUP = 2  # it rebuilds its buckets in its second step, and adapts to nothing else


class Run:
    """A fresh model with its data, and a clock that the trainer calls at the end of each step."""

    def __init__(self, workload: Workload, warmup: int, steps: int) -> None:
        self.model = workload.model()
        self.optimizer = workload.optimizer(self.model.parameters())
        # In the order in which both libraries deal them out to the ranks.
        turns = zip(*map(workload.batches, range(RANKS)), strict=True)
        self.batches = list(itertools.chain(*itertools.islice(turns, warmup + steps)))
        self.losses: list[float] = []
        self.stats: list[dict] = []
        self._warmup, self._ends_s = warmup, []

    def tick(self) -> None:
        self._ends_s.append(time.perf_counter())

    def timing(self) -> timing.Timing:
        ends_s = self._ends_s[self._warmup - 1 :]
        return timing.Timing([end - start for start, end in itertools.pairwise(ends_s)], 0)


def fit_lightning(run: Run, bucket_mb: int | None) -> None:
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    from bytesched.torch.lightning import ScheduledStrategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = run.model

        def training_step(self, batch: Batch) -> torch.Tensor:
            loss = self.model(**batch)["loss"]
            run.losses.append(loss.item())
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *_: object) -> None:
            run.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return run.optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    tuned = {"bucket_cap_mb": bucket_mb, "gradient_as_bucket_view": True}
    trainer = lightning.Trainer(
        strategy=DDPStrategy(**tuned) if bucket_mb else ScheduledStrategy(),
        accelerator="cpu",
        num_nodes=RANKS,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(run.batches, batch_size=None))
    run.stats = [] if bucket_mb else trainer.strategy.optimizer_stats()


def fit_transformers(run: Run, bucket_mb: int | None) -> None:
    import transformers

    from bytesched.torch.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            run.tick()

    class Recording(transformers.Trainer if bucket_mb else Trainer):
        def training_step(self, *args: object) -> torch.Tensor:
            loss = super().training_step(*args)
            run.losses.append(loss.item())
            return loss

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=MAX_NORM,
            save_strategy="no",
            disable_tqdm=True,
            ddp_bucket_cap_mb=bucket_mb,
            ddp_find_unused_parameters=False,
        )
        trainer = Recording(
            run.model,
            args,
            data_collator=lambda batches: batches[0],
            train_dataset=run.batches,
            optimizers=(run.optimizer, None),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    run.stats = [] if bucket_mb else trainer.optimizer_stats()


# Each trains under DDP with that bucket size, or else under bytesched, and clips if its library
# does by default.
LIBRARIES: dict[str, tuple[Callable[[Run, int | None], None], Loop]] = {
    "lightning": (fit_lightning, Loop()),
    "transformers": (fit_transformers, Loop(clip="stock")),
}


def measure(options: argparse.Namespace) -> None:
    """What each rank runs."""
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    workload, (fit, loop) = WORKLOADS[options.model], LIBRARIES[options.library]

    def say(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    def slowest(seconds: float) -> float:
        dist.all_reduce(most := torch.tensor(seconds), dist.ReduceOp.MAX)
        return most.item()

    def train(bucket_mb: int | None, warmup: int, steps: int) -> Run:
        gc.collect()
        fit(run := Run(workload, warmup, steps), bucket_mb)
        return run

    alone = Training("alone", workload, model := workload.model(), loop, None)
    alone_s = slowest(timing.time_steps(alone.step, warmup=DDP_WARMUP, steps=Cell.warmup).step_s)
    rate_bps = link.rate_for_load(options.load, gradient_bytes(model), RANKS, alone_s)
    say(f"no network   {alone_s:.3f} s; the others at {rate_bps / 1e6:.0f}mbit")
    if dist.get_rank() == 0:
        link.set_rate(rate_bps)

    trial_s = {
        size: slowest(min(train(size, DDP_WARMUP, Cell.trial_steps).timing().times_s))
        for size in BUCKETS_MB
    }
    say("DDP's buckets: " + ", ".join(f"{mb} MB {s:.3f} s" for mb, s in trial_s.items()))
    # As many batches as ours, since Lightning's shuffle depends on their number.
    theirs = train(min(trial_s, key=trial_s.__getitem__), Cell.warmup, options.steps)
    ours = train(None, Cell.warmup, options.steps)
    theirs_s, ours_s = slowest(theirs.timing().step_s), slowest(ours.timing().step_s)
    say(f"tuned DDP    {theirs_s:.3f} s")
    say(f"bytesched    {ours_s:.3f} s  {theirs_s / ours_s:.2f}x tuned DDP's speed\n{ours.stats[0]}")
    dist.destroy_process_group()
    if not results.losses_agree(ours.losses, theirs.losses, alone.losses):
        sys.exit(f"The losses differ: {ours.losses} and {theirs.losses}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trainers", description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--model", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--load", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=Cell.steps, help="timed steps")
    options = parser.parse_args()
    if not (options.load > 0 and options.steps > 0):
        parser.error("--load and --steps must be above 0")
    if "RANK" in os.environ:
        measure(options)
    else:
        sys.exit(link.launch("benchmarks.trainers", *sys.argv[1:], ranks=RANKS))


if __name__ == "__main__":
    main()
