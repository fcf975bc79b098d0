"""What to send next. Pure and deterministic: no MPI, framework, thread or clock."""

from bytesched.core.credit import CreditTuner
from bytesched.core.layout import (
    avatars,
    batch_bytes,
    cut,
    default_partition_bytes,
    fuse,
    is_fast_link,
)
from bytesched.core.route import Route, Topology
from bytesched.core.scheduler import Core
from bytesched.core.sequencer import Sequencer
from bytesched.core.task import ByteTask, Event, Phase

__all__ = [
    "ByteTask",
    "Core",
    "CreditTuner",
    "Event",
    "Phase",
    "Route",
    "Sequencer",
    "Topology",
    "avatars",
    "batch_bytes",
    "cut",
    "default_partition_bytes",
    "fuse",
    "is_fast_link",
]
