"""Which messages of one connection may be delivered before an earlier one whose payload is still on its way."""

from diloco_cli.protocol import messages as m


def may_overtake(later: m.Message, earlier: m.Message) -> bool:
    """Control messages pass every payload, and rounds pass exact copies. All else keeps its order."""
    match later, earlier:
        case m.Update() | m.Contribution(), m.Copy():
            # An update to the copied fragment starts from the copy.
            return later.base is None or later.base != earlier.revision
        case m.Start() | m.Update() | m.Contribution() | m.Copy(), _:
            return False  # `Start` too, because it says that the island's anchors are current
        case _:
            return isinstance(earlier, m.WithPayload)
