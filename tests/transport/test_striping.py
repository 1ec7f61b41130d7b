"""Payloads over several streams, in virtual time."""

import itertools
import random

import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.ordering import may_overtake
from diloco_cli.simulate.event_queue import EventQueue
from diloco_cli.transport.framing import Decoder, FramingError, to_chunks
from diloco_cli.transport.sizes import Sizes
from diloco_cli.transport.striping import Chunk, RateMeter, Reassembler, Striper, chunk_count, stream_count
from support.specs import make_spec

SIZES = Sizes(fragments=4, contribution=150_000, update=150_000, exact=400_000)
NOISE = memoryview(random.Random(0).randbytes(2 * SIZES.exact))
USAGE = m.Usage(0, 0, 0)


def revision(number):
    return m.Revision(m.Version(1, number), number)


def update(number, base=None):
    payload = NOISE[number : number + SIZES.encoded]
    return m.Update(number, revision(1000 if base is None else base), USAGE, None, revision(number), True, payload)


def copy(number):
    return m.Copy(number % 4, revision(number), None, NOISE[number : number + SIZES.exact])


def header(message):
    bare = m.without_payload(message) if SIZES.is_bulky(message) else message
    (decoded,) = Decoder(m.ToIsland, SIZES).feed(*to_chunks([bare]))
    return decoded


def random_messages(rng):
    kinds = (
        copy,
        lambda number: update(number, base=rng.randrange(number + 1)),
        lambda number: m.Request(number, revision(0)),
        lambda number: m.Start(number, 0, USAGE, (), None),
    )
    return [rng.choices(kinds, (3, 5, 3, 1))[0](number) for number in range(12)]


def all_chunks(striper, stream=0, now=0):
    return list(iter(lambda: striper.take(stream, now), None))


def striper_of(*messages, streams=1):
    striper = Striper(RateMeter())
    for stream in range(streams):
        striper.open(stream)
    for message in messages:
        if SIZES.is_bulky(message):
            striper.add(message, 0)
    return striper


def check_order(sent, received):
    """Returns the messages that have not come."""
    left = list(sent)
    for message in received:
        place = left.index(message)  # so it is whole, and comes once
        assert all(may_overtake(message, earlier) for earlier in left[:place])
        del left[place]
    return left


@pytest.mark.parametrize("seed", range(40))
def test_chunks_may_come_reordered_twice_or_never(seed):
    rng = random.Random(seed)
    sent, loss = random_messages(rng), rng.choice([0, 0.05])
    chunks = all_chunks(striper_of(*sent))
    lost = [chunk for chunk in chunks if rng.random() < loss]
    arrivals = [chunk.encode() for chunk in chunks if chunk not in lost for _ in range(rng.choice([1, 1, 2, 3]))]
    arrivals += [None] * len(sent)  # the headers, which keep their order
    rng.shuffle(arrivals)
    receiver, headers, received = Reassembler(SIZES), map(header, sent), []
    for each in arrivals:
        received += receiver.place(Chunk.decode(each)) if each else receiver.announce(next(headers))

    missing, striped = check_order(sent, received), [each for each in sent if SIZES.is_bulky(each)]
    incomplete = [striped[chunk.transfer] for chunk in lost]
    assert all(each in missing for each in incomplete)
    for place, message in enumerate(missing):
        assert message in incomplete or not all(may_overtake(message, earlier) for earlier in missing[:place])


def deliver(striper, message, start, seconds):
    """Sends a payload on a new stream, which acknowledges it after that long."""
    striper.open(stream := message.round)
    striper.add(message, start)
    striper.acknowledge(m.Ack(stream, len(all_chunks(striper, stream, start))), start + seconds)


@pytest.mark.parametrize(("seconds", "skipping"), [(0.001, 3), (0.4, 2), (0.9, 1), (1.1, 0)])
def test_a_few_payloads_skip_the_data_streams_once_the_link_has_proved_quick(seconds, skipping):
    striper = striper_of()
    deliver(striper, update(1), 0, seconds)
    assert not striper.lets_skip(update(2))  # the meter has no rate yet
    deliver(striper, update(2), 10, seconds)
    assert not striper.lets_skip(copy(0))
    assert sum(striper.lets_skip(update(number)) for number in range(3, 20)) == skipping


def test_no_payload_skips_while_another_is_on_its_way_or_after_a_slow_one():
    striper = striper_of()
    deliver(striper, update(1), 0, 0.01)
    deliver(striper, update(2), 1, 0.01)
    deliver(striper, update(3), 2, 5)
    assert not striper.lets_skip(update(4))
    deliver(striper, update(4), 10, 0.01)
    striper.add(copy(0), 11)
    assert not striper.lets_skip(update(5))


class Streams(EventQueue):
    """Both ends, joined by streams that each carry one chunk at a time."""

    def __init__(self, seconds_per_chunk, round_trip=0.1):
        super().__init__()
        self.meter, self.round_trip, self.seconds_per_chunk = RateMeter(), round_trip, seconds_per_chunk
        self.sender, self.receiver = Striper(self.meter), Reassembler(SIZES)
        self.sender.round_trip = round_trip
        self.received, self.carried, self.stalled, self.swallowed = [], 0, set(), 0
        self._numbers = itertools.count()

    def open(self):
        self.sender.open(stream := next(self._numbers))
        self._carry(stream, 0)
        return stream

    def send(self, message):
        if SIZES.is_bulky(message):
            self.sender.add(message, self.now)
        self.after(self.round_trip / 2, lambda: self.received.extend(self.receiver.announce(header(message))))

    def run(self, until):
        while self.next_time < until:
            self.run_next()

    def _carry(self, stream, count):
        if self.sender.is_open(stream) and (chunk := self.sender.take(stream, self.now)):
            seconds = self.seconds_per_chunk(chunk)
            self.after(seconds + self.round_trip / 2, self._arrive, chunk, m.Ack(stream, count + 1))
            self.after(seconds, self._carry, stream, count + 1)
        elif self.sender.is_open(stream):
            self.after(0.01, self._carry, stream, count)

    def _arrive(self, chunk, ack):
        if ack.stream in self.stalled or not self.sender.is_open(ack.stream):
            self.swallowed += 1
            return
        self.carried += 1
        self.received += self.receiver.place(chunk)
        self.after(self.round_trip / 2, lambda: self.sender.acknowledge(ack, self.now))


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_that_stalls_or_breaks_costs_only_its_chunks(seed):
    rng = random.Random(seed)
    streams, sent = Streams(lambda _: rng.uniform(0.02, 0.1)), random_messages(rng)
    stalling, breaking, _ = (streams.open() for _ in range(3))
    for number, message in enumerate(sent):
        streams.at(0.1 * number, streams.send, message)
    streams.at(rng.uniform(0, 0.6), streams.stalled.add, stalling)
    streams.at(rng.uniform(0, 0.6), streams.sender.lose, breaking)
    streams.run(until=10)
    assert check_order(sent, streams.received) == []
    assert streams.sender.held_bytes == 0
    needed = sum(chunk_count(len(each.payload)) for each in sent if SIZES.is_bulky(each))
    assert streams.swallowed > 0
    assert needed <= streams.carried <= needed + 3  # those whose acknowledgement the broken stream never got


def test_a_stalled_stream_takes_nothing_until_it_has_caught_up():
    striper = striper_of(update(0), streams=2)
    striper.take(0, now=0)
    assert [chunk.number for chunk in all_chunks(striper, stream=1)] == [1, 2]
    striper.acknowledge(m.Ack(1, 2), now=0.1)
    assert (striper.take(1, now=1), striper.take(0, now=9), striper.take(1, now=9).number) == (None, None, 0)
    striper.acknowledge(m.Ack(0, 1), now=10)
    striper.add(update(1), now=10)
    assert striper.take(0, now=10).transfer == 1


def test_rounds_go_before_copies_unless_they_need_them():
    def order(*messages):
        return [
            transfer for transfer, _ in itertools.groupby(each.transfer for each in all_chunks(striper_of(*messages)))
        ]

    assert order(copy(0), copy(1), update(2), update(3)) == [2, 3, 0, 1]
    assert order(copy(0), copy(1), update(2), update(3, base=1), update(4)) == [2, 1, 3, 4, 0]


@pytest.mark.parametrize("interval", [0.05, 1], ids=["saturated", "mostly idle"])
@pytest.mark.parametrize("round_trip", [0.001, 0.3])
def test_the_measured_rate_is_the_links_whatever_its_delay_and_load(interval, round_trip):
    streams = Streams(lambda chunk: len(chunk.data) / 1e6, round_trip)
    streams.open()
    for number in range(12):
        streams.at(interval * number, streams.send, update(number))
    streams.run(until=14)
    assert 1 / streams.meter.seconds_per_byte == pytest.approx(1e6, rel=0.07)


def test_neither_a_bunch_of_acknowledgements_nor_one_long_wait_changes_the_rate():
    meter, now = RateMeter(), 0
    for seconds in (1, 1, 5, 0, 0, 0, 0, 1, 30, 1):
        meter.add(seconds, 100, now := now + seconds)
    assert meter.seconds_per_byte == pytest.approx(0.01)


@pytest.mark.parametrize(
    "chunks",
    [
        [Chunk(0, 2**40, 0, NOISE[:1])],
        [Chunk(0, SIZES.exact, 0, NOISE[:1])],
        [Chunk(0, SIZES.exact, 0, NOISE[: 2**16]), Chunk(0, SIZES.encoded, 1, NOISE[: 2**16])],
        [Chunk(transfer, SIZES.exact, 0, NOISE[: 2**16]) for transfer in range(100)],
    ],
    ids=["no payload's size", "too short", "two sizes", "more than the bound"],
)
def test_what_is_no_chunk_of_this_run_is_refused(chunks):
    receiver = Reassembler(SIZES)
    with pytest.raises(FramingError):
        list(map(receiver.place, chunks))


def test_streams_follow_the_round_trip_and_the_payload():
    auto, four = make_spec().network, make_spec("network.streams=4").network
    assert [stream_count(auto, ms / 1e3, 2**28) for ms in (0, 1, 35, 100, 300)] == [1, 1, 7, 18, 32]
    assert [stream_count(auto, 0.2, 2**28, gbps) for gbps in (0.01, 1, 100)] == [1, 18, 32]
    assert (stream_count(auto, 0.3, 100_000), stream_count(four, 0, 1)) == (2, 4)
