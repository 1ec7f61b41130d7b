"""The base SmolLM2-135M learns to call tools and to stop, with LoRA on two islands. llama.cpp runs its export."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.peers import LOOPBACK_ONLY, ROOT, SMOLLM2, pretrained, python_with
from diloco_cli.data.chat.examples import Conversation, prompt_of
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.chat.turns import Turn
from diloco_cli.inference.loaded import load_model
from diloco_cli.inference.sampling import generate
from diloco_cli.weights.source import open_source
from support.chats import CITIES, NAMES, call, jsonl, turns
from support.command import Background, diloco, summary, train
from support.corpora import saved

CONVERSATIONS = 200
PROMPTS = 20
MAX_TOKENS = 48
TEMPERATURE = 0.8  # the default of `diloco sample`
# Each tool's parameter, its values, and the questions that call for it.
TOOLS = {
    "weather": ("city", CITIES, ["How warm is it in {}?", "Will it rain in {} today?", "Is {} sunny now?"]),
    "phone": ("person", NAMES, ["What is the number of {}?", "How can I ring {}?", "I need to call {}."]),
}
DEFINITIONS = [
    {"type": "function", "function": {"name": name, "parameters": {key: "string"}}}
    for name, (key, _, _) in TOOLS.items()
]
CALL = re.compile(r"<tool_call>\n(.*)\n</tool_call>", re.DOTALL)


def cases(held_out):
    """Returns questions, each with its call. The last four cities and people are only in those that are held out."""
    return [
        (question.format(value), call(name, **{key: value}))
        for name, (key, values, questions) in TOOLS.items()
        for value in (values[-4:] if held_out else values[:-4])
        for question in questions
    ]


def conversation(chance):
    question, calling = chance.choice(cases(held_out=False))
    result = str(chance.randrange(10, 99))
    messages = [
        *turns(question),
        {"role": "assistant", "content": None, "tool_calls": [calling]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages, "tools": DEFINITIONS}


def parsed_call(answer):
    """Returns the function that an answer calls, or None unless it is one well-formed call of a tool."""
    try:
        function = json.loads(CALL.fullmatch(answer)[1])
        is_known = list(function) == ["name", "arguments"] and list(function["arguments"]) == [
            TOOLS[function["name"]][0]
        ]
    except (TypeError, ValueError, KeyError):
        return None
    return function if is_known else None


def converted(export):
    """Returns the export as a GGUF file, by llama.cpp's own converter."""
    converter = ROOT / ".tools/converter/bin/convert_hf_to_gguf.py"
    gguf = export.with_suffix(".gguf")
    command = python_with("transformers"), converter, export, "--outfile", gguf, "--outtype=f32"
    subprocess.run([*LOOPBACK_ONLY, *command], check=True, capture_output=True)
    return gguf


def llama_cpp_answer(gguf, prompt):
    options = "--temp", "0", "-n", str(MAX_TOKENS), "-no-cnv", "--no-display-prompt", "--no-escape", "-c", "512"
    command = ROOT / ".tools/llama/bin/llama-completion", "-m", gguf, "-p", prompt, *options
    return subprocess.run([*LOOPBACK_ONLY, *command], check=True, capture_output=True, text=True).stdout.strip()


def measure(scratch):
    subprocess.run([Path(sys.executable).with_name("just"), "--quiet", "_llama"], cwd=ROOT, check=True)
    chance = random.Random(0)
    data = jsonl(scratch / "calls.jsonl", [conversation(chance) for _ in range(CONVERSATIONS)])
    base = pretrained(SMOLLM2)
    job = "+experiment=chat_lora", f"init.source={base}", f"data.template={ROOT}/docs/examples/chatml.jinja"
    sizes = "train.epochs=1", "train.seq_len=128", "eval.count=1", "eval.tokens=1024"
    with Background.train(scratch / "run", *job, f"data.paths={data}", *sizes, "wandb.mode=disabled") as run:
        assert run.process.wait() == 0, run.output
    result = summary(scratch / "run")
    yield f"held-out loss {result['eval_loss']:.4f} after {result['tokens']:,} tokens"

    source = open_source(str(scratch / "run"))
    tokenizer = source.tokenizer()
    template = ChatTemplate(tokenizer)
    yield f"trained rows: {[tokenizer.added_tokens[token] for token in source.spec.adapter.new_tokens]}"
    model = load_model(source, "float32", unrolled=True)
    asked = chance.sample(cases(held_out=True), PROMPTS)
    prompts = [prompt_of(Conversation([Turn("", "user", question)], DEFINITIONS), template) for question, _ in asked]
    answers = [
        list(generate(model, encoding.ids, MAX_TOKENS, TEMPERATURE, seed, source.stop_tokens()))
        for seed, encoding in enumerate(template.encode(prompts))
    ]
    calls = [parsed_call(tokenizer.decode(answer[:-1], with_special_tokens=True)) for answer in answers]
    stopped = sum(answer[-1] in template.stop_tokens for answer in answers)
    right = sum(made == wanted["function"] for made, (_, wanted) in zip(calls, asked, strict=True))
    well_formed = sum(map(bool, calls))
    yield f"of {PROMPTS} sampled answers, {stopped} stop, {well_formed} are well-formed calls, and {right} right"

    diloco("export", scratch / "run", scratch / "tuned").check_returncode()
    gguf = converted(scratch / "tuned")
    tools = saved(scratch, json.dumps(DEFINITIONS), "tools.json")
    for (question, _), prompt in zip(asked[:2], prompts, strict=False):
        ours = diloco("sample", scratch / "run", "--chat", "--tools", tools, "--temperature=0", "--prompt", question)
        theirs = llama_cpp_answer(gguf, prompt)
        verdict = "the same" if theirs == f"{ours.stdout.strip()} [end of text]" else repr(theirs)
        yield f"greedy: {ours.stdout.strip()!r}; in llama.cpp {verdict}"

    new = "model=tiny_llama", "model.vocab_size=49152", f"data.tokenizer={base}", "train.steps=2", "eval.tokens=64"
    text = "data=text", f"data.paths={saved(scratch, ' '.join(map(str, range(2000))), 'numbers.txt')}"
    train(scratch / "new", *new, *text, "platform=virtual", "topology.count=1", "wandb.mode=disabled")
    diloco("export", scratch / "new", scratch / "from_scratch").check_returncode()
    gguf_bytes = converted(scratch / "from_scratch").stat().st_size
    yield f"a model that was trained from scratch converts to {gguf_bytes:,} bytes"
