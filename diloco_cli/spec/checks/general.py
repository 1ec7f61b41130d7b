"""Rules that hold for every run."""

import itertools
from collections.abc import Iterator

from diloco_cli.spec.adapter import Lora
from diloco_cli.spec.architecture import length_problems, task_problems
from diloco_cli.spec.data import BYTES, HubData, PathData, stages_of
from diloco_cli.spec.faults import FROM_WITHIN, OF_LINKS, OF_NUMBERS
from diloco_cli.spec.keys import is_auto
from diloco_cli.spec.recorded import BYTE_VOCABULARY
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import Fault
from diloco_cli.spec.topology import Fleet
from diloco_cli.wording import one_of


def _has_budget(spec: RunSpec) -> Iterator[str]:
    if spec.train.tokens is None and spec.train.steps is None and spec.train.epochs is None:
        yield "train.tokens and train.steps are both null. Set one, or train.epochs: it is the run's budget."
    if spec.train.epochs and spec.data.name == "synthetic":
        yield "train.epochs has no meaning for data=synthetic, which has no end. Use train.tokens."


def _cost_can_be_capped(spec: RunSpec) -> Iterator[str]:
    unpriced = [name for name, pool in spec.pools.items() if pool.price_per_hour is None]
    if not (spec.train.max_cost and unpriced):
        return
    keys = " and ".join(f"topology.pools.{name}.price_per_hour" for name in unpriced)
    way_out = f"Set {keys}" if isinstance(spec.topology, Fleet) else "Use a topology with pools"
    yield f"train.max_cost={spec.train.max_cost:g} needs the price of every island. {way_out}, or use train.max_hours."


def _model_knows_every_token(spec: RunSpec) -> Iterator[str]:
    """Checks the vocabulary against the built-in tokenizer. Other tokenizers are checked once they are loaded."""
    size = spec.model.architecture().vocab_size
    if spec.data.tokenizer == BYTES and size < BYTE_VOCABULARY:
        yield f"model.vocab_size={size} is too small: data.tokenizer=bytes has {BYTE_VOCABULARY} tokens."


def _model_takes_the_sequences(spec: RunSpec) -> Iterator[str]:
    return length_problems(spec.model.architecture(), spec.train.seq_len, f"train.seq_len={spec.train.seq_len}")


def _adapter_fits_the_model(spec: RunSpec) -> Iterator[str]:
    if isinstance(spec.adapter, Lora):
        yield from spec.adapter.problems(spec.model.architecture(), spec.model.name)
        shapes = [spec.shape_of(pool) for pool in spec.pools.values()]
        if spec.adapter.is_quantized and any(shape.remat == "none" for shape in shapes):
            yield (
                f"train.remat=none would keep every layer of adapter.base_dtype={spec.adapter.base_dtype} expanded. "
                "Use auto, projections or full."
            )


def _optimizer_state_can_decay(spec: RunSpec) -> Iterator[str]:
    if spec.optimizer.state_dtype != "bfloat16":
        return
    for key in ("b1", "b2", "momentum"):
        decay = getattr(spec.optimizer, key, 0)
        if not is_auto(decay) and decay > 0.99:
            yield (
                f"optimizer.{key}={decay:g} needs optimizer.state_dtype=float32: in bfloat16 so slow a decay is "
                "rounded away. Or use at most 0.99."
            )


def _decay_follows_the_warm_up(spec: RunSpec) -> Iterator[str]:
    warmup = spec.optimizer.warmup_share
    decay = spec.optimizer.decay_share
    if spec.optimizer.schedule == "wsd" and warmup + decay > 1:
        yield f"optimizer.warmup_share={warmup:g} and optimizer.decay_share={decay:g} must add up to at most 1."


def _weights_match_paths(spec: RunSpec) -> Iterator[str]:
    data = spec.data
    if not isinstance(data, PathData | HubData):
        return
    if data.weights is None:
        if data.stages:
            yield "data.stages changes the weights of data.paths, and needs data.weights to say what they begin with."
        return
    by_key = {"data.weights": data.weights}
    by_key |= {f"data.stages.{index}.weights": stage.weights for index, stage in enumerate(data.stages)}
    misfits = {key: weights for key, weights in by_key.items() if len(weights) != len(data.paths)}
    for key, weights in misfits.items():
        yield f"{key} has {len(weights)} entries, and data.paths {len(data.paths)}. Give one for each."


def _stages_are_in_order(spec: RunSpec) -> Iterator[str]:
    for earlier, later in itertools.pairwise(stages_of(spec.data)):
        if later.at_share <= earlier.at_share:
            yield f"data.stages must be in order, but at_share={later.at_share:g} follows {earlier.at_share:g}."


def _model_can_take_tasks(spec: RunSpec) -> Iterator[str]:
    if spec.eval.tasks:
        yield from task_problems(spec.model.architecture(), "eval.tasks")


def _deadlines_agree(spec: RunSpec) -> Iterator[str]:
    progress = spec.failure.progress_seconds
    heartbeat = spec.failure.heartbeat_seconds
    if progress < heartbeat:
        yield (
            f"failure.progress_seconds={progress:g} must be at least failure.heartbeat_seconds={heartbeat:g}: "
            "a silent island makes no progress either."
        )
    padding = spec.train.min_step_seconds
    if progress <= padding:
        yield (
            f"failure.progress_seconds={progress:g} must exceed train.min_step_seconds={padding:g}, "
            "or every step counts as stuck."
        )


def _policy_is_coherent(spec: RunSpec) -> Iterator[str]:
    failure = spec.failure
    if failure.on_fault == "stop" and failure.standby:
        yield f"failure.standby={failure.standby} has no effect with failure.on_fault=stop. Use failure=elastic."
    if failure.on_fault == "stop" and failure.stragglers.action == "replace":
        yield "failure.stragglers.action=replace would end a run with failure.on_fault=stop. Use reassign."
    if failure.syncer != "stop" and failure.outage_seconds <= failure.claim_seconds:
        yield (
            f"failure.outage_seconds={failure.outage_seconds:g} must exceed failure.claim_seconds="
            f"{failure.claim_seconds:g}, or islands give up before a new syncer may take over."
        )


def _faults_can_happen(spec: RunSpec) -> Iterator[str]:
    if spec.chaos.jitter and not spec.train.min_step_seconds:
        yield f"chaos.jitter={spec.chaos.jitter:g} varies train.min_step_seconds, which is 0. Set that too."
    for index, fault in enumerate(spec.chaos.faults):
        yield from (f"chaos.faults.{index}{problem}" for problem in _fault_problems(spec, fault))


def _fault_problems(spec: RunSpec, fault: Fault) -> Iterator[str]:
    """Yields what is wrong with one planned fault. Each message continues the fault's key, chaos.faults.N."""
    hosts = {island.name: island.shape.hosts for island in spec.islands}
    targets = ["island", *spec.syncers, *hosts]
    if fault.target not in targets:
        yield f".target={fault.target} must be {one_of(targets)}."
    if sum(mark is not None for mark in (fault.at_seconds, fault.at_step, fault.at_share)) != 1:
        yield " needs exactly one of at_seconds, at_step and at_share."
    if fault.seconds and fault.kind in ("kill", "preempt"):
        yield f".seconds has no effect on a fault of the kind {fault.kind}."
    if fault.slowdown and not fault.kind.startswith("slow"):
        yield f".slowdown has no effect on a fault of the kind {fault.kind}."
    if fault.factor and fault.kind not in OF_NUMBERS:
        yield f".factor has no effect on a fault of the kind {fault.kind}."
    if fault.kind in FROM_WITHIN and fault.target in spec.syncers:
        yield f".kind={fault.kind} needs an island for its target."
    if fault.host is not None and fault.kind in (*OF_LINKS, *OF_NUMBERS):
        yield f".host has no effect on a fault of the kind {fault.kind}."

    fewest_hosts = min(hosts.values())  # the target "island" may turn out to be any of them
    target_hosts = 1 if fault.target in spec.syncers else hosts.get(fault.target, fewest_hosts)
    if fault.kind == "lose_host" and target_hosts == 1:
        yield ".kind=lose_host needs an island of several hosts. Set topology.hosts=2, or use kill."
    elif (fault.host or 0) >= target_hosts:
        yield f".host={fault.host} must be below {target_hosts}, the hosts of its target."


def _certificate_is_whole(spec: RunSpec) -> Iterator[str]:
    network = spec.network
    if (network.certificate is None) != (network.key is None):
        yield "network.certificate and network.key go together. Set both, or neither for the run's own certificate."
    if network.authority and not network.certificate:
        yield "network.authority has no effect without network.certificate."


def _simulation_is_coherent(spec: RunSpec) -> Iterator[str]:
    settings = spec.simulate
    if settings.chips:
        islands = settings.islands or spec.active_slots
        if settings.chips < islands:
            yield f"simulate.chips={settings.chips} is fewer than one for each of {islands} islands."
    if settings.tape and settings.hours:
        yield "simulate.tape=true needs simulate.hours=null: a tape runs to the end of the budget."
    needs_protocol = {"simulate.tape=true": settings.tape, "chaos": spec.chaos.faults or spec.chaos.every_seconds}
    for setting, is_set in needs_protocol.items():
        if is_set and settings.detail == "membership":
            yield f"{setting} has no effect with simulate.detail=membership. Use protocol."


def _dry_run_has_a_target(spec: RunSpec) -> Iterator[str]:
    target = spec.dry_run
    if isinstance(target, str) and not any(pool.slice.chip.platform == target for pool in spec.pools.values()):
        yield f"dry_run={target} needs a topology with {target.upper()}s. Use dry_run=true to compile on this CPU."


RULES = (
    _model_knows_every_token,
    _model_takes_the_sequences,
    _adapter_fits_the_model,
    _optimizer_state_can_decay,
    _decay_follows_the_warm_up,
    _weights_match_paths,
    _stages_are_in_order,
    _model_can_take_tasks,
    _deadlines_agree,
    _policy_is_coherent,
    _faults_can_happen,
    _certificate_is_whole,
    _simulation_is_coherent,
    _dry_run_has_a_target,
    _has_budget,
    _cost_can_be_capped,
)
