"""Fills in the parts of a spec that depend on its data, and on where and when it is launched."""

import secrets
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import eval_sample
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache, contents
from diloco_cli.data.splits import Tokens
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import refuse
from diloco_cli.launch.preparation.pairings import objective_problems
from diloco_cli.launch.preparation.passes import describe_use_of_data, too_many_passes
from diloco_cli.plan.recipe import with_recipe
from diloco_cli.report.labels import method_label, recipe_label
from diloco_cli.spec.data import CachedData
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.location import Location, absolute, is_url
from diloco_cli.worker.devices import raised_count


class Resolved(NamedTuple):
    """A spec with nothing left to fill in, its held-out tokens, and the lines that introduce the run."""

    spec: RunSpec
    held_out: Tokens
    introduction: list[str]


def placed(spec: RunSpec, path: Location) -> RunSpec:
    """Returns the spec with the run's directory and name filled in, and the folders that follow from them."""
    folder = absolute(str(path))
    platform = spec.platform
    data = spec.data
    name = spec.run.name
    if not name:
        name = path.name if is_url(folder) else Path(folder).resolve().name
    spec = spec.with_values("run", dir=folder, name=name)
    if platform.runs_in_containers:
        if isinstance(data, CachedData) and not platform.reaches(absolute(data.cache)):
            spec = spec.with_values("data", cache=str(RunDirectory(folder).data))
    elif platform.compile_cache and platform.hosts_share_files:
        spec = spec.with_values("platform", compile_cache=absolute(platform.compile_cache))
    return spec


def resolve(
    spec: RunSpec,
    path: Location,
    tokenizer: Tokenizer,
    keep_tokens: bool = False,
    taken_up: Callable[[RunSpec, Corpus], RunSpec] = lambda spec, _: spec,
) -> Resolved:
    """Prepares the data, and fills in all that depends on where and when the command is run.

    `taken_up` gives a branch its place in the corpus.
    """
    spec = placed(spec, path)
    vocab_size = spec.model.architecture().vocab_size
    data, training, held_out = cache.provide(
        with_absolute_paths(spec.data), tokenizer, vocab_size, spec.train.seq_len, keep_tokens
    )
    refuse(objective_problems(spec, has_pairs=any(source.manifest.counts.pairs for source in training)))
    corpus = Corpus(data, spec.train.seq_len)
    corpus.check_fills(max(island.shape.batch_size for island in spec.islands))
    spec = taken_up(spec.model_copy(update={"data": data}).with_devices_settled(), corpus)
    if not data.fingerprint:  # only a new run is refused; one that has begun may go on
        refuse(too_many_passes(spec, corpus))
    sample = eval_sample(data, corpus, spec.train.seq_len, spec.eval.tokens)

    spec = spec.model_copy(update={key: with_absolute_paths(getattr(spec, key)) for key in ("network", "init", "eval")})
    spec = spec.with_values(
        "data", fingerprint=corpus.fingerprint, eval_sets=sample.sets, epoch_tokens=corpus.epoch_tokens
    )
    spec = spec.with_values("data", has_held_out_copies=any(corpus.held_out_copies))
    spec = spec.with_values("wandb", id=spec.wandb.id or secrets.token_hex(4))
    spec = with_recipe(spec)
    lines = [*_introduction(spec, path), *contents.describe(training, held_out), *describe_use_of_data(spec, corpus)]
    return Resolved(spec, sample.tokens, lines)


def _introduction(spec: RunSpec, path: Location) -> list[str]:
    """Returns the lines that say what is trained, where, and on which islands."""
    lines = [f"Training {spec.model.name} with {method_label(spec)} in {path}", recipe_label(spec)]
    if spec.run.shrunk:
        lines += ["This is a rehearsal. It changes:", *(f"  {change}" for change in spec.run.shrunk)]
    if spec.platform.single_device:
        device = spec.platform.single_device
        return [*lines, f"Islands: {spec.active_slots}, in turns on {device}. All times are simulated."]

    active_shapes = Counter(island.shape for island in spec.islands[: spec.active_slots])
    for shape, count in active_shapes.items():
        hosts = f" on {shape.hosts} hosts" if shape.hosts > 1 else ""
        devices = f"{shape.chip.platform.upper()} devices in each: {shape.devices}{hosts}"
        lines.append(f"Islands: {count}. {devices} ({shape.mesh}). Batch: {shape.batch_size}.")
    standing_by = len(spec.islands) - spec.active_slots
    if standing_by:
        lines.append(f"Standing by: {standing_by}.")

    cpu_shapes = [island.shape for island in spec.islands if island.shape.chip.platform == "cpu"]
    most_fake_devices = max((shape.devices_per_host for shape in cpu_shapes), default=0)
    return [*lines, *raised_count(most_fake_devices)]
