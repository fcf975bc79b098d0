"""The training scripts that `benchmarks.tuning` tunes: `python -m benchmarks.tuning_models NAME`.

Each has about 10 MB of gradients and runs until it is ended. They are small so that an exhaustive
sweep takes a minute, and differ in front end, in tensor sizes and in what a step waits for.
"""

import argparse
import sys
from collections.abc import Callable

import bytesched

Step = Callable[[], None]


def mlp() -> Step:
    """The NumPy engine, with equal layers."""
    from benchmarks.engine import Scheduled

    return Scheduled(argparse.Namespace(layers=10, width=512, batch=384)).step


def transformer() -> Step:
    """AdamW and clipping, with an embedding of which a batch touches few rows."""
    import torch
    from torch import nn

    from bytesched.torch import ScheduledOptimizer

    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(4096, 256), *blocks, nn.Linear(256, 256))
    optimizer = ScheduledOptimizer(torch.optim.AdamW(model.parameters(), 1e-4), model)
    torch.manual_seed(bytesched.rank())

    def step() -> None:
        tokens = torch.randint(4096, (4, 64))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() % 256).backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()

    return step


def convnet() -> Step:
    """Batch norm, with most of the work in the first layers and most of the bytes in the last."""
    import torch
    from torch import nn

    from bytesched.torch import ScheduledOptimizer

    model, channels = nn.Sequential(), 3
    for width in (32, 64, 128, 256, 256):
        for inputs in (channels, width):
            model.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()])
        model.append(nn.MaxPool2d(2))
        channels = width
    model.extend([nn.Flatten(), nn.Linear(channels, 10)])
    optimizer = ScheduledOptimizer(torch.optim.SGD(model.parameters(), 1e-3, 0.9), model)
    torch.manual_seed(bytesched.rank())

    def step() -> None:
        images, labels = torch.randn(16, 3, 32, 32), torch.randint(10, (16,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


MODELS = {"mlp": mlp, "transformer": transformer, "convnet": convnet}

if __name__ == "__main__":
    train = MODELS[sys.argv[1]]()
    while True:
        train()
