"""The inner learning rate."""

import functools
import math
from collections.abc import Callable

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


def extended(before: RunSpec, after: RunSpec, used_tokens: int) -> RunSpec:
    """Under `wsd`, a longer budget neither warms up again nor undoes a decay. A key that the user changes stays so."""
    old, new = before.optimizer, after.optimizer
    if not (old.schedule == new.schedule == "wsd" and after.budget > before.budget):
        return after
    progress = min(1.0, used_tokens / before.budget)
    rate = _built_in(old, progress) if progress > 1 - old.decay_share else old.lr
    kept = {
        "warmup_share": old.warmup_share * before.budget / after.budget,
        "lr": rate,
        "final_lr_share": min(1.0, old.lr * old.final_lr_share / rate) if rate else 0.0,
    }
    unchanged = {key: value for key, value in kept.items() if getattr(old, key) == getattr(new, key)}
    if new.lr != old.lr:
        unchanged.pop("final_lr_share", None)
    elif not rate:
        raise InputError("The learning rate has decayed to 0, and a longer budget does not raise it. Set optimizer.lr.")
    return after.with_values("optimizer", **unchanged)
