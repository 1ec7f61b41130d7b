"""Reads a tape ahead, so that a replay computes and keeps only what some round is going to use."""

from collections import Counter, defaultdict

from diloco_cli.protocol import messages as m
from diloco_cli.store.history.tape import EndEntry, EpochEntry, IncarnationId, RoundEntry, Tape

FragmentVersion = tuple[int, m.Version]  # a fragment, and a version of it
SaveId = tuple[str, str]  # a checkpoint and an island


class Lookahead:
    """Counts how often a replay is going to use each thing. The replay counts down, and drops a thing at zero.

    A position in a journal is the number of entries before it.
    """

    def __init__(self, tape: Tape) -> None:
        self.versions = Counter[FragmentVersion]()  # the uses of each version of a fragment
        self.saves = Counter[SaveId]()  # how often each saved optimizer state is restored
        # By incarnation, position in its journal and fragment: the uses of the contribution that is made there.
        self.contributions = defaultdict[IncarnationId, defaultdict[int, Counter[int]]](lambda: defaultdict(Counter))
        self.entries = Counter[IncarnationId]()  # how much of each journal has to be replayed
        self.saved_at: dict[SaveId, tuple[IncarnationId, int]] = {}  # who made each save, and the position after it
        # The `Applied` entries that can be skipped, because a later one overwrites them before anything sees them.
        self.overwritten_unseen: set[tuple[IncarnationId, int]] = set()

        for line in tape.script:
            self._note_line(line)
        for name, incarnation in tape.incarnations.items():
            self._note_saves(name, incarnation.journal)
        for save in self.saves:
            if save in self.saved_at:
                name, position = self.saved_at[save]
                self._need_journal(name, position)
        for name, incarnation in tape.incarnations.items():
            self._note_versions(name, incarnation.journal[: self.entries[name]])

    def _need_journal(self, name: IncarnationId, position: int) -> None:
        """Notes that an incarnation's journal has to be replayed at least as far as `position`."""
        self.entries[name] = max(self.entries[name], position)

    def _note_line(self, line: object) -> None:
        """Counts the versions and contributions that a line of the syncer's script uses."""
        match line:
            case RoundEntry(fragment=fragment, base=base, parts=parts):
                self.versions[fragment, base] += 1
                for island, origin in parts:
                    name = island, origin.incarnation
                    self.contributions[name][origin.entries][fragment] += 1
                    self._need_journal(name, origin.entries)
            case EpochEntry(model=model, momenta=momenta):
                self._note_model(model)
                for shard_momentum in momenta:
                    self.versions.update(shard_momentum.items())
            case EndEntry(model=model):
                self._note_model(model)

    def _note_model(self, model: tuple[m.Revision, ...]) -> None:
        self.versions.update((fragment, revision.version) for fragment, revision in enumerate(model))

    def _note_saves(self, name: IncarnationId, journal: list[m.Entry]) -> None:
        """Notes where a journal saves optimizer states, and counts those that it restores."""
        island, _ = name
        for index, entry in enumerate(journal):
            if isinstance(entry, m.Stored):
                self.saved_at[entry.checkpoint, island] = name, index + 1
            elif isinstance(entry, m.Restored):
                self.saves[entry.optimizer_state.checkpoint, entry.optimizer_state.island] += 1

    def _note_versions(self, name: IncarnationId, journal: list[m.Entry]) -> None:
        """Counts the versions that a journal applies, and finds the entries that can be skipped.

        A standby applies every update without stepping, so only its last update of each fragment matters.
        """
        overwritten_later: set[int] = set()  # the fragments that are applied again before anything sees them
        for index, entry in reversed(list(enumerate(journal))):
            contributes_next = index + 1 in self.contributions[name]
            if not isinstance(entry, m.Applied) or contributes_next:
                overwritten_later.clear()
            if not isinstance(entry, m.Applied):
                continue
            if entry.fragment in overwritten_later and not entry.is_merged:
                self.overwritten_unseen.add((name, index))
            else:
                overwritten_later.add(entry.fragment)
                self.versions[entry.fragment, entry.version] += 1
