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
from numpy.typing import NDArray

from diloco_cli.train.timing import HostTiming, host_name

_BYTES_PER_POSITION = 9  # in MessagePack
_CALLS: list[Callable[..., object]] = []  # every method marked `on_all_hosts`; a call is announced by its index
_PAUSE = -1
_END = -2


class Hosts:
    """Only the step thread may use this. With one host, it does nothing."""

    def __init__(self, batch_size: int, is_told_to_leave: Callable[[], bool] = lambda: False) -> None:
        self.count = jax.process_count()
        self.is_first = jax.process_index() == 0
        self._is_told_to_leave = is_told_to_leave
        self._order_bytes = 512 + _BYTES_PER_POSITION * 2 * batch_size  # this step's and the next's
        self._any_was_told = self.is_in_call = False
        self.own_timing = HostTiming()
        # Connects the hosts now: later they may have drifted further apart than a connection waits for.
        self.names = [name.decode() for name in self._gather(host_name().encode()[:255])]
        self._others = [HostTiming()] * (self.count - 1)

    @property
    def must_leave(self) -> bool:
        """Whether any host has been told to."""
        return self._any_was_told or self._is_told_to_leave()

    @property
    def timings(self) -> list[HostTiming]:
        """Of each host's last step. The others send theirs along with an announcement, and so are a step behind."""
        return [self.own_timing, *self._others]

    def agree(self, verdict: bool) -> bool:
        """Whether it is true on every host. All of them call this."""
        return bool(self._share(bytes([verdict]))[:, 0].all()) if self.count > 1 else verdict

    def exchange(self, own: Any) -> list[Any]:
        """Every host's value, as MessagePack decodes it. All of them call this."""
        return list(map(msgspec.msgpack.decode, self._gather(msgspec.msgpack.encode(own)))) if self.count > 1 else [own]

    def announce(self, call: int, *arguments: Any) -> None:
        if self.count > 1 and self.is_first and not self.is_in_call:
            order = msgspec.msgpack.encode((call, arguments))
            self._others = [HostTiming(*msgspec.msgpack.decode(each)) for each in self._gather(order)[1:]]

    def pause(self) -> None:
        """For a first host that is waiting: the others' collective would time out, and their signals go unheard."""
        self.announce(_PAUSE)

    def dismiss(self, exit_code: int) -> None:
        self.announce(_END, exit_code)

    def follow(self, *parts: object) -> int:
        """Repeats the first host's calls on these objects. Returns its exit code."""
        owners = {call: part for part in parts for call in _CALLS if call in vars(type(part)).values()}
        while True:
            call, arguments = msgspec.msgpack.decode(self._gather(msgspec.msgpack.encode(self.own_timing))[0])
            if call == _END:
                return int(arguments[0])
            if call != _PAUSE:
                _CALLS[call](owners[_CALLS[call]], *arguments)

    def _gather(self, message: bytes) -> list[bytes]:
        if self.count == 1:
            return [message]
        framed = len(message).to_bytes(4) + message
        size = self._order_bytes
        rows = [b""] * self.count
        while any(len(row) < 4 + int.from_bytes(row[:4]) for row in rows):  # a long one takes several turns
            shared = self._share(framed[len(rows[0]) :][:size])
            rows = [row + more[:size].tobytes() for row, more in zip(rows, shared, strict=True)]
        return [row[4 : 4 + int.from_bytes(row[:4])] for row in rows]

    def _share(self, message: bytes) -> NDArray[np.uint8]:
        """Every host's message, a row each. The last byte carries whether that host is told to leave."""
        mine = message.ljust(self._order_bytes, b"\0") + bytes([self._is_told_to_leave()])
        everyones = multihost_utils.process_allgather(np.frombuffer(mine, np.uint8))
        self._any_was_told |= bool(everyones[:, -1].any())
        return everyones


P = ParamSpec("P")
R = TypeVar("R")


def on_all_hosts(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Every host makes the call. Only the first gets keyword arguments, unless another such method calls this one.

    Its object needs an attribute `hosts`.
    """

    @functools.wraps(method)
    def announced(self: Any, /, *arguments: P.args, **own: P.kwargs) -> R:
        self.hosts.announce(_CALLS.index(announced), *arguments)
        was_in_call = self.hosts.is_in_call
        self.hosts.is_in_call = True
        try:
            return method(self, *arguments, **own)
        finally:
            self.hosts.is_in_call = was_in_call

    _CALLS.append(announced)
    return announced
