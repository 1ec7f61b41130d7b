"""Small jobs that tune an adapter, on conversations or on preferences."""

from support.chats import TEMPLATES, chat_tokenizer, jsonl, questions, turns
from support.command import SHORT_CYCLE
from support.corpora import saved
from support.families import CONFIGS, random_checkpoint

JOB = """
    data=chat adapter=lora train.seq_len=96 train.batch_size=2 topology.count=2
    optimizer.lr=0.02 eval.count=1 eval.tokens=384 data.held_out=0.05 wandb.mode=disabled
""".split()


def tuning_job(root):
    """Writes its model, its conversations and their template into that folder."""
    base = chat_tokenizer(random_checkpoint(root / "base", CONFIGS["llama3"] | {"num_hidden_layers": 2}), style=None)
    data = jsonl(
        root / "chat.jsonl", [turns(question, "yes" * (n % 3 + 1)) for n, (question, _) in enumerate(questions(150))]
    )
    template = saved(root, TEMPLATES["llama3"], "mine.jinja")
    return *JOB, *SHORT_CYCLE, f"init.source={base}", f"data.paths={data}", f"data.template={template}"


def preference_job(root):
    """The same job on pairs, in each of which "yes" is preferred to "no". It names no objective and no rate."""
    pairs = [{"chosen": turns(question, "yes"), "rejected": turns(question, "no")} for question, _ in questions(200)]
    replaced = "data=", "data.paths", "optimizer.lr", "train.seq_len"
    kept = [setting for setting in tuning_job(root) if not setting.startswith(replaced)]
    return *kept, "data=preferences", f"data.paths={jsonl(root / 'pairs.jsonl', pairs)}", "train.seq_len=128"
