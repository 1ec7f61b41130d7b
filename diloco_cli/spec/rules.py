"""Rules that span several keys. Each yields a message for every problem that it finds."""

import math
from collections.abc import Callable, Iterator

from diloco_cli.spec.architecture import MESH_AXES
from diloco_cli.spec.run import BYTE_VOCABULARY, RunSpec
from diloco_cli.spec.sections import Mesh
from diloco_cli.spec.wording import one_of

_AXIS_NOUNS = {
    "embed": "columns (model.width)",
    "heads": "key/value heads",
    "mlp": "MLP units",
    "vocab": "vocabulary entries",
}


def _has_budget(spec: RunSpec) -> Iterator[str]:
    if spec.train.tokens is None and spec.train.steps is None:
        yield "train.tokens and train.steps are both null. Set one: it is the run's budget."


def _mesh_covers_devices(spec: RunSpec) -> Iterator[str]:
    mesh, devices = spec.mesh, spec.island_devices
    axes = " x ".join(f"mesh.{axis}={size}" for axis, size in mesh.sizes.items())
    fills = sum(size == -1 for size in mesh.sizes.values())
    if fills > 1:
        yield f"{axes} has {fills} axes at -1. Only one can take the devices that are left."
    elif devices % mesh.fixed_devices or (fills == 0 and devices != mesh.fixed_devices):
        needed = f"a multiple of {mesh.fixed_devices}" if fills else mesh.fixed_devices
        yield f"{axes} does not fit topology.devices={devices}. Set topology.devices to {needed}, or change the mesh."


def _filled_mesh(spec: RunSpec) -> Mesh:
    """With a mesh that does not fit its devices, the axes that are given can still be checked."""
    fits = not any(_mesh_covers_devices(spec))
    return spec.mesh.filled(spec.island_devices if fits else spec.mesh.fixed_devices)


def _mesh_divides_model(spec: RunSpec) -> Iterator[str]:
    parts = spec.model.architecture().axis_sizes()
    for mesh_axis, size in _filled_mesh(spec).sizes.items():
        split = {axis: count for axis, count in parts.items() if mesh_axis in MESH_AXES.get(axis, ())}
        uneven = [f"{count} {_AXIS_NOUNS.get(axis, axis)}" for axis, count in split.items() if count % size]
        if uneven:
            common = math.gcd(*split.values())
            divisors = [n for n in range(1, common + 1) if common % n == 0]
            yield (
                f"mesh.{mesh_axis}={size} does not divide the {uneven[0]} of {spec.model.name}. Use {one_of(divisors)}."
            )


def _mesh_divides_batch(spec: RunSpec) -> Iterator[str]:
    mesh, train = _filled_mesh(spec), spec.train
    parts = mesh.data * mesh.fsdp * train.microbatches
    if train.batch_size % parts:
        yield (
            f"train.batch_size={train.batch_size} cannot be split over mesh.data={mesh.data} x "
            f"mesh.fsdp={mesh.fsdp} x train.microbatches={train.microbatches}. Use a multiple of {parts}."
        )


def _model_knows_every_token(spec: RunSpec) -> Iterator[str]:
    size = spec.model.architecture().vocab_size
    if size < BYTE_VOCABULARY:
        yield f"model.vocab_size={size} is too small: data.tokenizer=bytes has {BYTE_VOCABULARY} tokens."


def _overlap_ends_in_time(spec: RunSpec) -> Iterator[str]:
    overlap, period = spec.method.overlap, spec.method.period
    if overlap >= period:
        yield (
            f"method.overlap={overlap} must be less than method.period={period}: "
            "a fragment's update has to arrive before its next round."
        )


def _grace_suits_method(spec: RunSpec) -> Iterator[str]:
    method = spec.method
    if method.blocking and method.grace is not None:
        yield (
            f"method.grace={method.grace} has no effect under method={method.name}, whose rounds wait for "
            "every island. Remove it, or use method=decoupled."
        )
    if not method.blocking and method.grace is None:
        yield "method.grace is null, but method=decoupled needs a share from 0 (no grace window) up to 1."


def _diloco_is_whole(spec: RunSpec) -> Iterator[str]:
    if spec.method.name != "diloco":
        return
    for key, fixed in (("fragments", 1), ("overlap", 0)):
        if (value := getattr(spec.method, key)) != fixed:
            yield f"method.{key}={value} must be {fixed} under method=diloco. Use method=streaming to change it."


def _quorum_is_reachable(spec: RunSpec) -> Iterator[str]:
    quorum, count = spec.failure.quorum, spec.topology.count
    if quorum > count:
        yield f"failure.quorum={quorum} can never be met by topology.count={count} islands. Use at most {count}."


def _deadlines_agree(spec: RunSpec) -> Iterator[str]:
    progress = spec.failure.progress_seconds
    if progress < (heartbeat := spec.failure.heartbeat_seconds):
        yield (
            f"failure.progress_seconds={progress:g} must be at least failure.heartbeat_seconds={heartbeat:g}: "
            "a silent island makes no progress either."
        )
    if progress <= (padding := spec.train.min_step_seconds):
        yield (
            f"failure.progress_seconds={progress:g} must exceed train.min_step_seconds={padding:g}, "
            "or every step counts as stuck."
        )


def _policy_is_coherent(spec: RunSpec) -> Iterator[str]:
    failure = spec.failure
    if failure.on_fault == "stop" and failure.standby:
        yield f"failure.standby={failure.standby} has no effect with failure.on_fault=stop. Use failure=elastic."
    if failure.syncer != "stop" and failure.outage_seconds <= failure.claim_seconds:
        yield (
            f"failure.outage_seconds={failure.outage_seconds:g} must exceed failure.claim_seconds="
            f"{failure.claim_seconds:g}, or islands give up before a new syncer may take over."
        )


def _faults_can_happen(spec: RunSpec) -> Iterator[str]:
    targets = ["island", "syncer", *(island.name for island in spec.islands)]
    for index, fault in enumerate(spec.chaos.faults):
        if fault.target not in targets:
            yield f"chaos.faults.{index}.target={fault.target} must be {one_of(targets)}."
        if [fault.at_seconds, fault.at_step, fault.at_share].count(None) != 2:
            yield f"chaos.faults.{index} needs exactly one of at_seconds, at_step and at_share."
        if fault.seconds and fault.kind in ("kill", "preempt"):
            yield f"chaos.faults.{index}.seconds has no effect on a fault of the kind {fault.kind}."


def _certificate_is_whole(spec: RunSpec) -> Iterator[str]:
    network = spec.network
    if (network.certificate is None) != (network.key is None):
        yield "network.certificate and network.key go together. Set both, or neither for the run's own certificate."
    if network.authority and not network.certificate:
        yield "network.authority has no effect without network.certificate."


def _run_dir_is_local(spec: RunSpec) -> Iterator[str]:
    if "://" in (spec.run.dir or ""):
        yield f"run.dir={spec.run.dir} is a URL. Use a directory on this machine."


RULES: tuple[Callable[[RunSpec], Iterator[str]], ...] = (
    _has_budget,
    _mesh_covers_devices,
    _mesh_divides_model,
    _mesh_divides_batch,
    _model_knows_every_token,
    _overlap_ends_in_time,
    _grace_suits_method,
    _diloco_is_whole,
    _quorum_is_reachable,
    _deadlines_agree,
    _policy_is_coherent,
    _faults_can_happen,
    _certificate_is_whole,
    _run_dir_is_local,
)
