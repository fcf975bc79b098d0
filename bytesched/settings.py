"""Every setting, declared once."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Settings:
    partition: int | None = None
    credit: int | None = None
    op: str = "push_pull"
    backend: str | None = None
    timeout: float = 1800.0
    timeline: str | None = None
    shard_optimizer: bool = False
    encodings: bool = True
    order: str = "priority"


def resolve(base: Settings | None = None, /, **keywords: Any) -> Settings:
    return dataclasses.replace(base or Settings(), **keywords)
