import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from diloco_cli.algorithm import codecs
from diloco_cli.algorithm.checksum import checksum
from diloco_cli.algorithm.codecs import DENSE_CODECS as CODECS
from diloco_cli.algorithm.exactness import roundings
from diloco_cli.algorithm.fragments import BLOCK, Layout, Tensor
from diloco_cli.algorithm.payloads import PayloadFormat
from support.jitted_codecs import decode, encode

pytestmark = pytest.mark.usefixtures("optimizing_compiler")

GAUSSIAN = np.random.default_rng(0).normal(size=64 * BLOCK).astype(np.float32)
# The largest error, as a share of the block's largest magnitude: half a level, with room for the scale's rounding.
WORST_ERROR = {"int2": 1.0, "int4": 0.505 / 7, "int8": 0.505 / 127, "bf16": 2**-8, "none": 0}
AWKWARD = {
    "zeros": np.zeros(128, np.float32),
    "empty": np.zeros(0, np.float32),
    "scalar": np.float32(-0.25),
    "odd length": GAUSSIAN[:131],
    "outlier": np.r_[GAUSSIAN[:127], 1e9].astype(np.float32),
    "bf16": jnp.asarray(GAUSSIAN[:64], jnp.bfloat16),
    "denormal": np.full(64, 1e-42, np.float32),
}
every_codec = pytest.mark.parametrize("name", CODECS)


def format_of(codec):
    return PayloadFormat(codec, Layout([Tensor("w", GAUSSIAN.shape, False)], 1))


def assert_round_trips(name, values):
    flat = np.asarray(values, np.float32).reshape(-1)
    blocks = np.pad(flat, (0, -flat.size % BLOCK)).reshape(-1, BLOCK)
    packed = jax.device_get(encode(CODECS[name], values))
    decoded = np.asarray(decode(CODECS[name], packed))
    assert decoded.shape == blocks.shape
    assert np.all(np.abs(decoded - blocks) <= WORST_ERROR[name] * np.abs(blocks).max(axis=1, keepdims=True) + 1e-19)
    assert np.abs(decoded).max(initial=0) <= CODECS[name].peak(packed)


@every_codec
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_inputs_round_trip(name, case):
    assert_round_trips(name, AWKWARD[case])


@every_codec
@given(arrays(np.float32, 2 * BLOCK, elements=st.floats(-(2.0**40), 2.0**40, width=32)))
def test_any_input_round_trips(name, values):
    assert_round_trips(name, values)


@pytest.mark.parametrize(
    ("name", "bits", "error"), [("int2", 2.25, 0.36), ("int4", 4.25, 0.12), ("int8", 8.25, 0.007), ("bf16", 16, 0.002)]
)
def test_size_and_typical_error(name, bits, error):
    packed = encode(CODECS[name], GAUSSIAN)
    assert sum(each.nbytes for each in packed) == format_of(CODECS[name]).size
    assert 8 * format_of(CODECS[name]).size / GAUSSIAN.size == bits
    assert np.std(np.ravel(decode(CODECS[name], packed)) - GAUSSIAN) < error


@pytest.mark.parametrize("name", ["int2", "int4", "int8"])
def test_decoding_needs_no_rounding(name):
    """In float64 each value is a whole or half number of its scale, so no device can round it differently."""
    packed = encode(CODECS[name], GAUSSIAN)
    levels = np.asarray(decode(CODECS[name], packed), np.float64) / np.asarray(packed[1]).view(jnp.bfloat16).astype(
        float
    )
    assert np.array_equal(2 * levels, np.round(2 * levels))


def test_bf16_rounds_as_the_hardware_type_does():
    decoded = decode(CODECS["bf16"], encode(CODECS["bf16"], GAUSSIAN))
    assert np.array_equal(np.ravel(decoded), GAUSSIAN.astype(jnp.bfloat16).astype(np.float32))


@every_codec
def test_a_payload_of_nan_bits_has_no_finite_peak(name):
    form = format_of(CODECS[name])
    assert np.isnan(form.peak(memoryview(b"\xff" * form.size)))


@every_codec
def test_a_payload_holds_what_was_encoded(name):
    codec = CODECS[name]
    payload = (form := format_of(codec)).join([packed := encode(codec, GAUSSIAN)])
    assert np.array_equal(decode(codec, form.view(memoryview(bytes(payload)))), decode(codec, packed))


@pytest.mark.parametrize(("block", "keep", "bits"), [(256, 8, 0.4375), (1024, 16, 0.328125)])
def test_the_sparse_codec_sends_the_largest_of_each_block(block, keep, bits):
    codec, blocks = codecs.SparseCodec(block, keep), GAUSSIAN.reshape(-1, block)
    decoded = np.asarray(decode(codec, packed := encode(codec, GAUSSIAN)))
    is_large = np.abs(blocks) >= np.sort(np.abs(blocks))[:, [-keep]]
    assert np.array_equal(decoded != 0, is_large)
    assert np.abs(decoded - blocks)[is_large].max() <= WORST_ERROR["int4"] * np.abs(blocks).max()
    assert np.abs(decoded).max() <= (form := format_of(codec)).peak(form.join([packed]))
    assert 8 * form.size / GAUSSIAN.size == bits


@pytest.mark.parametrize("codec", [*CODECS.values(), codecs.SparseCodec(256, 8)], ids=repr)
def test_the_built_in_codecs_pass_the_test_of_exactness_that_plug_ins_get(codec):
    assert roundings(codec.decode, encode(codec, GAUSSIAN)) == []


def test_the_test_of_exactness_names_what_rounds():
    assert roundings(lambda x: jnp.where(x > 0, 4 * x, -x), GAUSSIAN) == []
    assert roundings(lambda x: jax.nn.relu(3 * x) / 7, GAUSSIAN) == ["mul", "div"]


def test_checksums_of_parts_add_up_and_ignore_zero_padding():
    rows = GAUSSIAN.reshape(-1, 32)
    parts = int(checksum(rows[:50], 0)) + int(checksum(np.pad(rows[50:], ((0, 7), (0, 0))), 50 * 32))
    assert parts % 2**32 == int(checksum(rows, 0))


def test_the_checksum_notices_any_flipped_bit_two_flipped_signs_and_swapped_rows():
    rows = GAUSSIAN[:256].reshape(8, 32)
    changed = [rows[::-1], rows * np.r_[-1, -1, np.ones(254)].reshape(8, 32).astype(np.float32)]
    for bit in range(32):
        changed.append(rows.copy())
        changed[-1].view(np.uint32)[3, 5] ^= 1 << bit
    assert checksum(rows, 0) not in [checksum(each, 0) for each in changed]


def test_a_denormal_is_flushed_on_its_bits_so_that_a_gpu_does_as_a_cpu():
    values = np.array([1e-39, -1e-45, 0.0, -0.0, 2.0**-126, -1.5, np.inf], np.float32)
    expected = np.array([0.0, -0.0, *values[2:]], np.float32)
    np.testing.assert_equal(
        np.asarray(jax.jit(codecs.flush_denormal)(values)).view(np.uint32), expected.view(np.uint32)
    )
