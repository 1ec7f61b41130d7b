"""Where a syncer starts from, and going back to an earlier checkpoint. `method=data_parallel` does the same."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from diloco_cli.errors import DamageError
from diloco_cli.protocol.actions import RollBack
from diloco_cli.protocol.state import CoordinatorState, Interventions, PastRollback
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints, StoredCheckpoint
from diloco_cli.store.checkpointing.verification import Check, damage_beside_rows, damage_to_training
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import read_if_intact, write_document


class StartingPoint(NamedTuple):
    """What an epoch starts from. The checkpoint and its manifest are None at the start of a run."""

    checkpoint: str | None
    manifest: CheckpointManifest | None
    state: CoordinatorState
    interventions: Interventions
    evaluated_tokens: int


class Recovery:
    """Chooses the checkpoint to start from, and records rollbacks and replacements.

    Only the holder of the leader lease, or a resume, may use it.
    """

    def __init__(self, run: RunDirectory, record: Callable[..., None] = lambda *_, **_fields: None) -> None:
        self._interventions_file = run.interventions
        self._checkpoints = Checkpoints(run.checkpoints)
        self._record = record
        self._evaluated_file = run.evaluated
        self._unverified: str | None = None  # the checkpoint that the shards were last told to load

    def starting_point_for_shards(self, damage: str | None) -> StartingPoint:
        """Returns the starting point for a syncer whose shards each verify the rows that they load.

        Only once a shard has reported `damage` is everything verified here. If that leads to the same checkpoint again,
        this raises.
        """
        start = self.starting_point(damage_to_training if damage else damage_beside_rows)
        if damage and start.checkpoint and start.checkpoint == self._unverified:
            raise self._checkpoints.damaged(start.checkpoint, damage)
        self._unverified = start.checkpoint
        return start

    def starting_point(self, check: Check = damage_to_training) -> StartingPoint:
        """Returns the newest checkpoint that passes `check`, with the run's interventions applied to its state."""
        name, manifest = self._newest_intact(self._checkpoints.entries(), check)
        state = manifest.state if manifest else CoordinatorState()
        interventions = self._read_interventions()
        if not self._checkpoints.last_good():  # there is nothing earlier to go back to
            state = state.as_good()
        evaluated = read_if_intact(self._evaluated_file, "evaluated") or {"tokens": state.tokens}
        state = interventions.applied_to(name, state)
        return StartingPoint(name, manifest, state, interventions, evaluated["tokens"])

    def roll_back(self, order: RollBack, epoch: int) -> None:
        """Makes the next epoch start from a good checkpoint, with the data that comes after all that was leased."""
        name, manifest = self._newest_within(order.good_tokens)
        state = manifest.state if manifest else CoordinatorState()
        before = self._read_interventions()
        set_aside = self._checkpoints.go_back_to(name, "training diverged")
        self._write_interventions(before.with_rollback(PastRollback(epoch, name, order.frontier)))
        self._record(
            "rollback",
            reason=order.reason,
            number=before.rollbacks + 1,
            checkpoint=name,
            tokens=state.tokens,
            skipped_blocks=round(state.skipping_to(order.frontier).skipped_blocks - state.skipped_blocks),
            set_aside=set_aside,
        )

    def set_aside_after(self, good_tokens: int) -> None:
        """Makes the last good checkpoint the one that is exported or resumed, when a run ends diverged."""
        name, _ = self._newest_within(good_tokens)
        self._checkpoints.go_back_to(name, "training diverged")

    def count_replacement(self) -> None:
        self._write_interventions(self._read_interventions().with_replacement())

    def note_evaluation(self, tokens: int) -> None:
        write_document(self._evaluated_file, "evaluated", {"tokens": tokens})

    def renew_budgets(self) -> None:
        """Resets the counts of rollbacks and replacements, since each launch has its own budget, as with restarts."""
        file_exists = self._interventions_file.read(0, 1) is not None
        if file_exists:
            last_rollback = self._read_interventions().last_rollback
            self._write_interventions(Interventions(last_rollback=last_rollback))

    def _newest_within(self, tokens: int) -> tuple[str | None, CheckpointManifest | None]:
        """Returns the newest intact checkpoint that was trained on at most so many tokens."""
        entries = self._checkpoints.entries()
        return self._newest_intact(
            entry for entry in entries if entry.manifest and entry.manifest.state.tokens <= tokens
        )

    def _newest_intact(
        self, entries: Iterable[StoredCheckpoint], check: Check = damage_to_training
    ) -> tuple[str | None, CheckpointManifest | None]:
        """Returns the name and manifest of the newest entry that passes `check`, or Nones if there are no entries.

        Damaged ones that are newer are set aside, so that every other reader agrees. If all are damaged, it raises.
        """
        damaged: dict[str, str] = {}
        candidates = [entry for entry in entries if not entry.set_aside]
        for entry in reversed(candidates):
            damage = check(self._checkpoints, entry)
            if damage:
                damaged[entry.name] = damage
                continue
            for name, damage in damaged.items():
                self._checkpoints.set_aside(name, "it is damaged")
                self._record("checkpoint_damaged", name=name, damage=damage, instead=entry.name)
            return entry.name, entry.manifest
        if damaged:
            newest, damage = next(iter(damaged.items()))
            raise DamageError(f"{self._checkpoints.damaged(newest, damage)} No earlier one is intact.")
        return None, None

    def _read_interventions(self) -> Interventions:
        return msgspec.convert(read_if_intact(self._interventions_file, "interventions") or {}, Interventions)

    def _write_interventions(self, interventions: Interventions) -> None:
        write_document(self._interventions_file, "interventions", msgspec.to_builtins(interventions))
