"""A plan in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from diloco_cli.plan.schema import LinkPlan, Plan, PoolPlan
from diloco_cli.report.console import figures_table
from diloco_cli.report.sentences import cost
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.wording import count, gibibytes, size, span


def render(spec: RunSpec, plan: Plan) -> Group:
    adapter = f", frozen under an adapter of {plan.trained_parameters:,}" * spec.has_adapter
    active = f", {plan.active_parameters:,} of them active" * (plan.active_parameters < plan.parameters)
    parts: list[RenderableType] = [
        Text(f"{spec.model.name}: {plan.parameters:,} parameters{active}{adapter}", "bold"),
        f"{count(plan.budget)} tokens, {spec.method_label}",
        Text(spec.recipe_label),
        "",
        _pools(plan),
        "",
        _memory(plan),
        "",
        *_syncing(plan),
        f"It takes {cost(plan.seconds, plan.chip_hours)}, and sends {size(plan.cross_region_bytes)} between regions.",
        f"Expected goodput: {plan.goodput:.1%}.",
        *_checkpoints(plan),
        *_bills(spec, plan),
        "",
        *(Text(f"Assumed: {each}", "dim") for each in plan.assumptions),
        *_evening(plan),
        *(Text(f"Warning: {each}", "yellow") for each in plan.warnings),
    ]
    return Group(*parts)


def compare(plans: Sequence[tuple[list[str], Plan]]) -> Table:
    is_priced = any(plan.cost for _, plan in plans)
    table = figures_table("", "GiB", "fits", "Gbit/s", "time", "chip-hours", "goodput", *["cost"] * is_priced)
    for varied, plan in plans:
        memory = gibibytes(max(pool.bytes_per_device for pool in plan.pools)), "yes" if plan.fits else "no"
        costs = f"{plan.gbps_per_island:.3g}", span(plan.seconds), f"{plan.chip_hours:,.1f}"
        price = f"{plan.cost.total:,.2f}" if plan.cost else "-"
        table.add_row(" ".join(varied), *memory, *costs, f"{plan.goodput:.1%}", *[price] * is_priced)
    return table


def alike(plan: Plan) -> dict[str, PoolPlan]:
    """One pool of each kind, under the names of all that are like it."""
    kinds: dict[str, list[PoolPlan]] = {}
    for pool in plan.pools:
        kinds.setdefault(repr((pool.accelerator, pool.mesh, pool.batch_size, pool.memory)), []).append(pool)
    return {", ".join(pool.name for pool in pools): pools[0] for pools in kinds.values()}


def _checkpoints(plan: Plan) -> Iterator[str]:
    each = plan.checkpoints
    if each:
        written = size(each.written_bytes)
        kept = size(each.stored_bytes)
        yield f"Checkpoints: {each.count:,}, of {size(each.bytes)}. The run writes {written}, and keeps up to {kept}."
        if each.cross_region_bytes:
            away = size(each.cross_region_bytes)
            yield f"For them, each island sends {each.gbps_per_island:.3g} Gbit/s, and {away} more crosses regions."
        if each.soft_deleted_bytes:
            yield f"Unless the bucket's soft delete is off, it bills up to {size(each.soft_deleted_bytes)} more."


def _bills(spec: RunSpec, plan: Plan) -> Iterator[RenderableType]:
    if plan.cost:
        table = figures_table("cost, at your prices", "time", "compute", "egress", "storage", "total")
        for name, bill in {spec.method.name: plan.cost, "data_parallel": plan.cost.data_parallel}.items():
            amounts = bill.compute, bill.egress, bill.storage, bill.total
            table.add_row(name, span(bill.seconds), *(f"{each:,.2f}" for each in amounts))
        yield from ("", table)


def _evening(plan: Plan) -> Iterator[Text]:
    overrides = [f"topology.pools.{pool}.batch_size={size}" for pool, size in plan.even_batch_sizes.items()]
    if overrides:
        yield Text(f"To even out the pools' step times: {' '.join(overrides)}")


def _pools(plan: Plan) -> Table:
    axes = max((list(pool.mesh) for pool in plan.pools), key=len)
    table = figures_table("pool", "islands", "each", "hosts", " x ".join(axes), "batch", "step")
    for pool in plan.pools:
        hardware = pool.accelerator if pool.slices == 1 else f"{pool.slices} x {pool.accelerator}"
        mesh = " x ".join(str(pool.mesh.get(axis, 1)) for axis in axes)
        cells = pool.name, pool.count, hardware, pool.hosts, mesh, pool.batch_size, span(pool.step_seconds)
        table.add_row(*map(str, cells))
    return table


def _memory(plan: Plan) -> Group:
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
    return f"{pool.accelerator} uses {settings}.{anchors}"


def _syncing(plan: Plan) -> Iterator[RenderableType]:
    fragments = plan.fragments
    if fragments.count:
        up = size(fragments.contribution_bytes)
        down = size(fragments.update_bytes)
        encoded = f"{up} encoded" if up == down else f"{up} up and {down} down"
        yield (
            f"Fragments: {fragments.count}, of {count(fragments.mean)} parameters and {encoded}. "
            f"The largest is {fragments.largest / fragments.mean:.3f} times the mean."
        )
        shards = plan.shards if plan.shards and plan.shards.count > 1 else None
        each = (
            f" in {shards.count} shards, each with up to {size(shards.bytes)} and {shards.gbps:.3g} Gbit/s"
            if shards
            else ""
        )
        yield (
            f"Syncer: {size(plan.syncer_bytes)} of memory{each}, and {span(plan.merge_seconds)} for a merge. "
            f"A round may take {span(plan.overlap_seconds)}."
        )
        if plan.shards and plan.shards.advised != plan.shards.count:
            yield f"The fewest that the declared machines allow: topology.syncer_shards={plan.shards.advised}."
        islands = f"{plan.islands_per_round} of {sum(pool.count for pool in plan.pools)} islands"
        yield f"{islands} are in every round, at a period of {plan.period_steps:g} steps."
    versus = f"; data-parallel would need {plan.data_parallel_gbps_per_island:.3g}" if fragments.count else ""
    yield f"Each island needs {plan.gbps_per_island:.3g} Gbit/s each way{versus}."
    if any(link.gbps or link.rtt_ms for link in plan.links):
        columns = "count", "ms", "streams", "Gbit/s", "needed", "DP", "round", "rejoin", "replay"
        table = figures_table("link", *columns)
        for link in plan.links:
            figures = link.rtt_ms, link.streams, _usable_gbps(link), link.needed_gbps, link.data_parallel_gbps
            cells = (f"{figure:.3g}" if figure else "-" for figure in figures)
            times = link.rejoin_seconds, link.replay_seconds
            rejoins = ("-" if each is None or link.name == SYNCER else span(each) for each in times)
            table.add_row(link.name, str(link.islands), *cells, span(link.round_seconds), *rejoins)
        yield from ("", table)
    yield ""


def _usable_gbps(link: LinkPlan) -> float | None:
    """The link's own rate, unless the streams of its islands cannot fill it."""
    return min(filter(None, [link.gbps, link.islands * (link.island_gbps or 0)]), default=None)
