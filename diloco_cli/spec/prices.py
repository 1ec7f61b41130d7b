"""What each role of a run costs, at the prices that its topology declares."""

from typing import NamedTuple

from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER, Fleet, IslandSpec, Pool


class Price(NamedTuple):
    """The price of a role's machines, and of each GB that it sends to the syncer or gets from there."""

    per_hour: float
    per_gb_up: float = 0.0
    per_gb_down: float = 0.0

    def of_traffic(self, bytes_up: float, bytes_down: float) -> float:
        return (bytes_up * self.per_gb_up + bytes_down * self.per_gb_down) / 1e9


def price_in_pool(spec: RunSpec, pool: Pool) -> Price:
    """Returns the price of one of the pool's islands. What has no price is free, and so is traffic inside a region."""
    per_hour = pool.price_per_hour or 0.0
    is_beside_syncer = pool.region is not None and not spec.is_away(pool)
    if is_beside_syncer or not isinstance(spec.topology, Fleet):
        return Price(per_hour)
    return Price(per_hour, pool.egress_price_per_gb or 0.0, spec.topology.syncer_egress_price_per_gb or 0.0)


def egress_price(spec: RunSpec, bytes_up: float, bytes_down: float) -> float:
    """Returns what it costs if each island sends and receives that many bytes."""
    return sum(pool.count * price_in_pool(spec, pool).of_traffic(bytes_up, bytes_down) for pool in spec.pools.values())


def hourly_price_of_pools(spec: RunSpec) -> float:
    """Returns the price of an hour of all islands, without the standbys."""
    return sum(pool.count * (pool.price_per_hour or 0) for pool in spec.pools.values())


def island_price(spec: RunSpec, island: IslandSpec) -> Price | None:
    """Returns an island's price, or None if no pool has one. Without a syncer, the one island is all pools."""
    if all(pool.price_per_hour is None for pool in spec.pools.values()):
        return None
    if spec.method.has_syncer:
        return price_in_pool(spec, spec.pools[island.pool])
    return Price(hourly_price_of_pools(spec))


def syncer_price(spec: RunSpec) -> Price:
    """Returns the price of the syncer with all of its shards."""
    per_shard = spec.topology.syncer_price_per_hour if isinstance(spec.topology, Fleet) else None
    return Price(spec.topology.syncer_shards * (per_shard or 0.0))


def prices_at_launch(spec: RunSpec) -> dict[str, Price]:
    """Returns the roles that are paid for from the launch on. An island in a scheduler's queue is not among them."""
    prices = {}
    if spec.method.has_syncer and syncer_price(spec).per_hour:
        prices[SYNCER] = syncer_price(spec)
    if not spec.platform.queues_islands:
        for island in spec.islands:
            price = island_price(spec, island)
            if price:
                prices[island.name] = price
    return prices
