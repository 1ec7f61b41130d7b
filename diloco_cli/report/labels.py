"""A run's method and recipe in words, as a plan and a launch show them."""

from diloco_cli.spec.keys import Section
from diloco_cli.spec.platforms import UNSET
from diloco_cli.spec.run import RunSpec


def method_label(spec: RunSpec) -> str:
    label = f"method={spec.method.name}"
    return f"{label}, compression={spec.compression.codec}" if spec.method.has_syncer else label


def recipe_label(spec: RunSpec) -> str:
    """Returns the lines that show the values of the keys that may have been `auto`."""
    inner = _numbers(spec.optimizer, "lr", "weight_decay", "momentum", "b1", "b2", "warmup_share")
    tokenizer = "" if spec.data.tokenizer in (None, UNSET) else f", tokenizer={spec.data.tokenizer}"
    label = f"Recipe: {spec.optimizer.name} with {inner}; seq_len={spec.train.seq_len}{tokenizer}"
    if not spec.method.has_syncer:
        return label
    outer = () if "outer" in spec.plugins else ("outer_lr", "outer_momentum")
    return f"{label}\nSyncing: {_numbers(spec.method, 'period', 'fragments', *outer)}"


def _numbers(section: Section, *keys: str) -> str:
    """Returns `key=value` for each of the keys that the section has a number for."""
    values = {key: getattr(section, key, None) for key in keys}
    return ", ".join(f"{key}={value:g}" for key, value in values.items() if isinstance(value, int | float))
