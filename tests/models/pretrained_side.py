"""What test_pretrained.py asks of transformers. It runs in an environment of its own, which has torch."""

import json
import sys

import torch
import transformers

name, question = sys.argv[1], json.load(sys.stdin)
# AutoTokenizer would rebuild SmolLM2's tokenizer without the rule for digits that its tokenizer.json has.
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
answer = {"samples": [], "stops": model.generation_config.eos_token_id}
for prompt in question.get("prompts", ()):
    inputs = tokenizer(prompt, return_tensors="pt")
    (ids,) = inputs.input_ids.tolist()
    tokens = model.generate(**inputs, max_new_tokens=question["count"], do_sample=False)[0, len(ids) :].tolist()
    answer["samples"].append({"prompt_tokens": ids, "tokens": tokens})
if "sequences" in question:
    sequences = torch.tensor(question["sequences"])
    with torch.no_grad():
        logits = model(sequences[:, :-1]).logits
    answer["loss"] = torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten()).item()
if "chat" in question:
    answer["chat"] = tokenizer.apply_chat_template(question["chat"], add_generation_prompt=True)["input_ids"]
print(json.dumps(answer))
