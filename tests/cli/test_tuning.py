"""Conversations and an adapter, through the command: from a file to a tuned model."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from diloco_cli import api
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.report import ranking
from support.chats import SPECIALS, TEMPLATES, chat_tokenizer, jsonl, questions, special_tokenizer, tool, turns
from support.command import NIMBLE, Background, diloco, events, in_process, merged_again, result_of, summary
from support.corpora import saved
from support.families import CONFIGS, random_checkpoint
from support.specs import make_spec
from support.tuning import tuning_job


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """With an island killed on the way, and then without the model that it started from."""
    root = tmp_path_factory.mktemp("tuning")
    paced = "train.epochs=2", "train.min_step_seconds=0.15", "failure.quorum=2", "failure.max_unsynced_periods=3"
    with Background.train(root / "run", *tuning_job(root), *paced) as live:
        live.until("round")  # so that the first round has the first steps of both islands
        live.until("step", island="island-1", step=10)
        os.kill(live.pid("island-1"), signal.SIGKILL)
        assert live.wait() == 0, live.output
    (root / "base").rename(root / "moved")
    return root / "run"


@pytest.mark.slow
def test_only_the_adapter_is_merged_and_a_restarted_island_has_the_same_base(run):
    plan = result_of("plan", f"init.source={run.with_name('moved')}", "adapter=lora")
    assert summary(run)["parameters"] == plan["trained_parameters"] < plan["parameters"] / 4
    assert all("_lora_" in name for name in api.parameters(run))
    assert events(run, "recovery")
    assert result_of("eval", run)["loss"] == pytest.approx(summary(run)["eval_loss"], rel=1e-4)
    last = [[s["loss"] for s in events(run, "step") if s["island"] == f"island-{n}"][-3:] for n in (0, 1)]
    assert np.max(last) < events(run, "step")[0]["loss"] / 2


@pytest.mark.slow
def test_a_round_weighs_islands_by_their_trained_tokens(run):
    first = next(each for each in events(run, "round") if len(each["islands"]) == 2)
    assert first["round"] < 3
    trained = [
        sum([s["tokens"] - s["untrained_tokens"] for s in events(run, "step") if s["island"] == name][:steps]) ** 2
        / steps
        for name, steps in zip(first["islands"], first["steps"], strict=True)
    ]
    assert first["weights"] == pytest.approx([each / sum(trained) for each in trained])


@pytest.mark.slow
def test_the_run_and_its_export_answer_through_the_template_and_stop(run, tmp_path):
    assert in_process("export", run, tmp_path / "out").returncode == 0
    asked = "--chat", "--prompt", questions(200)[-1][0], "--temperature=0"
    answer = result_of("sample", run, *asked)
    assert answer == result_of("sample", tmp_path / "out", *asked)
    assert (answer["text"][:3], answer["tokens"][-1]) == ("yes", SPECIALS.index("<|close|>"))
    assert answer["tokens"][-1] in json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert "no chat template. Name a Jinja file" in in_process("sample", run.with_name("moved"), *asked).stderr


@pytest.mark.slow
def test_the_adapter_is_exported_alone(run, tmp_path):
    assert in_process("export", run, tmp_path / "out", "--adapter").returncode == 0
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (8, 16, 7)
    tensors = safetensors.numpy.load_file(tmp_path / "out/adapter_model.safetensors")
    assert sum(each.size for each in tensors.values()) == summary(run)["parameters"]
    assert "has no adapter" in in_process("export", run.with_name("moved"), tmp_path / "no", "--adapter").stderr


@pytest.mark.slow
def test_another_base_is_refused_and_a_lost_one_is_copied_again(run, tmp_path):
    copy, source = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("wandb")), run.with_name("base")
    np.save(copy / "init/final_norm.npy", np.load(copy / "init/final_norm.npy") + 1)
    assert "holds another base model" in in_process("eval", copy).stderr
    refused = in_process("resume", copy, "train.epochs=3")
    assert (refused.returncode, "final_norm.npy does not match its checksum" in refused.stderr) == (2, True)
    shutil.rmtree(copy / "init")
    try:
        random_checkpoint(source, CONFIGS["llama3"] | {"num_hidden_layers": 2}, seed=1)
        assert "has changed since the run began" in in_process("eval", copy).stderr
        shutil.copytree(run.with_name("moved"), source, dirs_exist_ok=True)
        assert result_of("eval", copy) == result_of("eval", run)
    finally:
        shutil.rmtree(source)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train adapter=lora", "needs a trained model to adapt"),
        ("plan adapter=lora adapter.targets=[q_proj,wq]", "has wq, which is no projection of tiny. Use all, query,"),
        ("plan objective=dpo", "needs pairs of answers, and data=stdlib holds none"),
        ("plan data=preferences objective=next_token", "would learn the rejected answers too"),
        ("train dry_run=true objective=dpo", "needs pairs of answers"),
        ("plan adapter.rank=4", "has an effect only with adapter=lora"),
        ("plan data=chat train.epochs=2", "depends on the size of the data"),
        ("plan train.epochs=2 train.tokens=9", "train.epochs replaces it"),
        ("plan train.epochs=2 train.steps=9", "train.steps replaces it"),
        ("sample anything --system=Hi", "--system needs --chat"),
    ],
)
def test_a_mistake_is_named(command, cause, tmp_path):
    result = in_process(*command.split(), cwd=tmp_path)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


def test_a_budget_in_epochs_can_be_rehearsed_and_compared_before_the_data_is_read():
    specs = [make_spec(f"train.epochs={each}") for each in (1, 2)]
    assert list(ranking.caveats(specs, runs=[])) == ["Warning: the budgets differ in their epochs."]
    shrunk = make_spec("train.epochs=2", "adapter=lora", "+rehearse=cpu").run.shrunk
    assert {"adapter: lora -> none", "budget: 2 epochs -> 400,000 tokens"} <= set(shrunk)


@pytest.mark.slow
def test_the_run_replays_and_resumes_for_more_epochs(run, tmp_path):
    replayed = diloco("replay", run, f"run.dir={tmp_path}/again")
    assert summary(tmp_path / "again")["model_hash"] == summary(run)["model_hash"], replayed.stderr
    copy = shutil.copytree(run, tmp_path / "run")
    resumed = diloco("resume", copy, "train.epochs=2.5", "train.min_step_seconds=0")
    assert resumed.returncode == 0, resumed.stderr
    assert summary(copy)["tokens"] > 1.2 * summary(run)["tokens"]
    assert summary(copy)["eval_loss"] < 1.5 * summary(run)["eval_loss"]


@pytest.mark.slow
def test_islands_join_with_their_own_copy_of_the_base_unless_it_is_another(tmp_path):
    endless = "train.steps=1000000", "train.min_step_seconds=0.1", "topology.count=1"
    with Background.train(run := tmp_path / "run", *tuning_job(tmp_path), *endless, *NIMBLE) as live:
        address = live.until("syncer_started")["address"]
        live.until("checkpoint")
        with Background(run, "join", run):
            live.until("island_joined", island="island-1")
            merged_again(live, "island-0", "island-1")
        remote = (
            "island",
            "--name=island-1",
            f"--syncer={address}",
            "--secrets",
            run / "secrets",
            "--scratch",
            tmp_path / "s",
        )
        left = live.until("island_lost", island="island-1")
        with Background(run, *remote):
            live.until("island_joined", island="island-1", after=left["time"])
            merged_again(live, "island-0", "island-1")
        (norm,) = tmp_path.glob("s/init-*/final_norm.npy")
        np.save(norm, np.load(norm) + 1)
        refused = diloco(*remote)
    assert (refused.returncode, "holds another base model" in refused.stderr) == (2, True)


def test_the_command_that_prepare_suggests_keeps_the_model_and_the_adapter(tmp_path):
    hint = in_process("data", "prepare", *tuning_job(tmp_path)).stdout.rpartition("diloco train ")[2]
    spec = make_spec(*shlex.split(hint))
    assert (spec.data.name, spec.has_adapter, spec.init.source) == ("tokens", True, str(tmp_path / "base"))


@pytest.mark.parametrize("experiment", ["chat_lora", "smollm2"])
def test_the_experiments_for_pretrained_models_take_a_fleet(experiment, tmp_path):
    job = (
        f"+experiment={experiment}",
        "data.paths=mine",
        "data.tokenizer=bytes",
        f"init.source={random_checkpoint(tmp_path, CONFIGS['llama3'])}",
    )
    assert len(make_spec(*job).islands) == 2
    assert len(make_spec(*job, "topology=fleet", "topology.pools={mine:{count:3,accelerator:cpu-1}}").islands) == 3


def trained_virtually(directory, *job):
    result = in_process("train", f"run.dir={directory}", "platform=virtual", *job)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_base_learns_the_stop_that_it_never_saw_and_a_run_goes_on_from_its_adapter(tmp_path):
    job = tuning_job(tmp_path)
    stop = SPECIALS.index("<|close|>")
    tensors = safetensors.numpy.load_file(tmp_path / "base/model.safetensors")
    tensors["lm_head.weight"][300:] = tensors["lm_head.weight"][stop]
    safetensors.numpy.save_file(tensors, tmp_path / "base/model.safetensors")
    assert "trained too: <|close|>.\n" in trained_virtually(tmp_path / "run", *job, "train.epochs=4")
    assert in_process("export", tmp_path / "run", tmp_path / "adapter", "--adapter").returncode == 0
    for source in "run", "adapter":
        prompt = "--chat", "--prompt", questions(1)[0][0], "--max-tokens=30"
        last = [result_of("sample", tmp_path / source, *prompt, f"--seed={seed}")["tokens"][-1] for seed in range(3)]
        assert last == [stop] * 3

    further = f"init.source={tmp_path / 'adapter'}", "train.steps=1", "optimizer.lr=1e-9"
    trained_virtually(tmp_path / "further", *job, *further)
    assert summary(tmp_path / "further")["eval_loss"] == pytest.approx(summary(tmp_path / "run")["eval_loss"], rel=1e-4)
    assert in_process("export", tmp_path / "further", tmp_path / "second", "--adapter").returncode == 0
    assert json.loads((tmp_path / "second/adapter_config.json").read_text())["base_model_name_or_path"] is None


@pytest.mark.slow
def test_padding_is_no_part_of_the_balance_loss(tmp_path):
    base = chat_tokenizer(random_checkpoint(tmp_path / "base", CONFIGS["mixtral"] | {"num_hidden_layers": 1}), "llama3")
    files = [jsonl(tmp_path / f"{name}.jsonl", [turns("Where does Ada live?", name)]) for name in ("Oslo", "Fez")]
    job = "data=chat", f"init.source={base}", f"data.paths={files[0]}", f"data.eval_paths={files[1]}", "train.steps=1"
    steps = []
    for length in 64, 128:
        sizes = f"train.seq_len={length}", "train.batch_size=1", "topology.count=1"
        trained_virtually(tmp_path / str(length), *job, *sizes, "wandb.mode=disabled")
        steps.append([events(tmp_path / str(length), "step")[0][key] for key in ("balance_loss", "busiest_expert")])
    assert steps[0] == pytest.approx(steps[1], rel=1e-5)


def test_sample_gives_the_template_its_tools_or_says_that_it_takes_none(tmp_path):
    model = special_tokenizer(random_checkpoint(tmp_path, CONFIGS["llama2"] | {"num_hidden_layers": 1}))
    tools = saved(tmp_path, json.dumps([tool("tide", "port")]), "tools.json")
    command = "sample", model, "--chat", "--prompt=When?", "--max-tokens=0", "--tools", tools, "--template"
    prompt = result_of(*command, Path(__file__).parents[2] / "docs/examples/chatml.jinja")["prompt_tokens"]
    assert json.dumps(tool("tide", "port")["function"]) in Tokenizer.load(str(model)).decode(prompt)
    refusal = in_process(*command, saved(tmp_path, TEMPLATES["qwen"], "plain.jinja")).stderr
    assert "leaves out the tools of the record. Name a template that writes it with --template" in " ".join(
        refusal.split()
    )
