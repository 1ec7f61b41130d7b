"""Keys that a spec has but does not use. A config file may set them; an override that does is a mistake."""

from collections.abc import Iterator

from diloco_cli.spec.algorithm import BuiltInCompression
from diloco_cli.spec.data import eval_paths_of
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.recorded import recorded_keys
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import OWN_TRAIN_KEYS

Reasons = Iterator[tuple[str, str]]  # keys, each with the reason why it is unused


def unused_keys(spec: RunSpec) -> dict[str, str]:
    """Returns each key that has no effect on this run, with the reason. Of several reasons, the last one is given."""
    unused = dict.fromkeys(recorded_keys(spec), "it is no setting, and the launcher records it")
    unused |= spec.platform.unused_keys
    unused.update(_set_by_every_pool(spec))
    if {f"mesh.{axis}" for axis in spec.mesh.shown} <= unused.keys():
        unused["mesh"] = "every pool sets its own"
    unused.update(_unused_by_the_run(spec))
    unused.update(_unused_by_the_algorithm(spec))
    for name, pool in spec.pools.items():
        if pool.machines and not spec.platform.lists_machines:
            unused[f"topology.pools.{name}.hosts"] = "only platform=ssh starts islands on a list of machines"
    if not spec.method.has_syncer:
        unused |= dict.fromkeys(_keys_of_a_syncer(spec), "method=data_parallel has no syncer, and moves no fragments")
    return unused


def _set_by_every_pool(spec: RunSpec) -> Reasons:
    mesh_keys = [f"mesh.{axis}" for axis in spec.mesh.sizes]
    for key in (*OWN_TRAIN_KEYS, *mesh_keys):
        places = [spec.key_of(pool, key) for pool in spec.pools]
        if all(place.startswith("topology.") for place in places):
            full_key = key if key in mesh_keys else f"train.{key}"
            yield full_key, f"every pool sets its own, such as {places[0]}"


def _unused_by_the_run(spec: RunSpec) -> Reasons:
    if not spec.init.source or spec.init.default_lr not in (None, spec.optimizer.lr):
        yield "init.default_lr", "it is only the default of optimizer.lr, for a pretrained model as init.source"
    if eval_paths_of(spec.data):
        for key in ("data.held_out", "data.held_out_by"):
            yield key, "data.eval_paths are held out instead"
    if spec.train.steps and spec.train.epochs:
        yield "train.epochs", "train.steps replaces it"
    if spec.profile.first_step is None:
        yield "profile.steps", "profile.first_step is not set"
    if spec.failure.stragglers.action == "none":
        for key in spec.keys_with(Fact.NEEDS_SYNCER):
            if key.startswith("failure.stragglers.") and key != "failure.stragglers.action":
                yield key, "failure.stragglers.action is none"


def _unused_by_the_algorithm(spec: RunSpec) -> Reasons:
    method = spec.method
    compression = spec.compression
    if method.is_synchronous and method.keep_progress:
        yield "method.keep_progress", "only method=decoupled keeps progress"
    if compression.error_feedback:
        yield "method.keep_progress", "compression.error_feedback keeps the overlap's progress instead"
    if method.merge != "rda" or not spec.has_experts:
        yield "method.mean_for", "only method.merge=rda reads it, for a model with experts"
    if "outer" in spec.plugins:
        for key in ("method.outer_lr", "method.outer_momentum"):
            yield key, "only outer=nesterov reads it"
    if spec.optimizer.schedule != "wsd":
        yield "optimizer.decay_share", "only optimizer.schedule=wsd reads it"
    if "optimizer.schedule" in spec.plugins:
        for key in ("optimizer.warmup_share", "optimizer.final_lr_share"):
            yield key, "a plug-in gives the whole schedule"
    if isinstance(compression, BuiltInCompression) and "sparse" not in (compression.codec, compression.download):
        for key in ("compression.block", "compression.keep"):
            yield key, "only the sparse codec reads it"
    if method.is_synchronous and method.overlap == "auto":
        yield "method.overlap", "only method=decoupled follows the links, and any other needs a number of steps"


def _keys_of_a_syncer(spec: RunSpec) -> set[str]:
    """Returns the keys that it would be a mistake to set for a run without a syncer."""
    keys = set(spec.keys_with(Fact.NEEDS_SYNCER))
    keys.discard("failure.stragglers")  # its key check_at_start needs no syncer
    if spec.compression.codec == "none":  # such a run does compress nothing, so the user may say so
        keys -= {"compression", "compression.codec"}
    return keys
