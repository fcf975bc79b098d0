"""Train a small network to read handwritten digits. The data comes with scikit-learn.

bytesched run -np 2 python examples/digits.py
"""

import time

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn

import bytesched
from bytesched.torch import ScheduledOptimizer

STEPS = 500
BATCH = 32  # for each rank
HELD_OUT = 360


def main() -> None:
    rank, ranks, device = bytesched.rank(), bytesched.size(), bytesched.device()

    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device).view(-1, 1, 8, 8)
    labels = torch.tensor(digits, device=device)
    torch.manual_seed(0)
    order = torch.randperm(len(labels))
    held_out, shard = order[:HELD_OUT], order[HELD_OUT:][rank::ranks]

    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    ).to(device)
    optimizer = ScheduledOptimizer(torch.optim.AdamW(model.parameters(), lr=3e-3), model)

    start = time.perf_counter()
    for _ in track(range(STEPS), "Training", disable=rank != 0):
        batch = shard[torch.randint(len(shard), (BATCH,))]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()

    if rank == 0:
        with torch.no_grad():
            correct = model(images[held_out]).argmax(1) == labels[held_out]
        seconds = time.perf_counter() - start
        print(f"Trained {STEPS} steps on {ranks} rank(s), {device}, in {seconds:.1f} s.")
        print(f"Last loss {loss.item():.4f}, held-out accuracy {correct.float().mean():.3f}")


if __name__ == "__main__":
    main()
