"""The inner learning rate, and how it goes on when a resume changes the budget or the schedule."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

from diloco_cli.errors import InputError
from diloco_cli.plugins import RateSchedule
from diloco_cli.spec.algorithm import Optimizer
from diloco_cli.spec.recorded import Continuation
from diloco_cli.spec.run import RunSpec


def learning_rates(spec: RunSpec) -> Callable[[float], float]:
    """Returns the rate as a function of the share of the budget that is used."""
    settings = spec.optimizer
    if "optimizer.schedule" in spec.plugins:
        shares = functools.partial(_plug_in, spec, spec.build("optimizer.schedule"))
    elif settings.continuation:
        start = settings.continuation.tokens / spec.budget
        shares = functools.partial(_built_in_from, settings, start, settings.continuation.lr_share)
    else:
        return functools.partial(_built_in, settings)
    return lambda progress: settings.lr * shares(progress)


def _built_in(settings: Optimizer, progress: float) -> float:
    if progress < settings.warmup_share:
        return settings.lr * progress / settings.warmup_share
    left = _left_of_decay(settings, _decay_begins(settings), progress)
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * left)


def _built_in_from(settings: Optimizer, start: float, start_share: float, progress: float) -> float:
    """Returns the share of `lr` for a schedule that is at `start_share` when the progress is `start`."""
    warmup = settings.warmup_share
    if progress <= start:  # after a rollback
        warm_at = min(start, warmup)
        return start_share * progress / warm_at if progress < warm_at else start_share
    if progress < warmup:
        return start_share + (1 - start_share) * (progress - start) / (warmup - start)
    peak = 1.0 if start < warmup else start_share
    final = min(peak, settings.final_lr_share)
    return final + (peak - final) * _left_of_decay(settings, max(start, _decay_begins(settings)), progress)


def _decay_begins(settings: Optimizer) -> float:
    return 1 - settings.decay_share if settings.schedule == "wsd" else settings.warmup_share


def _left_of_decay(settings: Optimizer, begins: float, progress: float) -> float:
    decayed = max(0.0, progress - begins) / (1 - begins)
    return (1 + math.cos(math.pi * decayed)) / 2 if settings.schedule == "cosine" else 1 - decayed


def _plug_in(spec: RunSpec, schedule: RateSchedule, progress: float) -> float:
    """Returns the share of `lr`. A schedule that took over from another one is scaled to meet it."""
    share = float(schedule(_position(spec, progress)))
    continuation = spec.optimizer.continuation
    if continuation is None:
        return share
    at_start = float(schedule(continuation.position))
    scaled = share * continuation.lr_share / at_start if at_start else share
    # Scaling up the early part of a warm-up must not carry the rate beyond both schedules.
    return min(scaled, max(share, continuation.lr_share))


def _position(spec: RunSpec, progress: float) -> float:
    """Returns how much of the schedule has gone by. What a resume found left of it is spread over the new budget."""
    continuation = spec.optimizer.continuation
    if continuation is None:
        return progress
    start = continuation.tokens / spec.budget
    if progress <= start:
        return continuation.position * progress / start
    return continuation.position + (1 - continuation.position) * (progress - start) / (1 - start)


def continued(history: Sequence[RunSpec], wanted: RunSpec, used_tokens: int, named: Collection[str] = ()) -> RunSpec:
    """Returns `wanted` with a schedule that goes on from the rate that the run had after `used_tokens`.

    `history` holds the specs that the run has had, oldest first. `named` are the keys that the user has set now.
    """
    wanted = wanted.with_values("optimizer", continuation=None)
    if not used_tokens:
        return wanted
    latest = history[-1]
    before = in_force(history, used_tokens)
    only_lowers_the_rate = wanted.optimizer.lr < latest.optimizer.lr and wanted.budget == latest.budget
    if "optimizer.lr" in named and not only_lowers_the_rate:
        return _with_warm_up_kept(before, wanted, used_tokens, named)
    if _shape(wanted) == _shape(before):
        return wanted.with_values("optimizer", continuation=before.optimizer.continuation)

    progress = min(1.0, used_tokens / before.budget)
    lr_share = learning_rates(before)(progress) / before.optimizer.lr
    spec = _with_warm_up_kept(before, wanted, used_tokens, named)
    if not lr_share and spec.optimizer.warmup_share * spec.budget <= used_tokens < spec.budget:
        raise InputError(
            f"The learning rate has decayed to 0, and a budget of {spec.budget:,} tokens does not raise it. "
            "Set optimizer.lr."
        )
    continuation = Continuation(tokens=used_tokens, lr_share=lr_share, position=min(1.0, _position(before, progress)))
    return spec.with_values("optimizer", continuation=continuation)


def in_force(history: Sequence[RunSpec], tokens: int) -> RunSpec:
    """Returns the spec whose schedule held at `tokens`. It is an earlier one if the run goes back to a checkpoint."""
    return next((spec for spec in reversed(history) if _began_at(spec) <= tokens), history[-1])


def _began_at(spec: RunSpec) -> int:
    continuation = spec.optimizer.continuation
    return continuation.tokens if continuation else 0


def _shape(spec: RunSpec) -> tuple[object, ...]:
    settings = spec.optimizer
    return spec.budget, settings.schedule, settings.warmup_share, settings.decay_share, settings.final_lr_share


def _with_warm_up_kept(before: RunSpec, wanted: RunSpec, used_tokens: int, named: Collection[str]) -> RunSpec:
    """The warm-up keeps its length in tokens, as far as the new budget leaves room for a decay."""
    settings = wanted.optimizer
    if "optimizer.warmup_share" in named or used_tokens >= wanted.budget or _shape(wanted) == _shape(before):
        return wanted
    # Whole tokens, so that rounding cannot put the end of a warm-up that is over after the checkpoint.
    tokens = math.floor(before.optimizer.warmup_share * before.budget + 1e-6)
    share = min(tokens, (used_tokens + wanted.budget) // 2) / wanted.budget
    if settings.schedule == "wsd":
        share = min(share, 1 - settings.decay_share)
    return wanted.with_values("optimizer", warmup_share=share)
