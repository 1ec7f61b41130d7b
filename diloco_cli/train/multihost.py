"""Keeps the hosts of an island in step.

The first host alone decides what the island does. Every host must launch the same device programs in the same
order, so it announces each call that launches any, and the others do nothing but repeat those calls.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils

from diloco_cli.train.timing import HostTiming, host_name

_BYTES_PER_POSITION = 9  # the most that a sequence's position takes in MessagePack
_SPARE_BYTES = 512  # for all else in an announcement
_LENGTH_BYTES = 4  # before each message
_CALLS: list[Callable[..., object]] = []  # every method marked `on_all_hosts`; a call is announced by its index
# These two are announced in place of an index.
_PAUSE = -1
_END = -2


class Hosts:
    """The hosts of this island, as one of them sees them.

    Only the step thread may use this. With one host, it does nothing.
    """

    def __init__(self, batch_size: int, is_told_to_leave: Callable[[], bool] = lambda: False) -> None:
        self.count = jax.process_count()
        self.is_first = jax.process_index() == 0
        self._is_told_to_leave = is_told_to_leave
        # One collective has room for the announcement of a step, with its own positions and the next step's.
        self._chunk_bytes = _SPARE_BYTES + _BYTES_PER_POSITION * 2 * batch_size
        self._any_was_told = False
        self.is_in_call = False  # calls that an announced call makes are not announced again
        self.own_timing = HostTiming()
        # Connects the hosts now: later they may have drifted further apart than a connection waits for.
        self.names = [name.decode() for name in self._gather(host_name().encode()[:255])]
        self._timings_of_others = [HostTiming()] * (self.count - 1)

    @property
    def must_leave(self) -> bool:
        """Whether any host has been told to leave."""
        return self._any_was_told or self._is_told_to_leave()

    @property
    def timings(self) -> list[HostTiming]:
        """The timing of each host's last step. The others send theirs with announcements, and so are a step behind."""
        return [self.own_timing, *self._timings_of_others]

    def agree(self, verdict: bool) -> bool:
        """Returns whether the verdict is true on every host. All hosts must call this."""
        if self.count == 1:
            return verdict
        return all(chunk[0] for chunk in self._share(bytes([verdict]), self._chunk_bytes))

    def exchange(self, value: Any) -> list[Any]:
        """Returns every host's value, as MessagePack decodes it. All hosts must call this."""
        if self.count == 1:
            return [value]
        return [msgspec.msgpack.decode(message) for message in self._gather(msgspec.msgpack.encode(value))]

    def announce(self, call: int, *arguments: object) -> None:
        """On the first host, tells the others which call to repeat, and receives their timings in return."""
        if self.count > 1 and self.is_first and not self.is_in_call:
            _, *replies = self._gather(msgspec.msgpack.encode((call, arguments)))
            self._timings_of_others = [HostTiming(*msgspec.msgpack.decode(reply)) for reply in replies]

    def pause(self) -> None:
        """Sends the other hosts an announcement of no call. The first host does this while it waits.

        Otherwise the other hosts' collective would time out, and their signals would go unheard.
        """
        self.announce(_PAUSE)

    def dismiss(self, exit_code: int) -> None:
        """Makes `follow` return this exit code on the other hosts."""
        self.announce(_END, exit_code)

    def follow(self, *objects: object) -> int:
        """Repeats the first host's calls on these objects until it dismisses this host. Returns its exit code."""
        owners = {method: owner for owner in objects for method in _CALLS if method in vars(type(owner)).values()}
        while True:
            announcement = self._gather(msgspec.msgpack.encode(self.own_timing))[0]
            call, arguments = msgspec.msgpack.decode(announcement)
            if call == _END:
                return int(arguments[0])
            if call != _PAUSE:
                method = _CALLS[call]
                method(owners[method], *arguments)

    def _gather(self, message: bytes) -> list[bytes]:
        """Returns every host's message. A long one takes a second collective, once all hosts know its length."""
        if self.count == 1:
            return [message]
        frame = len(message).to_bytes(_LENGTH_BYTES) + message
        received = self._share(frame[: self._chunk_bytes], self._chunk_bytes)
        longest = max(map(_frame_length, received))
        if longest > self._chunk_bytes:
            received = self._share(frame, size=1 << longest.bit_length())  # each size is a program to compile
        return [padded[_LENGTH_BYTES : _frame_length(padded)] for padded in received]

    def _share(self, chunk: bytes, size: int) -> list[bytes]:
        """Returns every host's chunk, padded to `size`. One more byte says whether that host is told to leave."""
        row = chunk.ljust(size, b"\0") + bytes([self._is_told_to_leave()])
        rows = multihost_utils.process_allgather(np.frombuffer(row, np.uint8))
        self._any_was_told |= bool(rows[:, -1].any())
        return [row[:-1].tobytes() for row in rows]


def _frame_length(frame: bytes) -> int:
    """Returns the length of a whole frame, as its first bytes give it."""
    return _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES])


P = ParamSpec("P")
R = TypeVar("R")


def on_all_hosts(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Marks a method that all hosts run when the first host calls it. Its object needs an attribute `hosts`.

    Keyword arguments are not announced, so only the first host gets them, unless another such method is the caller.
    """

    @functools.wraps(method)
    def announced(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        self.hosts.announce(_CALLS.index(announced), *arguments)
        was_in_call = self.hosts.is_in_call
        self.hosts.is_in_call = True
        try:
            return method(self, *arguments, **keywords)
        finally:
            self.hosts.is_in_call = was_in_call

    _CALLS.append(announced)
    return announced
