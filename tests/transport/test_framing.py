import contextlib
import itertools
import struct

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.journal import JournalBuffer
from diloco_cli.transport import framing
from diloco_cli.transport.framing import Decoder, FramingError, to_chunks
from diloco_cli.transport.sizes import Sizes

SIZES = Sizes(fragments=4, contribution=34, update=34, exact=256)
STAMP = m.Revision(m.Version(1, 7), 123)
MESSAGES = [
    m.Hello("island-0", 1, 0, 4, 1, False, {"seed": "0"}, (STAMP, None)),
    m.Stepped(3, ((8, 12),), 12, 0.25),
    m.Contribution(8, 3, False, STAMP, 3, 1536, 0.75, 0.01, memoryview(bytes(range(34)))),
    m.Contribution(9, 3, True),
    m.Copy(3, STAMP, None, memoryview(bytes(range(256)))),
    m.Heartbeat(),
]
STREAM = b"".join(to_chunks(MESSAGES))


def decode(*chunks, sizes=SIZES):
    decoder = Decoder(m.ToSyncer, sizes)
    return [message for chunk in chunks for message in decoder.feed(chunk)]


def framed(header):
    encoded = msgspec.msgpack.encode(header)
    return struct.pack("<I", len(encoded)) + encoded


@given(st.lists(st.integers(0, len(STREAM))))
def test_a_stream_may_be_cut_into_chunks_anywhere(cuts):
    edges = [0, *sorted(cuts), len(STREAM)]
    assert decode(*(STREAM[a:b] for a, b in itertools.pairwise(edges))) == MESSAGES


def test_a_stream_that_stops_anywhere_gives_only_whole_messages():
    ends = [len(b"".join(to_chunks(MESSAGES[: count + 1]))) for count in range(len(MESSAGES))]
    for length in range(len(STREAM)):
        assert decode(STREAM[:length]) == MESSAGES[: sum(end <= length for end in ends)]


def test_a_long_journal_of_scattered_blocks_gets_through_a_new_connection():
    journal = JournalBuffer(incarnation=1)
    for step in range(3000):
        journal.note_step(range(2**40 + 200 * step, 2**40 + 200 * step + 128, 2), 0.1, None)
    journal.start_over()
    parts = decode(*to_chunks(journal.send()))
    assert [part.first + index for part in parts for index in range(len(part.entries))] == list(range(3000))


def test_a_header_may_come_without_its_payload():
    messages = [m.Heartbeat(), m.Copy(0, STAMP), m.Heartbeat()]
    assert decode(*to_chunks(messages)) == messages


def test_a_large_payload_is_refused_on_the_control_stream():
    copy = m.Copy(0, STAMP, None, memoryview(bytes(framing.MAX_INLINE_BYTES + 1)))
    with pytest.raises(framing.FramingError, match="on the control stream"):
        decode(*to_chunks([copy]), sizes=Sizes(1, 0, 0, len(copy.payload)))


@pytest.mark.parametrize(
    "stream",
    [
        struct.pack("<I", 2**31),
        struct.pack("<I", 0),
        framed(m.Drain()),
        framed(m.Copy(4, STAMP)),
        framed(["Stepped", -1, 0, 0, 0.1]),
        framed(["Stepped", 1, 0, 0, float("nan")]),
        framed(["Hello", "../escape", 1, 0, 4, 1, False, {}, []]),
        framed(["Hello", "island-0", 1, 0, 0, 1, False, {}, []]),
    ],
)
def test_what_is_not_a_message_of_this_run_is_refused(stream):
    with pytest.raises(FramingError):
        decode(stream)


@given(st.lists(st.tuples(st.integers(0, len(STREAM) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_gives_an_error_or_well_formed_messages(damage):
    stream = bytearray(STREAM)
    for position, byte in damage:
        stream[position] = byte
    with contextlib.suppress(FramingError):
        for message in decode(bytes(stream)):
            assert isinstance(message, m.ToSyncer)
            assert len(getattr(message, "payload", b"")) == SIZES.payload(message)
