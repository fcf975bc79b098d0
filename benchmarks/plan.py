"""What is measured: the names of models, loops and contenders, and each section's cells."""

import dataclasses
from typing import Any, Literal

MODELS = {
    "gpt2": "GPT-2",
    "resnet50": "ResNet-50",
    "gpt2-tied": "GPT-2, large vocabulary",
    "bert": "BERT",
    "gpt2-bf16": "GPT-2, bf16 autocast",
    "vgg16": "VGG-16",
    "tiny": "2,000 tiny tensors",
}

# bytesched's contenders, and the settings of each.
VARIANTS: dict[str, dict[str, Any]] = {
    "bytesched": {},
    "fifo": {"order": "fifo"},
    "allreduce": {"op": "allreduce"},
    "no-encodings": {"encodings": False},
    "shard": {"shard_optimizer": True},
}

CONTENDERS = {
    "alone": "No network",
    "ddp": "Tuned DDP",
    "ddp-default": "Default DDP",
    "ddp-bf16": "DDP, lossy bf16 hook",
    "zero": "DDP, ZeroRedundancyOptimizer",
    "fsdp2": "FSDP2",
} | {
    name: "bytesched" + "".join(f", `{key}={value!r}`" for key, value in settings.items())
    for name, settings in VARIANTS.items()
}

BUCKETS_MB = (25, 5, 1)


@dataclasses.dataclass(frozen=True)
class Loop:
    # "fast" is `optimizer.clip_grad_norm_` for bytesched, and the stock call for the others.
    clip: Literal["fast", "stock"] | None = None
    scaler: bool = False
    compile: Literal["model", "blocks"] | None = None
    autocast: bool = False
    passes: int = 1


def _modern(name: str, compile: Literal["model", "blocks"]) -> dict[str, Loop]:
    fast = Loop(clip="fast", compile=compile, autocast=True, passes=2)
    stock = dataclasses.replace(fast, clip="stock")
    scaler = dataclasses.replace(stock, scaler=True)
    return {name: fast, f"{name}-stock": stock, f"{name}-scaler": scaler}


LOOPS = {
    "plain": Loop(),
    "clip": Loop(clip="fast"),
    "stock-clip": Loop(clip="stock"),
    "scaler": Loop(scaler=True),
    **_modern("modern", "model"),
    **_modern("blocks", "blocks"),
}


@dataclasses.dataclass(frozen=True)
class Cell:
    """Contenders that train one model, with one loop, over one link."""

    model: str
    load: float | None = None  # With no `rate_bps` either, the link is unshaped.
    rate_bps: float | None = None
    loop: str = "plain"
    ranks: int = 2
    netlab: bool = True  # Otherwise the ranks share one machine.
    memory: bool = False  # Peak memory, not time. Each contender then needs its own job.
    contenders: tuple[str, ...] = ("ddp", "bytesched")
    secondary: tuple[str, ...] = ()  # Contenders timed over `secondary_steps` only.
    bucket_mb: float | None = None  # None: the best of `BUCKETS_MB` in a trial.
    warmup: int = 5
    steps: int = 10
    turns: int = 1  # How often each contender starts anew and takes its steps.
    secondary_steps: int = 3
    trial_steps: int = 2

    @property
    def link(self) -> str:
        if not self.netlab:
            return "one machine"
        if self.rate_bps:
            return f"{self.rate_bps / 1e6:g} Mb/s"
        return f"load {self.load:g}" if self.load else "unshaped"

    @property
    def key(self) -> str:
        key = f"{self.model}, {self.loop}, np {self.ranks}, {self.link}"
        return f"{key}, memory of {self.contenders[0]}" if self.memory else key


_PEERS = ("ddp-default", "fsdp2")
SUITE = [
    Cell(
        "gpt2",
        1,
        contenders=("ddp", "bytesched", "shard", "zero", "fsdp2"),
        secondary=("ddp-default", "fifo", "allreduce"),
    ),
    Cell("resnet50", 1.2, secondary=_PEERS),
    Cell("gpt2-tied", 1, secondary=_PEERS),
    Cell("bert", 2.3, secondary=_PEERS, trial_steps=1),
    Cell("gpt2-bf16", 2.5, secondary=(*_PEERS, "ddp-bf16", "no-encodings")),
    Cell("vgg16", 2.7, secondary=_PEERS, trial_steps=1),
]
# Where the link sets the pace, steps hardly vary, and one is enough to choose a bucket size by.
_CLOSE = {"turns": 6, "steps": 4}  # For contenders that differ by less than the machine drifts.
GRID = [
    Cell(cell.model, load, **effort)
    for cell in SUITE
    for load, effort in ((None, _CLOSE), (1, {}), (2.5, {"trial_steps": 1}))
]

SECTIONS = {
    "suite": SUITE,
    "grid": [cell for cell in GRID if cell.key not in {shared.key for shared in SUITE}],
    "four-hosts": [
        dataclasses.replace(cell, ranks=4, warmup=3, steps=3, turns=min(cell.turns, 2))
        for cell in GRID
    ],
    "loops": [
        *(Cell("gpt2", 1, loop=loop) for loop in ("clip", "stock-clip", "scaler")),
        Cell("resnet50", 1, loop="clip"),
    ],
    "compiled": [
        Cell("gpt2", 1, loop=loop) for loop in ("modern", "modern-stock", "modern-scaler", "blocks")
    ],
    "overhead": [
        Cell("tiny", steps=40, turns=2, trial_steps=10),
        Cell("tiny", netlab=False, steps=40, turns=2, trial_steps=10),
        *(Cell(model, netlab=False, **_CLOSE) for model in ("gpt2", "resnet50")),
    ],
    "one-rank": [
        Cell(model, ranks=1, netlab=False, contenders=("bytesched",), steps=steps)
        for model, steps in (("gpt2", 20), ("resnet50", 20), ("tiny", 100))
    ],
    "memory": [
        Cell(model, memory=True, contenders=(name,), warmup=2, steps=2)
        for model in ("gpt2-tied", "resnet50", "vgg16")
        for name in ("ddp-default", "bytesched")
    ],
}
