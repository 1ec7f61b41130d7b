"""Settings as people type them, and config files as they write them."""

import json

import pytest

from diloco_cli.cli.config.catalogue import option_files
from diloco_cli.cli.config.compose import amend_config, compose_spec
from diloco_cli.cli.config.sweep_space import composed_points
from diloco_cli.cli.main import parse
from diloco_cli.errors import InputError
from support.command import diloco, in_process
from support.corpora import saved
from support.specs import compose_afresh


def experiment(folder, text, name="mine.yaml"):
    saved(folder, f"# @package _global_\n{text}\n", f"experiment/{name}")
    return folder


def composed(folder, text):
    return compose_spec(["+experiment=mine"], experiment(folder, text), needed=())


@pytest.mark.parametrize(
    "typed", ["20261226_1630", "3.10", "007", "1e5", "True", "no", "1:30:00", "0x1F", "2026-12-26"]
)
def test_a_key_that_holds_text_keeps_it_as_typed(typed, tmp_path):
    assert compose_afresh(f"run.name={typed}").run.name == typed
    assert composed(tmp_path, f"run:\n  name: {typed}  # é\nwandb.group: {typed}").run.name == typed
    config = compose_afresh().model_dump(mode="json")
    amend_config(config, [f"run.name={typed}"], None)
    assert config["run"]["name"] == typed


def test_so_do_lists_mappings_sweeps_and_the_site_config(tmp_path, monkeypatch):
    assert compose_afresh("data=text", "data.paths=[01, 'a,02',1.50]").data.paths == ("01", "a,02", "1.50")
    assert compose_afresh("run.name=null", "seed=1_0").flattened().items() >= {"run.name": None, "seed": 10}.items()
    points = composed_points(parse("plan", ["-m", "run.name=3.1,3.10"]))
    assert [each.spec.run.name for each in points] == ["3.1", "3.10"]
    monkeypatch.setenv("DILOCO_SITE", str(saved(tmp_path, "runs: 2026_01\ngke:\n  env: {C: 010}", "site.yaml")))
    spec = compose_spec(["platform=gke", "platform.env={A:1.10}", "platform.env.B=true", "run.name=a"], needed=())
    assert (spec.platform.env, spec.run.dir) == ({"A": "1.10", "B": "true", "C": "010"}, "2026_01/a")


def test_a_comment_may_stand_above_the_package_line(tmp_path):
    saved(tmp_path, "# Zoë's\n\n---\n# @package _global_\nseed: 5", "experiment/mine.yaml")
    assert compose_spec(["+experiment=mine"], tmp_path).seed == 5


def test_a_dotted_key_in_a_file_means_what_it_does_on_the_command_line(tmp_path):
    spec = composed(tmp_path, "optimizer.lr: 1e-4\noptimizer:\n  b1: 0.5\nfailure:\n  stragglers.action: none")
    assert (spec.optimizer.lr, spec.optimizer.b1, spec.failure.stragglers.action) == (1e-4, 0.5, "none")
    with pytest.raises(InputError, match=r"optimiser\.rate is not a key\. Did you mean optimizer"):
        composed(tmp_path, "optimiser.rate: 1")
    with pytest.raises(InputError, match=r"sets optimizer\.lr twice"):
        composed(tmp_path, "optimizer.lr: 1e-4\noptimizer:\n  lr: 2e-4")


def test_an_environment_variable_means_what_it_would_if_it_were_typed(tmp_path, monkeypatch):
    for name, value in {"TOKENS": "1e6", "SCAN": "true", "STEPS": "null"}.items():
        monkeypatch.setenv(name, value)
    text = "train.tokens: ${oc.env:TOKENS}\ntrain.steps: ${oc.env:STEPS}\nmodel.scan: ${oc.env:SCAN}"
    spec = composed(tmp_path, text + "\nrun.name: ${oc.env:TOKENS}\nplatform.compile_cache: ${oc.env:STEPS}")
    assert spec.compile_cache is None
    assert (spec.budget, spec.model.settings["scan"], spec.run.name) == (10**6, True, "1e6")


def test_hydras_own_values_resolve_in_single_runs_sweeps_and_stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = composed(tmp_path, "run:\n  dir: ${hydra:runtime.cwd}/here\n  name: ${hydra:runtime.choices.model}")
    assert (spec.run.dir, spec.run.name) == (f"{tmp_path}/here", "tiny")
    experiment(tmp_path, "seed: ${hydra:job.num}\nrun.name: ${hydra:job.override_dirname}")
    points = composed_points(parse("plan", ["-m", "-cd", ".", "+experiment=mine", "eval.count=5,6"]))
    assert [(each.spec.seed, each.spec.run.name) for each in points] == [
        (number, f"eval.count={number + 5},+experiment=mine") for number in (0, 1)
    ]
    config = spec.model_dump(mode="json")
    amend_config(config, ["data.cache=${hydra:runtime.cwd}/cache"], None)
    assert config["data"]["cache"] == f"{tmp_path}/cache"


def test_hydras_search_path_adds_folders_and_packages(tmp_path, monkeypatch):
    experiment(tmp_path / "first", "seed: 1")
    experiment(experiment(tmp_path / "shared_configs", "seed: 2"), "seed: 3", "other.yaml")
    saved(tmp_path, "", "shared_configs/__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    search_path = f"hydra.searchpath=[file://{tmp_path}/first,pkg://shared_configs]"
    assert [compose_spec([search_path, f"+experiment={name}"]).seed for name in ("mine", "other")] == [1, 3]
    assert len(json.loads(in_process("plan", "-m", search_path, "+experiment=mine,other", "--json").stdout)) == 2
    saved(tmp_path, "defaults: [config, _self_]\nhydra.searchpath: [pkg://shared_configs]", "first/top.yaml")
    assert compose_spec(["+experiment=other"], tmp_path / "first", "top").seed == 3
    with pytest.raises(InputError, match="absent is not a directory"):
        compose_spec(["hydra.searchpath=[absent]"])


@pytest.mark.parametrize("ending", [".yaml", ".yml", ".YAML", ".yaml.txt"])
def test_a_users_file_replaces_the_packaged_one_of_its_name(ending, tmp_path):
    experiment(tmp_path, "seed: 7", f"sharded{ending}")
    spec = compose_spec(["+experiment=sharded"], tmp_path)
    assert (spec.seed, spec.budget) == (7, compose_afresh().budget)
    assert option_files(tmp_path)["experiment"]["sharded"].parent.parent == tmp_path
    assert compose_spec(["+experiment=sharded", f"hydra.searchpath=[{tmp_path}]"]).seed == 7


def test_a_file_that_names_itself_extends_the_packaged_one(tmp_path):
    saved(tmp_path, "defaults: [adamw, _self_]\nlr: 0.125", "optimizer/adamw.yml")
    saved(tmp_path, "defaults: [config, _self_]\nseed: 7", "config.yaml")
    experiment(tmp_path, "defaults: [sharded, _self_]\ntopology.count: 3", "sharded.yaml")
    spec = compose_spec(["+experiment=sharded", "optimizer=adamw"], tmp_path)
    assert spec == compose_afresh(
        "+experiment=sharded", "optimizer=adamw", "optimizer.lr=0.125", "seed=7", "topology.count=3"
    )
    assert "  lr: 0.125\n" in in_process("train", "-cd", tmp_path, "optimizer=adamw", "--cfg", "job").stdout


def test_two_files_of_one_name_and_a_top_file_with_no_defaults_are_refused(tmp_path):
    experiment(experiment(tmp_path, "seed: 1"), "seed: 2", "mine.yml")
    with pytest.raises(InputError, match=r"mine\.yml are both the config experiment/mine\. Keep one"):
        compose_spec(["+experiment=mine"], tmp_path)
    saved(tmp_path, "seed: 1", "config.yaml")
    with pytest.raises(InputError, match=r"put `defaults: \[config, _self_\]` into it"):
        compose_spec([], tmp_path)


def test_the_printed_config_agrees(tmp_path):
    arguments = "-cd", experiment(tmp_path, "optimizer.lr: 0.125"), "+experiment=mine", "run.dir=20261226_1630"
    printed = diloco("train", *arguments, "--cfg", "job").stdout
    assert "  dir: '20261226_1630'\n" in printed
    assert "  lr: 0.125\n" in printed
