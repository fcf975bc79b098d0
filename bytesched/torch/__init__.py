"""The PyTorch front end."""

from bytesched.torch.ddp import DistributedDataParallel
from bytesched.torch.optimizer import ScheduledOptimizer

__all__ = ["DistributedDataParallel", "ScheduledOptimizer"]
