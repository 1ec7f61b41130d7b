"""Requests that are packed side by side get the answers that each would get alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.tasks import trees
from diloco_cli.inference.tasks.answering import Answerer
from diloco_cli.inference.tasks.task_model import TaskModel
from diloco_cli.spec.topology import Mesh
from diloco_cli.train.multihost import Hosts
from diloco_cli.train.sharding import sharding
from diloco_cli.weights.source import open_source
from support.families import CONFIGS, TOKENS, logits, random_checkpoint

CONTEXT = 24


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=6), min_size=1, max_size=9))
def test_each_target_sees_exactly_its_own_request_and_what_is_shared_is_there_once(sequences):
    requests = {number: trees.Request(tokens, len(tokens) - 1) for number, tokens in enumerate(sequences)}
    found = []
    for tree in trees.packed(requests, length=8):
        assert len(tree.tokens) == len(tree.depths) == len(tree.ends) == 8
        for place, token, number in tree.targets:
            seen = [earlier for earlier in range(place + 1) if place < tree.ends[earlier]]
            assert [tree.depths[earlier] for earlier in seen] == list(range(len(seen)))
            found.append((number, [*(tree.tokens[earlier] for earlier in seen), token]))
    ends = ((number, end) for number, tokens in enumerate(sequences) for end in range(2, len(tokens) + 1))
    assert sorted(found) == sorted((number, sequences[number][:end]) for number, end in ends)

    (whole,) = trees.packed(requests, length=64)
    prefixes = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens))}
    assert len({target.place for target in whole.targets}) == len(prefixes)


@pytest.mark.parametrize(
    ("family", "axes"),
    [
        ("mistral", {}),
        pytest.param("gpt2", {"fsdp": 2}, marks=pytest.mark.slow),
        pytest.param("gemma4-experts", {"expert": 2, "context": 2, "tensor": 2}, marks=pytest.mark.slow),
    ],
)
def test_likelihoods_and_greedy_answers_are_those_of_the_plain_model(family, axes, tmp_path):
    source = open_source(str(random_checkpoint(tmp_path / "model", CONFIGS[family])))
    abstract_model, params = load_model(source, "float32")
    sizes = Mesh.of(**axes).sizes
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: Mesh.of(**axes).fixed_devices], [*sizes.values()]), [*sizes])
    model = TaskModel(abstract_model, mesh, Hosts(1))
    model.params = {
        w.name: jax.device_put(params[w.name], sharding(mesh, w.axes_on(sizes))) for w in abstract_model.weights
    }
    answerer = Answerer(model, CONTEXT)

    first, second = TOKENS.tolist()
    prompts = first[:9], second[:2], second[:14]
    answers = answerer.continuations(prompts, 6, temperature=0, is_finished=lambda tokens: False)
    pairs = [*zip(prompts, answers, strict=True), (first[:9], second[:8]), (first[:12], first[12:])]
    rows = np.array([(context + continuation + [0] * CONTEXT)[:CONTEXT] for context, continuation in pairs])
    log_probs = np.asarray(jax.nn.log_softmax(logits(source.model.architecture(), jax.device_get(params), rows)))
    found = answerer.likelihoods(pairs)
    for number, (context, continuation) in enumerate(pairs):
        of_continuation = log_probs[number, len(context) - 1 :][: len(continuation)]
        assert found[number][0] == pytest.approx(
            of_continuation[range(len(continuation)), continuation].sum(), abs=1e-3
        )
        assert (of_continuation.argmax(axis=1).tolist() == continuation) == found[number][1] == (number < len(prompts))

    assert answerer.warning is None
    answerer.likelihoods([([1] * CONTEXT, [2]), ([1] * CONTEXT, [2, 3]), ([1], [2] * 2 * CONTEXT)])
    assert answerer.warning.startswith("1 of the tasks' prompts lost their beginning")


def test_tokens_are_drawn_from_the_softmax_at_the_temperature(tmp_path):
    source = open_source(str(random_checkpoint(tmp_path / "model", CONFIGS["mistral"])))
    loaded = load_model(source, "float32")
    prompt, draws = TOKENS[0, :3].tolist(), 3200
    logits_V = logits(source.model.architecture(), jax.device_get(loaded.params), np.array([prompt]))[0, -1]
    answerer = Answerer(TaskModel.on_one_device(loaded), CONTEXT)

    def shares(temperature, count):
        answers = answerer.continuations([prompt] * count, 1, temperature, is_finished=lambda tokens: False)
        return np.bincount(np.ravel(answers), minlength=len(logits_V)) / count

    temperature = float(logits_V.std()) / 3
    expected = np.asarray(jax.nn.softmax(logits_V / temperature))
    assert 0.1 < expected.max() < 0.9
    assert shares(temperature, draws) == pytest.approx(expected, abs=0.03)
    assert shares(1e-30, 32)[logits_V.argmax()] == 1
