"""What a dry run and its compiler process say to each other."""

from typing import Any

import msgspec


class Job(msgspec.Struct, frozen=True):
    spec: dict[str, Any]
    island: int  # its index among the spec's
    for_tpu: bool


class Program(msgspec.Struct, frozen=True):
    """Bytes are those of one device."""

    seconds: float
    argument_bytes: int
    working_bytes: int  # temporaries, and results that do not take an argument's place


class Outcome(msgspec.Struct, frozen=True):
    kernel: str
    programs: dict[str, Program]
    out_of_memory: str | None = None  # the compiler's own words
