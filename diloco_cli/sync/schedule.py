"""The inner learning rate."""

import math

from diloco_cli.spec.sections import Optimizer


def learning_rate(settings: Optimizer, progress: float) -> float:
    """The rate when a share `progress` of the budget is used."""
    if progress < settings.warmup:
        return settings.lr * progress / settings.warmup
    decayed = (progress - settings.warmup) / (1 - settings.warmup)
    left = 1 - decayed if settings.decay == "linear" else (1 + math.cos(math.pi * decayed)) / 2
    return settings.lr * (settings.final_lr + (1 - settings.final_lr) * left)
