"""Models by their names, against a hub on loopback."""

import numpy as np
import pytest

from diloco_cli.data import hub as hub_files
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from diloco_cli.launch.preparation.preflight import check_new_run
from diloco_cli.store.paths import location_of
from diloco_cli.weights.initial import InitialModel
from diloco_cli.weights.source import load, open_source, stage_source
from support.families import CONFIGS, random_checkpoint
from support.gemma3_fixture import checkpoint
from support.hub import REPOSITORY, Hub
from support.specs import compose_afresh


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.fixture
def with_a_template(hub, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    for name, content in Tokenizer.load("bytes").as_files().items():
        (folder / name).write_bytes(content)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    hub.push(folder)


def test_all_files_come_from_one_commit_which_the_run_records(hub, tmp_path):
    for seed, name in enumerate(["first", "second"]):
        random_checkpoint(tmp_path / name, CONFIGS["llama3"], seed=seed)
    expected = load(open_source(str(tmp_path / "first")))
    commit = hub.push(tmp_path / "first")
    source = open_source(REPOSITORY)
    spec = check_new_run(compose_afresh(f"init.source={REPOSITORY}", "data=synthetic", "data.tokenizer=bytes")).spec
    assert spec.init.commits == ((REPOSITORY, commit),)

    hub.push(tmp_path / "second")
    np.testing.assert_equal(load(source), expected)
    hub.forget()
    stage_source(spec, location_of(tmp_path / "staged"))
    staged = InitialModel(location_of(tmp_path / "staged"), spec)
    np.testing.assert_equal({name: np.array(staged.read(name)) for name in expected}, expected)


def test_an_outage_is_not_taken_for_a_model_without_a_template(hub, with_a_template):
    hub.is_out_for = lambda path: "chat_template" in path
    with pytest.raises(InputError, match=r"cannot be asked for chat_template\.jinja of someone/model.*Try again"):
        Tokenizer.load(REPOSITORY)

    hub.is_out_for = lambda path: False
    assert Tokenizer.load(REPOSITORY).chat_template == "{{ messages }}"
    hub.is_out_for = lambda path: True
    hub.forget()
    assert Tokenizer.load(REPOSITORY).chat_template == "{{ messages }}", "the cache knows all that is needed"


def test_an_outage_is_not_taken_for_the_end_of_a_models_files(hub, with_a_template):
    hub_files.fetch(REPOSITORY, "tokenizer.json")
    hub.is_out_for = lambda path: True
    with pytest.raises(InputError, match=r"The files of someone/model cannot be read.*Try again"):
        hub_files.read_matching(REPOSITORY, ["chat_template.*"])
    hub.is_out_for = lambda path: False
    assert hub_files.read_matching(REPOSITORY, ["chat_template.*"]) == {"chat_template.jinja": b"{{ messages }}"}


def test_an_outage_is_not_taken_for_a_model_without_an_adapter(hub, tmp_path):
    checkpoint(tmp_path / "files")
    hub.push(tmp_path / "files")
    hub.is_out_for = lambda path: "adapter_config" in path
    with pytest.raises(InputError, match="Hugging Face hub"):
        open_source(REPOSITORY)
