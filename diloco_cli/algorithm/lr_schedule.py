"""The inner learning rate."""

import math

from diloco_cli.spec.sections import Optimizer


def learning_rate(settings: Optimizer, progress: float) -> float:
    """The rate when a share `progress` of the budget is used."""
    if progress < settings.warmup_share:
        return settings.lr * progress / settings.warmup_share
    decayed = (progress - settings.warmup_share) / (1 - settings.warmup_share)
    left = 1 - decayed if settings.schedule == "linear" else (1 + math.cos(math.pi * decayed)) / 2
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * left)
