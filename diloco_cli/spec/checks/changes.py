"""Which keys may differ from those that a run was started with."""

from collections.abc import Collection, Iterator
from typing import Any

from diloco_cli.spec.data import eval_paths_of, holds_out_documents, stages_of
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.run import RunSpec

# A resume may change these sections and keys to keep a run going, and it is still the same experiment.
_UPKEEP = (
    *("checkpoint", "failure", "mesh", "plan", "profile", "eval.count", "data.auto_prepare_mb"),
    *("train.microbatches", "train.remat", "train.attention", "train.max_logits", "train.offload_anchors"),
)
# Text may move. Its fingerprint says whether it is the same.
_PLACES_OF_TEXT = "data.paths", "data.eval_paths"
_BRANCHING_KEYS = "data.name", "data.weights", "data.stages", "train.seq_len"


def resume_problems(stored: RunSpec, wanted: RunSpec) -> Iterator[str]:
    """Yields the reasons why a run with the `stored` spec cannot be resumed with the `wanted` one."""
    for key, before, after in _fixed_differences(stored, wanted):
        way_out = "Use `diloco branch`" if _may_change_in_a_branch(key) else "Start a new run"
        yield f"{key}={after} cannot be resumed from a run with {key}={before}. {way_out} to change it."
    if stored.platform.is_virtual != wanted.platform.is_virtual:
        yield (
            "A run cannot move to or from platform=virtual, since its events would have two clocks. "
            "Start a new run from it, with init.source."
        )
    if stages_of(stored.data) and (wanted.train.epochs or wanted.budget != stored.budget):
        yield "Another budget would move data.stages across data that is trained on. Use `diloco branch` to change it."
    if bool(eval_paths_of(stored.data)) != bool(eval_paths_of(wanted.data)):
        yield (
            "data.eval_paths cannot be added to a run or taken from it, since it decides whether data.held_out is "
            "trained on. To measure other files, use `diloco eval RUN data.eval_paths=...`."
        )


def branch_problems(parent: RunSpec, wanted: RunSpec) -> Iterator[str]:
    """Yields the reasons why a run with the `parent` spec cannot have a branch with the `wanted` one."""
    for key, before, after in _fixed_differences(parent, wanted):
        if key == "run.dir":
            yield "run.dir has no effect on a branch, whose directory is the argument NEW."
        elif not _may_change_in_a_branch(key):
            yield f"{key}={after} cannot branch from a run with {key}={before}. Start a new run, with init.source."
    split_before = split_settings(parent)
    split_after = split_settings(wanted)
    changed = sorted({key for key, _ in split_before.items() ^ split_after.items()})
    if changed:
        yield (
            "With these settings, the branch would hold out text that its parent trained on: the split depends on "
            f"{' and '.join(changed)}. Start a new run, with init.source."
        )


def split_settings(spec: RunSpec) -> dict[str, object]:
    """Returns the settings that decide which part of the text is held out."""
    if eval_paths_of(spec.data):
        return {"data.eval_paths": None}
    by_documents = holds_out_documents(spec.data)
    settings: dict[str, object] = {"data.held_out": spec.data.held_out, "data.held_out_by": by_documents}
    if not by_documents:
        settings["train.seq_len"] = spec.train.seq_len
    return settings


def _fixed_differences(stored: RunSpec, wanted: RunSpec) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key that differs although checkpoints depend on it."""
    fixed = set(wanted.keys_with(Fact.FIXED)) - {"model.scan"}  # it changes only how the layers are compiled
    if not stored.method.is_synchronous:
        fixed.remove("method.overlap")  # only a synchronous method's snapshot holds rounds in flight
    return (difference for difference in _differences(stored, wanted) if difference[0] in fixed)


def _may_change_in_a_branch(key: str) -> bool:
    return key in _BRANCHING_KEYS or key.startswith("model.rope_")


def join_problems(stored: RunSpec, wanted: RunSpec) -> Iterator[str]:
    """Yields a problem for each key that a joining island wants to change, but may not."""
    for key, before, after in _differences(stored, wanted, Fact.PER_ISLAND):
        yield f"{key}={after} is not an island's own setting: the whole run has {key}={before}."


def tape_problems(taped: RunSpec, stored: RunSpec) -> Iterator[str]:
    """Yields a problem for each key that shows the tape to be of another run than the stored spec."""
    for key, before, after in _differences(taped, stored, Fact.DEPLOYMENT):
        yield f"The tape is of another run: it has {key}={before}, and spec.yaml has {key}={after}."


def replay_problems(stored: RunSpec, wanted: RunSpec, is_simulated: bool) -> Iterator[str]:
    """Yields a problem for each key that a replay wants to change, but may not."""
    allowed = [Fact.NOT_TAPED]
    if is_simulated:
        allowed.append(Fact.NOT_SIMULATED)
    for key, before, after in _differences(stored, wanted, *allowed):
        yield f"{key}={after} cannot be replayed from a tape that was made with {key}={before}."


def changes_to_experiment(first: RunSpec, later: RunSpec, varied: Collection[str]) -> Iterator[str]:
    """Yields the settings that make `later` another experiment than `first`, in a sweep of the `varied` keys."""
    unimportant = Fact.DEPLOYMENT, Fact.SAME_POINT, Fact.NOT_REPORTED
    for key, _, value in _differences(first.with_budget_pinned(), later.with_budget_pinned(), *unimportant):
        is_upkeep = _is_within(key, _UPKEEP) and not _is_within(key, varied)
        if not is_upkeep and key not in (*_PLACES_OF_TEXT, "optimizer.continuation"):
            yield f"{key}={value}"


def _is_within(key: str, names: Collection[str]) -> bool:
    """Says whether one of the names is the key, its section, or a key inside it."""
    return any(f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for name in names)


def _differences(stored: RunSpec, wanted: RunSpec, *allowed: Fact) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key that differs, with its stored and its wanted value, unless it has an `allowed` fact."""
    before = stored.flattened()
    after = wanted.flattened(*allowed)
    changed = [key for key, value in after.items() if before.get(key) != value]
    # Another option of a group differs in many keys, so only its name is reported.
    option_names = {key for key in changed if key.endswith(".name") and key != "run.name"}
    for key in changed:
        section = key.partition(".")[0]
        if key in option_names or f"{section}.name" not in option_names:
            yield key, before.get(key), after[key]
