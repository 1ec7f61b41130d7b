"""Which keys may differ from those that a run was started with."""

from collections.abc import Iterator
from typing import Any

from diloco_cli.spec.run import RunSpec

# A checkpoint's fragments, optimizer state and place in the data mean something only with these unchanged.
_FIXED_FOR_LIFE = (
    "model.",
    "seed",
    "train.seq_len",
    "method.name",
    "method.period",
    "method.fragments",
    "method.overlap",
    "compression.",
    "optimizer.name",
    "data.name",
    "data.tokenizer",
    "data.document_token",
    "data.weights",
    "init.source",
    "data.held_out",
    "data.block_size",
    "data.fingerprint",
    "run.dir",
    "dry_run",
)
_OF_ONE_ISLAND = (
    "topology.",
    "mesh.",
    "train.batch_size",
    "train.microbatches",
    "train.compute_dtype",
    "train.remat",
    "train.attention",
    "train.max_logits",
    "train.min_step_seconds",
    "platform.",
    "profile.",
)
_OFF_ANY_TAPE = "run.dir", "eval.", "data.paths", "data.cache", "init.source", "platform.compile_cache"
_OFF_A_SIMULATED_TAPE = "seed", "model.", "data.", "compression.", "method.merge", "method.outer_"


def resume_problems(stored: RunSpec, wanted: RunSpec) -> Iterator[str]:
    for key, before, after in _differences(stored, wanted):
        if key.startswith(_FIXED_FOR_LIFE) and key != "model.scan":
            yield f"{key}={after} cannot be resumed from a run with {key}={before}. Start a new run to change it."


def join_problems(stored: RunSpec, wanted: RunSpec) -> Iterator[str]:
    for key, before, after in _differences(stored, wanted):
        if not key.startswith(_OF_ONE_ISLAND) or key in ("platform.name", "platform.clusters"):
            yield f"{key}={after} is not an island's own setting: the whole run has {key}={before}."


def _differences(stored: RunSpec, wanted: RunSpec) -> Iterator[tuple[str, Any, Any]]:
    before, after = stored.flattened(), wanted.flattened()
    # Another option of a group differs in many keys, and its name says it all.
    replaced = [key for key in after if key.endswith(".name") and key != "run.name" and before[key] != after[key]]
    for key, value in after.items():
        if before.get(key) != value and (key in replaced or f"{key.partition('.')[0]}.name" not in replaced):
            yield key, before.get(key), value


def tape_problems(taped: RunSpec, stored: RunSpec) -> Iterator[str]:
    for key, before, after in _differences(taped, stored):
        if not key.startswith(("run.", "wandb.", "network.", "platform.")):
            yield f"The tape is of another run: it has {key}={before}, and spec.yaml has {key}={after}."


def replay_problems(stored: RunSpec, wanted: RunSpec, is_simulated: bool) -> Iterator[str]:
    for key, before, after in _differences(stored, wanted):
        if not key.startswith(_OFF_ANY_TAPE + (_OFF_A_SIMULATED_TAPE if is_simulated else ())):
            yield f"{key}={after} cannot be replayed from a tape that was made with {key}={before}."
