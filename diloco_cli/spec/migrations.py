"""Brings a spec that an earlier version stored up to the present format.

A new key needs nothing here, since its field says `Added(...)`. Any other change to what a stored key means takes an
entry in `MIGRATIONS`. Both take the next format number.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, get_args, get_origin

from diloco_cli.spec.algorithm import TARGET
from diloco_cli.spec.keys import Added, Section
from diloco_cli.spec.run import RunSpec

Config = dict[str, Any]


def _eight_chips_were_two_hosts(config: Config) -> None:
    for pool in config.get("topology", {}).get("pools", {}).values():
        if pool.get("accelerator") in ("v5e-8", "v6e-8"):
            pool["hosts"] = 2


# In order: the format that a change came in, and what rewrites the config of an earlier one in place.
MIGRATIONS: list[tuple[int, Callable[[Config], None]]] = [(2, _eight_chips_were_two_hosts)]
# The format in which a key's default changed, the key, and the default before that.
FORMER_DEFAULTS: list[tuple[int, str, object]] = [
    (2, "method.overlap", 2),
    (2, "method.outer_momentum", 0.5),
    (2, "optimizer.b1", 0.7),
    (2, "optimizer.b2", 0.95),
    (2, "optimizer.weight_decay", 0.01),
    (2, "optimizer.warmup_share", 0.03),
    (2, "platform.cpus", 1),
    (2, "simulate.latency_seconds", 0.02),
    (3, "data.csv_quotes", True),
    (3, "data.too_long", "cut"),
    (3, "train.compute_dtype", "float32"),
    (3, "train.max_logits", 2**27),
    (3, "train.microbatches", 1),
    (3, "failure.max_unsynced_periods", 10),
    (3, "method.period", 24),
    (3, "method.fragments", 24),
    (3, "method.keep_progress", 0.5),
    (3, "method.outer_lr", 0.9),
    (3, "method.outer_momentum", 0.6),
    (3, "optimizer.name", "adamw"),
    (3, "optimizer.momentum", None),  # which AdamW lacks
    (3, "optimizer.lr", 0.012),
    (3, "optimizer.b1", 0.55),
    (3, "optimizer.b2", 0.99),
    (3, "optimizer.weight_decay", 0.1),
    (3, "optimizer.warmup_share", 0.2),
    *((3, "train.remat", policy) for policy in ("none", "projections", "full")),  # the last two in experiments
]


def migrated(config: Config, stored_format: int) -> Config:
    """Rewrites a config of `stored_format` in place to the present format, and returns it."""
    for in_format, migrate in MIGRATIONS:
        if in_format > stored_format:
            migrate(config)
    _add_new_keys(RunSpec, config, stored_format)
    return config


def _add_new_keys(kind: Any, values: Any, stored_format: int) -> None:
    """Gives each key that is newer than `stored_format` its old value, at any depth of `values`.

    `kind` is the type that `values` will be read as: a section, a choice of several, or a collection of them.
    """
    if isinstance(values, dict) and isinstance(kind, type) and issubclass(kind, Section):
        _add_new_keys_to_section(kind, values, stored_format)
        return
    if get_origin(kind) is dict and isinstance(values, dict):
        entries = list(values.values())
    elif isinstance(values, list):
        entries = values
    else:
        entries = [values]
    for entry in entries:
        for option in get_args(kind):
            _add_new_keys(option, entry, stored_format)


def _add_new_keys_to_section(section: type[Section], values: Config, stored_format: int) -> None:
    fields = section.model_fields
    names = get_args(fields["name"].annotation) if "name" in fields else ()
    if names and isinstance(names[0], str) and values.get("name") not in names:
        return  # the values are of another option of the group
    if TARGET in values and "target" not in fields:
        return  # the values are of a plug-in, which would take a built-in option's key for an argument
    for name, field in fields.items():
        for added in field.metadata:
            if isinstance(added, Added) and added.in_format > stored_format:
                values.setdefault(name, copy.deepcopy(added.old_value))
        _add_new_keys(field.annotation, values.get(name), stored_format)


def _formats_of_keys(section: type[Section]) -> Iterator[int]:
    """Yields the format of each `Added` key in the section and in all its subclasses."""
    for field in section.model_fields.values():
        yield from (added.in_format for added in field.metadata if isinstance(added, Added))
    for subclass in section.__subclasses__():
        yield from _formats_of_keys(subclass)


SPEC_FORMAT = max([1, *_formats_of_keys(Section), *(in_format for in_format, _ in MIGRATIONS)])
