"""Keys that a spec has but does not use. A config file may set them; an override that does is a mistake."""

from diloco_cli.spec.platforms import Gke, Manual
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Stragglers

_OF_THE_LADDER = [f"failure.stragglers.{key}" for key in Stragglers.model_fields.keys() - {"action", "check_at_start"}]
_OF_THE_SYNCER = (
    *(f"method.{key}" for key in ("period", "fragments", "overlap", "grace", "merge", "outer_lr", "outer_momentum")),
    *(f"failure.{key}" for key in ("quorum", "standby", "syncer", "shrink_seconds", "max_unsynced_periods")),
    *(f"failure.{key}" for key in ("gather_seconds", "max_update_ratio", "max_resets", "warmup_steps")),
    *("failure.stragglers.action", *_OF_THE_LADDER),
)


def idle_keys(spec: RunSpec) -> dict[str, str]:
    """Each with the reason."""
    idle = {}
    for key in ("batch_size", "microbatches", "mesh.data", "mesh.fsdp", "mesh.tensor"):
        places = [spec.key_of(pool, key) for pool in spec.pools]
        if all(place.startswith("topology.") for place in places):
            idle[key if "." in key else f"train.{key}"] = f"every pool sets its own, such as {places[0]}"
    if {"mesh.data", "mesh.fsdp", "mesh.tensor"} <= idle.keys():
        idle["mesh"] = "every pool sets its own"
    if spec.profile.first_step is None:
        idle["profile.steps"] = "profile.first_step is not set"
    if spec.failure.stragglers.action == "none":
        idle |= dict.fromkeys(_OF_THE_LADDER, "failure.stragglers.action is none")
    if isinstance(spec.platform, Gke):
        idle["failure.backoff_seconds"] = "JobSet restarts at its own pace"
    if isinstance(spec.platform, Manual):
        idle |= dict.fromkeys(("failure.backoff_seconds", "failure.max_restarts"), "with platform=manual, you restart")
    if not spec.method.has_syncer:
        codec = () if spec.compression.codec == "none" else ("compression", "compression.codec")
        idle |= dict.fromkeys((*_OF_THE_SYNCER, *codec), "method=data_parallel has no syncer, and moves no fragments")
    return idle
