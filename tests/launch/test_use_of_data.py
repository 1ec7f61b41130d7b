"""What a launch makes of a corpus that is short, or that has duplicates, and what `eval` makes of one that grew."""

import json

import pytest

from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.opening import prepare, reopen
from diloco_cli.store.directory import RunDirectory
from support.command import QUICK, in_process, train
from support.corpora import DOCUMENTS, saved
from support.specs import make_spec

ON_A_GPU = "platform=manual", "topology=one_gpu"


def records(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def launch(tmp_path):
    """Prepares a run on a text of 50,000 tokens."""
    text = saved(tmp_path, "".join(DOCUMENTS))

    def launched(*overrides):
        return prepare(make_spec("data=text", f"data.paths={text}", f"run.dir={tmp_path}/run", *overrides))

    return launched


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*ON_A_GPU, "train.tokens=2e6"), r"train\.tokens=2000000 makes 41\.2 passes .* train\.epochs .* 41\.17 keeps"),
        ((*ON_A_GPU, "train.steps=9999"), r"train\.steps=9999 makes .* 485,760 tokens or fewer"),
        (("platform=manual", "model.layers=400", "train.tokens=2e6"), "passes"),
    ],
    ids=["tokens", "steps", "a large model on CPUs"],
)
def test_many_passes_are_refused(launch, overrides, message, tmp_path):
    with pytest.raises(InputError, match=message):
        launch(*overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "overrides",
    [(*ON_A_GPU, "train.tokens=4e5"), (*ON_A_GPU, "train.epochs=60"), ("platform=manual", "train.tokens=2e6")],
    ids=["few", "asked for", "the toy"],
)
def test_other_runs_may_repeat_their_text_and_any_stored_run_may(launch, overrides):
    run, spec, introduction = launch(*overrides)
    assert "so the text repeats" in introduction[-1]
    longer = spec.with_values("train", tokens=10**8, epochs=None)
    assert reopen(run, longer, keep_tokens=False, commit=lambda: None)[0].budget == 10**8


def test_a_resume_keeps_the_sample_that_has_no_copies(tmp_path):
    text = saved(tmp_path, records(DOCUMENTS + DOCUMENTS[::2]), "a.jsonl")
    job = "platform=manual", "data=text", f"data.paths={text}", "data.held_out=0.2", f"run.dir={tmp_path}/run"
    run, _, introduction = prepare(make_spec(*job))
    assert "since a copy is trained on" in "".join(introduction)
    sample = run.read_held_out().tolist()
    reopen(run, RunDirectory(run.path).read_spec(), keep_tokens=False, commit=lambda: None)
    assert run.read_held_out().tolist() == sample


@pytest.mark.slow
def test_the_held_out_part_of_a_corpus_that_grew_is_not_evaluated_on(tmp_path):
    corpus = saved(tmp_path, records(DOCUMENTS), "corpus/a.jsonl").parent
    result = train(tmp_path / "run", *QUICK, "platform=virtual", "train.steps=2", "data=text", f"data.paths={corpus}")
    named = "eval", tmp_path / "run", f"data.paths={corpus}", "--json"
    assert json.loads(in_process(*named, "--held-out").stdout)["loss"] == pytest.approx(result["eval_loss"], abs=1e-4)
    saved(tmp_path, records(map(str.upper, DOCUMENTS)), "corpus/b.jsonl")
    for arguments in (*named, "--held-out"), ("eval", tmp_path / "run", f"data.cache={tmp_path}/tokens"):
        refused = in_process(*arguments)
        assert (refused.returncode, "may be text that it trained on" in refused.stderr) == (2, True)
    assert in_process(*named).returncode == 0
