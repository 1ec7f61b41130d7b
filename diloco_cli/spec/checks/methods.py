"""Rules that hold under some methods only."""

from collections.abc import Iterator

from diloco_cli.errors import InputError
from diloco_cli.spec.algorithm import BuiltInCompression, usual_unsynced_periods
from diloco_cli.spec.faults import OF_LINKS, OF_NUMBERS
from diloco_cli.spec.keys import is_auto
from diloco_cli.spec.run import RunSpec

_MAX_LEASED_SPANS = 2**16
_HIGHEST_PORT = 65535


def _overlap_ends_in_time(spec: RunSpec) -> Iterator[str]:
    overlap = spec.method.overlap_steps
    period = spec.method.period
    if not is_auto(period) and overlap >= period and not spec.method.follows_links:
        yield (
            f"method.overlap={overlap} must be less than method.period={period}: "
            "a fragment's update has to arrive before its next round."
        )


def _diloco_is_whole(spec: RunSpec) -> Iterator[str]:
    for key, fixed in (("fragments", 1), ("overlap", 0)):
        value = getattr(spec.method, key)
        if value != fixed:
            yield f"method.{key}={value} must be {fixed} under method=diloco. Use method=streaming to change it."


def _quorum_is_reachable(spec: RunSpec) -> Iterator[str]:
    quorum = spec.failure.quorum
    count = spec.active_slots
    if quorum > count:
        yield f"failure.quorum={quorum} can never be met by {count} islands. Use at most {count}."
    if spec.simulate.islands and quorum > spec.simulate.islands:
        yield f"failure.quorum={quorum} can never be met by simulate.islands={spec.simulate.islands}."


def _leases_fit_a_message(spec: RunSpec) -> Iterator[str]:
    """Bounds the spans of a lease. It has one for each step's blocks, or for each block if that lasts several steps."""
    if is_auto(spec.method.period):  # it is far below the bound
        return
    periods = spec.failure.max_unsynced_periods
    if is_auto(periods):
        periods = usual_unsynced_periods(spec.method.period)
    steps = (periods + 1) * spec.method.period
    batch_size = max(pool.batch_size or spec.train.batch_size for pool in spec.pools.values())
    sequences = steps * batch_size
    block_size = spec.data.block_size
    if sequences > max(block_size, batch_size) * _MAX_LEASED_SPANS:
        yield (
            f"data.block_size={block_size} is too small: with method.period={spec.method.period} and "
            f"failure.max_unsynced_periods={periods}, an island would hold over {_MAX_LEASED_SPANS:,} blocks. "
            f"Use {(sequences + _MAX_LEASED_SPANS - 1) // _MAX_LEASED_SPANS} or more."
        )


def _sparse_codec_is_whole(spec: RunSpec) -> Iterator[str]:
    if "sparse" in (spec.compression.codec, spec.compression.download):
        block = getattr(spec.compression, "block", None)
        keep = getattr(spec.compression, "keep", None)
        if not (isinstance(spec.compression, BuiltInCompression) and block and keep):
            yield "The sparse codec needs compression.block and compression.keep. Use compression=sparse."
        elif keep % 2 or keep > block:
            yield f"compression.keep={keep} must be even, and at most compression.block={block}."


def _shards_can_split_the_outer_step(spec: RunSpec) -> Iterator[str]:
    if spec.shards and "outer" in spec.plugins:
        yield (
            f"outer._target_={spec.plugins['outer'].target} takes a whole fragment, and with topology.syncer_shards="
            f"{len(spec.shards)} no process has one. Use outer=nesterov, or one shard."
        )


def _shards_have_ports(spec: RunSpec) -> Iterator[str]:
    if spec.network.port + len(spec.shards) > _HIGHEST_PORT:
        yield f"network.port={spec.network.port} is too high: each of the shards takes a port above it."


def _has_grace(spec: RunSpec) -> Iterator[str]:
    if spec.method.grace is None:
        yield "method.grace is null, but method=decoupled needs a share from 0 (no grace window) up to 1."


def _has_no_grace(spec: RunSpec) -> Iterator[str]:
    if spec.method.grace is not None:
        yield (
            f"method.grace={spec.method.grace} has no effect under method={spec.method.name}, whose rounds wait for "
            "every island. Remove it, or use method=decoupled."
        )


def _one_runtime_is_even(spec: RunSpec) -> Iterator[str]:
    (first_name, first_pool), *other_pools = spec.pools.items()
    for name, pool in other_pools:
        if spec.shape_of(pool).with_fewest_microbatches() != spec.shape_of(first_pool).with_fewest_microbatches():
            yield (
                f"method=data_parallel makes one runtime of all islands, but pools {first_name} and {name} differ in "
                "accelerator, mesh or batch size. Make them alike, or use method=decoupled."
            )


def _nothing_needs_a_syncer(spec: RunSpec) -> Iterator[str]:
    for index, fault in enumerate(spec.chaos.faults):
        if fault.kind in (*OF_LINKS, *OF_NUMBERS):
            yield f"chaos.faults.{index}.kind={fault.kind} needs a syncer, and method=data_parallel has none."
    if spec.simulate.tape or spec.simulate.detail == "protocol":
        yield "method=data_parallel has no protocol and no tape. Use simulate.detail=membership."


def require_syncer(spec: RunSpec, otherwise: str) -> None:
    """Raises InputError if the run has no syncer. `otherwise` ends the sentence "A run with method=... "."""
    if not spec.method.has_syncer:
        raise InputError(f"A run with method={spec.method.name} {otherwise}.")


_WITH_A_SYNCER = (
    _overlap_ends_in_time,
    _quorum_is_reachable,
    _leases_fit_a_message,
    _sparse_codec_is_whole,
    _shards_can_split_the_outer_step,
    _shards_have_ports,
)
RULES = {
    "decoupled": (*_WITH_A_SYNCER, _has_grace),
    "streaming": (*_WITH_A_SYNCER, _has_no_grace),
    "diloco": (*_WITH_A_SYNCER, _has_no_grace, _diloco_is_whole),
    "data_parallel": (_overlap_ends_in_time, _has_no_grace, _one_runtime_is_even, _nothing_needs_a_syncer),
}
