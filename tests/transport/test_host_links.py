"""What a host keeps of the payloads that it has received."""

from diloco_cli.algorithm.fragments import Layout, Tensor
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.protocol import messages as m
from diloco_cli.transport.host_links import HostLinks
from diloco_cli.transport.inbox import Inbox
from support.specs import make_spec


def test_a_payload_drops_its_fragments_earlier_ones_unless_it_was_read_out_of_turn():
    payloads = Payloads.of(make_spec(), Layout([Tensor("w", (4, 64), False)], 2))
    (links := HostLinks(payloads, Inbox(0))).use(0, payloads.portion, connection=None)
    for transfer, fragment in (1, 0), (2, 1), (3, 0), (5, 0):
        links.receive(0, m.Copy(fragment, m.Revision(m.INITIAL, 0), None, memoryview(bytes([transfer])), transfer))
    links.put(4, 0, memoryview(b"from a checkpoint"))
    assert links.take(4) == b"from a checkpoint"
    assert links.take(3) == bytes([3])
    assert [transfer for transfer in range(1, 6) if links.has(transfer)] == [2, 5]
