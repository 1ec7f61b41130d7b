"""DPO on SmolLM2-135M-Instruct: two islands with a kill, against one island with the same global batch."""

from benchmarks.definitions import preferences
from benchmarks.killing import trained_with_a_kill
from benchmarks.peers import INSTRUCT, pretrained
from support.chats import jsonl
from support.command import Background, summary

TRAINING = 120
HELD_OUT = 40
KILLED_AFTER_STEPS = 5
JOB = (
    "+experiment=chat_lora",
    "data=preferences",
    "objective=dpo",
    "train.epochs=1",
    "train.seq_len=320",
    "eval.count=1",
)
ONE_ISLAND = "method=data_parallel", "topology.count=1", "train.batch_size=2", "wandb.mode=disabled"


def shown(result):
    metrics = result["eval_metrics"]
    rewards = f"accuracy {metrics['reward_accuracy']:.1%}, margin {metrics['reward_margin']:.3f}"
    return f"loss {result['eval_loss']:.4f}, {rewards}"


def measure(scratch):
    pairs = preferences(TRAINING + HELD_OUT)
    training = jsonl(scratch / "train.jsonl", pairs[:TRAINING])
    held_out = jsonl(scratch / "test.jsonl", pairs[TRAINING:])
    job = *JOB, f"init.source={pretrained(INSTRUCT)}", f"data.paths={training}", f"data.eval_paths={held_out}"
    two = trained_with_a_kill(scratch / "two", KILLED_AFTER_STEPS, *job)
    yield f"two islands with a kill: {shown(two)}"
    with Background.train(scratch / "one", *job, *ONE_ISLAND) as run:
        assert run.process.wait() == 0, run.output
    one = summary(scratch / "one")
    yield f"one island: {shown(one)}; the loss of two is {two['eval_loss'] / one['eval_loss'] - 1:+.2%} from it"
