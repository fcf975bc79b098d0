"""The two front ends, side by side in one job."""

import numpy as np
import pytest

import bytesched
from bytesched import engine as E

RANKS = (2,)


@pytest.mark.parametrize(("kind", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {})])
def test_both_front_ends_train_the_same_weights(kind, options):
    import torch

    from bytesched.torch import ScheduledOptimizer

    options = {"lr": 0.05, "weight_decay": 0.01, **options}
    torch.manual_seed(bytesched.rank())
    layers = [torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3)]
    model = torch.nn.Sequential(*layers).double()
    p = {name: E.Parameter(tensor.detach().numpy()) for name, tensor in model.named_parameters()}
    ours = E.ScheduledOptimizer(getattr(E, kind)(p, **options), partition=1024)
    theirs = getattr(torch.optim, kind)(model.parameters(), **options)
    theirs = ScheduledOptimizer(theirs, model, partition=1024)
    rng = np.random.default_rng(bytesched.rank())
    for _ in range(5):
        x, labels = rng.normal(size=(6, 8)), rng.integers(3, size=6)
        hidden = E.tanh(x @ p["0.weight"].T + p["0.bias"])
        E.cross_entropy(hidden @ p["2.weight"].T + p["2.bias"], labels).backward()
        torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(labels)).backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(p[name].numpy(), tensor.numpy(), rtol=1e-9, atol=1e-12)
