"""From a corpus to a model that is evaluated, sampled, exported and trained on."""

import json
import math
import shutil
from pathlib import Path

import pytest

from support.command import QUICK, diloco, events, in_process, result_of, summary, train
from support.corpora import DOCUMENTS, saved, trained_tokenizer

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
ANY_MODEL = tuple(each for each in QUICK if not each.startswith("model."))


def as_json(*arguments, **settings):
    result = diloco(*arguments, "--json", **settings)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its text, its tokenizer and its prepared tokens are gone."""
    root = tmp_path_factory.mktemp("models")
    saved(root, "".join(json.dumps({"body": each}) + "\n" for each in DOCUMENTS), "in/text.jsonl")
    trained_tokenizer(root / "in/tokenizer.json")
    data = "data=text", "data.paths=in/text.jsonl", "data.field=body", "data.tokenizer=in", "data.cache=in/cache"
    refused = diloco("train", *data, cwd=root)
    assert (refused.returncode, "has 300 tokens. Use model.vocab_size=384" in refused.stderr) == (2, True)
    result = diloco("train", "run.dir=run", *QUICK, *data, "model.vocab_size=384", "train.steps=100", cwd=root)
    assert result.stdout.count("it now repeats") == 1, result.stdout + result.stderr
    shutil.rmtree(root / "in")
    assert diloco("export", root / "run", root / "export").returncode == 0
    return root / "run"


def test_eval_needs_only_the_run_and_gives_its_held_out_loss(run):
    result = as_json("eval", run)
    assert result["loss"] == pytest.approx(summary(run)["eval_loss"], abs=1e-5)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["bytes"] > 2 * result["tokens"]
    assert "text that the run trained on" in diloco("eval", run, "data.held_out=0.1").stderr


def test_an_export_is_evaluated_on_all_of_a_text_that_is_named(run, tmp_path):
    text = saved(tmp_path, "el árbol da sombra, y el río suena.\n" * 50)
    result = as_json("eval", run.with_name("export"), "data=text", f"data.paths={text}", "train.seq_len=1")
    assert result["bytes"] == text.stat().st_size
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * result["tokens"] / result["bytes"] / math.log(2))


def test_sample_goes_on_with_the_text_that_was_learned(run):
    options = "--prompt=Document 3: el árbol", "--temperature=0", "--max-tokens=20"
    assert as_json("sample", run, *options)["text"].startswith(" da sombra, y el río")
    assert diloco("sample", run.with_name("export"), *options).stdout.startswith("Document 3: el árbol da sombra")


def test_many_prompts_get_the_greedy_answers_that_each_gets_alone(run, tmp_path):
    options = "--temperature=0", "--max-tokens=9"
    texts = "Document 3: el árbol", "D"
    alone = [result_of("sample", run, f"--prompt={text}", *options) for text in texts]
    file = saved(tmp_path, f'\ufeff{{"prompt": "{texts[0]}"}}\r\n\r\n"{texts[1]}"\r\n', "prompts.jsonl")
    together = in_process("sample", run, "--prompts", file, *options).stdout
    assert list(map(json.loads, together.splitlines())) == alone


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no prompt"),
        ("Once upon", "line 1: invalid JSON"),
        ('"a"\n{"text": "b"}', "line 2: a prompt"),
    ],
)
def test_a_bad_file_of_prompts_is_refused_with_its_cause(run, tmp_path, content, cause):
    result = in_process("sample", run, "--prompts", saved(tmp_path, content, "prompts.jsonl"))
    assert (result.returncode, cause in result.stderr) == (2, True)


@pytest.mark.parametrize("source", ["run", "export"])
def test_a_run_starts_from_a_source_and_takes_its_model_and_tokenizer(source, run, tmp_path):
    text = saved(tmp_path, "".join(DOCUMENTS))
    overrides = f"init.source={run.with_name(source)}", "data=text", f"data.paths={text}", "train.steps=3"
    sharded = ("topology.count=1", "mesh.fsdp=2", "mesh.tensor=2") if source == "export" else ()
    train(tmp_path / "next", *ANY_MODEL, *overrides, *sharded)
    assert events(tmp_path / "next", "step")[0]["loss"] < events(run, "step")[0]["loss"] / 4
    assert not (tmp_path / "next/init").exists()
    if source == "export":
        text.write_text("Other text. " * 999)
        refused = diloco("resume", tmp_path / "next", "train.steps=6")
        assert (refused.returncode, "have changed" in refused.stderr) == (2, True)
        assert diloco("resume", tmp_path / "next", "train.steps=6", "--keep-tokens").returncode == 0


def test_a_model_of_ones_own_is_trained_sampled_exported_and_imported_as_the_guide_says(tmp_path):
    here = {"PYTHONPATH": str(EXAMPLES), "PYTHONDONTWRITEBYTECODE": "1"}
    result = train(tmp_path, f"--config-dir={EXAMPLES}", "model=gru", *ANY_MODEL, "train.steps=200", **here)
    assert result["eval_loss"] < 2.8
    options = "--temperature=0", "--max-tokens=4"
    whole = as_json("sample", tmp_path, "--prompt=def", *options, **here)
    prompt = f"--prompt=def{whole['text'][:3]}"
    assert as_json("sample", tmp_path, prompt, *options, **here)["tokens"][0] == whole["tokens"][3]
    out = tmp_path / "out"
    assert diloco("export", tmp_path, out, **here).returncode == 0
    assert "model_type is gru" in diloco("sample", out, **here).stderr
    assert as_json("sample", out, "--architecture=gru.GruConfig", "--prompt=def", *options, **here) == whole
    job = f"--config-dir={EXAMPLES}", "model=gru", *ANY_MODEL, f"init.source={out}", "train.steps=2"
    assert train(tmp_path / "next", *job, **here)["eval_loss"] < 2.9


def test_gpt2_with_its_odd_vocabulary_trains_sharded_from_scratch_and_its_export_scores_the_same(tmp_path):
    model = "model=gpt2", "model.layers=2", "model.width=32", "model.mlp_width=64", "model.vocab_size=257"
    heads = "model.heads=2", "model.kv_heads=2", "model.head_size=16"
    mesh = "topology.count=1", "mesh.fsdp=2", "mesh.tensor=2", "optimizer.state_dtype=bfloat16"
    result = train(tmp_path / "run", *model, *heads, *ANY_MODEL, *mesh, "train.steps=40")
    assert result["eval_loss"] < 4
    assert in_process("export", tmp_path / "run", tmp_path / "out").returncode == 0
    text = "data=text", f"data.paths={saved(tmp_path, DOCUMENTS[6])}", "train.seq_len=16"
    scores = [in_process("eval", tmp_path / each, *text, "--json").stdout for each in ("run", "out")]
    assert json.loads(scores[0])["loss"] == json.loads(scores[1])["loss"] < 6
