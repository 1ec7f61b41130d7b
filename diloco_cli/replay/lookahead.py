"""Reads a tape ahead, so that a replay computes and keeps only what some round is going to use."""

from collections import Counter, defaultdict

from diloco_cli.protocol import messages as m
from diloco_cli.store.tape import End, Epoch, LifeId, Round, Tape

VersionId = tuple[int, m.Version]  # with its fragment
SaveId = tuple[str, str]  # a checkpoint and an island


class Needs:
    def __init__(self, tape: Tape) -> None:
        self.versions, self.saves = Counter[VersionId](), Counter[SaveId]()
        self.contributions = defaultdict[LifeId, defaultdict[int, Counter[int]]](lambda: defaultdict(Counter))
        self.entries = Counter[LifeId]()  # how much of each journal
        self.saved_at: dict[SaveId, tuple[LifeId, int]] = {}
        self.overwritten_unseen: set[tuple[LifeId, int]] = set()
        for line in tape.script:
            self._note(line)
        journals = [
            (name, index, entry) for name, life in tape.lives.items() for index, entry in enumerate(life.journal)
        ]
        for name, index, entry in journals:
            if isinstance(entry, m.Stored):
                self.saved_at[entry.checkpoint, name[0]] = name, index + 1
            elif isinstance(entry, m.Restored):
                self.saves[entry.moments.checkpoint, entry.moments.island] += 1
        for name, end in (self.saved_at[save] for save in self.saves if save in self.saved_at):
            self.entries[name] = max(self.entries[name], end)
        for name, life in tape.lives.items():
            self._note_versions(name, life.journal[: self.entries[name]])

    def _note(self, line: object) -> None:
        match line:
            case Round(fragment=fragment, base=base, parts=parts):
                self.versions[fragment, base] += 1
                for island, origin in parts:
                    name = island, origin.life
                    self.contributions[name][origin.entries][fragment] += 1
                    self.entries[name] = max(self.entries[name], origin.entries)
            case Epoch(model=model) | End(model=model):
                self.versions.update((fragment, stamp.version) for fragment, stamp in enumerate(model))
                self.versions.update(line.momentum.items() if isinstance(line, Epoch) else ())

    def _note_versions(self, name: LifeId, journal: list[m.Entry]) -> None:
        """A standby applies every update, and only its last of each fragment matters."""
        overwritten: set[int] = set()
        for index, entry in reversed(list(enumerate(journal))):
            if not isinstance(entry, m.Applied) or index + 1 in self.contributions[name]:
                overwritten.clear()
            if isinstance(entry, m.Applied) and entry.fragment in overwritten:
                self.overwritten_unseen.add((name, index))
            elif isinstance(entry, m.Applied):
                overwritten.add(entry.fragment)
                self.versions[entry.fragment, entry.version] += 1
