"""A syncer is killed while the last lines of its tape are still on their way to a bucket."""

import uuid

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.participant.participant import Participant
from diloco_cli.protocol.settings import ProtocolSettings
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history import events
from diloco_cli.store.history.tape import EndEntry, open_tape, read_tape
from support.specs import make_spec

SETUP = '{"accelerator": "cpu-1", "mesh": {}, "batch_size": 1, "microbatches": 1, "train": {}}'


def test_the_islands_hand_those_lines_to_its_successor(monkeypatch):
    monkeypatch.setattr(events, "REMOTE_DELAY_SECONDS", 9999)
    run, spec = RunDirectory(f"memory:///{uuid.uuid4().hex}"), make_spec()
    hello = m.Hello("island-0", 1, 0, 1, 1, False, {}, ())
    islands = [Participant(ProtocolSettings(spec), hello, [0] * spec.method.fragments) for _ in range(2)]

    def connect(epoch):
        for island in islands:
            island.connect(epoch, 0)
            yield from island.receive(epoch, m.Welcome(epoch, m.PROTOCOL_VERSION))

    assert list(connect(1)) == []
    killed = open_tape(run, spec)
    killed.write([("life", {"island": "island-0", "life": 1, "setup": SETUP})])
    killed.write([("epoch", {"epoch": 1, "momentum": {}, "model": []})])
    for tokens in range(6):
        (line,) = killed.write([("end", {"model": [], "tokens": tokens})])
        for island in islands[: 1 + (tokens < 5)]:
            island.receive(1, line)
        if tokens == 2:
            killed.flush()
    assert len(read_tape(run).script) == 2 + 3

    with open_tape(run, spec) as successor:
        successor.note("end", {"model": [], "tokens": 6})
        handed_over = list(connect(2))
        assert len(handed_over) == 3 + 2
        for line in handed_over:
            successor.take_over(line)
    assert [line.tokens for line in read_tape(run).script if isinstance(line, EndEntry)] == list(range(7))
