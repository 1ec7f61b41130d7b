"""A plan in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from diloco_cli.plan.schema import Fragments, LinkPlan, Plan, PoolPlan
from diloco_cli.report.console import figures_table
from diloco_cli.report.labels import method_label, recipe_label
from diloco_cli.report.sentences import cost
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Mesh
from diloco_cli.wording import count, gibibytes, size, span


def render(spec: RunSpec, plan: Plan) -> Group:
    adapter = f", frozen under an adapter of {plan.trained_parameters:,}" if spec.has_adapter else ""
    active = f", {plan.active_parameters:,} of them active" if plan.active_parameters < plan.parameters else ""
    sections: list[RenderableType] = [
        Text(f"{spec.model.name}: {plan.parameters:,} parameters{active}{adapter}", "bold"),
        f"{count(plan.budget)} tokens, {method_label(spec)}",
        Text(recipe_label(spec)),
        "",
        _pools(plan),
        "",
        _memory(plan),
        "",
        *_syncing(plan),
        *_period(spec, plan),
        f"It takes {cost(plan.seconds, plan.chip_hours)}, and sends {size(plan.cross_region_bytes)} between regions.",
        f"Expected goodput: {plan.goodput:.1%}.",
        *_checkpoints(plan),
        *_bills(spec, plan),
        "",
        *(Text(f"Assumed: {assumption}", "dim") for assumption in plan.assumptions),
        *_evening(plan),
        *(Text(f"Warning: {warning}", "yellow") for warning in plan.warnings),
    ]
    return Group(*sections)


def compare(plans: Sequence[tuple[list[str], Plan]]) -> Table:
    """Returns a table with a row for each point of a sweep, which is given as its varied overrides and its plan."""
    is_priced = any(plan.cost for _, plan in plans)
    columns = ["GiB", "fits", "Gbit/s", "time", "chip-hours", "goodput"]
    if is_priced:
        columns.append("cost")
    table = figures_table("", *columns)
    for varied, plan in plans:
        cells = [
            gibibytes(max(pool.bytes_per_device for pool in plan.pools)),
            "yes" if plan.fits else "no",
            f"{plan.gbps_per_island:.3g}",
            span(plan.seconds),
            f"{plan.chip_hours:,.1f}",
            f"{plan.goodput:.1%}",
        ]
        if is_priced:
            cells.append(f"{plan.cost.total:,.2f}" if plan.cost else "-")
        table.add_row(" ".join(varied), *cells)
    return table


def alike(plan: Plan) -> dict[str, PoolPlan]:
    """Returns one pool of each kind, under the joined names of all the pools that are like it."""
    kinds: dict[str, list[PoolPlan]] = {}
    for pool in plan.pools:
        kind = repr((pool.accelerator, pool.mesh, pool.batch_size, pool.memory))
        kinds.setdefault(kind, []).append(pool)
    return {", ".join(pool.name for pool in pools): pools[0] for pools in kinds.values()}


def _checkpoints(plan: Plan) -> Iterator[str]:
    checkpoints = plan.checkpoints
    if not checkpoints:
        return
    yield (
        f"Checkpoints: {checkpoints.count:,}, of {size(checkpoints.bytes)}. "
        f"The run writes {size(checkpoints.written_bytes)}, and keeps up to {size(checkpoints.stored_bytes)}."
    )
    if checkpoints.cross_region_bytes:
        away = size(checkpoints.cross_region_bytes)
        yield f"For them, each island sends {checkpoints.gbps_per_island:.3g} Gbit/s, and {away} more crosses regions."
    if checkpoints.soft_deleted_bytes:
        yield f"Unless the bucket's soft delete is off, it bills up to {size(checkpoints.soft_deleted_bytes)} more."


def _bills(spec: RunSpec, plan: Plan) -> Iterator[RenderableType]:
    if plan.cost:
        table = figures_table("cost, at your prices", "time", "compute", "egress", "storage", "total")
        for name, bill in {spec.method.name: plan.cost, "data_parallel": plan.cost.data_parallel}.items():
            amounts = bill.compute, bill.egress, bill.storage, bill.total
            table.add_row(name, span(bill.seconds), *(f"{amount:,.2f}" for amount in amounts))
        yield ""
        yield table


def _evening(plan: Plan) -> Iterator[Text]:
    """Yields the advice on batch sizes that would even out the step times, if there is any."""
    overrides = [f"topology.pools.{pool}.batch_size={batch_size}" for pool, batch_size in plan.even_batch_sizes.items()]
    if overrides:
        yield Text(f"To even out the pools' step times: {' '.join(overrides)}")


def _pools(plan: Plan) -> Table:
    axes = [axis for axis in Mesh.model_fields if any(axis in pool.mesh for pool in plan.pools)]
    table = figures_table("pool", "islands", "each", "hosts", " x ".join(axes), "batch", "step")
    for pool in plan.pools:
        hardware = pool.accelerator if pool.slices == 1 else f"{pool.slices} x {pool.accelerator}"
        mesh = " x ".join(str(pool.mesh.get(axis, 1)) for axis in axes)
        cells = pool.name, pool.count, hardware, pool.hosts, mesh, pool.batch_size, span(pool.step_seconds)
        table.add_row(*map(str, cells))
    return table


def _memory(plan: Plan) -> Group:
    """Returns the table of each kind of pool's memory, with the settings of their steps under it."""
    pools = alike(plan)
    table = figures_table("GiB per device", *pools)
    for kind in plan.pools[0].memory:
        if any(pool.memory[kind] for pool in pools.values()):
            table.add_row(kind, *(gibibytes(pool.memory[kind]) for pool in pools.values()))
    table.add_row("total", *(gibibytes(pool.bytes_per_device) for pool in pools.values()), style="bold")
    table.add_row("available", *(gibibytes(pool.capacity_bytes) for pool in pools.values()))
    if any(pool.host_bytes for pool in pools.values()):
        table.add_row("on each host", *(gibibytes(pool.host_bytes) for pool in pools.values()))
    return Group(table, *dict.fromkeys(map(_step, pools.values())))


def _step(pool: PoolPlan) -> str:
    note = f" ({pool.attention_note})" if pool.attention_note else ""
    anchors = " Its anchors are offloaded." if pool.offload_anchors else ""
    settings = f"{pool.attention} attention{note}, {pool.compute_dtype} and train.remat={pool.remat}"
    parts = f" It takes a batch in {pool.microbatches} microbatches." if pool.microbatches > 1 else ""
    return f"{pool.accelerator} uses {settings}.{parts}{anchors}"


def _syncing(plan: Plan) -> Iterator[RenderableType]:
    """Yields the paragraph on fragments, the syncer and the links."""
    has_syncer = plan.fragments.count > 0
    if has_syncer:
        yield _fragments(plan.fragments)
        yield from _syncer(plan)
    versus = f"; data-parallel would need {plan.data_parallel_gbps_per_island:.3g}" if has_syncer else ""
    yield f"Each island needs {plan.gbps_per_island:.3g} Gbit/s each way{versus}."
    if any(link.gbps or link.rtt_ms for link in plan.links):
        yield ""
        yield _links(plan.links)
    yield ""


def _period(spec: RunSpec, plan: Plan) -> Iterator[str]:
    """Yields the lines that say what the period costs, and why `auto` chooses as it does."""
    syncing = plan.syncing
    if not syncing:
        return
    price = f", which costs {syncing.egress:,.2f} at your prices" if syncing.egress else ""
    yield f"The run has {syncing.cycles:,} cycles, and its rounds move {size(syncing.bytes)}{price}."
    verb = "is" if syncing.auto_period == spec.method.period else "would be"
    yield f"method.period=auto {verb} {syncing.auto_period}: {syncing.auto_reason}."


def _fragments(fragments: Fragments) -> str:
    up = size(fragments.contribution_bytes)
    down = size(fragments.update_bytes)
    encoded = f"{up} encoded" if up == down else f"{up} up and {down} down"
    return (
        f"Fragments: {fragments.count}, of {count(fragments.mean)} parameters and {encoded}. "
        f"The largest is {fragments.largest / fragments.mean:.3f} times the mean."
    )


def _syncer(plan: Plan) -> Iterator[str]:
    shards = plan.shards
    in_shards = ""
    if shards and shards.count > 1:
        in_shards = f" in {shards.count} shards, each with up to {size(shards.bytes)} and {shards.gbps:.3g} Gbit/s"
    yield (
        f"Syncer: {size(plan.syncer_bytes)} of memory{in_shards}, and {span(plan.merge_seconds)} for a merge. "
        f"A round may take {span(plan.overlap_seconds)}."
    )
    if shards and shards.advised != shards.count:
        yield f"The fewest that the declared machines allow: topology.syncer_shards={shards.advised}."
    islands = f"{plan.islands_per_round} of {sum(pool.count for pool in plan.pools)} islands"
    yield f"{islands} are in every round, at a period of {plan.period_steps:g} steps."


def _links(links: Sequence[LinkPlan]) -> Table:
    table = figures_table("link", "count", "ms", "streams", "Gbit/s", "needed", "DP", "round", "rejoin", "replay")
    for link in links:
        cells = [link.name, str(link.islands)]
        for figure in (link.rtt_ms, link.streams, _usable_gbps(link), link.needed_gbps, link.data_parallel_gbps):
            cells.append(f"{figure:.3g}" if figure else "-")
        cells.append(span(link.round_seconds))
        for seconds in (link.rejoin_seconds, link.replay_seconds):
            cells.append("-" if seconds is None or link.name == SYNCER else span(seconds))
        table.add_row(*cells)
    return table


def _usable_gbps(link: LinkPlan) -> float | None:
    """Returns the link's own rate, or less if the streams of its islands cannot fill it. None means no limit."""
    limits = [link.gbps, link.islands * (link.island_gbps or 0)]
    return min((limit for limit in limits if limit), default=None)
