"""The quick checks of a launch: all that can be refused without reading the text."""

from typing import NamedTuple

from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.preparation import cache
from diloco_cli.data.preparation.unused_settings import check_settings
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.data.tokenizer_files import with_template
from diloco_cli.errors import InputError, as_bad_input, collecting, refuse
from diloco_cli.launch.preparation.pairings import check_source, missing_source, shared_tokenizer
from diloco_cli.plan.memory import may_overflow_this_machine
from diloco_cli.plan.recipe import with_trial_recipe
from diloco_cli.report.wandb_account import check_login
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import is_task_file
from diloco_cli.spec.weights import parameters_in, trained
from diloco_cli.store.buckets.object_stores import filesystem
from diloco_cli.store.files.location import is_url
from diloco_cli.transport.security import check_certificate
from diloco_cli.weights.source import files_to_inherit, open_source
from diloco_cli.worker.devices import cannot_start


class Checked(NamedTuple):
    """Holds what the checks of a new run have found: its tokenizer, notes for the user, and `init.source`'s files."""

    spec: RunSpec
    tokenizer: Tokenizer
    notes: list[str]
    source_files: dict[str, bytes]


def check_new_run(spec: RunSpec) -> Checked:
    """Raises an InputError with every problem that shows without reading the text."""
    with collecting() as problems:
        with problems.noting():
            check_surroundings(with_trial_recipe(spec))
        data = with_absolute_paths(spec.data)
        tokenizer = cache.tokenizer_of(data)
        with problems.noting():
            check_settings(data, tokenizer)
        with problems.noting():
            cache.check_vocabulary(tokenizer, spec.model.architecture().vocab_size)
        return _with_source(spec, tokenizer)


def check_surroundings(spec: RunSpec) -> None:
    """Raises an InputError with every problem of this machine, W&B, plug-ins, tasks, the compile cache and TLS."""
    with collecting() as problems:
        if spec.is_on_this_machine:
            problems += cannot_start(spec)
        with problems.noting():
            check_login(spec)
        if spec.platform.starts_local_processes and spec.plan.must_fit:
            problems += _lack_of_memory(spec)
        with problems.noting():
            check_plugins(spec)
        with problems.noting():
            _check_tasks(spec)
        with problems.noting():
            _check_compile_cache(spec)
        check_certificate(with_absolute_paths(spec.network))


def _check_tasks(spec: RunSpec) -> None:
    """Loads the benchmark tasks once, so that a wrong one is refused now and not at the first evaluation."""
    tasks = with_absolute_paths(spec.eval).tasks
    if not tasks:
        return
    platform = spec.platform
    refuse(
        f"eval.tasks names {task}, which islands cannot read with platform={platform.name}. Name one of lm-eval's own "
        "tasks, or score the run's checkpoints here with `diloco eval --tasks`."
        for task in tasks
        if is_task_file(task) and (platform.lists_machines or not platform.reaches(task))
    )
    from diloco_cli.inference.tasks import import_harness  # slow to import

    import_harness().load_tasks(tasks)


def _check_compile_cache(spec: RunSpec) -> None:
    """Refuses a compile cache in a bucket that cannot be reached, since JAX would only warn of it.

    A launcher that uses no bucket itself need not be able to reach one.
    """
    folder = spec.compile_cache or ""
    run_folder = spec.run.dir or ""
    must_reach_buckets = spec.is_on_this_machine or is_url(run_folder)
    is_inside_run = folder.startswith(f"{run_folder}/")
    if is_url(folder) and must_reach_buckets and not is_inside_run:
        with as_bad_input("platform.compile_cache="):
            filesystem(folder)


def check_plugins(spec: RunSpec) -> None:
    """Refuses plug-ins that break a rule, and a model whose rows cannot be shared out among the syncer's shards."""
    if spec.plugins:
        from diloco_cli.launch.preparation import plugin_rules  # slow to import

        plugin_rules.check_plugins(spec)
    if spec.shards:
        from diloco_cli.algorithm.fragments import Layout
        from diloco_cli.algorithm.payloads import Payloads  # slow to import

        layout = Layout.of(spec.weights(), spec.method.fragments)
        Payloads.of(spec, layout).by_shard(len(spec.shards))  # is called only for what it raises


def _lack_of_memory(spec: RunSpec) -> list[str]:
    """Returns the remedies for the pools of CPUs that do not fit into this machine's memory, if there are any."""
    if not may_overflow_this_machine(spec):
        return []
    from diloco_cli.plan.planner import Planner  # slow to import

    planner = Planner(spec)
    too_large = [pool for pool in planner.plan().pools if pool.accelerator.startswith("cpu") and not pool.fits]
    remedies = [planner.remedy(pool, pool.bytes_per_device) for pool in too_large]
    if not remedies:
        return []
    return [*remedies, "To start it all the same, set plan.must_fit=false."]


def _with_source(spec: RunSpec, tokenizer: Tokenizer) -> Checked:
    """Checks `init.source` against the run, and takes the settings and files that it hands down."""
    if not spec.init.source:
        problem = missing_source(spec)
        if problem:
            raise InputError(problem)
        spec = spec.with_values("init", opens_prompts=tokenizer.adds_start)
        return Checked(spec, tokenizer, notes=[], source_files={})
    source = open_source(spec.init.source, spec.model.target)
    check_source(spec, source)

    commit = dict(source.commits).get(source.name)
    notes = [f"Starting from {source.name}, at its commit {commit}." if commit else f"Starting from {source.name}."]
    if spec.has_adapter:
        size = parameters_in(trained(spec.weights()))
        notes.append(f"It stays frozen, and an adapter of {size:,} parameters is trained.")
    extra_rows = source.model.architecture().vocab_size - spec.model.architecture().vocab_size
    if extra_rows:
        notes.append(f"The last {extra_rows:,} rows of its embedding are beyond model.vocab_size, and are left out.")

    files = {}
    source_tokenizer = shared_tokenizer(spec, source, tokenizer)
    if source_tokenizer:
        stop_tokens = tuple(source.stop_tokens())
        spec = spec.with_values("init", stop_tokens=stop_tokens, opens_prompts=source_tokenizer.opens_prompts)
        files = files_to_inherit(source)
        if tokenizer.chat_template and tokenizer.chat_template != source_tokenizer.chat_template:
            files = with_template(files, tokenizer.chat_template)
    spec = spec.with_values("init", context=source.context, tuned_over=source.tuned_over, commits=source.commits)
    return Checked(spec, tokenizer, notes, files)
