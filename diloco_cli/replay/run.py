"""`diloco replay`: gathers what a tape needs, repeats it, and writes what came of it."""

import contextlib
import dataclasses
from typing import Any

from diloco_cli import wording
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.eval_sets import EvalSample, eval_sample
from diloco_cli.data.files import with_absolute_paths
from diloco_cli.data.order import DataOrder
from diloco_cli.data.preparation import cache
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError, warn
from diloco_cli.protocol.coordinator.evaluation import is_evaluation_due
from diloco_cli.replay.player import Replay, TruncatedTape
from diloco_cli.report import sentences
from diloco_cli.spec.hardware import Chip
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.history.tape import EndEntry, Tape
from diloco_cli.train import runtime
from diloco_cli.weights.source import initial_model_of
from diloco_cli.worker import gpus


def replay(
    run: RunDirectory, tape: Tape, spec: RunSpec, out: RunDirectory, keep_tokens: bool, keeps_going: bool
) -> dict[str, Any]:
    """Replays a tape, writes its events and summary to `out`, and returns the summary.

    `spec` is the run's, with any overrides. Unless it `keeps_going`, the replay stops at the first checksum that
    differs from the tape's.
    """
    chip = _only_chip(tape)
    if spec.keeps_initial_model and not spec.init.source:
        raise InputError("A tape with an adapter or a reference needs a trained model. Name one with init.source.")
    spec = _with_tokens(run, spec, tape.is_simulated, keep_tokens)
    corpus = Corpus(spec.data, spec.train.seq_len)
    if chip.platform == "gpu":
        _warn_unless_deterministic(tape)
        gpus.limit_memory(chip)
    runtime.start(chip, spec, rank=None)

    starting = initial_model_of(run, spec) if spec.init.source else contextlib.nullcontext()
    with starting as initial, EventWriter(out.events, "replay") as events:
        player = Replay(_adapted(tape, spec), DataOrder(corpus, spec), initial.read if initial else None)
        sample = eval_sample(spec.data, corpus, spec.train.seq_len, spec.eval.tokens)
        summary = _play(player, tape, spec, sample, events, keeps_going)
    out.write_summary(summary)
    return summary


def _only_chip(tape: Tape) -> Chip:
    """Returns the kind of chip that all of the tape's islands ran on. Raises if they ran on several."""
    chips = {incarnation.setup.shape.chip for incarnation in tape.incarnations.values()}
    if len(chips) > 1:
        names = " and ".join(sorted(chip.name for chip in chips))
        raise InputError(f"The tape has islands on {names}. One process cannot.")
    return chips.pop()


def _warn_unless_deterministic(tape: Tape) -> None:
    was_deterministic = all(incarnation.setup.train.get("deterministic") for incarnation in tape.incarnations.values())
    if not (tape.is_simulated or was_deterministic):
        warn("The run trained on GPUs without train.deterministic=true, so its checksums are likely to differ.")


def _with_tokens(run: RunDirectory, spec: RunSpec, is_simulated: bool, keep_tokens: bool) -> RunSpec:
    """Prepares the run's data if the cache lacks it, and returns the spec that points to the prepared tokens."""
    data = with_absolute_paths(spec.data)
    tokenizer = cache.tokenizer_of(data) if is_simulated else Tokenizer.of_run(run)
    vocab_size = spec.model.architecture().vocab_size
    cache.check_vocabulary(tokenizer, vocab_size)
    prepared = cache.provide(data, tokenizer, vocab_size, spec.train.seq_len, keep_tokens)
    return spec.model_copy(update={"data": prepared.data})


def _adapted(tape: Tape, spec: RunSpec) -> Tape:
    """Returns the tape with the specs to replay it under.

    A simulated tape takes `spec` throughout. A real one keeps the spec of each syncer, since a resume may have changed
    it, and takes only `platform` and `run` from `spec`.
    """

    def adapt(taped: RunSpec) -> RunSpec:
        return spec if tape.is_simulated else taped.model_copy(update={"platform": spec.platform, "run": spec.run})

    incarnations = {
        name: dataclasses.replace(incarnation, spec=adapt(incarnation.spec))
        for name, incarnation in tape.incarnations.items()
    }
    script = [adapt(line) if isinstance(line, RunSpec) else line for line in tape.script]
    return dataclasses.replace(tape, incarnations=incarnations, script=script)


def _play(
    player: Replay, tape: Tape, spec: RunSpec, sample: EvalSample, events: EventWriter, keeps_going: bool
) -> dict[str, Any]:
    """Replays the rounds, comparing checksums and evaluating on the way, and returns the summary."""

    def evaluate(final: bool) -> dict[str, Any]:
        loss, by_set, metrics, _ = player.held_out_loss(sample)
        events.record("eval", loss=loss, sets=by_set, metrics=metrics, tokens=player.tokens, final=final)
        shown_loss = sentences.loss(loss) + sentences.by_set(by_set) + sentences.metrics(metrics)
        print(f"held-out loss {shown_loss} at {wording.count(player.tokens)} tokens", flush=True)
        return {"eval_loss": loss, "eval_sets": by_set, "eval_metrics": metrics}

    rounds = 0
    earlier_tokens = 0
    difference = None  # the first round whose checksum differs from the tape's
    missing = None if isinstance(tape.script[-1], EndEntry) else "the run's end is missing"
    try:
        for round, checksum in player.rounds():
            rounds += 1
            differs = not tape.is_simulated and checksum != round.revision.checksum
            if differs and difference is None:
                version = round.revision.version
                difference = {"round": version.round, "epoch": version.epoch, "fragment": round.fragment}
                if not keeps_going:
                    break
            if is_evaluation_due(earlier_tokens, player.tokens, spec.eval.count, spec.budget):
                evaluate(final=False)
            earlier_tokens = player.tokens
    except TruncatedTape as error:
        missing = str(error)

    state, reason = _outcome(tape, difference, missing)
    return {
        "state": state,
        "reason": reason,
        "tokens": player.tokens,
        "rounds": rounds,
        **evaluate(final=True),
        "parameters": player.parameters,
        "model_hash": player.model_hash(),
        "first_difference": difference,
    }


def _outcome(tape: Tape, difference: dict[str, int] | None, missing: str | None) -> tuple[str, str]:
    """Returns the state in which a replay ends, and the reason."""
    if difference:
        return "failed", f"the checksums first differ in round {difference['round']} of epoch {difference['epoch']}"
    if missing:
        return "stopped", f"the tape is cut short ({missing}), and was replayed up to its last whole round"
    if tape.is_simulated:
        return "finished", "the tape is played"
    return "finished", "the tape is played, and every checksum agrees"
