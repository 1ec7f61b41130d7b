"""What the tests of conversations ask of transformers. It runs in an environment of its own, which has torch.

For each model: the ids of each conversation and of the first prompt, and its loss on the answers.
"""

import functools
import json
import sys

import torch
import transformers


def texts_of(tokenizer, conversation):
    """Returns each text with its first turn to train on. If the template rewrites a prompt, each answer has its own."""
    answers = [number for number, turn in enumerate(conversation) if turn["role"] == "assistant"]
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    prompts = (render(conversation[:number], add_generation_prompt=True) for number in answers)
    if all(map(render(conversation).startswith, prompts)):
        return [(conversation, 0)]
    return [(conversation[: number + 1], number) for number in answers]


def answer_spans(tokenizer, conversation, first):
    """By the answer's place in the whole text, and the one token after it."""
    text = tokenizer.apply_chat_template(conversation, tokenize=False)
    encoding, end = tokenizer(text, add_special_tokens=False), 0
    for number, turn in enumerate(conversation):
        end = (start := text.index(turn["content"], end if turn["role"] == "assistant" else 0)) + len(turn["content"])
        if turn["role"] == "assistant" and number >= first:
            start = len(text[:start].removesuffix("<think></think>"))  # the model has to write that too
            yield from range(encoding.char_to_token(start), encoding.char_to_token(end) + 1)


conversations, answers = json.load(sys.stdin), []
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = [text for conversation in conversations for text in texts_of(tokenizer, conversation)]
    ids, losses = tokenizer.apply_chat_template([turns for turns, _ in texts])["input_ids"], []
    for text, each in zip(texts, map(torch.tensor, ids), strict=True):
        trained = torch.tensor(list(answer_spans(tokenizer, *text)))
        with torch.no_grad():
            logits = model(each[None]).logits[0, trained - 1]
        losses += torch.nn.functional.cross_entropy(logits, each[trained], reduction="none").tolist()
    prompt = tokenizer.apply_chat_template(conversations[0][:1], add_generation_prompt=True)["input_ids"]
    answers.append({"ids": ids, "prompt": prompt, "loss": sum(losses) / len(losses), "tokens": len(losses)})
print(json.dumps(answers))
