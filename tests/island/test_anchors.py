"""Fragments between real parameters on a mesh and the syncer's real maths."""

import contextlib
import functools
import math
import re

import jax
import numpy as np
import pytest

from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Merge
from diloco_cli.protocol.participant.tasks import Contribute, Overwrite, Upload
from diloco_cli.store.checkpoints import Checkpoints
from diloco_cli.syncer.merger import Merger, as_values, checksum_of
from support.islands import make_replica, step
from support.specs import MICRO, make_spec

BATCHES = np.random.default_rng(0).integers(0, 256, (12, 4, 33), dtype=np.int32)
FSDP_TP = ("topology.devices=4", "mesh.fsdp=2", "mesh.tensor=2")
FRAGMENTS = 5
HEADER = m.Contribution(round=0, step=0, final=False, steps=1)


def spec_of(*overrides):
    return make_spec(*MICRO, f"method.fragments={FRAGMENTS}", *overrides)


def new_replica(*overrides):
    return make_replica(spec_of(*overrides))


replica_of = functools.cache(new_replica)


def download(replica):
    return [replica.upload(Upload(m.Copy(index, m.Revision(m.INITIAL, 0))))().payload for index in range(FRAGMENTS)]


def host(params):
    return jax.tree.map(np.array, params)


class Syncer:
    def __init__(self, replica, *overrides):
        self.outer = Merger(replica.layout, spec_of(*overrides).method, replica.codec, threads=1)
        self.values = download(replica)

    def copy_to(self, replica):
        return [replica.overwrite(Overwrite(i, v, True, checksum_of(v))) for i, v in enumerate(self.values)]

    def merge(self, fragment, *replicas):
        payloads = tuple(replica.contribute(Contribute(fragment, HEADER))().payload for replica in replicas)
        result = self.outer.step(Merge(fragment, self.values[fragment], payloads, (1 / len(replicas),) * len(replicas)))
        self.values[fragment] = result.values
        return Overwrite(fragment, result.update, False, result.checksum)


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
@pytest.mark.parametrize("codec", ["int4", "int2", "none"])
@pytest.mark.usefixtures("optimizing_compiler")
def test_anchors_on_any_mesh_stay_the_same_bits_as_the_syncers_copy(codec):
    replicas = replica_of(f"compression={codec}", *FSDP_TP), replica_of(f"compression={codec}", "seed=1")
    syncer = Syncer(replicas[0])
    assert all(syncer.copy_to(replicas[1]))
    for round, batch in enumerate(BATCHES):
        for index, replica in enumerate(replicas):
            step(replica.train_state, batch + index, 1e-2)
        update = syncer.merge(round % FRAGMENTS, *replicas)
        assert [replica.overwrite(update) for replica in replicas] == [True, True]
    expected = replicas[0].layout.assemble([as_values(values) for values in syncer.values])
    for replica in replicas:
        assert list(map(bytes, download(replica))) == list(map(bytes, syncer.values))
        np.testing.assert_equal(host(replica.anchors.global_model()), expected)


def test_one_island_at_outer_rate_one_equals_the_inner_optimizer_alone():
    plain = ("compression=none", "method.outer_lr=1", "method.outer_momentum=0")
    synced, alone = new_replica(*plain), new_replica(*plain)
    syncer, start = Syncer(synced, *plain), host(alone.train_state.params)
    for round, batch in enumerate(BATCHES):
        step(synced.train_state, batch, 1e-2)
        step(alone.train_state, batch, 1e-2)
        assert synced.overwrite(syncer.merge(round % FRAGMENTS, synced))
    for name, value in host(alone.train_state.params).items():
        assert np.abs(value - start[name]).max() > 1e-2
        np.testing.assert_allclose(synced.train_state.params[name], value, atol=1e-4)


def test_an_update_overwrites_its_own_fragment_and_nothing_else():
    replica = replica_of("compression=int4", *FSDP_TP)
    syncer = Syncer(replica)
    step(replica.train_state, BATCHES[0], 1e-2)
    before, state = host(replica.train_state.params), host(replica.train_state.state)
    replica.overwrite(syncer.merge(2, replica))
    inside = replica.layout.assemble([np.full(replica.layout.size, index == 2) for index in range(FRAGMENTS)])
    model = replica.layout.assemble([as_values(values) for values in syncer.values])
    np.testing.assert_equal(
        host(replica.train_state.params), {k: np.where(inside[k], model[k], before[k]) for k in model}
    )
    np.testing.assert_equal(jax.tree.leaves(host(replica.train_state.state)), jax.tree.leaves(state))


def test_nothing_compiles_after_start_up_and_start_up_does_not_grow_with_p():
    with counting_compiles() as at_start:
        replica = new_replica("compression=int4", *FSDP_TP)
        replica.checksums()
    syncer = Syncer(replica)
    syncer.outer.warm_up()
    with counting_compiles() as later:
        syncer.copy_to(replica)
        for round, batch in enumerate(BATCHES):
            step(replica.train_state, batch, 1e-3 * round)
            replica.overwrite(syncer.merge(round % FRAGMENTS, *[replica] * (1 + round % 3)))
        list(replica.train_state.held_out_losses(replica.anchors.global_model(), BATCHES[0, :3]))
        replica.anchors.reset()
        step(replica.train_state, BATCHES[0], 1e-3)
    assert later == []
    assert "jit(_take_step)" in at_start
    assert len(at_start) == len(set(at_start))


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_receive_buffer_may_be_reused_once_it_is_applied(is_exact):
    replica = replica_of("compression=none", "seed=1")
    values = np.random.default_rng(0).normal(size=replica.layout.size + 16).astype(np.float32) / 100
    aligned = values[-values.ctypes.data % 64 // 4 :][: replica.layout.size]  # JAX shares only aligned buffers
    replica.overwrite(Overwrite(0, aligned.data.cast("B"), is_exact, 0))
    params, checksums = host(replica.train_state.params), replica.checksums()
    values[:] = np.nan
    assert replica.checksums() == checksums
    np.testing.assert_equal(host(replica.train_state.params), params)


def test_a_slow_sender_sends_the_values_of_its_own_step():
    replica = replica_of("compression=none", "seed=1")
    syncer, header = Syncer(replica), m.Copy(1, m.Revision(m.INITIAL, 0))
    step(replica.train_state, BATCHES[0], 1e-2)
    senders = replica.contribute(Contribute(1, HEADER)), replica.upload(Upload(header))
    prompt = replica.contribute(Contribute(1, HEADER))(), replica.upload(Upload(header))()
    for batch in BATCHES[:3]:
        step(replica.train_state, batch, 1e-2)
        replica.overwrite(syncer.merge(1, replica))
    assert [bytes(send().payload) for send in senders] == [bytes(message.payload) for message in prompt]


def test_nan_is_reported_although_encoding_hides_it_and_a_reset_clears_it():
    replica = replica_of("compression=int4", *FSDP_TP)
    step(replica.train_state, BATCHES[0], math.nan)
    step(replica.train_state, BATCHES[0], 1e-3)
    assert replica.contribute(Contribute(0, HEADER))().peak == math.inf
    replica.anchors.reset()
    assert replica.contribute(Contribute(0, HEADER))().peak == 0
    step(replica.train_state, BATCHES[0], 1e-3)
    assert replica.contribute(Contribute(0, HEADER))().peak == pytest.approx(1e-3, rel=0.05)


def test_a_wrong_checksum_is_noticed():
    replica = replica_of("compression=int4", "seed=1")
    assert not replica.overwrite(Overwrite(0, download(replica)[1], True, replica.checksums()[0]))


def test_moving_a_fragment_gathers_no_whole_tensor():
    replica = new_replica("method.fragments=48", "model.mlp_width=2048", "model.vocab_size=4096", *FSDP_TP)
    params = replica.train_state.params
    assert all(group.addressable_shards[0].data.size == group.size // 4 for group in replica.anchors._read(0))
    for name in ("read", "write"):
        shapes = re.findall(r"f32\[([\d,]+)\]", replica.anchors._run[name].as_text())
        largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
        assert largest == params["embedding"].size // 4


def test_a_slow_save_holds_its_own_step_and_restores_onto_another_mesh_without_a_compile(tmp_path):
    saving, restoring = replica_of("compression=int4", *FSDP_TP), replica_of("compression=int4", "seed=1")
    saving.anchors.reset()
    step(saving.train_state, BATCHES[0], 1e-2)
    (snapshot, _), expected = (
        saving.train_state.snapshot(True),
        host((saving.train_state.params, saving.train_state.state)),
    )
    losses = [step(saving.train_state, batch, 1e-2).loss for batch in BATCHES[1:4]]
    Checkpoints(tmp_path).save("1-1", "island-0", snapshot)
    with counting_compiles() as compiled:
        restoring.train_state.adopt(
            Checkpoints(tmp_path).load("1-1", "island-0", restoring.train_state.abstract_snapshot(True))
        )
        restored = host((restoring.train_state.params, restoring.train_state.state))
        assert [step(restoring.train_state, batch, 1e-2).loss for batch in BATCHES[1:4]] == pytest.approx(
            losses, rel=1e-4
        )
    np.testing.assert_equal(jax.tree.leaves(restored), jax.tree.leaves(expected))
    assert compiled == []
