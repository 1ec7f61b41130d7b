import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.algorithm.fragments import BLOCK, Layout, Tensor
from diloco_cli.spec.abstract_model import AbstractModel
from support.specs import make_spec

PARAMETERS = {
    "tiny": 124_096,
    "small": 4_068_096,
    "gemma3_270m": 268_098_176,
    "gemma3_1b": 999_885_952,
    "gemma3_4b": 3_880_099_328,
    "gemma3_12b": 11_765_788_416,
    "gemma3_27b": 27_009_002_240,
}


@pytest.mark.parametrize("model", PARAMETERS)
def test_every_shipped_model_has_its_published_size_and_balanced_fragments(model):
    weights = AbstractModel(make_spec(f"model={model}").model.architecture(), "float32").weights
    layout = Layout.of(weights, 24)
    assert sum(layout.parameters) == sum(math.prod(weight.shape) for weight in weights) == PARAMETERS[model]
    mean = PARAMETERS[model] / 24
    assert max(layout.parameters) < 1.01 * mean
    assert layout.size < (1.15 if model == "tiny" else 1.02) * mean


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 9), max_size=4), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 30),
)
def test_every_value_is_in_exactly_one_place(shapes, count):
    layout = Layout([Tensor(f"t{i}", tuple(shape), embedding) for i, (shape, embedding) in enumerate(shapes)], count)
    places = np.arange(count * layout.size, dtype=np.float32).reshape(count, layout.size)
    tensors = layout.assemble(list(places))
    assert {name: tensor.shape for name, tensor in tensors.items()} == {t.name: t.shape for t in layout.tensors}
    used = np.concatenate([tensor.reshape(-1) for tensor in tensors.values()])
    assert len(set(used)) == len(used) == sum(layout.parameters)
    assert all(group.size % BLOCK == 0 for group in layout.groups)
