"""A run's live figures. The display, `status`, W&B and `metrics` all show these, and work out none themselves."""

import statistics
from typing import NamedTuple

from diloco_cli.store.history.island_progress import IslandProgress
from diloco_cli.store.history.progress import Progress


class IslandFigures(NamedTuple):
    """Holds an island's figures. One is None while it is not known."""

    step: int
    loss: float | None
    tokens_per_second: float
    step_seconds: float | None
    mfu: float | None
    memory_bytes: int | None  # in use on its fullest device
    link_gbps: float | None
    round_trip_seconds: float | None
    bytes_up: int
    bytes_down: int
    straggling: str | None  # the cause
    faulty: str | None  # why it was last found to compute wrong numbers
    times_faulty: int
    times_lost: int


class RunFigures(NamedTuple):
    """Holds the figures of a whole run. One is None while it is not known."""

    tokens: int
    budget: int
    loss: float | None
    eval_loss: float | None
    tokens_per_second: float
    mfu: float | None
    goodput: float | None
    kept_share: float | None
    eta_seconds: float | None
    hours: float
    cost: float | None
    active_slots: int
    rounds: int
    rollbacks: int
    checkpoint_tokens: int | None  # how far the run was at its newest checkpoint
    checkpoint_age_seconds: float | None


def island_figures(island: IslandProgress) -> IslandFigures:
    rate = island.tokens_per_second
    return IslandFigures(
        step=island.step,
        loss=island.loss,
        tokens_per_second=rate,
        step_seconds=island.recent_mean("seconds") if island.is_active else None,
        mfu=rate / island.peak if rate and island.peak else None,
        memory_bytes=island.recent[-1].get("memory_bytes") if island.recent and island.is_active else None,
        link_gbps=island.link_gbps,
        round_trip_seconds=island.round_trip_seconds,
        bytes_up=island.bytes_up,
        bytes_down=island.bytes_down,
        straggling=island.straggling,
        faulty=island.faulty,
        times_faulty=island.times_faulty,
        times_lost=island.times_lost,
    )


def run_figures(progress: Progress, now: float = 0.0) -> RunFigures:
    """Returns the figures at the run's newest event, or at `now` if it is known to have been live until then."""
    now = max(now, progress.latest)
    rate = progress.tokens_per_second
    spent = progress.meter.reading(now)
    checkpoint = progress.checkpoint
    return RunFigures(
        tokens=progress.tokens,
        budget=progress.budget,
        loss=_loss(progress),
        eval_loss=progress.eval_loss,
        tokens_per_second=rate,
        mfu=_mfu(progress),
        goodput=progress.goodput if progress.allocated else None,
        kept_share=progress.kept_share,
        eta_seconds=max(0, progress.budget - progress.tokens) / rate if rate else None,
        hours=spent.hours,
        cost=spent.cost,
        active_slots=progress.active_slots,
        rounds=progress.rounds,
        rollbacks=progress.rollbacks,
        checkpoint_tokens=checkpoint.tokens if checkpoint else None,
        checkpoint_age_seconds=now - checkpoint.time if checkpoint else None,
    )


def _loss(progress: Progress) -> float | None:
    """Returns the mean loss of the islands that train, or that did when the run ended."""
    islands = [island for island in progress.islands.values() if island.is_active or island.state == "done"]
    losses = [island.loss for island in islands if island.loss is not None]
    return statistics.fmean(losses) if losses else None


def _mfu(progress: Progress) -> float | None:
    """Returns the MFU of all the stepping islands whose peak is known."""
    islands = [island for island in progress.islands.values() if island.peak and island.tokens_per_second]
    if not islands:
        return None
    return sum(island.tokens_per_second for island in islands) / sum(island.peak or 0 for island in islands)
