import jax
import numpy as np
import pytest
from msgspec.structs import astuple

from diloco_cli.algorithm import checksum
from diloco_cli.algorithm.codecs import DENSE_CODECS as CODECS
from diloco_cli.algorithm.fragments import FragmentState, Layout, Tensor
from diloco_cli.algorithm.outer import apply_update
from diloco_cli.errors import DilocoError, InputError
from diloco_cli.protocol import messages as m
from diloco_cli.syncer import fused_merge
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.merger import Merger
from diloco_cli.transport.pieces import cut as cut_piece
from support.jitted_codecs import decode, encode
from support.merging import WholeMerger
from support.reference import OuterReference
from support.specs import make_spec

pytestmark = pytest.mark.usefixtures("optimizing_compiler")

TENSORS = [
    Tensor("embedding", (50, 48), is_embedding=True),
    Tensor("stack", (3, 37, 48), is_embedding=False),
    Tensor("norm", (10,), is_embedding=False),
    Tensor("scalar", (), is_embedding=False),
]
LAYOUT = Layout(TENSORS, 5)


def cut(tensors):
    fragments = [np.zeros(LAYOUT.size, np.float32) for _ in range(LAYOUT.count)]
    for tensor in TENSORS:
        rows = np.reshape(tensors[tensor.name], (tensor.rows, tensor.width))
        for piece in LAYOUT.pieces(tensor, fragments):
            piece[:], rows = rows[: len(piece)], rows[len(piece) :]
    return fragments


def merger_of(codec, *overrides, layout=LAYOUT, threads=1):
    return WholeMerger(layout, make_spec(f"compression={codec}", *overrides), threads)


def encoded(merger, values):
    form, flat = merger.payloads.contribution, np.ravel(values)
    return form.join(encode(form.codec, group.of(flat)) for group in merger.layout.groups)


def decoded(merger, payload):
    form = merger.payloads.update
    return np.ravel(decode(form.codec, form.view(payload)))


def random_tensors(rng, scale=1.0):
    return {tensor.name: np.array(rng.normal(size=tensor.shape) * scale) for tensor in TENSORS}


@pytest.mark.parametrize("merge", ["rda", "mean"])
@pytest.mark.parametrize(
    ("tile_values", "cached_values", "fused"),
    [(2**17, 2**12, True), (200, 2**12, True), (600, 400, True), (600, 400, False)],
)
def test_several_cycles_match_the_reference(merge, tile_values, cached_values, fused, monkeypatch):
    monkeypatch.setattr(fused_merge, "TILE_VALUES", tile_values)
    monkeypatch.setattr(fused_merge, "CACHED_VALUES", cached_values)
    rng, rates = np.random.default_rng(0), ("method.outer_lr=0.7", "method.outer_momentum=0.9")
    optimizer = merger_of("none", f"method.merge={merge}", *rates, f"method.fused_merge={fused}", threads=2)
    start = random_tensors(rng)
    reference = OuterReference(start, 0.7, 0.9, {"stack", "norm", "scalar"} if merge == "rda" else set())
    fragments = cut(start)
    for _ in range(4):
        changes = [random_tensors(rng, scale) for scale in (0.1, 0.03, 0.5)]
        changes[0]["stack"][1, 4] = 0  # one island has no direction here
        for change in changes:
            change["stack"][2, 7] = 0  # and here none has
        weights = rng.dirichlet([1, 1, 1])
        reference.step([{k: v + change[k] for k, v in reference.params.items()} for change in changes], 7 * weights)
        for index in range(LAYOUT.count):
            payloads = tuple(encoded(optimizer, -cut(change)[index]) for change in changes)
            result = optimizer.step(index, fragments[index].data.cast("B"), payloads, tuple(weights))
            assert result.checksum == checksum_of(result.state.values.data)
            fragments[index] = result.state.values
    for name, tensor in LAYOUT.assemble(fragments).items():
        np.testing.assert_allclose(tensor, reference.params[name], atol=5e-6, err_msg=name)


@pytest.mark.parametrize("name", CODECS)
def test_the_syncer_applies_what_it_sends_and_carries_the_rounding_error(name):
    rng = np.random.default_rng(1)
    optimizer = merger_of(name, "method.merge=mean", "method.outer_lr=0.37", "method.outer_momentum=0")
    values, wanted = np.zeros(LAYOUT.size, np.float32), np.zeros(LAYOUT.size)
    for _ in range(20):
        payload, before = encoded(optimizer, rng.normal(size=LAYOUT.size)), values.copy()
        wanted -= 0.37 * decoded(optimizer, payload)
        result = optimizer.step(0, values.data.cast("B"), (payload,))
        assert np.array_equal(values, before), "a pinned copy changed"
        values = result.state.values
        assert np.array_equal(values, before - decoded(optimizer, result.update))
    np.testing.assert_allclose(values - optimizer.states[0].error, wanted, atol=1e-5)


@pytest.mark.parametrize("merge", ["rda", "mean"])
def test_agreement_runs_from_parallel_through_unrelated_to_opposed(merge):
    rng, optimizer = np.random.default_rng(0), merger_of("none", f"method.merge={merge}")
    one, other = (cut(random_tensors(rng))[0] for _ in range(2))

    def agreement(second):
        sums = optimizer.step(
            0, one.data.cast("B"), (encoded(optimizer, one), encoded(optimizer, second)), (0.5, 0.5)
        ).sums
        return sums.agreeing_length / sums.parallel_length

    assert [agreement(3 * one), agreement(other), agreement(-one)] == pytest.approx([1, 0.5**0.5, 0], abs=0.03)


@pytest.mark.parametrize("name", CODECS)
def test_the_syncer_encodes_moves_and_sums_to_the_bits_that_an_island_gets(name):
    rng, codec, layout = np.random.default_rng(2), CODECS[name], Layout([Tensor("w", (400, 64), False)], 1)
    magnitudes = 10.0 ** rng.choice(
        [-44, -39, -33, -30, -27, -12, -3, 0, 11], size=(2, 400, 1)
    )  # from denormal to huge
    values, step = (rng.normal(size=(2, 400, 64)) * magnitudes).astype(np.float32)
    values[::7], step[::5], step[1, 3] = -0.0, 0, 1e9
    optimizer = merger_of(name, layout=layout)
    optimizer.states[0].error[:] = step.ravel()
    result = optimizer.step(0, values.data.cast("B"), (encoded(optimizer, 0 * step),))

    update = optimizer.payloads.update.view(result.update)
    # int2's scale is a sum, whose order may change its last bit.
    assert np.mean(np.all(update[0] == encode(codec, step)[0], axis=1)) >= (0.99 if name == "int2" else 1)
    moved = jax.jit(apply_update, static_argnums=2)(values, update, codec)
    assert np.asarray(moved).tobytes() == result.state.values.tobytes()
    assert result.checksum == int(checksum.checksum(moved, 0)) == checksum_of(result.state.values.data)


@pytest.mark.parametrize(("name", "merge"), [*((name, "rda") for name in CODECS), ("int4", "mean")])
def test_the_fused_kernel_computes_the_definition(name, merge):
    rng, codec, layout = np.random.default_rng(4), CODECS[name], Layout([Tensor("w", (200, 48), False)], 1)
    old = FragmentState(*(rng.normal(size=(3, layout.size)) * [[1], [0.1], [0.01]]).astype(np.float32))
    gradients = rng.normal(size=(3, 200, 48)) * [[[0.1]], [[0.03]], [[0.5]]]
    gradients[0, :8], gradients[:, 8:16] = 0, 0
    both = [merger_of(name, f"method.merge={merge}", f"method.fused_merge={x}", layout=layout) for x in (True, False)]
    payloads = [encoded(both[0], each) for each in gradients]
    ours, theirs = (each.merge(old, payloads, (0.2, 0.3, 0.5)) for each in both)
    fused, plain = ours.state, theirs.state
    np.testing.assert_allclose(fused.momentum, plain.momentum, atol=1e-6)
    # The order of a sum can tip a value over to the next level. The error carries that, so the two still add up.
    np.testing.assert_allclose(fused.values - fused.error, plain.values - plain.error, atol=2e-6)
    assert np.mean(np.abs(fused.values - plain.values) < 1e-6) > 0.99
    assert astuple(ours.sums) == pytest.approx(astuple(theirs.sums), rel=2e-5)
    moved = apply_update(old.values, both[1].payloads.update.view(theirs.update), codec)
    assert np.asarray(moved).tobytes() == plain.values.tobytes()


def test_a_merges_arrays_are_reused_only_once_nothing_refers_to_them():
    rng, optimizer = np.random.default_rng(3), merger_of("none")
    values, kept, addresses = np.zeros(LAYOUT.size, np.float32).data.cast("B"), [], set()
    for round in range(30):
        values = optimizer.step(0, values, (encoded(optimizer, rng.normal(size=LAYOUT.size)),)).state.values
        addresses.add(values.ctypes.data)
        if round == 5:
            kept = [
                (view, bytes(view))
                for view in (values[8:], optimizer.states[0].momentum[2:], optimizer.states[0].error.data)
            ]
    assert [bytes(view) == then for view, then in kept] == [True] * 3
    assert len(addresses) <= 9


def after_rounds(merger, count=3):
    rng, values = np.random.default_rng(0), np.zeros(LAYOUT.size, np.float32).data.cast("B")
    for _ in range(count):
        values = merger.step(0, values, (encoded(merger, rng.normal(size=LAYOUT.size)),)).state.values
    return values


def test_optax_as_a_plug_in_takes_the_built_in_optimizers_steps():
    sgd = "outer._target_=optax.sgd", "outer.learning_rate=0.7", "outer.momentum=0.9", "outer.nesterov=true"
    built_in = merger_of("none", "method.outer_lr=0.7", "method.outer_momentum=0.9")
    np.testing.assert_allclose(after_rounds(merger_of("none", *sgd)), after_rounds(built_in), atol=1e-5)


def test_a_plug_ins_state_of_any_types_goes_on_in_another_merger_unless_its_settings_change_it():
    adam = "outer._target_=optax.adam", "outer.learning_rate=0.1", "outer.mu_dtype=bfloat16"
    first, second, other = merger_of("int4", *adam), merger_of("int4", *adam), merger_of("int4", *adam[:2])
    after_rounds(first)
    state = first.states[0]
    job = [encoded(first, np.ones(LAYOUT.size))], [1.0]
    np.testing.assert_equal(second.merge(state, *job)[0], first.merge(state, *job)[0])
    assert not np.array_equal(
        second.merge(state._replace(momentum=None), *job)[0].values, first.merge(state, *job)[0].values
    )
    with pytest.raises(InputError, match="another state than the one that was saved"):
        other.merge(state, *job)


def test_a_step_that_is_not_finite_is_not_applied():
    merger = merger_of("int4", "outer._target_=optax.scale", "outer.step_size=3e38")
    with pytest.raises(DilocoError, match="not finite"):
        after_rounds(merger, count=1)
    assert not merger.states[0].error.any()


@pytest.mark.parametrize(
    "settings",
    [
        "int4",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("int2", "sparse", "int4 method.fused_merge=false")),
    ],
)
@pytest.mark.usefixtures("optimizing_compiler")
def test_shards_together_give_the_bits_of_the_whole(settings):
    layout = Layout([Tensor("w", (1501, 576), False), Tensor("table", (999, 200), True)], 1)
    whole, rng = merger_of(*settings.split(), layout=layout), np.random.default_rng(5)
    old = FragmentState(*rng.normal(size=(3, layout.size)).astype(np.float32))
    sent = [m.Contribution(0, 1, False, payload=encoded(whole, rng.normal(size=layout.size))) for _ in range(3)]
    expected, results = whole.merge(old, [each.payload for each in sent], weights := (0.2, 0.3, 0.5)), []
    for own in whole.payloads.by_shard(3):
        places = whole.payloads.portion.places(own.portion)
        state, new = (
            FragmentState(*(np.concatenate([x[at] for at in places]) for x in each)) for each in (old, expected.state)
        )
        payloads = [cut_piece(each, whole.payloads, own.portion).payload for each in sent]
        results.append(Merger(own, whole._spec, threads=1).merge(state, payloads, weights))
        np.testing.assert_equal(results[-1].state, new)
    assert sum(each.checksum for each in results) % 2**32 == expected.checksum
    assert astuple(sum((each.sums for each in results[1:]), results[0].sums)) == pytest.approx(
        astuple(expected.sums), rel=1e-4
    )
