"""Creates the directory of a new run, or reopens that of a run which is resumed."""

from collections.abc import Callable

from diloco_cli.data.chat.template import template_of
from diloco_cli.data.manifest import read_manifest
from diloco_cli.data.preparation import privacy
from diloco_cli.data.shards import TokenShards
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, collecting, warn
from diloco_cli.launch.preparation.preflight import check_new_run, check_surroundings
from diloco_cli.launch.preparation.resolving import Resolved, resolve
from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.architecture import HasTokenTables
from diloco_cli.spec.run import RunSpec
from diloco_cli.store import cache_use
from diloco_cli.store.buckets.bucket_check import check_holds_a_run
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.directory import RunDirectory, unused_path
from diloco_cli.transport.security import create_secrets
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.source import stage_source
from diloco_cli.weights.unlearned import unlearned_tokens
from diloco_cli.wording import first_few

# It creates a new run's directory, and returns it with the resolved spec and the lines that introduce the run.
Creator = Callable[[RunSpec], tuple[RunDirectory, RunSpec, list[str]]]


def prepare(spec: RunSpec) -> tuple[RunDirectory, RunSpec, list[str]]:
    """Creates a new run's directory. Returns it with the resolved spec, and the lines that introduce the run."""
    run = RunDirectory(spec.run.dir or unused_path())
    with collecting() as problems:
        with problems.noting():
            run.check_unused()
        spec, tokenizer, notes, source_files = check_new_run(spec)
    check_holds_a_run(run.path)

    # Resolving may take minutes, and so comes after the quick checks.
    resolved = resolve(spec, run.path, tokenizer)
    # The model is staged before the spec is written, so that a damaged source leaves no run behind.
    spec = _with_model_staged(run, resolved.spec)
    spec = _with_new_tokens(run, spec, tokenizer)
    if isinstance(spec.adapter, Lora) and spec.adapter.new_tokens:
        spellings = [tokenizer.added_tokens[token] for token in spec.adapter.new_tokens]
        notes.append(f"The rows of tokens that it never learned are trained too: {first_few(spellings, shown=8)}.")
    write_new_run(run, resolved._replace(spec=spec), tokenizer, source_files)
    return run, spec, [*resolved.introduction, *notes]


def write_new_run(run: RunDirectory, resolved: Resolved, tokenizer: Tokenizer, source_files: dict[str, bytes]) -> None:
    """Writes the spec, which makes the directory a run's, and the small files that its processes need."""
    spec = resolved.spec
    run.create(spec)
    cache_use.claim(spec)
    run.write_files("tokenizer", tokenizer.as_files())
    run.write_files("source", source_files)
    _write_held_out(run, resolved)
    create_secrets(run.secrets, spec.network)


def reopen(
    run: RunDirectory, spec: RunSpec, keep_tokens: bool, commit: Callable[[], None]
) -> tuple[RunSpec, list[str]]:
    """Makes the directory of a run ready for a resume. Returns the resolved spec, and the lines that introduce it.

    It calls `commit` once all is found to be in order.
    """
    check_surroundings(spec)
    check_holds_a_run(run.path)
    tokenizer = Tokenizer.of_run(run)
    try:
        resolved = resolve(spec, run.path, tokenizer, keep_tokens)
    except InputError as error:
        problems = list(error.problems)
        if _are_tokens_cached(spec) and not keep_tokens:
            problems.append("With --keep-tokens, it goes on with the tokens that were prepared when it began.")
        raise InputError(*problems) from None
    run.check_writable()
    _with_model_staged(run, resolved.spec)
    _write_held_out(run, resolved)
    create_secrets(run.secrets, resolved.spec.network)
    commit()
    run.reopen(resolved.spec)
    cache_use.claim(resolved.spec)
    return resolved.spec, resolved.introduction


def _are_tokens_cached(spec: RunSpec) -> bool:
    """Returns whether the run has tokens in the cache, and all of its folders of tokens are still complete."""
    folders = spec.data.prepared
    uses_cache = any(cache_use.is_token_entry(folder) for folder in folders)
    return uses_cache and all(read_manifest(folder) for folder in folders)


def _write_held_out(run: RunDirectory, resolved: Resolved) -> None:
    data = resolved.spec.data
    run.write_held_out(resolved.held_out, private=privacy.are_private(data.prepared + data.eval_prepared))


def _with_model_staged(run: RunDirectory, spec: RunSpec) -> RunSpec:
    """Copies `init.source` into the run's directory, unless a sound copy is there. Returns the spec with its checksum.

    Once there is a checkpoint, only an adapter or a reference still needs `init.source`.
    """
    if not spec.init.source:
        return spec
    if Checkpoints(run.checkpoints).complete() and not spec.keeps_initial_model:
        return spec
    initial = InitialModel(run.initial_model, spec)
    damage = initial.damage()
    if damage:
        warn(f"{initial.folder} is damaged ({damage}), and is copied again from {spec.init.source}.")
    is_usable = initial.is_staged and not damage
    checksum = initial.checked() if is_usable else stage_source(spec, initial.folder)
    return spec.with_values("init", checksum=checksum)


def _with_new_tokens(run: RunDirectory, spec: RunSpec, tokenizer: Tokenizer) -> RunSpec:
    """Records the added tokens that the conversations have and that an adapter's base never learned.

    With their rows frozen, the model could not tell them from other unused tokens, and so would never stop.
    """
    architecture = spec.model.architecture()
    if not (spec.has_adapter and spec.data.is_packed and isinstance(architecture, HasTokenTables)):
        return spec
    needed = {token for folder in spec.data.prepared for token in TokenShards(folder).manifest.counts.added_tokens}
    if not needed:  # an earlier version did not count them
        needed = set(template_of(tokenizer).stop_tokens)
    embedding, head = map(InitialModel(run.initial_model, spec).read, architecture.token_tables())
    return spec.with_values("adapter", new_tokens=tuple(unlearned_tokens(embedding, head, needed)))
