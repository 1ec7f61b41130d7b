"""A piece is a message with those rows of its payload that one host of an island shares with one shard."""

import threading

import numpy as np
from msgspec.structs import replace

from diloco_cli.algorithm.payloads import PayloadFormat, Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import W


def format_of(message: m.WithPayload, payloads: Payloads) -> PayloadFormat:
    return m.by_payload_kind(message, *payloads)


def cut(message: W, payloads: Payloads, piece: Portion) -> W:
    """The message's payload has the portion of `payloads`. It is not copied if the piece is all of it."""
    if piece.size == payloads.portion.size:
        return message
    parts = [np.frombuffer(message.payload[each], np.uint8) for each in format_of(message, payloads).places(piece)]
    return replace(message, payload=np.concatenate(parts).data if parts else m.NO_PAYLOAD)


class Assembler:
    """Puts pieces together, from any threads, into payloads of one portion."""

    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads
        self._lock = threading.Lock()
        self._partial: dict[int, tuple[memoryview, int]] = {}  # by transfer, with the values that it lacks

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(len(payload) for payload, _ in self._partial.values())

    def add(self, message: W, piece: Portion) -> W | None:
        """Returns the message with its whole payload, once this piece completes that."""
        if piece.size == (size := self._payloads.portion.size):
            return message
        form = format_of(message, self._payloads)
        start = 0
        with self._lock:
            is_begun = message.transfer in self._partial
            payload, lacking = self._partial.pop(message.transfer) if is_begun else (form.allocate(), size)
            for place in form.places(piece):
                payload[place] = message.payload[start : (start := start + place.stop - place.start)]
            if lacking > piece.size:
                self._partial[message.transfer] = payload, lacking - piece.size
                return None
        return replace(message, payload=payload)
