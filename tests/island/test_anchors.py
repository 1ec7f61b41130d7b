"""Fragments between real parameters on a mesh and the syncer's real maths."""

import contextlib
import functools
import math
import re

import jax
import numpy as np
import pytest
from msgspec.structs import replace

from diloco_cli.protocol.messages import INITIAL, Revision
from diloco_cli.protocol.participant.tasks import Overwrite
from diloco_cli.spec.hardware import RESIDENT_ANCHORS
from diloco_cli.store.checkpointing import orbax_folders
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.merger import as_values
from diloco_cli.train.compile_cache import compile_afresh
from support.islands import make_anchors, step
from support.merging import WholeMerger
from support.specs import MICRO, make_spec

BATCHES = np.random.default_rng(0).integers(0, 256, (12, 4, 33), dtype=np.int32)
FSDP_TP = ("topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2")
FRAGMENTS = 5


def spec_of(*overrides):
    return make_spec(*MICRO, f"method.fragments={FRAGMENTS}", *overrides)


def new_island(*overrides, **settings):
    return make_anchors(spec_of(*overrides), **settings)


island_of = functools.cache(functools.partial(new_island, compiler=compile_afresh))


def download(island):
    return [island.copy(index)() for index in range(FRAGMENTS)]


def checksums_of(island):
    return list(map(island.checksum, range(FRAGMENTS)))


def apply(island, task):
    """Whether the anchor then has the bits that it should."""
    return (
        island.overwrite(task.fragment, task.is_exact, task.kept, task.is_merged, payload=task.payload)()
        == task.revision.checksum
    )


def host(params):
    return jax.tree.map(np.array, params)


class Syncer:
    def __init__(self, island, *overrides):
        self.outer = WholeMerger(island.layout, spec_of(*overrides))
        self.values = download(island)

    def copy_to(self, island):
        return [
            apply(island, Overwrite(i, v, True, Revision(INITIAL, checksum_of(v)), 0))
            for i, v in enumerate(self.values)
        ]

    def merge(self, fragment, *islands):
        payloads = tuple(island.contribution(fragment)().payload for island in islands)
        result = self.outer.step(fragment, self.values[fragment], payloads, (1 / len(islands),) * len(islands))
        self.values[fragment] = result.state.values.data.cast("B")
        return Overwrite(fragment, result.update, False, Revision(INITIAL, result.checksum), 0, is_merged=True)


@contextlib.contextmanager
def counting_compiles():
    compiled = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["int4", "int2", "none", "sparse compression.download=sparse"])
@pytest.mark.usefixtures("optimizing_compiler")
def test_anchors_on_any_mesh_stay_the_same_bits_as_the_syncers_copy(codec):
    chosen = f"compression={codec}".split()
    islands = island_of(*chosen, *FSDP_TP), island_of(*chosen, "seed=1")
    syncer = Syncer(islands[0], *chosen)
    assert all(syncer.copy_to(islands[1]))
    for round, batch in enumerate(BATCHES):
        for index, island in enumerate(islands):
            step(island.state, batch + index, 1e-2)
        update = syncer.merge(round % FRAGMENTS, *islands)
        assert [apply(island, update) for island in islands] == [True, True]
    expected = islands[0].layout.assemble([as_values(values) for values in syncer.values])
    for island in islands:
        assert list(map(bytes, download(island))) == list(map(bytes, syncer.values))
        np.testing.assert_equal(host(island.global_model()), expected)


@pytest.mark.slow
def test_one_island_at_outer_rate_one_equals_the_inner_optimizer_alone():
    plain = ("compression=none", "method.outer_lr=1", "method.outer_momentum=0")
    synced, alone = new_island(*plain), new_island(*plain)
    syncer, start = Syncer(synced, *plain), host(alone.state.params)
    for round, batch in enumerate(BATCHES):
        step(synced.state, batch, 1e-2)
        step(alone.state, batch, 1e-2)
        assert apply(synced, syncer.merge(round % FRAGMENTS, synced))
    for name, value in host(alone.state.params).items():
        assert np.abs(value - start[name]).max() > 1e-2
        np.testing.assert_allclose(synced.state.params[name], value, atol=1e-4)


def test_an_update_overwrites_its_own_fragment_and_nothing_else():
    island = island_of("compression=int4", *FSDP_TP)
    syncer = Syncer(island)
    step(island.state, BATCHES[0], 1e-2)
    before, state = host(island.state.params), host(island.state.optimizer_state)
    apply(island, syncer.merge(2, island))
    inside = island.layout.assemble([np.full(island.layout.size, index == 2) for index in range(FRAGMENTS)])
    model = island.layout.assemble([as_values(values) for values in syncer.values])
    np.testing.assert_equal(host(island.state.params), {k: np.where(inside[k], model[k], before[k]) for k in model})
    np.testing.assert_equal(jax.tree.leaves(host(island.state.optimizer_state)), jax.tree.leaves(state))


def test_an_island_keeps_its_share_of_the_steps_that_it_took_during_a_round():
    island = island_of("compression=int4", *FSDP_TP)
    syncer = Syncer(island)
    syncer.copy_to(island)
    step(island.state, BATCHES[0], 1e-3)
    sent, update = host(island.state.params), syncer.merge(2, island)
    step(island.state, BATCHES[1], 1e-1)
    later = host(island.state.params)
    assert apply(island, replace(update, kept=0.25))
    inside = island.layout.assemble([np.full(island.layout.size, index == 2) for index in range(FRAGMENTS)])
    model = island.layout.assemble([as_values(values) for values in syncer.values])
    for name, value in host(island.state.params).items():
        expected = np.where(inside[name], model[name] + 0.25 * (later[name] - sent[name]), later[name])
        np.testing.assert_allclose(value, expected, atol=1e-4)  # it also keeps a share of what int4 rounded away


def test_nothing_compiles_after_start_up_and_start_up_does_not_grow_with_p():
    with counting_compiles() as at_start:
        island = new_island("compression=int4", *FSDP_TP, compiler=compile_afresh)
        checksums_of(island)
    syncer = Syncer(island)
    syncer.outer.warm_up()
    with counting_compiles() as later:
        syncer.copy_to(island)
        for round, batch in enumerate(BATCHES):
            step(island.state, batch, 1e-3 * round)
            apply(island, syncer.merge(round % FRAGMENTS, *[island] * (1 + round % 3)))
        list(island.state.held_out_losses(island.global_model(), BATCHES[0, :3]))
        island.reset()
        step(island.state, BATCHES[0], 1e-3)
    assert later == []
    assert "jit(_take_step)" in at_start
    assert len(at_start) == len(set(at_start))


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.slow
def test_a_receive_buffer_may_be_reused_once_it_is_applied(is_exact):
    island = island_of("compression=none", "seed=1")
    values = np.random.default_rng(0).normal(size=island.layout.size + 16).astype(np.float32) / 100
    aligned = values[-values.ctypes.data % 64 // 4 :][: island.layout.size]  # JAX shares only aligned buffers
    apply(island, Overwrite(0, aligned.data.cast("B"), is_exact, Revision(INITIAL, 0), 0))
    params, checksums = host(island.state.params), checksums_of(island)
    values[:] = np.nan
    assert checksums_of(island) == checksums
    np.testing.assert_equal(host(island.state.params), params)


def test_a_slow_sender_sends_the_values_of_its_own_step():
    island = island_of("compression=none", "seed=1")
    syncer = Syncer(island, "compression=none")
    step(island.state, BATCHES[0], 1e-2)
    senders = island.contribution(1), island.copy(1)
    prompt = island.contribution(1)(), island.copy(1)()
    for batch in BATCHES[:3]:
        step(island.state, batch, 1e-2)
        apply(island, syncer.merge(1, island))
    assert (bytes(senders[0]().payload), bytes(senders[1]())) == (bytes(prompt[0].payload), bytes(prompt[1]))


@pytest.mark.slow
def test_nan_is_reported_although_encoding_hides_it_and_a_reset_clears_it():
    island = island_of("compression=int4", "optimizer=adamw", *FSDP_TP)
    step(island.state, BATCHES[0], math.nan)
    step(island.state, BATCHES[0], 1e-3)
    assert island.contribution(0)().peak == math.inf
    island.reset()
    assert island.contribution(0)().peak == 0
    step(island.state, BATCHES[0], 1e-3)
    assert island.contribution(0)().peak == pytest.approx(1e-3, rel=0.1)  # with the weight decay


def test_a_wrong_checksum_is_noticed():
    island = island_of("compression=int4", "seed=1")
    assert not apply(island, Overwrite(0, download(island)[1], True, Revision(INITIAL, checksums_of(island)[0]), 0))


@pytest.mark.slow
def test_moving_a_fragment_gathers_no_whole_tensor():
    island = new_island("method.fragments=48", "model.mlp_width=2048", "model.vocab_size=4096", *FSDP_TP)
    params = island.state.params
    assert all(group.addressable_shards[0].data.size == group.size // 4 for group in island._read(0))
    lowered = dict(island._programs.lower())
    for name in ("read", "write"):
        shapes = re.findall(r"f32\[([\d,]+)\]", lowered[name].compile().as_text())
        largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
        assert largest == params["embedding"].size // 4


def test_a_slow_save_holds_its_own_step_and_restores_onto_another_mesh_without_a_compile(tmp_path, monkeypatch):
    saving, restoring = island_of("compression=int4", *FSDP_TP), island_of("compression=int4", "seed=1")
    saving.reset()
    step(saving.state, BATCHES[0], 1e-2)
    snapshot, expected = (
        saving.state.snapshot(True).arrays,
        host((saving.state.params, saving.state.optimizer_state)),
    )
    losses = [step(saving.state, batch, 1e-2)["loss"] for batch in BATCHES[1:4]]
    Checkpoints(tmp_path).save("1-1", "island-0", snapshot)
    monkeypatch.setattr(orbax_folders, "_PORTION_BYTES", 200_000)
    with counting_compiles() as compiled:
        restoring.state.adopt(Checkpoints(tmp_path).load("1-1", "island-0", restoring.state.abstract_snapshot(True)))
        restored = host((restoring.state.params, restoring.state.optimizer_state))
        assert [step(restoring.state, batch, 1e-2)["loss"] for batch in BATCHES[1:4]] == pytest.approx(losses, rel=1e-4)
    np.testing.assert_equal(jax.tree.leaves(restored), jax.tree.leaves(expected))
    assert compiled == []


@pytest.mark.slow
def test_error_feedback_loses_nothing_of_a_merged_contribution_and_keeps_nothing_of_another():
    settings = "compression=sparse", "compression.error_feedback=1", "compression.download=none", "method.merge=mean"
    settings += "method.outer_lr=1", "method.outer_momentum=0"
    island = new_island(*settings)
    syncer, start = Syncer(island, *settings), host(island.state.params)
    trained = jax.tree.map(np.zeros_like, start)
    for round, batch in enumerate(BATCHES):
        update, before = round and syncer.merge(round % FRAGMENTS, island), host(island.state.params)
        step(island.state, batch, 1e-2)  # the overlap
        trained = {name: each + island.state.params[name] - before[name] for name, each in trained.items()}
        assert not update or apply(island, update)
    errors = host(island.state.companions["error"])
    assert np.mean(errors["layers.up"] != 0) > 0.9
    for name, error in errors.items():
        np.testing.assert_allclose(island.state.params[name] - error, start[name] + trained[name], atol=1e-5)
    apply(island, replace(syncer.merge(0, island), is_merged=False))
    np.testing.assert_equal(host(island.state.companions["error"]), errors)


@pytest.mark.slow
def test_offloaded_anchors_give_the_same_bits_and_leave_the_devices():
    models = []
    for offload in "false", "true":
        island = new_island(*FSDP_TP, f"train.offload_anchors={offload}")
        syncer = Syncer(island)
        for round, batch in enumerate(BATCHES[: FRAGMENTS + 2]):
            step(island.state, batch, 0.01)
            assert apply(island, syncer.merge(round % FRAGMENTS, island))
        models.append((host(island.state.params), host(island.global_model()), list(map(bytes, download(island)))))
    jax.tree.map(np.testing.assert_array_equal, *models)
    store = island._anchors
    assert {rows.sharding.memory_kind for index in range(FRAGMENTS) for rows in store.for_reading(index)} == {
        "pinned_host"
    }
    assert len(store._resident) == RESIDENT_ANCHORS < FRAGMENTS
