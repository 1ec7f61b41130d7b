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
    """Returns its summary. `spec` is the run's, with any overrides."""
    chips = {incarnation.setup.shape.chip for incarnation in tape.incarnations.values()}
    if len(chips) > 1:
        raise InputError(f"The tape has islands on {' and '.join(sorted(c.name for c in chips))}. One process cannot.")
    if spec.has_adapter and not spec.init.source:
        raise InputError("A tape with adapter=lora needs a model to adapt. Name one with init.source.")
    spec = _with_tokens(run, spec, tape.is_simulated, keep_tokens)
    corpus = Corpus(spec.data, spec.train.seq_len)
    chip = chips.pop()
    setups = [incarnation.setup for incarnation in tape.incarnations.values()]
    if chip.platform == "gpu" and not (tape.is_simulated or all(each.train.get("deterministic") for each in setups)):
        warn("The run trained on GPUs without train.deterministic=true, so its checksums are likely to differ.")
    if chip.platform == "gpu":
        gpus.limit_memory(chip)
    runtime.start(chip, spec, rank=None)
    starting = initial_model_of(run, spec) if spec.init.source else contextlib.nullcontext()
    with starting as initial, EventWriter(out.events, "replay") as events:
        player = Replay(_adapted(tape, spec), DataOrder(corpus, spec.seed), initial.read if initial else None)
        sample = eval_sample(spec.data, corpus, spec.train.seq_len, spec.eval.tokens)
        summary = _play(player, tape, spec, sample, events, keeps_going)
    out.write_summary(summary)
    return summary


def _with_tokens(run: RunDirectory, spec: RunSpec, is_simulated: bool, keep_tokens: bool) -> RunSpec:
    data = with_absolute_paths(spec.data)
    tokenizer = cache.tokenizer_of(data) if is_simulated else Tokenizer.of_run(run)
    vocab_size = spec.model.architecture().vocab_size
    cache.check_vocabulary(tokenizer, vocab_size)
    return spec.model_copy(
        update={"data": cache.provide(data, tokenizer, vocab_size, spec.train.seq_len, keep_tokens).data}
    )


def _adapted(tape: Tape, spec: RunSpec) -> Tape:
    """A real tape keeps the spec of each syncer, since a resume may have changed it."""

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
    def evaluate(final: bool) -> dict[str, Any]:
        loss, by_set = player.held_out_loss(sample)
        events.record("eval", loss=loss, sets=by_set, tokens=player.tokens, final=final)
        told = sentences.loss(loss) + sentences.by_set(by_set)
        print(f"held-out loss {told} at {wording.count(player.tokens)} tokens", flush=True)
        return {"eval_loss": loss, "eval_sets": by_set}

    rounds = 0
    tokens = 0
    difference = None
    lack = None if isinstance(tape.script[-1], EndEntry) else "the run's end is missing"
    try:
        for round, checksum in player.rounds():
            rounds = rounds + 1
            version = round.revision.version
            if not (tape.is_simulated or difference) and checksum != round.revision.checksum:
                difference = {"round": version.round, "epoch": version.epoch, "fragment": round.fragment}
                if not keeps_going:
                    break
            if is_evaluation_due(tokens, tokens := player.tokens, spec.eval.count, spec.budget):
                evaluate(final=False)
    except TruncatedTape as error:
        lack = str(error)
    if difference:
        state = "failed"
        reason = "the checksums first differ in round {round} of epoch {epoch}".format(**difference)
    elif lack:
        state = "stopped"
        reason = f"the tape is cut short ({lack}), and was replayed up to its last whole round"
    else:
        state = "finished"
        reason = "the tape is played" + ("" if tape.is_simulated else ", and every checksum agrees")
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
