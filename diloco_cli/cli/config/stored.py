"""What `resume`, `join` and `replay` share: a stored spec, with overrides on top."""

import argparse
import os
from collections.abc import Callable, Collection, Iterable

from diloco_cli.cli.config.compose import amend_config, unused_overrides, with_plugin_paths
from diloco_cli.errors import refuse
from diloco_cli.plan.choices import settled
from diloco_cli.spec.checks.validation import TO_LAUNCH, validate
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.personal import environment, trust
from diloco_cli.worker.devices import flagged_count


def _inherited_code(before: RunSpec, spec: RunSpec) -> trust.Code:
    """Returns what a launch would run from the stored spec. A key that the user has set anew is their own."""
    wanted = trust.launched_code(spec)
    return {
        key: value
        for key, value in trust.launched_code(before).items()
        # Setting one variable keeps the others.
        if key in wanted and (value == wanted[key] or key == "platform.env")
    }


def amend(
    options: argparse.Namespace,
    forbidden: Callable[[RunSpec, RunSpec], Iterable[str]],
    needed: Collection[str] = TO_LAUNCH,
) -> tuple[RunDirectory, RunSpec, RunSpec]:
    """Returns the run's directory, its stored spec, and that spec with the overrides.

    `forbidden` takes the two specs, and yields a problem for each change that the command does not allow.
    """
    directory = RunDirectory(options.run)
    before = directory.read_spec().with_budget_pinned()
    config = before.model_dump(mode="json")
    devices = config["topology"].get("devices")
    if devices:
        config["topology"]["devices"] = None  # the stored count is only a default, which a larger mesh raises
    config["alerts"]["url"] = os.environ.get(environment.ALERTS_VARIABLE) or before.alerts.url  # as in a new run
    amend_config(config, options.overrides, options.config_dir)

    default_devices = flagged_count(os.environ.get("XLA_FLAGS", "")) or devices
    spec = validate(config, default_devices, needed)
    spec = settled(spec.with_devices_settled())
    spec = with_plugin_paths(spec, [options.config_dir] if options.config_dir else [])

    refuse([*forbidden(before, spec), *unused_overrides([spec], options.overrides)])
    if "platform" in needed:
        trust.require(_inherited_code(before, spec), directory.path)
    return directory, before, spec
