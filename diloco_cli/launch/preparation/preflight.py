"""The quick checks of a launch: all that can be refused without reading the text."""

from typing import NamedTuple

from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache
from diloco_cli.data.preparation.unused_settings import check_settings
from diloco_cli.data.tokenizer import TEMPLATE_FILE, Tokenizer
from diloco_cli.errors import InputError, as_bad_input, collecting, refuse
from diloco_cli.plan.memory import may_overflow_this_machine
from diloco_cli.report.tracking import check_login
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import trained
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.location import is_url
from diloco_cli.transport.security import check_certificate
from diloco_cli.weights.source import files_to_inherit, mismatches, open_source, wrong_tokenizer
from diloco_cli.worker.devices import cannot_start


class Checked(NamedTuple):
    spec: RunSpec
    tokenizer: Tokenizer
    notes: list[str]
    source_files: dict[str, bytes]


def check_new_run(spec: RunSpec) -> Checked:
    """Raises an InputError with every problem that shows without reading the text."""
    with collecting() as problems:
        with problems.noting():
            check_surroundings(spec)
        data = with_absolute_paths(spec.data)
        tokenizer = cache.tokenizer_of(data)
        with problems.noting():
            check_settings(data, tokenizer)
        with problems.noting():
            cache.check_vocabulary(tokenizer, spec.model.architecture().vocab_size)
        return _with_source(spec, tokenizer)


def check_surroundings(spec: RunSpec) -> None:
    with collecting() as problems:
        problems += cannot_start(spec) if spec.is_on_this_machine else ()
        with problems.noting():
            check_login(spec)
        problems += _lack_of_memory(spec) if spec.platform.starts_local_processes and spec.plan.must_fit else ()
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
        from diloco_cli.launch.preparation import plugin_rules  # slow to import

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
