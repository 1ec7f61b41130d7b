"""The inner learning rate, and how it goes on when a resume changes the budget or the schedule."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

from diloco_cli.errors import InputError
from diloco_cli.plugins import RateSchedule
from diloco_cli.spec.algorithm import Optimizer
from diloco_cli.spec.recorded import Continuation
from diloco_cli.spec.run import RunSpec

_FLOAT_TOLERANCE = 1e-6  # keeps a product that should be a whole number from being rounded down


def learning_rates(spec: RunSpec) -> Callable[[float], float]:
    """Returns the rate as a function of the share of the budget that is used."""
    settings = spec.optimizer
    if "optimizer.schedule" in spec.plugins:
        share_at = functools.partial(_plug_in, spec, spec.build("optimizer.schedule"))
    elif settings.continuation:
        start = settings.continuation.tokens / spec.budget
        share_at = functools.partial(_built_in_from, settings, start, settings.continuation.lr_share)
    else:
        return functools.partial(_built_in, settings)
    return lambda progress: settings.lr * share_at(progress)


def _built_in(settings: Optimizer, progress: float) -> float:
    """Returns the rate of a built-in schedule: a linear warm-up, and later a decay to `final_lr_share` of `lr`."""
    if progress < settings.warmup_share:
        return settings.lr * progress / settings.warmup_share
    left = _left_of_decay(settings, _decay_begins(settings), progress)
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * left)


def _built_in_from(settings: Optimizer, start: float, start_share: float, progress: float) -> float:
    """Returns the share of `lr` for a schedule that is at `start_share` when the progress is `start`."""
    warmup = settings.warmup_share
    if progress <= start:  # a rollback has taken the run back to before the continuation
        warm_at = min(start, warmup)
        return start_share * progress / warm_at if progress < warm_at else start_share
    if progress < warmup:
        return start_share + (1 - start_share) * (progress - start) / (warmup - start)
    peak = 1.0 if start < warmup else start_share
    final = min(peak, settings.final_lr_share)
    decay_begins = max(start, _decay_begins(settings))
    return final + (peak - final) * _left_of_decay(settings, decay_begins, progress)


def _decay_begins(settings: Optimizer) -> float:
    """Returns the progress at which the rate begins to decay."""
    return 1 - settings.decay_share if settings.schedule == "wsd" else settings.warmup_share


def _left_of_decay(settings: Optimizer, begins: float, progress: float) -> float:
    """Returns how much of the decay is still to come: 1 until it `begins`, and 0 at the end of the budget."""
    decayed = max(0.0, progress - begins) / (1 - begins)
    return (1 + math.cos(math.pi * decayed)) / 2 if settings.schedule == "cosine" else 1 - decayed


def _plug_in(spec: RunSpec, schedule: RateSchedule, progress: float) -> float:
    """Returns the share of `lr` under a plug-in's schedule. One that took over from another is scaled to meet it."""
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
    position = continuation.position + (1 - continuation.position) * (progress - start) / (1 - start)
    return min(1.0, position)  # rounding may carry it past the end, where a plug-in need not be defined


def continued(history: Sequence[RunSpec], wanted: RunSpec, used_tokens: int, named: Collection[str] = ()) -> RunSpec:
    """Returns `wanted` with a schedule that goes on from the rate that the run had after `used_tokens`.

    `history` holds the specs that the run has had, oldest first. `named` are the keys that the user has set now.
    """
    wanted = wanted.with_values("optimizer", continuation=None)
    if not used_tokens:
        return wanted
    latest = history[-1]
    before = in_force(history, used_tokens)

    # A rate that the user has named starts a schedule of its own, unless all it does is to lower the rate.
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
    """Returns the tokens after which a spec's schedule took over."""
    continuation = spec.optimizer.continuation
    return continuation.tokens if continuation else 0


def _shape(spec: RunSpec) -> tuple[object, ...]:
    """Returns all that determines a schedule, apart from its height."""
    settings = spec.optimizer
    return spec.budget, settings.schedule, settings.warmup_share, settings.decay_share, settings.final_lr_share


def _with_warm_up_kept(before: RunSpec, wanted: RunSpec, used_tokens: int, named: Collection[str]) -> RunSpec:
    """Returns `wanted` with a warm-up as many tokens long as before, as far as that leaves room for a decay."""
    settings = wanted.optimizer
    if "optimizer.warmup_share" in named or used_tokens >= wanted.budget or _shape(wanted) == _shape(before):
        return wanted
    # The length is in whole tokens, so that rounding cannot move the end of a finished warm-up past the checkpoint.
    warmup_tokens = math.floor(before.optimizer.warmup_share * before.budget + _FLOAT_TOLERANCE)
    halfway_to_the_end = (used_tokens + wanted.budget) // 2
    share = min(warmup_tokens, halfway_to_the_end) / wanted.budget
    if settings.schedule == "wsd":
        share = min(share, 1 - settings.decay_share)
    return wanted.with_values("optimizer", warmup_share=share)
