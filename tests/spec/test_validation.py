import codecs

import pydantic
import pytest

from diloco_cli.cli.config.catalogue import group_options
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.errors import InputError
from diloco_cli.store.directory import RunDirectory
from diloco_cli.worker.devices import with_count
from support.specs import compose_afresh


def problems(*overrides, config_dir=None):
    with pytest.raises(InputError) as raised:
        compose_spec(overrides, config_dir)
    return list(raised.value.problems)


@pytest.fixture(autouse=True)
def _no_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")


NEEDED = {
    "data=text": ["data.paths=['a b.txt','\\${x}']"],
    "data=hf": ["data.paths=a/b"],
    "data=tokens": ["data.paths=a"],
    "topology=fleet": ["topology.pools={a:{count:1,accelerator:cpu-2}}"],
    "experiment=smollm2": ["init.source=null", "data.paths=a"],
    "experiment=chat": ["init.source=null", "data.paths=a"],
    "experiment=qlora": ["init.source=null", "data.paths=a"],
    "topology=us": ["model=gemma3_12b", "train.batch_size=256"],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group, names in group_options(None).items() for name in names]
)
def test_every_shipped_option_is_valid_and_survives_being_stored(choice, tmp_path):
    spec = compose_afresh(choice, "dry_run=true", *NEEDED.get(choice.partition("_")[0], []))
    RunDirectory(tmp_path).create(spec)
    assert RunDirectory(tmp_path).read_spec() == spec


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model=gemma3_12b mesh.tensor=3",
            "mesh.tensor=3 does not divide the 8 key/value heads of gemma3_12b. Use 1, 2, 4 or 8.",
        ),
        ("modle=small", "modle is not a group. Did you mean model?"),
        ("+experiment=shraded", "Did you mean +experiment=sharded?"),
        ("wandb.project=a/b", "wandb.project=a/b must have at most 128 characters, and none of /"),
        ("wandb.id=a:b", "wandb.id=a:b must have no space"),
        ("failure.quorum=0", "failure.quorum=0 must be greater than or equal to 1."),
        ("method.period=20000 data.block_size=1", "would hold over 65,536 blocks. Use 27 or more."),
        ("failure.stragglers.action=none failure.stragglers.rule=sigma", "failure.stragglers.rule=sigma has no effect"),
        ("platform=manual failure.max_restarts=3", "failure.max_restarts=3 has no effect"),
        ("sede=1", "sede is not a key. Did you mean seed?"),
        ("optimizer.learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("topology.islands=3", "Did you mean topology.count?"),
        ("optimizer.warmup_steps=3", "Did you mean optimizer.warmup_share?"),
        ("train.context=2", "Did you mean mesh.context?"),
        ("init.contex=2", "init.contex is not a key. Use source or default_lr."),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("+train.period=3", "Did you mean method.period?"),
        ("model.layer=3", "model.layer is not a key of this model. Did you mean model.layers?"),
        ("model.layers=0", "model.layers=0 must be greater than 0."),
        ("model.heads=3", "model.kv_heads=2 must divide model.heads=3."),
        ("model.vocab_size=200", "model.vocab_size=200 is too small"),
        ("model._target_=no.such.Model", "model._target_=no.such.Model cannot be imported"),
        ("model._target_=os.system", "must be a dataclass"),
        ("optimizer=adamw optimizer.momentum=0.9", "optimizer.momentum has an effect only with optimizer=muon."),
        ("data.paths=x.txt", "data.paths has an effect only with data=text, chat, preferences, hf or tokens."),
        ("data=text data.paths=[a,b] data.weights=[1]", "data.weights has 1 entries, and data.paths 2."),
        ("data=text", "data.paths has no value."),
        ("data=text data.paths=[]", "data.paths is empty."),
        ("data=text data.paths=a data.encoding=klingon", "data.encoding=klingon is not a text encoding"),
        ("data.paths=a,b", "Add -m to sweep them, or write a list as [a,b]."),
        ("train.steps=5 train.tokens=100", "train.tokens has no effect"),
        ("train.tokens=null", "both null"),
        ("train.tokens=1.5", "train.tokens=1.5 must be a valid integer"),
        ("train.steps=true", "train.steps=true must be a number."),
        ("optimizer.lr=nan", "optimizer.lr=NaN must be a finite number."),
        ("seed=-1", "seed=-1 must be greater than or equal to 0."),
        ("seed=${nothing}", "seed cannot be resolved"),
        ("optimizer.lr=${nothing}", "optimizer.lr cannot be resolved"),
        ("~train.seq_len", "train.seq_len has no value."),
        ("wandb.mode=off", "wandb.mode=off must be auto, online, offline or disabled."),
        ("mesh.data=0", "mesh.data=0 must be 1 or more, or -1"),
        ("mesh.data=-1", "has 2 axes at -1"),
        ("topology.devices=3 mesh.tensor=2", "Set topology.devices to a multiple of 2"),
        ("topology.devices=8 mesh.fsdp=2 mesh.tensor=2", "Set topology.devices to 4"),
        ("topology.devices=16", "train.batch_size=8 cannot be split"),
        ("train.microbatches=3", "Use a multiple of 3."),
        ("method.period=24 method.overlap=24", "method.overlap=24 must be less than method.period=24"),
        ("method=diloco method.fragments=4", "method.fragments=4 must be 1 under method=diloco"),
        ("method=streaming method.grace=0.5", "method.grace=0.5 has no effect under method=streaming"),
        ("method=streaming method.overlap=auto", "only method=decoupled follows the links"),
        ("method=streaming method.keep_progress=1", "only method=decoupled keeps progress"),
        ("method.overlap=long", "method.overlap=long must be auto, or 0 or more steps."),
        ("network.streams=0", "network.streams=0 must be auto, or a whole number from 1 to 32."),
        ("topology.link_mbps=0", "topology.link_mbps=0 must be greater than 0."),
        ("platform=manual topology.link_rtt_ms=50", "cannot shape the links of platform=manual"),
        ("method=data_parallel topology.link_rtt_ms=50", "topology.link_rtt_ms=50 has no effect"),
        ("method.grace=1", "method.grace=1 must be less than 1."),
        ("failure.quorum=5", "failure.quorum=5 can never be met"),
        ("topology.hosts=2 topology.devices=3 mesh=replicated train.batch_size=6", "topology.hosts=2 does not divide"),
        ("train.attention=splash", "train.attention=splash needs a TPU."),
        ("topology=one_gpu train.attention=cudnn train.compute_dtype=float32", "needs train.compute_dtype=bfloat16"),
        ("dry_run=tpu", "needs a topology with TPUs"),
        ("dry_run=gpu", "needs a topology with GPUs"),
        ("train.max_logits=many", "must be auto, or a whole number"),
        ("topology=one_gpu topology.count=2", "topology.count has an effect only with topology=local. A fleet"),
        ("topology=one_gpu topology.pools.gpu.accelerator=a6000-1", "where KIND is v4, v5e, v5p"),
        ("topology=one_gpu topology.pools.gpu.accelerator=v5p-100", "v5p-100 is no size of v5p. Use 8, 16, 32"),
        ("topology=one_gpu topology.pools.gpu.slice=2", "topology.pools.gpu.slice is not a key. Use count"),
        ("topology=one_gpu topology.pools.gpu.hosts=2", "hosts=2 must be 1 for h100-1"),
        (
            "topology=one_gpu topology.pools.gpu.mesh.pipe=2",
            "mesh.pipe=pipe must be data, expert, fsdp, context or tensor",
        ),
        ("topology=one_gpu mesh.tensor=2", "does not fit h100-1: it needs a multiple of 2 devices"),
        ("topology=two_v5e topology.pools.small.batch_size=6", "topology.pools.small.batch_size=6 cannot be split"),
        ("topology=two_v5e topology.pools.small.batch_size=8 train.batch_size=4", "every pool sets its own"),
        ("+experiment=gemma12b dry_run=true topology.pools.west.region=us-east5", "share its link"),
        (
            "+experiment=gemma12b_mixed dry_run=true method=data_parallel topology.pools.east.accelerator=v5p-128 "
            "topology.pools.east.microbatches=1",
            "pools west and south differ",
        ),
        ("method=data_parallel method.period=3", "method.period=3 has no effect: method=data_parallel has no syncer"),
        ("method=data_parallel compression=int8", "compression=int8 has no effect"),
        ("method=data_parallel chaos=kill_syncer", "chaos.faults.0.target=syncer must be island or island-0"),
        ("chaos.faults=[{kind:lose_host,target:island,at_step:1}]", "needs an island of several hosts"),
        ("topology.hosts=2 chaos.faults=[{kind:kill,target:island,at_step:1,host:2}]", "host=2 must be below 2"),
        ("+rehearse=cpu rehearse.island=2", "rehearse.island is not a key. Use model"),
        ("failure.progress_seconds=1", "must be at least failure.heartbeat_seconds"),
        ("train.min_step_seconds=400", "every step counts as stuck"),
        ("failure=strict failure.standby=1", "failure.standby=1 has no effect"),
        ("failure.outage_seconds=4", "must exceed failure.claim_seconds=5"),
        ("network.key=key.pem", "network.certificate and network.key go together"),
        (
            "chaos.faults=[{kind:kill,target:island-9,at_step:1}]",
            "chaos.faults.0.target=island-9 must be island, syncer",
        ),
        ("chaos.faults=[{kind:kill,target:syncer}]", "needs exactly one of at_seconds, at_step and at_share"),
        ("chaos.faults=[{kind:burn,target:syncer,at_step:1}]", "chaos.faults.0.kind=burn must be kill, preempt"),
        ("chaos.faults=[{kind:cut,target:syncer,at_step:1,secs:1}]", "chaos.faults.0.secs is not a key. Use kind"),
        ("platform=virtual run.dir=gs://bucket/run", "run.dir=gs://bucket/run is a URL"),
        ("hydra.run.dir=x", "set by run.dir"),
        ("tiny", "tiny is not a valid override. Write key=value."),
    ],
)
def test_each_mistake_gets_one_message_that_names_it(overrides, message):
    (problem,) = problems(*overrides.split())
    assert message in problem


def test_a_bad_key_does_not_hide_the_rules_about_its_neighbours():
    found = problems(
        "train.seq_len=0",
        "train.batch_size=3e0",
        "topology.devices=2",
        "method.merge=x",
        "method.period=24",
        "method.overlap=30",
    )
    assert [problem.split("=")[0] for problem in found] == [
        "train.seq_len",
        "method.merge",
        "train.batch_size",
        "method.overlap",
    ]


def test_a_section_may_be_set_whole_where_only_some_of_its_keys_have_an_effect():
    assert compose_afresh(
        "method=data_parallel", "failure.stragglers={check_at_start:true}"
    ).failure.stragglers.check_at_start


def test_the_spec_is_frozen():
    with pytest.raises(pydantic.ValidationError):
        compose_afresh().train.batch_size = 1


def test_the_budget_is_tokens_unless_steps_are_given():
    assert compose_afresh("train.tokens=1e6").budget == 1_000_000
    assert compose_afresh("train.steps=10", "topology.count=3").budget == 10 * 3 * 8 * 64


@pytest.mark.parametrize("path", ["~/corpus", "données/été.txt", "a=b.txt", "my text.txt", "texts/*.txt"])
def test_a_path_needs_no_quotes(path):
    assert compose_afresh("data=text", f"data.paths={path}").data.paths == (path,)


@pytest.mark.parametrize(
    ("flagged", "overrides", "mesh"),
    [
        (None, "", (1, 1, 1, 1, 1)),
        (None, "mesh.fsdp=2 mesh.tensor=2", (1, 1, 2, 1, 2)),
        (8, "", (1, 1, 8, 1, 1)),
        (4, "mesh=fsdp_tp", (1, 1, 2, 1, 2)),
        (4, "mesh=replicated", (4, 1, 1, 1, 1)),
        (4, "topology.devices=2", (1, 1, 2, 1, 1)),
        (2, "mesh.fsdp=2 mesh.tensor=2", (1, 1, 2, 1, 2)),
    ],
)
def test_xla_flags_give_the_default_device_count(flagged, overrides, mesh, monkeypatch):
    if flagged:
        monkeypatch.setenv("XLA_FLAGS", f"--other=1 --xla_force_host_platform_device_count={flagged}")
    assert tuple(compose_spec(overrides.split()).islands[0].shape.mesh.sizes.values()) == mesh


def test_the_users_other_xla_flags_are_kept():
    flags = with_count("--a=1 --xla_force_host_platform_device_count=2 --b", 8)
    assert flags.split() == ["--a=1", "--b", "--xla_force_host_platform_device_count=8"]


def write(root, name, content):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


EXPERIMENT = "# @package _global_\ndefaults:\n  - override /method: slow\nrun:\n  name: été\n"


@pytest.mark.parametrize(
    "saved",
    [
        EXPERIMENT.encode(),
        EXPERIMENT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + EXPERIMENT.encode(),
        EXPERIMENT.encode("utf-16"),
        f"---\n{EXPERIMENT}".encode(),
    ],
    ids=["plain", "crlf", "bom", "utf-16", "document marker"],
)
def test_users_own_groups_and_experiments_load(saved, tmp_path):
    root = tmp_path / "my configs, it's é"
    write(root, "method/slow.yaml", "defaults:\n  - decoupled\n  - _self_\nperiod: 96\n")
    write(root, "experiment/mine.yaml", saved)
    spec = compose_spec(["+experiment=mine"], root)
    assert (spec.method.period, spec.method.fragments, spec.run.name) == (96, 24, "été")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\n", "# @package _global_"),
        ("defaults:\n  - override /model: small\n", "# @package _global_"),
        ("# @package _global_\ntrain:\n  sequence_len: 1\n", "Did you mean train.seq_len?"),
        ("# @package _global_\nmodel: small\n", "put `- override /model: OPTION` under `defaults`"),
        ("# @package _global_\ndefaults:\n  - override /model: smal\n", "Did you mean model/small?"),
        ("# @package _global_\ntrain:\n\tsteps: 1\n", 'mine.yaml", line 3'),
        ("# @package _global_\nseed: 1\nseed: 2\n", "duplicate key seed"),
        ("# @package _global_\nhydra:\n  run:\n    dir: out\n", "hydra.run.dir has no effect. Use run.dir"),
        ("# @package _global_\nhydra:\n  job:\n    env_set: {A: b}\n", "hydra.job.env_set and env_copy have no"),
        ("# @package _global_\nhydra:\n  callbacks:\n    mine: {_target_: a.B}\n", "hydra.callbacks has no effect"),
        (b"# @package _global_\n# caf\xe9\n", "mine.yaml, line 2: not valid utf-8"),
    ],
)
def test_mistakes_in_a_users_file_are_named(content, message, tmp_path):
    write(tmp_path, "experiment/mine.yaml", content)
    assert message in "\n".join(problems("+experiment=mine", config_dir=tmp_path))


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("outer._target_=optax.sgd outer.learning_rate=1", "outer._target_=optax.sgd takes a whole fragment"),
        ("network.port=65534", "each of the shards takes a port above it"),
        ("method=data_parallel", "topology.syncer_shards"),
        ("chaos.faults=[{kind:kill,target:shard-2,at_step:1}]", "must be island, syncer, shard-0, shard-1,"),
    ],
)
def test_what_shards_cannot_do_is_refused_by_name(overrides, problem):
    assert problem in " ".join(problems("topology.syncer_shards=2", *overrides.split()))


@pytest.mark.parametrize("override", ["data.fingerprint=abc", "init.context=8", "run.shrunk=[a]"])
def test_no_override_sets_what_a_launch_records(override):
    with pytest.raises(InputError, match="it is no setting"):
        compose_afresh(override)
