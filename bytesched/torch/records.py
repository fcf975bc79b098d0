"""What ranks tell each other at the end of each backward pass and at each step.

All ranks publish one numbered sequence of records. A rank that may be behind, because it has run
out of data or a pass reached none of its parameters, publishes a patient record again and again,
and takes part in each round that it finds in the others' records.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from bytesched.errors import UsageError


class Kind(Enum):
    ROUND = "ran a backward pass"
    STEP = "called step()"
    LOSS = "evaluated a closure"
    FOLLOW = "has left join()"


@dataclass
class Record:
    kind: Kind
    patient: bool = False  # whether the rank will take part in a round that it finds under way
    followed: int = 0  # how many of the others' records it has done that for
    # A round:
    digest: bytes = b""  # of the layout
    sent: dict[int, tuple[str, Any]] = field(default_factory=dict)  # bucket: form, details
    fresh: list[int] = field(default_factory=list)  # buckets that no round has averaged as they are
    dirty: list[int] = field(default_factory=list)  # buckets that changed after they were sent
    missing: list[int] = field(default_factory=list)  # slots with no dense gradient
    sparse: dict[int, Any] = field(default_factory=dict)  # slot: its sparse gradient
    order: list[int] | None = None  # rank 0's order of first use, when it has news
    dead: list[int] = field(default_factory=list)  # members whose optimizer has gone
    clipped: bool = False  # whether the last step used the fast clip
    fast_link: bool = False  # whether larger partitions would pay
    late: bool = False  # whether step() sent it, because backward reached no parameter here
    by_hand: bool = False  # whether no pass made the gradients that it is for
    # A step:
    options: list[dict[str, Any]] | None = None  # each group's; None inside join()
    gradients: list[Any] | None = None  # as the script left them, for ranks that were late
    # A closure:
    loss: float = 0.0


def common_kind(records: Sequence[Record]) -> Kind:
    """What the ranks are doing. Raises UsageError if they disagree."""
    active = [(rank, r) for rank, r in enumerate(records) if r.kind is not Kind.FOLLOW]
    if any(record.kind is Kind.ROUND for record in records):
        active = [(rank, record) for rank, record in active if not record.patient]
    for rank, record in active[1:]:
        first, model = active[0]
        if record.kind is not model.kind:
            raise UsageError(
                f"rank {rank} {record.kind.value} where rank {first} {model.kind.value}. "
                "Run the same backward passes and steps on every rank, or put the extra ones "
                "inside `optimizer.no_sync()` or `optimizer.join()`."
            )
        if record.digest != model.digest:
            raise UsageError(
                f"rank {rank} trains other parameters than rank {first}. Unfreeze, add and "
                "convert parameters on every rank at the same step."
            )
    _check_options([(rank, r.options) for rank, r in enumerate(records) if r.options is not None])
    return active[0][1].kind if active else Kind.FOLLOW


def _check_options(by_rank: Sequence[tuple[int, list[dict[str, Any]]]]) -> None:
    for rank, groups in by_rank[1:]:
        first, expected = by_rank[0]
        for index, (group, model) in enumerate(zip(groups, expected, strict=False)):
            for name in model.keys() & group.keys() if group != model else ():
                if repr(group[name]) != repr(model[name]):  # NaN equals NaN here
                    what = "learning rate (lr)" if name == "lr" else name
                    raise UsageError(
                        f"the {what} of parameter group {index} is {group[name]} on rank {rank}, "
                        f"but {model[name]} on rank {first}, so the models would drift apart. "
                        "Step schedulers on every rank, and average a metric that they read "
                        "with bytesched.allreduce."
                    )
