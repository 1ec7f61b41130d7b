"""Events and figures in words."""

import re
import time
from collections.abc import Mapping
from typing import Any

from diloco_cli.report.figures import run_figures
from diloco_cli.store.history.events import Event
from diloco_cli.store.history.progress import Progress
from diloco_cli.wording import count, duration, size, span

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_USUAL_OVERLAP = 3  # steps, on a busy machine with no distance to cover
_LEAST_NOTABLE_SHARE = 0.01  # of the time lost to one cause
_LOST_TO = {
    "not_merged": "in steps that missed their round or were undone",
    "waiting": "waiting",
    "evaluating": "evaluating",
    "recovering": "restarting islands",
    "down": "with islands down",
}
_CAUSES = {
    "device": "slow computation",
    "input": "the input pipeline",
    "network": "the network",
    "contention": "contention for the machine",
}


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def cost(seconds: float, chip_hours: float) -> str:
    decimals = 0 if chip_hours >= 10 else 2
    return f"about {span(seconds)} and {chip_hours:,.{decimals}f} chip-hours"


def by_set(losses: Mapping[str, float | None] | None) -> str:
    """Lists the loss on each held-out set, in brackets after a space. Returns "" if there are no sets."""
    if not losses:
        return ""
    listed = ", ".join(f"{name} {loss(value)}" for name, value in losses.items())
    return f" ({listed})"


def metrics(means: Mapping[str, float | None] | None) -> str:
    """Lists an objective's own metrics, each after a comma."""
    return "".join(f", {printable(name.replace('_', ' '))} {loss(value)}" for name, value in (means or {}).items())


def scores(by_name: Mapping[str, float | None] | None) -> str:
    """Lists the scores on benchmark tasks, each after a comma."""
    return "".join(f", {printable(name)} {loss(value)}" for name, value in (by_name or {}).items())


def loss(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def stamped(sentence: str, when: float) -> str:
    """Puts the local time of day before the sentence."""
    return f"{time.strftime('%H:%M:%S', time.localtime(when))}  {sentence}"


def headway(progress: Progress) -> str:
    """Says how much of the budget is done, at what rate, how long the rest will take, and what it has cost."""
    figures = run_figures(progress)
    parts = [f"{min(1, figures.tokens / figures.budget):.0%} of {count(figures.budget)} tokens"]
    if figures.eta_seconds == 0:
        parts.append("evaluating and saving")
    elif figures.eta_seconds:
        parts += [f"{count(figures.tokens_per_second)} tokens/s", f"{duration(figures.eta_seconds)} left"]
    if figures.cost is not None:
        parts.append(f"cost {figures.cost:,.2f} so far")
    return ", ".join(parts)


def describe(event: Event, progress: Progress) -> str | None:
    """Returns an event as a sentence, or None for those that are too frequent to read."""
    training = f"{event.get('training')} of {progress.active_slots} training"
    on_host = "" if event.get("host") is None else f"host {event['host']} of "
    match event:
        case {"event": "island_joined", "island": island, "replaces": str(lost)} if lost != island:
            return f"{island} promoted in place of {lost}; {training}"
        case {"event": "island_started", "island": island, "missing_hosts": missing, "pids": pids} if missing:
            mesh = ", ".join(f"{axis} {size}" for axis, size in event["mesh"].items())
            hosts = f"{len(pids)} of {len(pids) + missing} hosts"
            return f"{island} goes on with {hosts} ({mesh}; batch {event['batch_size']})"
        case {"event": "training_began", "epoch": epoch, "round": step} if epoch > 1 and not progress.has_syncer:
            return f"the whole run goes on from step {step}"
        case {"event": "step", "repeats": sources}:
            new = [source for source in sources if progress.repeating[source] == event["time"]]
            return "; ".join(f"all of {source} has been used, and it now repeats" for source in new) or None
        case {"event": "rollback" | "checkpoint_damaged"}:
            return recovery(event)
        case {"event": "faulty_island"}:
            return faulty_island(event)
        case {"event": "straggler"}:
            return _straggler(event)
        case {"event": "schedule", "overlap": overlap, "period": period} if overlap > _USUAL_OVERLAP:
            return f"rounds follow the links: one takes up to {overlap} steps, and the period is {period}"
        case {"event": "island_leaving", "island": island}:
            return f"{island} takes no more steps, and leaves once its last ones are merged"
        case {"event": "island_left", "island": island}:
            return f"{island} left; {training}"
        case {"event": "island_standby", "island": island}:
            return f"{island} stands by"
        case {"event": "island_restored", "island": island, "moments": None, "reason": reason}:
            return f"{island} starts its optimizer fresh: {reason}"
        case {"event": "island_restored", "island": island, "moments": source, "checkpoint": checkpoint}:
            whose = "its own" if source == island else f"{source}'s"
            return f"{island} took {whose} optimizer state from checkpoint {checkpoint}"
        case {"event": "recovery", "lost": lost, "seconds": seconds, "phases": phases}:
            breakdown = ", ".join(
                f"{phase.replace('_', ' ')} {phase_seconds:.1f}" for phase, phase_seconds in phases.items()
            )
            return f"{lost} recovered in {seconds:.1f} s ({breakdown})"
        case {"event": "syncer_promoted", "island": island}:
            return f"the syncer is silent; {island} starts a successor"
        case {"event": "syncer_started", "epoch": epoch} if epoch > 1:
            return f"a new syncer holds the leader lease, in epoch {epoch}"
        case {"event": "chaos", "kind": kind, "target": target, "seconds": seconds}:
            how_long = f" for {seconds:g} s" if seconds else ""
            return f"chaos: {kind} {on_host}{target}{how_long}"
        case {"event": "process_stuck", "process": process, "seconds": seconds}:
            return f"{process} has shown no life for {seconds:g} s, and is killed"
        case {"event": "checkpoint_failed", "name": name, "error": error}:
            return f"checkpoint {name} failed: {error}"
        case {"event": "island_joined", "island": island}:
            return f"{island} joined; {training}"
        case {"event": "island_lost", "island": island, "reason": reason}:
            return f"{island} lost ({reason}); {training}"
        case {"event": "shard_lost", "shard": shard, "reason": reason}:
            return f"{shard} lost ({reason}); rounds wait for it"
        case {"event": "island_refused", "island": island, "reason": reason}:
            return f"{island} refused: {reason}"
        case {"event": "island_reset", "island": island}:
            return f"{island} went back to the global model, with a fresh optimizer"
        case {"event": "anchor_mismatch", "island": island, "fragment": fragment}:
            return f"{island} needs a fresh copy of fragment {fragment}"
        case {"event": "process_exited", "process": process, "reason": reason, "log": log, "restart_in": delay}:
            what_next = f"see {log}" if delay is None else f"restarting in {delay:g} s"
            return f"{on_host}{process} {reason}; {what_next}"
        case {"event": "eval", "loss": value, "tokens": tokens}:
            details = by_set(event.get("sets")) + metrics(event.get("metrics")) + scores(event.get("scores"))
            return f"held-out loss {loss(value)}{details} at {count(tokens)} tokens"
        case {"event": "checkpoint", "name": name}:
            return f"saved checkpoint {name}"
        case {"event": "wandb", "mode": "online", "url": url}:
            return f"W&B: {url}"
        case {"event": "wandb", "mode": "offline", "folder": folder}:
            return f"W&B is offline; `wandb sync` can upload {folder} later"
        case {"event": "warning", "message": message}:
            return f"warning: {message}"
    return None


def recovery(event: Event) -> str:
    """Describes a `rollback` or a `checkpoint_damaged` event."""
    if event["event"] == "checkpoint_damaged":
        return f"checkpoint {event['name']} is damaged ({event['damage']}), so {event['instead']} is used instead"
    checkpoint = event["checkpoint"]
    target = f"checkpoint {checkpoint}, at {count(event['tokens'])} tokens" if checkpoint else "its start"
    return f"{event['reason']}; the run goes back to {target}, and skips {event['skipped_blocks']:,} blocks of data"


def faulty_island(event: Event) -> str:
    remedy = "reset" if event["action"] == "reset" else "replaced"
    return f"{event['island']} is faulty, and is {remedy}: {event['reason']}"


def _straggler(event: Event) -> str:
    island = event["island"]
    cause = _CAUSES[event["cause"]]
    where = f" on host {event['host']} ({event['host_name']})" if event["host"] is not None else ""
    relief = f"takes {event['microbatches']} microbatches a step" if event["microbatches"] else "gives up its data"
    return {
        "report": f"{island} straggles, {event['slowdown']:.1f} times slower; likely {cause}{where}",
        "exclude": f"rounds no longer wait for {island}",
        "reassign": f"{island} still straggles, and {relief}",
        "replace": f"{island} still straggles ({cause}{where}), and is replaced",
        "recover": f"{island} is up to speed again",
    }[event["action"]]


def conclusion(summary: dict[str, Any]) -> str:
    """Returns the lines that say how a run has ended, from its summary."""
    kept = "" if summary.get("kept_share") is None else f" ({summary['kept_share']:.0%} kept)"
    spent = ""
    if summary.get("cost") is not None:
        spent = f"\nIt has cost {summary['cost']:,.2f} at your prices, in {span(3600 * summary['hours'])}."
    return (
        f"{summary['state'].title()}: {summary['reason']}.\n"
        f"{count(summary['tokens'])} tokens{kept}, held-out loss {loss(summary['eval_loss'])}"
        f"{by_set(summary.get('eval_sets'))}{metrics(summary.get('eval_metrics'))}"
        f"{scores(summary.get('eval_scores'))}, "
        f"goodput {summary['goodput']:.0%}, {size(summary['bytes_up'])} up, {size(summary['bytes_down'])} down."
        f"{_lost_goodput(summary.get('time_lost', {}))}{spent}"
    )


def _lost_goodput(shares: Mapping[str, float]) -> str:
    """Returns a further line with the notable causes of lost time, largest first, or "" if there are none."""
    notable = [cause for cause, share in shares.items() if share >= _LEAST_NOTABLE_SHARE]
    if not notable:
        return ""
    notable.sort(key=shares.__getitem__, reverse=True)
    listed = ", ".join(f"{shares[cause]:.0%} {_LOST_TO[cause]}" for cause in notable)
    return f"\nLost goodput: {listed}."
