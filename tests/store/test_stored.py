"""What earlier versions stored still opens, resumes and reports. See make_fixture.py."""

import json
import os
import sys
import tarfile

import pytest

from diloco_cli import api
from diloco_cli.algorithm.fragments import Layout
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.data.chat import marks
from diloco_cli.data.shards import TokenShards
from diloco_cli.island.saved_anchors import SavedAnchors
from diloco_cli.report.webhook import Webhook
from diloco_cli.spec.migrations import SPEC_FORMAT
from diloco_cli.store.cache_use import recorded_sources
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.checkpointing.saved_model import model_hash
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.digest import RunFollower
from diloco_cli.store.leave_requests import LeaveRequests
from diloco_cli.store.sweep import SweepDirectory
from diloco_cli.transport.sizes import Sizes
from support.command import diloco, edited_copy, events, in_process, summary
from support.specs import make_spec
from support.stored import FIXTURES, SWEEP, order_digest
from support.webhook import SECRET, Endpoint

DECOUPLED, DATA_PARALLEL, CUT = RUNS = "sweep/0", "sweep/1", "cut"


@pytest.fixture(params=sorted(FIXTURES.glob("*.tar.xz")), ids=lambda path: path.name.partition(".")[0])
def root(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def only_format(*numbers):
    archives = [FIXTURES / f"formats-{number}.tar.xz" for number in numbers]
    return pytest.mark.parametrize("root", archives, ids=numbers, indirect=True)


def call(*arguments, **settings):
    result = diloco(*arguments, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def settings_here(root):
    return f"data.paths={root}/tokens", f"platform.compile_cache={os.environ['XDG_CACHE_HOME']}/diloco/jax"


def expected(root, key):
    return json.loads((root / "expected.json").read_text())[key]


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_model_and_events_are_whole(name, root):
    stored, parameters = summary(root / name), api.parameters(root / name)
    assert model_hash({name: [values] for name, values in parameters.items()}) == stored["model_hash"]
    stepped_on = sum(step["tokens"] for step in api.events(root / name, "step"))
    assert stepped_on == stored["tokens"] + stored["repeated_tokens"]


def test_prepared_data_comes_in_the_same_order(root):
    assert order_digest(root) == expected(root, "order")


@pytest.mark.slow
def test_runs_and_sweeps_are_reported_and_evaluated(root):
    call("report", root / "sweep", root / CUT)
    assert "<title>3 runs" in (root / "sweep/report.html").read_text()
    assert json.loads(call("status", root / CUT, "--json"))["state"] == "stopped"
    loss = json.loads(call("eval", root / DECOUPLED, "--json"))["loss"]
    assert loss == pytest.approx(summary(root / DECOUPLED)["eval_loss"], abs=1e-4)


@only_format(1)
def test_a_split_by_sequences_is_not_evaluated_at_another_length(root):
    assert "text that the run trained on" in in_process("eval", root / DECOUPLED, "train.seq_len=32").stderr


def test_a_sweep_and_a_mistyped_run_are_told_from_a_run(root):
    assert "sweep is a sweep. Name one of its runs" in in_process("eval", "sweep", cwd=root).stderr
    assert "Did you mean cut?" in in_process("sample", "cutt", cwd=root).stderr


def test_specs_of_every_option_open(root):
    options = {path.name: RunDirectory(path).read_spec() for path in (root / "specs").iterdir()}
    assert options["platform=gke"].platform.name == "gke"


@pytest.mark.slow
def test_a_snapshot_is_resumed_to_the_same_loss(root):
    call("resume", root / CUT, *settings_here(root), "train.min_step_seconds=0")
    assert events(root / CUT, "training_began")[-1]["source"] == "cut"
    assert not events(root / CUT, "recovery")
    assert summary(root / CUT)["eval_loss"] == pytest.approx(expected(root, "loss_after_the_cut"), abs=0.02)


@pytest.mark.slow
@only_format(1)
def test_what_was_stored_before_a_key_was_added_still_opens(root, tmp_path_factory):
    """Adds it as docs/contributing.md says, with a default that is not the old behaviour."""
    field = f"    label_smoothing: Annotated[Fraction, Added(in_format={SPEC_FORMAT + 1}, old_value=0)]"
    later = edited_copy(
        tmp_path_factory.mktemp("later"),
        ("conf/config.yaml", "\ntrain:", "\ntrain:\n  label_smoothing: 0.1  # share of each target that is spread"),
        ("diloco_cli/spec/sections.py", "class Train(Section):", f"class Train(Section):\n{field}"),
    )
    RunDirectory(root / "stored_today").create(make_spec())
    program = f"""
from diloco_cli import api
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.tape import read_tape
specs = [RunDirectory(path).read_spec() for path in {[*RUNS, "stored_today"]}]
specs += *read_tape(RunDirectory("{DECOUPLED}")).specs, api.compose()
print(*(spec.train.label_smoothing for spec in specs))
"""
    assert call("-c", program, program=sys.executable, cwd=root, **later).split() == ["0.0"] * 5 + ["0.1"]
    output = call(*SWEEP, "train.label_smoothing=0", cwd=root, **later)
    assert "2 of 2 points have finished before, and are skipped." in output
    assert f"sweep format {SPEC_FORMAT + 1}" in in_process(*SWEEP, cwd=root).stderr


def test_a_sweep_knows_its_finished_points(root):
    assert "2 of 2 points have finished before, and are skipped." in in_process(*SWEEP, cwd=root).stdout
    assert "2 of 2 points have finished before" in in_process(*SWEEP, cwd=root).stdout, "in the present format too"


@only_format(1)
def test_a_new_default_that_is_asked_for_makes_a_new_point(root):
    spec = RunDirectory(root / DECOUPLED).read_spec()
    sweep = json.loads((root / "sweep/sweep.json").read_text())["points"][0]["settings"]
    stored = {key: value for key, value in sweep.items() if value != spec.flattened()[key]}
    for key, value in stored.items():
        section, name = key.split(".")
        spec = spec.with_values(section, **{name: tuple(value) if isinstance(value, list) else value})
    today = spec.with_values("method", keep_progress=0.5)
    numbers = [
        SweepDirectory(root / "sweep").place(today, [], named, lambda n: f"{root}/{n}")[0]
        for named in ([], ["method.keep_progress"])
    ]
    assert numbers == [0, 2]


@only_format(2, 3)
def test_an_adapter_that_shards_saved_is_whole_and_is_evaluated_on_its_base(root):
    (checkpoint,) = json.loads(in_process("checkpoints", root / "tuned", "--json").stdout)
    assert checkpoint["intact"]
    assert all("_lora_" in name for name in api.parameters(root / "tuned"))
    loss = json.loads(in_process("eval", root / "tuned", "--json").stdout)["loss"]
    assert loss == pytest.approx(expected(root, "tuned_loss"), abs=1e-3)


@only_format(2, 3)
def test_packed_conversations_pass_their_checksums(root):
    (folder,) = (root / "cache/diloco/data").iterdir()
    tokens = TokenShards(str(folder))
    assert marks.is_trained(tokens.read(0, tokens.tokens)).sum() == tokens.manifest.counts.trained_tokens > 0


@only_format(2, 3)
def test_the_anchors_on_an_islands_disk_lead_to_rounds_of_its_run(root):
    spec = RunDirectory(root / "tuned").read_spec()
    payloads = Payloads.of(spec, Layout.of(spec.weights(), spec.method.fragments))
    held = SavedAnchors(root / "tuned/anchors/island-0", payloads, Sizes.of(payloads)).revisions(0)
    assert held[-1].checksum in [each["checksum"] for each in events(root / "tuned", "round")]


@only_format(2)
def test_a_rollback_is_remembered_and_a_digest_gives_way_to_its_events(root):
    run = RunDirectory(root / "diverged")
    assert Recovery(run).starting_point().interventions.rollbacks == 1
    assert "progress.json" in run.digests.entries()
    stored, now = summary(root / "diverged"), RunFollower(run, run.read_spec()).timeline.summary()
    for figure in "state", "tokens", "goodput", "kept_share", "rounds", "rollbacks", "training_seconds":
        assert now[figure] == pytest.approx(stored[figure])
    assert (now["cost"], 3600 * now["hours"] > stored["training_seconds"]) == (None, True)


@only_format(3)
def test_an_operated_run_keeps_its_cost_its_leave_and_its_last_evaluation(root):
    run = RunDirectory(root / "operated")
    assert "progress.json" in run.digests.entries()
    now = RunFollower(run, run.read_spec()).timeline.summary()
    assert now["cost"] == pytest.approx(summary(root / "operated")["cost"])
    assert now["cost"] > 0
    assert [(leave.island, leave.is_granted) for leave in LeaveRequests(run).read()] == [("island-2", True)]
    assert Recovery(run).starting_point().evaluated_tokens == events(root / "operated", "eval")[-1]["tokens"]


@only_format(3)
def test_a_webhooks_url_and_the_alerts_that_it_did_not_take_are_kept(root):
    run = RunDirectory(root / "operated")
    assert run.read_spec().alerts.url.endswith(SECRET)
    with Endpoint() as endpoint:
        Webhook(endpoint.url, "operated", pytest.fail, run.unposted_alerts).finish()
    assert "island-1" in endpoint.texts[0]


@only_format(3)
def test_cached_tokens_name_their_sources(root):
    (folder,) = (root / "cache/diloco/data").iterdir()
    assert "chats/chat.jsonl" in str(recorded_sources(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shards"), [(DECOUPLED, ["topology.syncer_shards=3"]), (DATA_PARALLEL, [])])
def test_a_finished_run_trains_on(name, shards, root):
    before = summary(root / name)
    call("resume", root / name, *settings_here(root), *shards, f"train.tokens={2 * before['tokens']}")
    assert events(root / name, "training_began")[-1]["tokens"] == before["tokens"]
    assert all(event["moments"] for event in events(root / name, "island_restored"))
    assert summary(root / name)["eval_loss"] < before["eval_loss"]


@pytest.mark.slow
def test_a_tape_is_played_to_its_end_though_this_version_may_round_otherwise(root):
    diloco("replay", root / DECOUPLED, *settings_here(root), "--keep-going")
    stored, replayed = summary(root / DECOUPLED), summary(root / DECOUPLED / "replay")
    assert (replayed["rounds"], replayed["tokens"]) == (stored["rounds"], stored["tokens"])
    assert replayed["eval_loss"] == pytest.approx(stored["eval_loss"], abs=0.02)
