"""A quantized base: its error, its size, and that the devices compute with the very values that an export has."""

import numpy as np
import pytest

from diloco_cli.errors import InputError
from diloco_cli.spec.abstract_model import AbstractModel
from diloco_cli.spec.weights import arrays_of
from diloco_cli.store.paths import location_of
from diloco_cli.train.kernels import expansion
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.quantizing import expanded, quantized
from diloco_cli.weights.source import open_source, stage_source
from support.families import CONFIGS, logits, random_checkpoint
from support.specs import make_spec

SLOW = [pytest.param(name, "nf4", marks=pytest.mark.slow) for name in ("gpt2", "gemma3", "mixtral", "gemma4-experts")]


@pytest.mark.parametrize(("dtype", "most_error"), [("nf4", 0.082), ("int8", 0.006)])
def test_the_error_is_small_and_the_devices_expand_to_the_same_bits(dtype, most_error):
    values = np.random.default_rng(0).normal(size=(700, 96)).astype("f4") * np.logspace(-6, 3, 700, dtype="f4")[:, None]
    values[5] = 0
    codes, scales = quantized(values, dtype)
    on_host = expanded(codes, scales)
    errors = np.delete(on_host - values, 5, axis=0) / np.delete(values, 5, axis=0).std(axis=1, keepdims=True)
    assert np.sqrt(np.mean(errors**2)) < most_error
    assert not on_host[5].any()
    np.testing.assert_array_equal(expansion.expanded(codes, scales, np.float32), on_host)
    np.testing.assert_array_equal(quantized(values[300:], dtype)[0], codes[300:])


def test_nf4_takes_nine_sixteenths_of_a_byte_in_the_projections():
    weights = make_spec("model=llama3_8b", "adapter=lora", "adapter.base_dtype=nf4").weights()
    projections = [weight for weight in weights if weight.quantized_as]
    assert len(projections) == 7
    assert sum(weight.bytes for weight in projections) / sum(weight.size for weight in projections) == 9 / 16


def test_a_layer_may_not_keep_its_expanded_weights():
    with pytest.raises(InputError, match=r"train\.remat=none would keep every layer"):
        make_spec("adapter=lora", "adapter.base_dtype=int8", "train.remat=none")


@pytest.mark.parametrize(("name", "dtype"), [("llama3", "int8"), *SLOW])
def test_a_mesh_computes_with_the_expanded_weights(tmp_path, name, dtype):
    base = random_checkpoint(tmp_path / "base", CONFIGS[name])
    spec = make_spec(
        f"init.source={base}", "data.tokenizer=bytes", "adapter=lora", f"adapter.base_dtype={dtype}", "train.seq_len=32"
    )
    initial = InitialModel(location_of(tmp_path / "init"), spec)
    stage_source(spec, initial.folder)
    architecture = open_source(str(base)).model.model_copy(update={"scan": name != "gpt2"}).architecture()
    params = {array.name: initial.read(array.name) for array in arrays_of(initial.weights.values())}
    params |= AbstractModel(architecture, "float32", spec.adapter).initialize(0)
    plain = {
        name: np.reshape([matrix for _, matrix in initial.matrices(name)], weight.shape)
        for name, weight in initial.weights.items()
    }
    found = logits(architecture, params, adapter=spec.adapter, fsdp=2, tensor=2)
    np.testing.assert_allclose(found, logits(architecture, plain), atol=2e-4)
