"""The spec of a whole run, and what follows from it."""

import dataclasses
import math
import posixpath
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from diloco_cli.errors import InputError
from diloco_cli.spec import algorithm, sections
from diloco_cli.spec.adapter import Adapter, Lora, adapted_weights
from diloco_cli.spec.data import Data
from diloco_cli.spec.dotted_keys import flatten
from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.keys import Added, Fact, Integer, Section, is_auto
from diloco_cli.spec.objective import Objective
from diloco_cli.spec.platforms import Platform, Scheduled, host_and_path
from diloco_cli.spec.topology import (
    OWN_TRAIN_KEYS,
    SYNCER,
    DeclaredLink,
    Fleet,
    IslandSpec,
    Mesh,
    Pool,
    Shape,
    Topology,
    shard_name,
)
from diloco_cli.spec.weights import REFERENCE_PREFIX, Weight


class RunSpec(Section):
    """Every setting of a run, in the sections of conf/config.yaml."""

    seed: Annotated[Integer, Field(ge=0, lt=2**31), Fact.FIXED, Fact.SHARED, Fact.NOT_COMPILED, Fact.NOT_SIMULATED]
    dry_run: Annotated[Literal[False, True, "tpu", "gpu"], Fact.FIXED]
    run: Annotated[sections.RunInfo, Fact.DEPLOYMENT, Fact.NOT_COMPILED]
    init: Annotated[sections.Init, Fact.NOT_COMPILED]
    train: sections.Train
    eval: Annotated[sections.Eval, Fact.NOT_COMPILED, Fact.NOT_TAPED]
    checkpoint: Annotated[sections.Checkpoint, Fact.NOT_COMPILED]
    network: Annotated[sections.Network, Fact.DEPLOYMENT, Fact.NOT_COMPILED]
    wandb: Annotated[sections.Wandb, Fact.DEPLOYMENT, Fact.NOT_COMPILED, Fact.SAME_POINT]
    alerts: Annotated[
        sections.Alerts,
        Fact.DEPLOYMENT,
        Fact.PER_ISLAND,  # no island uses it, so one that joins may have any
        Fact.NOT_COMPILED,
        Fact.NOT_TAPED,
        Fact.SAME_POINT,
        Fact.NOT_REPORTED,
        Added(3, {"url": None}),
    ]
    profile: Annotated[sections.Profile, Fact.PER_ISLAND, Fact.NOT_COMPILED]
    plan: Annotated[sections.Assumptions, Fact.NOT_COMPILED]
    simulate: Annotated[sections.Simulation, Fact.NOT_COMPILED]
    model: Annotated[sections.Model, Fact.FIXED, Fact.SHARED, Fact.NOT_SIMULATED]
    adapter: Annotated[Adapter, Fact.FIXED, Fact.SHARED, Added(2, {"name": "none"})]
    objective: Annotated[Objective, Fact.FIXED, Fact.SHARED, Fact.NOT_SIMULATED, Added(3, {"name": "next_token"})]
    mesh: Annotated[Mesh, Fact.PER_ISLAND, Fact.NOT_COMPILED]
    topology: Annotated[Topology, Fact.PER_ISLAND, Fact.NOT_COMPILED]
    method: Annotated[algorithm.Method, Fact.SHARED, Fact.NOT_COMPILED]
    outer: Annotated[
        algorithm.Outer,
        Fact.SHARED,
        Fact.NEEDS_SYNCER,
        Fact.NOT_COMPILED,
        Fact.NOT_SIMULATED,
        Added(2, {"name": "nesterov"}),
    ]
    compression: Annotated[algorithm.Compression, Fact.FIXED, Fact.SHARED, Fact.NEEDS_SYNCER, Fact.NOT_SIMULATED]
    failure: Annotated[sections.Failure, Fact.NOT_COMPILED]
    chaos: Annotated[sections.Chaos, Fact.NOT_COMPILED]
    data: Annotated[Data, Fact.NOT_COMPILED, Fact.NOT_SIMULATED]
    optimizer: Annotated[algorithm.Optimizer, Fact.SHARED]
    platform: Annotated[Platform, Fact.DEPLOYMENT, Fact.PER_ISLAND, Fact.NOT_COMPILED]

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.adapter, Lora)

    @property
    def keeps_initial_model(self) -> bool:
        """Whether islands need `init.source` for as long as the run lasts, as an adapter's base or as a reference."""
        return self.has_adapter or self.objective.reference

    @property
    def has_experts(self) -> bool:
        return "experts" in self.model.architecture().axis_sizes()

    def weights(self) -> Sequence[Weight]:
        """Returns the model's weights, and the adapter's if there is one."""
        return adapted_weights(self.model.architecture(), self.adapter)

    def reference_weights(self) -> list[Weight]:
        """Returns the frozen copy of the model that the objective compares with. An adapter's base needs no copy."""
        if self.has_adapter or not self.objective.reference:
            return []
        return [weight._replace(name=REFERENCE_PREFIX + weight.name, is_frozen=True) for weight in self.weights()]

    def frozen_weights(self) -> list[Weight]:
        """Returns the weights that are held but not trained: an adapter's base, or the objective's reference."""
        if self.has_adapter:
            return [weight for weight in self.weights() if weight.is_frozen]
        return self.reference_weights()

    def active_size(self, weight: Weight) -> int:
        """Returns how many of a weight's parameters one token uses. That is all of them, except among experts."""
        if weight.role != "experts":
            return weight.size
        experts_per_token = getattr(self.model.architecture(), "experts_per_token", None) or 1
        return weight.size // weight.shape[weight.axes.index("experts")] * experts_per_token

    @property
    def plugins(self) -> dict[str, algorithm.PlugIn]:
        """The plug-ins that the run uses, by key."""
        places: dict[str, object] = {"optimizer": self.optimizer, "optimizer.schedule": self.optimizer.schedule}
        places["objective"] = self.objective
        if self.method.has_syncer:
            places |= {"outer": self.outer, "method.merge": self.method.merge}
            places |= {"compression": self.compression, "compression.download": self.compression.download}
        return {key: value for key, value in places.items() if isinstance(value, algorithm.PlugIn)}

    def build(self, key: str, **arguments: Any) -> Any:
        """Imports and builds the plug-in at that key. Raises InputError if that fails."""
        sys.path += [folder for folder in self.run.plugin_paths if folder not in sys.path]
        try:
            plugin = self.plugins[key]
            return plugin.build(**arguments)
        except ImportError as error:
            way_out = "Install it, or put it in the folder of --config-dir or on PYTHONPATH."
            raise InputError(f"{key}._target_={plugin.target} cannot be imported: {error}. {way_out}") from None
        except Exception as error:  # the user's code can raise anything
            lacks_arguments = "required positional" in str(error)
            hint = " To name a function without calling it, add _partial_: true." if lacks_arguments else ""
            raise InputError(f"{key}._target_={plugin.target} cannot be built: {error!r}.{hint}") from None

    @property
    def kept_progress(self) -> float:
        """The value of `method.keep_progress` where it applies, and otherwise zero.

        A snapshot does not hold what a synchronous method would need for it, and error feedback keeps all progress.
        """
        return 0.0 if self.method.is_synchronous or self.compression.error_feedback else self.method.keep_progress

    @property
    def is_on_this_machine(self) -> bool:
        return self.platform.is_on_this_machine

    @property
    def pools(self) -> dict[str, Pool]:
        """The pools by name. A local topology counts as one pool of CPUs."""
        topology = self.topology
        if isinstance(topology, Fleet):
            return topology.pools
        devices = topology.devices or math.lcm(self.mesh.fixed_devices, topology.hosts)
        return {"local": Pool(count=topology.count, accelerator=f"cpu-{devices}", hosts=topology.hosts)}

    def mesh_of(self, pool: Pool) -> Mesh:
        """Returns a pool's mesh as it is declared, in which an axis may still be -1."""
        return self.mesh.model_copy(update=pool.mesh)

    def mesh_over(self, pool: Pool) -> Mesh:
        """Returns the mesh over all devices of one of the pool's islands.

        The declared mesh fills one slice, unless it is larger. Further slices repeat it along the data axis.
        """
        mesh = self.mesh_of(pool)
        slice_devices = pool.slice.devices
        mesh_devices = max(slice_devices, mesh.fixed_devices)
        return mesh.filled(mesh_devices).repeated(slice_devices * pool.slices // mesh_devices)

    def shape_of(self, pool: Pool) -> Shape:
        """Returns the shape of a pool's islands. The keys of `train` apply where the pool does not set its own."""
        train_values = {key: getattr(self.train, key) for key in OWN_TRAIN_KEYS}
        train_values |= {key: getattr(pool, key) for key in OWN_TRAIN_KEYS if getattr(pool, key) is not None}
        return Shape(
            slice=pool.slice,
            slices=pool.slices,
            hosts=pool.hosts_per_slice * pool.slices,
            mesh=self.mesh_over(pool),
            **train_values,
        )

    def computing(self, declared: Shape) -> Shape:
        """Returns the shape that an island's steps really run on, which with platform=virtual is one device."""
        if self.platform.single_device is None:
            return declared
        device = Slice.named(self.platform.single_device)
        return dataclasses.replace(declared, slice=device, slices=1, hosts=1, mesh=Mesh.of())

    def link_of(self, pool: str) -> DeclaredLink:
        """Returns the link between a pool and the syncer, which all pools in a region share.

        `topology.link_mbps` and `link_rtt_ms` replace what the pools declare. Each island gets that rate for itself.
        """
        name = self.pools[pool].region or pool
        sharers = [sharer for pool_name, sharer in self.pools.items() if (sharer.region or pool_name) == name]
        gbps = island_gbps = sharers[0].link_gbps
        if self.topology.link_mbps:
            island_gbps = self.topology.link_mbps / 1e3
            gbps = island_gbps * sum(sharer.count for sharer in sharers)
        rtt_ms = self.topology.link_rtt_ms
        if rtt_ms is None:
            rtt_ms = max((sharer.rtt_ms for sharer in sharers if sharer.rtt_ms is not None), default=None)
        return DeclaredLink(name, gbps, island_gbps, rtt_ms)

    @property
    def syncers(self) -> tuple[str, ...]:
        """The roles that a run has beside its islands."""
        return (SYNCER, *self.shards) if self.method.has_syncer else ()

    @property
    def shards(self) -> tuple[str, ...]:
        """The names of the shards that are processes of their own. A single shard is part of the syncer's process."""
        count = self.topology.syncer_shards if self.method.has_syncer else 1
        return tuple(map(shard_name, range(count))) if count > 1 else ()

    @property
    def declared_islands(self) -> int:
        """The number of islands in all pools, without the standbys."""
        return sum(pool.count for pool in self.pools.values())

    @property
    def active_slots(self) -> int:
        """The number of islands that train. Without a syncer, all pools together are one island."""
        return self.declared_islands if self.method.has_syncer else 1

    @property
    def islands(self) -> tuple[IslandSpec, ...]:
        """The islands that the run starts with, in merge order. Standbys come last, and are like the first pool's."""
        members: list[tuple[Shape, str]] = []
        for name, pool in self.pools.items():
            members += [(self.shape_of(pool), name)] * pool.count
        first_shape, first_pool = members[0]
        if self.method.has_syncer:
            members += [(first_shape, first_pool)] * self.failure.standby
        else:
            members = [(first_shape.repeated(len(members)), first_pool)]
        return tuple(IslandSpec(f"island-{index}", shape, pool) for index, (shape, pool) in enumerate(members))

    def joiner(self, name: str) -> IslandSpec:
        """Returns the spec of an island that `diloco join` adds. It is like the first island."""
        return IslandSpec(name, self.islands[0].shape, self.islands[0].pool, extra=True)

    @property
    def compile_cache(self) -> str | None:
        """The place of the compile cache. In containers, a path is taken from the run's directory."""
        cache = self.platform.compile_cache
        if cache and self.platform.runs_in_containers and "://" not in cache:
            return posixpath.join(self.run.dir or "", cache)
        return cache

    @property
    def is_submitted(self) -> bool:
        """Whether a launch starts the run, rather than only writing the files for its scheduler."""
        return not isinstance(self.platform, Scheduled) or self.platform.submit

    @property
    def syncer_region(self) -> str | None:
        """The region that is declared for the syncer, or else the first pool's."""
        declared = self.topology.syncer_region if isinstance(self.topology, Fleet) else None
        return declared or next(iter(self.pools.values())).region

    def is_away(self, pool: Pool) -> bool:
        """Returns whether the pool is in another region than the syncer, and so than the run's directory."""
        return pool.region not in (None, self.syncer_region)

    @property
    def islands_away(self) -> int:
        """The number of islands in other regions than the syncer's, without the standbys."""
        return sum(pool.count for pool in self.pools.values() if self.is_away(pool))

    @property
    def syncer_host(self) -> str | None:
        """The machine that runs the syncer with platform=ssh. None stands for the machine that starts the run."""
        if not self.platform.lists_machines:
            return None
        folder = self.run.dir or ""
        host_of_folder = host_and_path(folder)[0] if folder.startswith("ssh://") else None
        return self.platform.remote_syncer_host or host_of_folder

    @property
    def pools_to_measure(self) -> list[str]:
        """The pools whose links a launch measures before it chooses the period.

        Only over SSH are there machines before a run starts, and only a syncer on this one is at the launcher's end.
        """
        can_measure = self.platform.lists_machines and self.is_submitted and not (self.syncer_host or self.dry_run)
        if not can_measure or not is_auto(self.method.period):
            return []
        links = {name: self.link_of(name) for name, pool in self.pools.items() if pool.machines}
        return [name for name, link in links.items() if link.gbps is None and link.rtt_ms is None]

    @property
    def needs_measuring(self) -> bool:
        """Whether the recipe has to wait until the data or some links have been measured."""
        return not self.is_budget_known or bool(self.pools_to_measure)

    @property
    def active_devices(self) -> int:
        return sum(island.shape.devices for island in self.islands[: self.active_slots])

    @property
    def is_budget_known(self) -> bool:
        """Whether `budget` can be read. A budget in epochs is unknown until the data has been prepared."""
        return bool(self.train.steps or not self.train.epochs or self.data.epoch_tokens)

    @property
    def budget(self) -> int:
        """The number of tokens to train on, summed over islands."""
        if self.train.steps is not None:
            return self.train.steps * self._tokens_per_step
        if self.train.epochs is not None:
            assert self.data.epoch_tokens, "the data is measured before anything asks"
            return math.ceil(self.train.epochs * self.data.epoch_tokens)
        assert self.train.tokens is not None, "validation demands one of the three"
        return self.train.tokens

    @property
    def steps(self) -> int:
        """The number of steps in which the islands use the budget, if all of them keep the same pace."""
        return math.ceil(self.budget / self._tokens_per_step)

    @property
    def _tokens_per_step(self) -> int:
        """The tokens in one step of every island that trains."""
        return self.train.seq_len * sum(island.shape.batch_size for island in self.islands[: self.active_slots])

    def loss_chunks(self, shape: Shape) -> int:
        """Returns the number of chunks that the loss cuts the positions into, to stay within `train.max_logits`."""
        logits_per_position = shape.sequences_per_device * self.model.architecture().vocab_size // shape.mesh.tensor
        positions_per_chunk = max(1, shape.max_logits // logits_per_position)
        return math.ceil(self.train.seq_len / shape.mesh.context / positions_per_chunk)

    def key_of(self, pool: str, key: str) -> str:
        """Returns the full key that sets a pool's `mesh.AXIS`, or one of its `OWN_TRAIN_KEYS`.

        That is the pool's own key if it has a value, and otherwise the key for the whole run.
        """
        pool_key = f"topology.pools.{pool}.{key}"
        _, _, axis = key.partition(".")
        if axis:
            return pool_key if axis in self.pools[pool].mesh else key
        return pool_key if getattr(self.pools[pool], key) is not None else f"train.{key}"

    def flattened(self, *without: Fact) -> dict[str, Any]:
        """Returns every value by its dotted key, except for the keys that have one of these facts."""
        left_out = {key for fact in without for key in self.keys_with(fact)}
        return {key: value for key, value in flatten(self.model_dump(mode="json")).items() if key not in left_out}

    def shared_settings(self) -> dict[str, str]:
        """Returns the keys on which the syncer and every island must agree, with their values as text."""
        values = self.flattened() | {"train.tokens": self.budget}
        shared = set(self.keys_with(Fact.SHARED))
        return {key: str(value) for key, value in values.items() if key in shared}

    def with_values(self, section: str, **values: Any) -> Self:
        """Returns a copy with some keys of one section replaced. The new values are not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_pool_values(self, name: str, **values: Any) -> Self:
        """Returns a copy with some keys of one pool of a fleet replaced."""
        return self.with_values("topology", pools=self.pools | {name: self.pools[name].model_copy(update=values)})

    def with_budget_pinned(self) -> Self:
        """Returns a copy whose budget is in tokens, since a budget in steps would change with the topology."""
        return self.with_values("train", tokens=self.budget, steps=None, epochs=None)

    def with_devices_settled(self) -> Self:
        """Returns a copy with `topology.devices` set, so that a stored spec does not depend on anyone's XLA_FLAGS."""
        if isinstance(self.topology, Fleet):
            return self
        return self.with_values("topology", devices=self.pools["local"].slice.devices)
