"""Puts each entry of the islands' journals on the tape once, however often it is sent."""

from diloco_cli.protocol.actions import ActionQueue
from diloco_cli.protocol.coordinator.membership import Member
from diloco_cli.protocol.messages import Journal, Origin


class JournalTape:
    def __init__(self, actions: ActionQueue) -> None:
        self._actions = actions
        self._taped: dict[str, Origin] = {}  # by island: how much of its journal is on the tape

    def admit(self, member: Member) -> None:
        """Begins a journal on the tape, unless this incarnation of the island has been connected before."""
        hello = member.hello
        taped = self._taped.get(member.name)
        if taped is None or taped.incarnation != hello.incarnation:
            self._taped[member.name] = Origin(hello.incarnation)
            self._actions.tape("life", island=member.name, life=hello.incarnation, setup=hello.setup)

    def add(self, member: Member, journal: Journal) -> None:
        """Puts on the tape those of the entries that are not on it yet."""
        incarnation = member.hello.incarnation
        first = max(journal.first, self._taped[member.name].entries)
        new_entries = journal.entries[first - journal.first :]
        if new_entries:
            self._taped[member.name] = Origin(incarnation, first + len(new_entries))
            self._actions.tape("journal", island=member.name, life=incarnation, first=first, entries=new_entries)
