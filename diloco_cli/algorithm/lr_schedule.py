"""The inner learning rate."""

import functools
import math
from collections.abc import Callable, Collection

from diloco_cli.errors import InputError
from diloco_cli.plugins import RateSchedule
from diloco_cli.spec.algorithm import Optimizer
from diloco_cli.spec.run import RunSpec


def learning_rates(spec: RunSpec) -> Callable[[float], float]:
    """By the share of the budget that is used."""
    if "optimizer.schedule" not in spec.plugins:
        return functools.partial(_built_in, spec.optimizer)
    schedule: RateSchedule = spec.build("optimizer.schedule")
    return lambda progress: spec.optimizer.lr * float(schedule(progress))


def _built_in(settings: Optimizer, progress: float) -> float:
    if progress < settings.warmup_share:
        return settings.lr * progress / settings.warmup_share
    decay_begins = 1 - settings.decay_share if settings.schedule == "wsd" else settings.warmup_share
    decayed = max(0.0, progress - decay_begins) / (1 - decay_begins)
    left = (1 + math.cos(math.pi * decayed)) / 2 if settings.schedule == "cosine" else 1 - decayed
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * left)


def extended(before: RunSpec, after: RunSpec, used_tokens: int, named: Collection[str] = ()) -> RunSpec:
    """Under `wsd`, a longer budget neither warms up again nor undoes a decay. The keys that the user `named` stay."""
    old = before.optimizer
    if not (old.schedule == after.optimizer.schedule == "wsd" and after.budget > before.budget):
        return after
    progress, left = min(1.0, used_tokens / before.budget), 1 - used_tokens / after.budget
    kept = {
        "warmup_share": old.warmup_share * before.budget / after.budget,
        "decay_share": min(old.decay_share, left) if left > 0 else old.decay_share,
    }
    if progress > 1 - old.decay_share and "optimizer.lr" not in named:
        kept["lr"] = _built_in(old, progress)
        if not kept["lr"]:
            raise InputError(
                "The learning rate has decayed to 0, and a longer budget does not raise it. Set optimizer.lr."
            )
    return after.with_values(
        "optimizer", **{key: each for key, each in kept.items() if f"optimizer.{key}" not in named}
    )
