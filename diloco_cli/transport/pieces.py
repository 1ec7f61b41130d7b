"""A piece is a message with those rows of its payload that one host of an island shares with one shard."""

import threading

import numpy as np
from msgspec.structs import replace

from diloco_cli.algorithm.payloads import PayloadFormat, Payloads
from diloco_cli.algorithm.portions import Portion
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.messages import W


def format_of(message: m.WithPayload, payloads: Payloads) -> PayloadFormat:
    return m.by_payload_kind(message, payloads.contribution, payloads.update, payloads.exact)


def cut(message: W, payloads: Payloads, piece: Portion) -> W:
    """Returns the message with only the rows of `piece`. Its payload must have the rows of `payloads.portion`.

    The payload is not copied if the piece is all of it.
    """
    if piece.size == payloads.portion.size:
        return message
    places = format_of(message, payloads).places(piece)
    slices = [np.frombuffer(message.payload[place], np.uint8) for place in places]
    return replace(message, payload=np.concatenate(slices).data if slices else m.NO_PAYLOAD)


class Assembler:
    """Puts pieces together into the payloads of one portion. Any thread may add a piece."""

    def __init__(self, payloads: Payloads) -> None:
        self._payloads = payloads
        self._lock = threading.Lock()
        self._partial: dict[int, tuple[memoryview, int]] = {}  # by transfer: the payload, and how many values it lacks

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(len(payload) for payload, _ in self._partial.values())

    def add(self, message: W, piece: Portion) -> W | None:
        """Takes a message that has the rows of `piece`. Returns it with its whole payload, once that is complete."""
        whole_size = self._payloads.portion.size
        if piece.size == whole_size:
            return message
        payload_format = format_of(message, self._payloads)
        with self._lock:
            if message.transfer in self._partial:
                payload, lacking = self._partial.pop(message.transfer)
            else:
                payload = payload_format.allocate()
                lacking = whole_size

            start = 0
            for place in payload_format.places(piece):
                stop = start + place.stop - place.start
                payload[place] = message.payload[start:stop]
                start = stop

            if lacking > piece.size:
                self._partial[message.transfer] = payload, lacking - piece.size
                return None
        return replace(message, payload=payload)
