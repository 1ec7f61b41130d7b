"""Reads the text of a program that XLA has compiled for GPUs: what its collectives move, and where it waits."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

_COLLECTIVES = "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"
_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) \(.*?\{\n(?P<body>.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<operation>[a-z][\w-]*)\((?P<rest>.*)")
_ARRAY = re.compile(r"(pred|[a-z]+\d\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|branch_computations|true_computation|false_computation)=(\{.*?\}|%[\w.-]+)")
_CALLED_BY_CALL = re.compile(r"to_apply=(%[\w.-]+)")
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(\d+)"')


class Buffer(msgspec.Struct, frozen=True):
    dtype: str  # as XLA names it, such as bf16
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Collective(msgspec.Struct, frozen=True):
    """One collective instruction of a compiled program."""

    kind: str
    results: tuple[Buffer, ...]  # on one device
    times: int  # how often it runs in one call of the program
    is_in_loop: bool
    overlaps: bool  # whether the device computes meanwhile

    @property
    def bytes(self) -> int:
        """The bytes that it delivers to one device in one call of the program."""
        return self.times * sum(result.bytes for result in self.results)


class CompiledSchedule(msgspec.Struct, frozen=True):
    collectives: tuple[Collective, ...]
    host_waits: int  # loops of unknown length and branches, for each of which the host has to read a flag


class _Instruction(NamedTuple):
    name: str
    result: str
    operation: str
    rest: str  # the operands and attributes

    @property
    def called(self) -> list[str]:
        """The names of the computations that it runs."""
        pattern = _CALLED_BY_CALL if self.operation == "call" else _CALLED
        return re.findall(r"%([\w.-]+)", " ".join(pattern.findall(self.rest)))

    @property
    def trip_count(self) -> int | None:
        found = _TRIP_COUNT.search(self.rest)
        return int(found[1]) if found else None


class _Visit(NamedTuple):
    """An instruction, with what its callers say about how it runs."""

    instruction: _Instruction
    times: int
    is_in_loop: bool
    is_async: bool


def read_schedule(text: str) -> CompiledSchedule:
    """Finds the collectives, and counts the waits for the host, in a compiled program's text."""
    collectives = []
    host_waits = 0
    for instruction, times, is_in_loop, is_async in _visits(text):
        kind = instruction.operation.removesuffix("-done")
        if kind in _COLLECTIVES:
            collectives.append(Collective(kind, _arrays(instruction.result), times, is_in_loop, overlaps=is_async))
        if _waits_for_the_host(instruction):
            host_waits += 1
    return CompiledSchedule(tuple(collectives), host_waits)


def _visits(text: str) -> Iterator[_Visit]:
    """Yields each instruction that the program runs. A loop of unknown length counts as one turn."""
    computations = list(_COMPUTATION.finditer(text))
    bodies = {computation["name"]: computation["body"] for computation in computations}

    def walk(name: str, times: int, is_in_loop: bool, is_async: bool) -> Iterator[_Visit]:
        matches = map(_INSTRUCTION.match, bodies[name].splitlines())
        instructions = [_Instruction(**found.groupdict()) for found in matches if found]
        # The scheduler marks an asynchronous operation as synchronous if nothing runs between its start and its end.
        overlapping = {
            start.name for start in instructions if start.operation.endswith("-start") and not _is_sync(start)
        }
        for instruction in instructions:
            is_end = instruction.operation.endswith("-done")
            ends_an_overlap = is_end and _first_operand(instruction) in overlapping
            yield _Visit(instruction, times, is_in_loop, is_async or ends_an_overlap)
            if is_end:  # what it calls has been visited from its start
                continue
            is_loop = instruction.operation == "while"
            turns = (instruction.trip_count or 1) if is_loop else 1
            for called in instruction.called:
                yield from walk(called, times * turns, is_in_loop or is_loop, instruction.name in overlapping)

    entry = next(computation["name"] for computation in computations if computation["entry"])
    return walk(entry, times=1, is_in_loop=False, is_async=False)


def _is_sync(start: _Instruction) -> bool:
    return '"is_sync":true' in start.rest


def _first_operand(instruction: _Instruction) -> str:
    return re.findall(r"%([\w.-]+)", instruction.rest)[0]


def _waits_for_the_host(instruction: _Instruction) -> bool:
    is_open_loop = instruction.operation == "while" and instruction.trip_count is None
    return is_open_loop or instruction.operation == "conditional"


def _arrays(result: str) -> tuple[Buffer, ...]:
    """Parses the arrays in the type of an instruction's result, such as `(bf16[8,128], f32[])`."""
    buffers = []
    for dtype, sizes in _ARRAY.findall(result):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        buffers.append(Buffer(dtype, shape))
    return tuple(buffers)
