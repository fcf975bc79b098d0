"""What the tests of both trainers ask."""

import time

import torch

import bytesched

LAG_S = 0.02
NEEDLESS = {"gradients", "alias", "optimizer", "compiled"}


class Lag(torch.nn.Module):
    """Delays rank 1's backward pass, so that rank 0 reaches `step()` before its gradients do."""

    def forward(self, x):
        if x.requires_grad and bytesched.rank() == 1:
            x.register_hook(lambda _: time.sleep(LAG_S))
        return x


def assert_no_needless_wait(stats, overlaps=True):
    """A clipped step waits for the late rank's norm, so whether it still overlaps is chance."""
    assert not NEEDLESS & stats["wait_s_by_cause"].keys(), stats
    if overlaps and bytesched.rank() == 0:
        assert stats["overlapped_steps"] >= stats["steps"] / 2, stats


def forbid_ddp(monkeypatch):
    monkeypatch.setattr(torch.nn.parallel.DistributedDataParallel, "__init__", None)


def forbid_stock_clip(monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
