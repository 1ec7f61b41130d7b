"""What transformers makes of conversations with each chat template that the `trl` package ships.

It runs in an environment of its own, and writes a tokenizer for those templates and `answers.json` into a folder.
"""

import datetime
import importlib.util
import json
import re
import sys
import types
from pathlib import Path

import tokenizers
import transformers
import transformers.utils.chat_template_utils

# The real tokenizers are not at hand, so whatever is spelled like a special token is one.
SPECIAL = re.compile(
    r"<\|[\w:/\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?(?:user|assistant|system)>"
)
ORDINARY = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def tokenizer_for(templates):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>", *sorted(set(SPECIAL.findall("".join(templates))))])
    made.add_tokens(ORDINARY)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", eos_token="</s>")


def answer(tokenizer, template, record):
    """Returns the ids, the mask and each answer's prompt, or None if the template refuses the conversation."""
    messages = record["messages"]
    given = {"chat_template": template, "tools": record.get("tools")}
    has_mask = bool(re.search(r"\{%-?\s*generation\s*-?%\}", template))
    try:
        whole = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=has_mask, **given)
        prompts = [
            tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, tokenize=False, **given)
            for index, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
    except Exception:
        return None
    return {"ids": whole["input_ids"], "mask": whole.get("assistant_masks"), "prompts": prompts}


transformers.utils.chat_template_utils.datetime = types.SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 1))
folder = Path(sys.argv[1])
records = json.load(sys.stdin)
shipped = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
templates = {path.stem: path.read_text() for path in sorted(shipped.glob("*.jinja"))}
tokenizer = tokenizer_for(templates.values())
tokenizer.save_pretrained(folder)
answers = {
    name: {"template": template, "answers": [answer(tokenizer, template, record) for record in records]}
    for name, template in templates.items()
}
(folder / "answers.json").write_text(json.dumps(answers))
