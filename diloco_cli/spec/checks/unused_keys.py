"""Keys that a spec has but does not use. A config file may set them; an override that does is a mistake."""

from diloco_cli.spec.algorithm import BuiltInCompression
from diloco_cli.spec.data import eval_paths_of
from diloco_cli.spec.keys import Fact
from diloco_cli.spec.recorded import recorded_keys
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import OWN_TRAIN_KEYS


def unused_keys(spec: RunSpec) -> dict[str, str]:
    """Each with the reason."""
    unused = dict.fromkeys(recorded_keys(spec), "it is no setting, and the launcher records it")
    unused |= spec.platform.unused_keys
    needing_syncer = set(spec.keys_with(Fact.NEEDS_SYNCER)) - {"failure.stragglers"}
    for key in (*OWN_TRAIN_KEYS, *(f"mesh.{axis}" for axis in spec.mesh.sizes)):
        places = [spec.key_of(pool, key) for pool in spec.pools]
        if all(place.startswith("topology.") for place in places):
            unused[key if "." in key else f"train.{key}"] = f"every pool sets its own, such as {places[0]}"
    if {f"mesh.{axis}" for axis in spec.mesh.shown} <= unused.keys():
        unused["mesh"] = "every pool sets its own"
    if not spec.init.source or spec.init.default_lr not in (None, spec.optimizer.lr):
        unused["init.default_lr"] = "it is only the default of optimizer.lr, for a pretrained model as init.source"
    if eval_paths_of(spec.data):
        unused |= dict.fromkeys(("data.held_out", "data.held_out_by"), "data.eval_paths are held out instead")
    if spec.train.steps and spec.train.epochs:
        unused["train.epochs"] = "train.steps replaces it"
    if spec.profile.first_step is None:
        unused["profile.steps"] = "profile.first_step is not set"
    if spec.failure.stragglers.action == "none":
        keys = {key for key in needing_syncer if key.startswith("failure.stragglers.")} - {"failure.stragglers.action"}
        unused |= dict.fromkeys(keys, "failure.stragglers.action is none")
    if spec.method.is_synchronous and spec.method.keep_progress:
        unused["method.keep_progress"] = "only method=decoupled keeps progress"
    if spec.compression.error_feedback:
        unused["method.keep_progress"] = "compression.error_feedback keeps the overlap's progress instead"
    if spec.method.merge != "rda" or not spec.has_experts:
        unused["method.mean_for"] = "only method.merge=rda reads it, for a model with experts"
    if "outer" in spec.plugins:
        unused |= dict.fromkeys(("method.outer_lr", "method.outer_momentum"), "only outer=nesterov reads it")
    if spec.optimizer.schedule != "wsd":
        unused["optimizer.decay_share"] = "only optimizer.schedule=wsd reads it"
    if "optimizer.schedule" in spec.plugins:
        unused |= dict.fromkeys(
            ("optimizer.warmup_share", "optimizer.final_lr_share"), "a plug-in gives the whole schedule"
        )
    if isinstance(spec.compression, BuiltInCompression) and "sparse" not in (
        spec.compression.codec,
        spec.compression.download,
    ):
        unused |= dict.fromkeys(("compression.block", "compression.keep"), "only the sparse codec reads it")
    if spec.method.is_synchronous and spec.method.overlap == "auto":
        unused["method.overlap"] = "only method=decoupled follows the links, and any other needs a number of steps"
    for name, pool in spec.pools.items():
        if pool.machines and not spec.platform.lists_machines:
            unused[f"topology.pools.{name}.hosts"] = "only platform=ssh starts islands on a list of machines"
    if not spec.method.has_syncer:
        keys = (
            needing_syncer - {"compression", "compression.codec"}
            if spec.compression.codec == "none"
            else needing_syncer
        )
        unused |= dict.fromkeys(keys, "method=data_parallel has no syncer, and moves no fragments")
    return unused
