"""What transformers 4 makes of exports."""

import json
import sys

import transformers

assert transformers.__version__.startswith("4.")
answers = []
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, torch_dtype="auto")
    inputs = tokenizer(sys.argv[1], return_tensors="pt")
    if tokenizer.chat_template:
        question = [{"role": "user", "content": sys.argv[1]}]
        inputs = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    (prompt,) = inputs["input_ids"].tolist()
    (tokens,) = model.generate(**inputs, max_new_tokens=8, do_sample=False).tolist()
    dtype = str(transformers.AutoConfig.from_pretrained(folder).torch_dtype)
    answers.append({"prompt_tokens": prompt, "tokens": tokens[len(prompt) :], "dtype": dtype})
print(json.dumps(answers))
