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
from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.keys import Added, Fact, Integer, Section
from diloco_cli.spec.platforms import UNSET, Platform, Scheduled, host_and_path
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
from diloco_cli.spec.weights import Weight


class RunSpec(Section):
    seed: Annotated[Integer, Field(ge=0, lt=2**31), Fact.FIXED, Fact.SHARED, Fact.NOT_COMPILED, Fact.NOT_SIMULATED]
    dry_run: Annotated[Literal[False, True, "tpu", "gpu"], Fact.FIXED]
    run: Annotated[sections.RunInfo, Fact.DEPLOYMENT, Fact.NOT_COMPILED]
    init: Annotated[sections.Init, Fact.NOT_COMPILED]
    train: sections.Train
    eval: Annotated[sections.Eval, Fact.NOT_COMPILED, Fact.NOT_TAPED]
    checkpoint: Annotated[sections.Checkpoint, Fact.NOT_COMPILED]
    network: Annotated[sections.Network, Fact.DEPLOYMENT, Fact.NOT_COMPILED]
    wandb: Annotated[sections.Wandb, Fact.DEPLOYMENT, Fact.NOT_COMPILED, Fact.SAME_POINT]
    profile: Annotated[sections.Profile, Fact.PER_ISLAND, Fact.NOT_COMPILED]
    plan: Annotated[sections.Assumptions, Fact.NOT_COMPILED]
    simulate: Annotated[sections.Simulation, Fact.NOT_COMPILED]
    model: Annotated[sections.Model, Fact.FIXED, Fact.SHARED, Fact.NOT_SIMULATED]
    adapter: Annotated[Adapter, Fact.FIXED, Fact.SHARED, Added(2, {"name": "none"})]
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
    def has_experts(self) -> bool:
        return "experts" in self.model.architecture().axis_sizes()

    def weights(self) -> Sequence[Weight]:
        """The model's and the adapter's."""
        return adapted_weights(self.model.architecture(), self.adapter)

    def active_size(self, weight: Weight) -> int:
        """How many of its parameters a token uses."""
        if weight.role != "experts":
            return weight.size
        chosen = getattr(self.model.architecture(), "experts_per_token", None) or 1
        return weight.size // weight.shape[weight.axes.index("experts")] * chosen

    @property
    def plugins(self) -> dict[str, algorithm.PlugIn]:
        """Those that the run uses, by key."""
        places: dict[str, object] = {"optimizer": self.optimizer, "optimizer.schedule": self.optimizer.schedule}
        if self.method.has_syncer:
            places |= {"outer": self.outer, "method.merge": self.method.merge}
            places |= {"compression": self.compression, "compression.download": self.compression.download}
        return {key: each for key, each in places.items() if isinstance(each, algorithm.PlugIn)}

    def build(self, key: str, **arguments: Any) -> Any:
        """The plug-in at that key."""
        sys.path += [folder for folder in self.run.plugin_paths if folder not in sys.path]
        try:
            plugin = self.plugins[key]
            return plugin.build(**arguments)
        except ImportError as error:
            way_out = "Install it, or put it in the folder of --config-dir or on PYTHONPATH."
            raise InputError(f"{key}._target_={plugin.target} cannot be imported: {error}. {way_out}") from None
        except Exception as error:  # the user's code can raise anything
            hint = " To name a function without calling it, add _partial_: true." * (
                "required positional" in str(error)
            )
            raise InputError(f"{key}._target_={plugin.target} cannot be built: {error!r}.{hint}") from None

    @property
    def kept_progress(self) -> float:
        """A snapshot does not hold what a synchronous method would need for it, and error feedback keeps it all."""
        return 0.0 if self.method.is_synchronous or self.compression.error_feedback else self.method.keep_progress

    @property
    def is_on_this_machine(self) -> bool:
        return self.platform.is_on_this_machine

    @property
    def pools(self) -> dict[str, Pool]:
        topology = self.topology
        if isinstance(topology, Fleet):
            return topology.pools
        devices = topology.devices or math.lcm(self.mesh.fixed_devices, topology.hosts)
        return {"local": Pool(count=topology.count, accelerator=f"cpu-{devices}", hosts=topology.hosts)}

    def mesh_of(self, pool: Pool) -> Mesh:
        """As it is declared, with any axis still to be filled."""
        return self.mesh.model_copy(update=pool.mesh)

    def mesh_over(self, pool: Pool) -> Mesh:
        """It fills one slice, unless it is declared larger. Further slices repeat it along the data axis."""
        mesh = self.mesh_of(pool)
        devices = pool.slice.devices
        span = max(devices, mesh.fixed_devices)
        return mesh.filled(span).repeated(devices * pool.slices // span)

    def shape_of(self, pool: Pool) -> Shape:
        own = {key: value for key in OWN_TRAIN_KEYS if (value := getattr(pool, key)) is not None}
        return Shape(
            slice=pool.slice,
            slices=pool.slices,
            hosts=pool.hosts_per_slice * pool.slices,
            mesh=self.mesh_over(pool),
            **{key: getattr(self.train, key) for key in OWN_TRAIN_KEYS} | own,
        )

    def computing(self, declared: Shape) -> Shape:
        """What an island's steps really run on."""
        if self.platform.single_device is None:
            return declared
        device = Slice.named(self.platform.single_device)
        return dataclasses.replace(declared, slice=device, slices=1, hosts=1, mesh=Mesh.of())

    def link_of(self, pool: str) -> DeclaredLink:
        """Shaping takes the place of what the pool declares, and gives each island that rate for itself."""
        name = self.pools[pool].region or pool
        shaped = self.topology
        sharers = [each for other, each in self.pools.items() if (each.region or other) == name]
        gbps = alone = sharers[0].link_gbps
        if shaped.link_mbps:
            alone = shaped.link_mbps / 1e3
            gbps = alone * sum(each.count for each in sharers)
        rtt_ms = max((each.rtt_ms for each in sharers if each.rtt_ms is not None), default=None)
        return DeclaredLink(name, gbps, alone, rtt_ms if shaped.link_rtt_ms is None else shaped.link_rtt_ms)

    @property
    def syncers(self) -> tuple[str, ...]:
        """The roles that a run has beside its islands."""
        return (SYNCER, *self.shards) if self.method.has_syncer else ()

    @property
    def shards(self) -> tuple[str, ...]:
        """Those that are processes of their own. A single shard is part of the syncer's."""
        count = self.topology.syncer_shards if self.method.has_syncer else 1
        return tuple(map(shard_name, range(count))) if count > 1 else ()

    @property
    def declared_islands(self) -> int:
        """In all pools, without the standbys."""
        return sum(pool.count for pool in self.pools.values())

    @property
    def active_slots(self) -> int:
        """How many islands train. Without a syncer, all pools together are one."""
        return self.declared_islands if self.method.has_syncer else 1

    @property
    def method_label(self) -> str:
        return f"method={self.method.name}" + f", compression={self.compression.codec}" * self.method.has_syncer

    @property
    def recipe_label(self) -> str:
        """Says what the keys that may be `auto` have come to."""
        optimizer = self.optimizer.model_dump()
        shown = {key: optimizer.get(key) for key in ("lr", "momentum", "b1", "b2", "warmup_share")}
        numbers = ", ".join(f"{key}={value:g}" for key, value in shown.items() if isinstance(value, float))
        tokenizer = "" if self.data.tokenizer in (None, UNSET) else f", tokenizer={self.data.tokenizer}"
        return f"Recipe: {self.optimizer.name} with {numbers}; seq_len={self.train.seq_len}{tokenizer}"

    @property
    def islands(self) -> tuple[IslandSpec, ...]:
        """Those that the run starts with, in merge order. Standbys come last, and are like the first pool's."""
        kinds = [kind for name, pool in self.pools.items() for kind in [(self.shape_of(pool), name)] * pool.count]
        if self.method.has_syncer:
            kinds += kinds[:1] * self.failure.standby
        else:
            kinds = [(kinds[0][0].repeated(len(kinds)), kinds[0][1])]
        return tuple(IslandSpec(f"island-{index}", *kind) for index, kind in enumerate(kinds))

    def joiner(self, name: str) -> IslandSpec:
        return IslandSpec(name, self.islands[0].shape, self.islands[0].pool, extra=True)

    @property
    def compile_cache(self) -> str | None:
        cache = self.platform.compile_cache
        is_inside = cache and self.platform.runs_in_containers and "://" not in cache
        return posixpath.join(self.run.dir or "", cache) if cache and is_inside else cache

    @property
    def is_submitted(self) -> bool:
        return not isinstance(self.platform, Scheduled) or self.platform.submit

    @property
    def syncer_region(self) -> str | None:
        declared = self.topology.syncer_region if isinstance(self.topology, Fleet) else None
        return declared or next(iter(self.pools.values())).region

    @property
    def syncer_host(self) -> str | None:
        """With platform=ssh. None is the machine that starts the run."""
        folder = self.run.dir or ""
        of_folder = host_and_path(folder)[0] if folder.startswith("ssh://") else None
        return (self.platform.remote_syncer_host or of_folder) if self.platform.lists_machines else None

    @property
    def active_devices(self) -> int:
        return sum(island.shape.devices for island in self.islands[: self.active_slots])

    @property
    def is_budget_known(self) -> bool:
        """One in epochs is not, until the data has been prepared."""
        return bool(self.train.steps or not self.train.epochs or self.data.epoch_tokens)

    @property
    def budget(self) -> int:
        """Tokens to train on, summed over islands."""
        if self.train.steps is not None:
            sequences = sum(island.shape.batch_size for island in self.islands[: self.active_slots])
            return self.train.steps * self.train.seq_len * sequences
        if self.train.epochs is not None:
            assert self.data.epoch_tokens, "the data is measured before anything asks"
            return math.ceil(self.train.epochs * self.data.epoch_tokens)
        assert self.train.tokens is not None, "validation demands one of the three"
        return self.train.tokens

    def loss_chunks(self, shape: Shape) -> int:
        """Into how many runs of positions the loss is cut, to stay within `train.max_logits`."""
        per_position = shape.sequences_per_device * self.model.architecture().vocab_size // shape.mesh.tensor
        return -(-self.train.seq_len // max(1, shape.max_logits // per_position))

    def key_of(self, pool: str, key: str) -> str:
        """Where a pool's `mesh.AXIS`, or one of `OWN_TRAIN_KEYS`, is set: in the pool, or for the whole run."""
        section, _, axis = key.partition(".")
        is_own = axis in self.pools[pool].mesh if axis else getattr(self.pools[pool], section) is not None
        return f"topology.pools.{pool}.{key}" if is_own else key if axis else f"train.{key}"

    def flattened(self, *without: Fact) -> dict[str, Any]:
        """Every value by its dotted key, but for the keys that have one of these facts."""
        left_out = {key for fact in without for key in self.keys_with(fact)}
        return {key: value for key, value in flatten(self.model_dump(mode="json")).items() if key not in left_out}

    def shared_settings(self) -> dict[str, str]:
        """The keys on which the syncer and every island must agree."""
        values = self.flattened() | {"train.tokens": self.budget}
        shared = set(self.keys_with(Fact.SHARED))
        return {key: str(value) for key, value in values.items() if key in shared}

    def with_values(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section replaced."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_pool_values(self, name: str, **values: Any) -> Self:
        """A copy with some keys of one pool of a fleet replaced."""
        return self.with_values("topology", pools=self.pools | {name: self.pools[name].model_copy(update=values)})

    def with_budget_pinned(self) -> Self:
        """A budget in steps would change with the topology."""
        return self.with_values("train", tokens=self.budget, steps=None, epochs=None)

    def with_devices_settled(self) -> Self:
        """So that a stored spec does not depend on anyone's XLA_FLAGS."""
        if isinstance(self.topology, Fleet):
            return self
        return self.with_values("topology", devices=self.pools["local"].slice.devices)


def flatten(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def leaves(config: dict[str, Any]) -> dict[str, Any]:
    """As `flatten`, down to the last level."""
    return leaves(flatten(config)) if any(isinstance(each, dict) for each in config.values()) else config
