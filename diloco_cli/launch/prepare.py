"""From a valid spec to a run directory: everything that can go wrong before a process starts."""

import contextlib
import itertools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from diloco_cli import wording
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import eval_sample
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache, contents, privacy
from diloco_cli.data.preparation.unused_settings import check_settings
from diloco_cli.data.shards import read_manifest
from diloco_cli.data.splits import Tokens
from diloco_cli.data.tokenizer import TEMPLATE_FILE, Tokenizer
from diloco_cli.errors import InputError, StorageError, as_bad_input, collecting, refuse, warn
from diloco_cli.plan.memory import may_overflow_this_machine
from diloco_cli.report.tracking import check_login
from diloco_cli.spec.data import CachedData, SyntheticData
from diloco_cli.spec.platforms import Gke, Local, Manual, Ssh, Virtual
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import trained
from diloco_cli.store import cache_use
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.location import Location, absolute, is_url
from diloco_cli.store.locks import try_lock
from diloco_cli.transport.security import check_certificate, create_secrets
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.source import files_to_inherit, mismatches, open_source, stage_source, wrong_tokenizer
from diloco_cli.worker.devices import cannot_start, raised_count

_MAX_PASSES = 10
_MAX_TOY_PARAMETERS = 10_000_000


class Resolved(NamedTuple):
    spec: RunSpec
    held_out: Tokens
    introduction: list[str]


class Checked(NamedTuple):
    spec: RunSpec
    tokenizer: Tokenizer
    notes: list[str]
    source_files: dict[str, bytes]


def prepare(spec: RunSpec) -> tuple[RunDirectory, RunSpec, list[str]]:
    """Creates a new run's directory. Also returns its resolved spec, and lines that introduce it."""
    run = RunDirectory(spec.run.dir or unused_path())
    with collecting() as problems:
        with problems.noting():
            run.check_unused()
        spec, tokenizer, notes, source_files = _checked(spec)
    check_holds_a_run(run.path)
    resolved = resolve(spec, run.path, tokenizer)  # which may take minutes, and so comes after the quick checks
    spec = _with_model_staged(run, resolved.spec)  # before the spec, so that a damaged source leaves no run behind
    run.create(spec)
    cache_use.claim(spec)
    run.write_files("tokenizer", tokenizer.as_files())
    run.write_files("source", source_files)
    _write_held_out(run, resolved)
    create_secrets(run.secrets, spec.network)
    return run, spec, [*resolved.introduction, *notes]


def check(spec: RunSpec) -> None:
    """What `prepare` would refuse, as far as that shows without reading the text."""
    _checked(spec)


def reopen(
    run: RunDirectory, spec: RunSpec, keep_tokens: bool, commit: Callable[[], None]
) -> tuple[RunSpec, list[str]]:
    """As `prepare`, for a run that is resumed. It calls `commit` once all is found to be in order."""
    _check_surroundings(spec)
    check_holds_a_run(run.path)
    tokenizer = Tokenizer.of_run(run)
    try:
        resolved = resolve(spec, run.path, tokenizer, keep_tokens)
    except InputError as error:
        is_cached = any(map(cache_use.is_token_entry, spec.data.prepared)) and all(
            map(read_manifest, spec.data.prepared)
        )
        way_out = ["With --keep-tokens, it goes on with the tokens that were prepared when it began."]
        raise InputError(*error.problems, *(way_out if is_cached and not keep_tokens else [])) from None
    run.check_writable()
    _with_model_staged(run, resolved.spec)
    _write_held_out(run, resolved)
    create_secrets(run.secrets, resolved.spec.network)
    commit()
    run.reopen(resolved.spec)
    cache_use.claim(resolved.spec)
    return resolved.spec, resolved.introduction


def _write_held_out(run: RunDirectory, resolved: Resolved) -> None:
    data = resolved.spec.data
    run.write_held_out(resolved.held_out, private=privacy.are_private(data.prepared + data.eval_prepared))


def placed(spec: RunSpec, path: Location) -> RunSpec:
    """With the run's directory and name, and the folders that follow from them."""
    folder = absolute(str(path))
    platform = spec.platform
    data = spec.data
    name = spec.run.name or (path.name if is_url(folder) else Path(folder).resolve().name)
    spec = spec.with_values("run", dir=folder, name=name)
    if isinstance(platform, Gke):
        if isinstance(data, CachedData) and not platform.reaches(absolute(data.cache)):
            spec = spec.with_values("data", cache=str(RunDirectory(folder).data))
    elif platform.compile_cache and not isinstance(platform, Manual | Ssh):
        spec = spec.with_values("platform", compile_cache=absolute(platform.compile_cache))
    return spec


def resolve(spec: RunSpec, path: Location, tokenizer: Tokenizer, keep_tokens: bool = False) -> Resolved:
    """Prepares the data, and fills in all that depends on where and when the command is run."""
    spec = placed(spec, path)
    sizes = spec.model.architecture().vocab_size, spec.train.seq_len
    data, training, held_out = cache.provide(with_absolute_paths(spec.data), tokenizer, *sizes, keep_tokens)
    corpus = Corpus(data, spec.train.seq_len)
    corpus.check_fills(max(island.shape.batch_size for island in spec.islands))
    if not data.fingerprint:  # a run that has begun may go on
        refuse(_too_many_passes(spec.with_devices_settled(), corpus))
    sample = eval_sample(data, corpus, spec.train.seq_len, spec.eval.tokens)

    sections = {"data": data, "network": with_absolute_paths(spec.network), "init": with_absolute_paths(spec.init)}
    spec = spec.model_copy(update=sections).with_devices_settled()
    spec = spec.with_values(
        "data", fingerprint=corpus.fingerprint, eval_sets=sample.sets, epoch_tokens=corpus.epoch_tokens
    )
    spec = spec.with_values("data", has_held_out_copies=any(corpus.held_out_copies))
    spec = spec.with_values("wandb", id=spec.wandb.id or secrets.token_hex(4))
    lines = [*_introduction(spec, path), *contents.describe(training, held_out), *_use_of_data(spec, corpus)]
    return Resolved(spec, sample.tokens, lines)


@contextlib.contextmanager
def exclusively(run: RunDirectory) -> Iterator[None]:
    """One supervisor to a run."""
    with contextlib.ExitStack() as stack:
        try:
            is_ours = stack.enter_context(try_lock(run.lock("supervisor")))
        except OSError as error:
            raise StorageError(run.path, error) from None
        if not is_ours:
            raise already_live(run.path)
        yield


def already_live(path: object) -> InputError:
    return InputError(f"The run in {path} is live. `diloco stop` ends it, and `diloco join` adds to it.")


def _checked(spec: RunSpec) -> Checked:
    with collecting() as problems:
        with problems.noting():
            _check_surroundings(spec)
        data = with_absolute_paths(spec.data)
        tokenizer = cache.tokenizer_of(data)
        with problems.noting():
            check_settings(data, tokenizer)
        with problems.noting():
            cache.check_vocabulary(tokenizer, spec.model.architecture().vocab_size)
        return _with_source(spec, tokenizer)


def _check_surroundings(spec: RunSpec) -> None:
    with collecting() as problems:
        problems += cannot_start(spec) if spec.is_on_this_machine else ()
        with problems.noting():
            check_login(spec)
        problems += _lack_of_memory(spec) if isinstance(spec.platform, Local) and spec.plan.must_fit else ()
        with problems.noting():
            check_plugins(spec)
        with problems.noting():
            _check_compile_cache(spec)
        check_certificate(with_absolute_paths(spec.network))


def _check_compile_cache(spec: RunSpec) -> None:
    """JAX would only warn of a missing bucket. A launcher that uses no bucket itself need not reach one."""
    folder = spec.compile_cache or ""
    run = spec.run.dir or ""
    if is_url(folder) and (spec.is_on_this_machine or is_url(run)) and not folder.startswith(f"{run}/"):
        with as_bad_input("platform.compile_cache="):
            filesystem(folder)


def check_plugins(spec: RunSpec) -> None:
    if spec.plugins:
        from diloco_cli.launch import plugin_rules  # slow to import

        plugin_rules.check_plugins(spec)
    if spec.shards:
        from diloco_cli.algorithm.fragments import Layout
        from diloco_cli.algorithm.payloads import Payloads  # slow to import

        Payloads.of(spec, Layout.of(spec.weights(), spec.method.fragments)).by_shard(len(spec.shards))


def _lack_of_memory(spec: RunSpec) -> list[str]:
    if not may_overflow_this_machine(spec):
        return []
    from diloco_cli.plan.planner import Planner  # slow to import

    planner = Planner(spec)
    too_large = [pool for pool in planner.plan().pools if pool.accelerator.startswith("cpu") and not pool.fits]
    remedies = [planner.remedy(pool, pool.bytes_per_device) for pool in too_large]
    return remedies and [*remedies, "To start it all the same, set plan.must_fit=false."]


def _with_source(spec: RunSpec, tokenizer: Tokenizer) -> Checked:
    """Checks `init.source`, and takes what it hands down."""
    if not spec.init.source:
        if spec.has_adapter:
            raise InputError("adapter=lora needs a trained model to adapt. Name one with init.source.")
        return Checked(spec, tokenizer, [], {})
    source = open_source(spec.init.source, spec.model.target)
    files = {}
    refuse(mismatches(source, spec.model))
    notes = [f"Starting from {source.name}, with optimizer.lr={spec.optimizer.lr:g}."]
    if spec.has_adapter:
        size = sum(weight.size for weight in trained(spec.weights()))
        notes.append(f"It stays frozen, and an adapter of {size:,} parameters is trained.")
    extra = source.model.architecture().vocab_size - spec.model.architecture().vocab_size
    if extra:
        notes.append(f"The last {extra:,} rows of its embedding are beyond model.vocab_size, and are left out.")
    own = source.tokenizer()
    if own and not own.encodes_like(tokenizer):
        if spec.data.name != "synthetic":  # whose tokens stand for no text
            raise wrong_tokenizer(source, tokenizer)
    elif own:
        spec = spec.with_values("init", stop_tokens=tuple(source.stop_tokens()), opens_prompts=own.opens_prompts)
        files = files_to_inherit(source)
        if tokenizer.chat_template and tokenizer.chat_template != own.chat_template:
            files[TEMPLATE_FILE] = tokenizer.chat_template.encode()
    return Checked(spec.with_values("init", context=source.context), tokenizer, notes, files)


def _with_model_staged(run: RunDirectory, spec: RunSpec) -> RunSpec:
    """Once there is a checkpoint, only an adapter still needs `init.source`."""
    if not spec.init.source or (Checkpoints(run.checkpoints).complete() and not spec.has_adapter):
        return spec
    initial = InitialModel(run.initial_model, spec)
    damage = initial.damage()
    if damage:
        warn(f"{initial.folder} is damaged ({damage}), and is copied again from {spec.init.source}.")
    is_usable = initial.is_staged and not damage
    return spec.with_values("init", checksum=initial.checked() if is_usable else stage_source(spec, initial.folder))


def unused_path() -> Path:
    stem = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, candidates) if not path.exists())


def _introduction(spec: RunSpec, path: Location) -> list[str]:
    lines = [f"Training {spec.model.name} with {spec.method_label} in {path}", spec.recipe_label]
    if spec.run.shrunk:
        lines += ["This is a rehearsal. It changes:", *(f"  {change}" for change in spec.run.shrunk)]
    if isinstance(spec.platform, Virtual):
        return [
            *lines,
            f"Islands: {spec.active_slots}, in turns on {spec.platform.accelerator}. All times are simulated.",
        ]
    for shape, count in Counter(island.shape for island in spec.islands[: spec.active_slots]).items():
        hosts = f" on {shape.hosts} hosts" if shape.hosts > 1 else ""
        devices = f"{shape.chip.platform.upper()} devices in each: {shape.devices}{hosts}"
        lines.append(f"Islands: {count}. {devices} ({shape.mesh}). Batch: {shape.batch_size}.")
    standing_by = len(spec.islands) - spec.active_slots
    if standing_by:
        lines.append(f"Standing by: {standing_by}.")
    on_cpu = [island.shape for island in spec.islands if island.shape.chip.platform == "cpu"]
    return [*lines, *raised_count(max((shape.devices_per_host for shape in on_cpu), default=0))]


def _use_of_data(spec: RunSpec, corpus: Corpus) -> Iterator[str]:
    for source, copies, passes in zip(corpus.sources, corpus.held_out_copies, _passes(spec, corpus), strict=True):
        if source.split.held_out.size:
            yield f"Held out of {source.name}: {source.split.description}."
        if copies:
            yield f"  Documents among them that are not evaluated on, since a copy is trained on: {len(copies):,}."
        elif source.split.held_out.size and corpus.is_too_large_to_search:
            yield "  The corpus is too large to search for copies of them."
        if passes > 1:
            yield f"The budget is {passes:.1f} times the training text of {source.name}, so the text repeats."


def _passes(spec: RunSpec, corpus: Corpus) -> list[float]:
    """Returns how often the budget goes through each source."""
    sizes = [source.split.training.size * spec.train.seq_len for source in corpus.sources]
    return [share * spec.budget / size for share, size in zip(corpus.shares, sizes, strict=True)]


def _too_many_passes(spec: RunSpec, corpus: Corpus) -> Iterator[str]:
    asks_for_passes = spec.train.epochs and not spec.train.steps
    if asks_for_passes or isinstance(spec.data, SyntheticData) or _is_toy(spec):
        return
    setting = f"train.steps={spec.train.steps}" if spec.train.steps else f"train.tokens={spec.train.tokens}"
    passes = _passes(spec, corpus)
    fitting_tokens = int(spec.budget * _MAX_PASSES / max(passes))
    for source, count in zip(corpus.sources, passes, strict=True):
        if count > _MAX_PASSES:
            yield (
                f"{setting} makes {count:,.1f} passes over the {wording.count(source.stream.tokens)} tokens of "
                f"{source.name}. More than {_MAX_PASSES} teach a model its text by heart, and have to be asked for. "
                f"Add text, lower the budget to {fitting_tokens:,} tokens or fewer, or set train.epochs in its "
                f"place: 1 is one pass, and {spec.budget / corpus.epoch_tokens:.2f} keeps this budget."
            )


def _is_toy(spec: RunSpec) -> bool:
    """Says whether it is a small model on CPUs, as for trying things out on whatever text is at hand."""
    if isinstance(spec.platform, Virtual):
        is_on_cpus = spec.platform.accelerator.startswith("cpu")
    else:
        is_on_cpus = all(island.shape.chip.platform == "cpu" for island in spec.islands)
    return is_on_cpus and sum(weight.size for weight in spec.weights()) <= _MAX_TOY_PARAMETERS
