"""Creates a branch: a new run whose first checkpoint is a copy of one of its parent's."""

import contextlib
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from diloco_cli import wording
from diloco_cli.data.files import for_each_file
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import DamageError, InputError, StorageError
from diloco_cli.launch.preparation.opening import write_new_run
from diloco_cli.launch.preparation.place_in_data import PlaceInData
from diloco_cli.launch.preparation.preflight import check_surroundings
from diloco_cli.launch.preparation.resolving import resolve
from diloco_cli.launch.starting import with_rate_continued
from diloco_cli.plan.budget import with_epoch_measured
from diloco_cli.spec.data import CachedData
from diloco_cli.spec.recorded import Parent
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints
from diloco_cli.store.checkpointing.verification import choose, damage_to_anything, damage_to_training
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Location, absolute
from diloco_cli.weights.initial import InitialModel

_COPY_ATTEMPTS = 5  # of the newest checkpoint, which a live parent may prune meanwhile


class Branch:
    """A branch of `parent`, whose stored spec is `before`. `named` are the keys that the user has overridden."""

    def __init__(
        self, parent: RunDirectory, before: RunSpec, named: Collection[str], checkpoint: str | None, keep_tokens: bool
    ) -> None:
        self._parent = parent
        self._before = before
        self._named = named
        self._requested = checkpoint
        self._keeps_tokens = keep_tokens
        self._checkpoints = Checkpoints(parent.checkpoints)
        self._choose()

    def spec_in(self, folder: str, wanted: RunSpec) -> RunSpec:
        """Returns the `wanted` spec as that of a run of its own, in this folder."""
        if self._keeps_tokens and {"data", "data.paths"} & set(self._named):
            raise InputError("--keep-tokens takes the parent's tokens, and so cannot be used with other data.paths.")
        spec = wanted.with_values("run", dir=folder, parent=self._origin)
        if "run.name" not in self._named:
            spec = spec.with_values("run", name=None)
        if spec.wandb.id == self._before.wandb.id:
            spec = spec.with_values("wandb", id=None)
        if any(key.partition(".")[0] == "data" or key == "train.seq_len" for key in self._named):
            spec = spec.with_values("data", fingerprint=None, epoch_tokens=None)
        if isinstance(spec.data, CachedData) and spec.data.cache == str(RunDirectory(self._origin.dir).data):
            spec = spec.with_values("data", cache=str(RunDirectory(absolute(folder)).data))  # the parent is only read
        spec = with_epoch_measured(spec)
        used = self._manifest.state.tokens
        if self._named and spec.budget <= used:
            raise InputError(
                f"A branch's budget includes the {used:,} tokens of checkpoint {self._name}, and is only "
                f"{spec.budget:,}. Raise train.tokens, or name an earlier checkpoint with --checkpoint."
            )
        return spec

    def prepare(self, spec: RunSpec) -> tuple[RunDirectory, RunSpec, list[str]]:
        """Creates the branch's directory. Returns it with the resolved spec, and the lines that introduce the run."""
        run = RunDirectory(str(spec.run.dir))
        run.check_unused()
        check_surroundings(spec)
        check_holds_a_run(run.path)
        tokenizer = Tokenizer.of_run(self._parent)
        named_tokenizer = getattr(spec.data, "tokenizer", None) if "data.tokenizer" in self._named else None
        if named_tokenizer and not Tokenizer.load(named_tokenizer).encodes_like(tokenizer):
            raise InputError(f"A branch keeps its parent's tokenizer, and data.tokenizer={named_tokenizer} is another.")
        checkpoints = Checkpoints(run.checkpoints)
        try:
            self._copy_checkpoint(checkpoints)
            if spec.keeps_initial_model:
                self._copy_initial_model(run, spec)
            place = PlaceInData(self._before, self._manifest.state, tokenizer)
            spec = spec.with_values("run", parent=self._origin)
            resolved = resolve(spec, run.path, tokenizer, self._keeps_tokens, place.taken_up)
            spec = with_rate_continued(self._parent, self._before, resolved.spec, place.state.tokens, self._named)

            state = replace(place.state, eval_loss=None, is_milestone=False).as_good()
            if spec.model != self._before.model or spec.data.eval_sets != self._before.data.eval_sets:
                state = replace(state, losses=None)  # the parent's levels would make the branch seem to diverge
            checkpoints.adopt(self._name, replace(self._manifest, state=state))
        except BaseException:
            with contextlib.suppress(StorageError):
                run.checkpoints.remove()
                run.initial_model.remove()
            raise
        write_new_run(run, resolved._replace(spec=spec), tokenizer, self._parent.read_files("source"))
        return run, spec, [*resolved.introduction, *self._introduction(checkpoints), *place.notes]

    @property
    def _origin(self) -> Parent:
        folder = absolute(str(self._parent.path))
        return Parent(dir=folder, id=self._before.wandb.id, checkpoint=self._name, tokens=self._manifest.state.tokens)

    def _choose(self) -> None:
        entry = choose(self._checkpoints, self._requested, "--checkpoint", damage_to_anything, damage_to_training)
        if not (entry and entry.manifest):
            raise InputError(f"{self._parent.path} has no checkpoint to branch from yet.")
        self._name = entry.name
        self._manifest: CheckpointManifest = entry.manifest

    def _copy_checkpoint(self, target: Checkpoints) -> None:
        """Copies the chosen checkpoint. If the parent prunes that meanwhile, it chooses again."""
        source = self._checkpoints
        for _ in range(_COPY_ATTEMPTS):
            _copy(source.directory, target.directory, source.saved_files(self._name))
            if source.entry(self._name):  # it is unpublished before any of its files is removed
                return
            target.directory.remove()
            self._choose()
        raise InputError(
            f"{self._parent.path} prunes its checkpoints faster than one can be copied. Name a milestone with "
            "--checkpoint, or stop the run."
        )

    def _copy_initial_model(self, run: RunDirectory, spec: RunSpec) -> None:
        initial = InitialModel(self._parent.initial_model, spec)
        damage = initial.damage() if initial.is_staged else "it is missing"
        if damage:
            raise DamageError(f"{initial.folder} is damaged ({damage}). A resume of the parent copies it again.")
        for name in initial.folder.entries():  # one at a time, since each may be gigabytes
            _copy(initial.folder, run.initial_model, [name])

    def _introduction(self, checkpoints: Checkpoints) -> list[str]:
        tokens = wording.count(self._manifest.state.tokens)
        lines = [f"Branching from checkpoint {self._name} of {self._parent.path}, at {tokens} tokens."]
        if not any(checkpoints.has(self._name, island) for island in self._manifest.islands):
            lines.append("The islands' optimizers start fresh, since their state is not in the parent's directory.")
        return lines


def _copy(source: Location, target: Location, paths: Iterable[str]) -> None:
    def copy_file(path: str) -> None:
        content = (source / path).read()
        if content is not None:
            (target / path).write(content)

    for_each_file(copy_file, paths)
