"""Reads a tape ahead, so that a replay computes and keeps only what some round is going to use."""

from collections import Counter, defaultdict

from diloco_cli.protocol import messages as m
from diloco_cli.store.history.tape import EndEntry, EpochEntry, IncarnationId, RoundEntry, Tape

FragmentVersion = tuple[int, m.Version]  # with its fragment
SaveId = tuple[str, str]  # a checkpoint and an island


class Lookahead:
    def __init__(self, tape: Tape) -> None:
        self.versions = Counter[FragmentVersion]()
        self.saves = Counter[SaveId]()
        self.contributions = defaultdict[IncarnationId, defaultdict[int, Counter[int]]](lambda: defaultdict(Counter))
        self.entries = Counter[IncarnationId]()  # how much of each journal
        self.saved_at: dict[SaveId, tuple[IncarnationId, int]] = {}
        self.overwritten_unseen: set[tuple[IncarnationId, int]] = set()
        for line in tape.script:
            self._note(line)
        journals = [
            (name, index, entry)
            for name, incarnation in tape.incarnations.items()
            for index, entry in enumerate(incarnation.journal)
        ]
        for name, index, entry in journals:
            if isinstance(entry, m.Stored):
                self.saved_at[entry.checkpoint, name[0]] = name, index + 1
            elif isinstance(entry, m.Restored):
                self.saves[entry.optimizer_state.checkpoint, entry.optimizer_state.island] += 1
        for name, end in (self.saved_at[save] for save in self.saves if save in self.saved_at):
            self.entries[name] = max(self.entries[name], end)
        for name, incarnation in tape.incarnations.items():
            self._note_versions(name, incarnation.journal[: self.entries[name]])

    def _note(self, line: object) -> None:
        match line:
            case RoundEntry(fragment=fragment, base=base, parts=parts):
                self.versions[fragment, base] += 1
                for island, origin in parts:
                    name = island, origin.incarnation
                    self.contributions[name][origin.entries][fragment] += 1
                    self.entries[name] = max(self.entries[name], origin.entries)
            case EpochEntry(model=model) | EndEntry(model=model):
                self.versions.update((fragment, revision.version) for fragment, revision in enumerate(model))
                for momentum in line.momenta if isinstance(line, EpochEntry) else ():
                    self.versions.update(momentum.items())

    def _note_versions(self, name: IncarnationId, journal: list[m.Entry]) -> None:
        """A standby applies every update, and only its last of each fragment matters."""
        overwritten: set[int] = set()
        for index, entry in reversed(list(enumerate(journal))):
            if not isinstance(entry, m.Applied) or index + 1 in self.contributions[name]:
                overwritten.clear()
            if isinstance(entry, m.Applied) and entry.fragment in overwritten and not entry.is_merged:
                self.overwritten_unseen.add((name, index))
            elif isinstance(entry, m.Applied):
                overwritten.add(entry.fragment)
                self.versions[entry.fragment, entry.version] += 1
