"""Conversations and chat templates of our own making. The templates follow the styles of well-known models."""

import itertools
import json
import random

import tokenizers

from diloco_cli.data.chat import marks
from diloco_cli.data.shards import TokenShards

SPECIALS = ["<s>", "</s>", "<|open|>", "<|close|>", "<|head|>", "<|body|>"]
TEMPLATES = {
    # A default system message, and a newline after the token that ends a turn.
    "qwen": """
{%- if messages[0].role != 'system' %}{{ '<|open|>system\\nBe brief.<|close|>\\n' }}{% endif %}
{%- for turn in messages %}
    {{- '<|open|>' + turn.role + '\\n' }}
    {%- if turn.role == 'assistant' and loop.last %}{{ '<think></think>' }}{% endif %}
    {{- turn.content }}
    {%- for call in turn.tool_calls or [] %}{{ call | tojson }}{% endfor %}
    {{- '<|close|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}""",
    # A first token, headers between special tokens, and trimmed words.
    "llama3": """
{{- bos_token }}
{%- for turn in messages %}
    {{- '<|head|>' + turn.role + '<|body|>\\n\\n' }}
    {%- generation %}{{ turn.content | trim + '<|close|>' }}{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|head|>assistant<|body|>\\n\\n' }}{% endif %}""",
    # No system role, another name for the assistant, and turns that must alternate.
    "gemma": """
{{- bos_token }}
{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}
{%- for turn in messages[1 if system else 0:] %}
    {%- if (turn.role == 'user') != loop.index is odd %}{{ raise_exception('Turns must take turns') }}{% endif %}
    {{- '<|open|>' + ('model' if turn.role == 'assistant' else 'user') + '\\n' + system * loop.first }}
    {{- turn.content | trim + '<|close|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|open|>model\\n' }}{% endif %}""",
    # The system message moves to the last question, so a conversation's beginning changes as it grows.
    "mistral": """
{{- bos_token }}
{%- for turn in messages if turn.role != 'system' %}
    {%- set system = messages[0].content + ' ' if messages[0].role == 'system' and loop.revindex < 3 else '' %}
    {{- '[ASK] ' + system + turn.content + '[END]\\n' if turn.role == 'user' else turn.content + eos_token }}
{%- endfor %}""",
}
NAMES = "Ada Boris Chen Dara Elif Femi Goran Hana Ivan Jun Kofi Lena Mateo Nia Omar Priya Quinn Rosa Sven Tala".split()
CITIES = "Accra Bergen Cusco Delhi Essen Fez Genoa Hanoi Izmir Jaipur Kyoto Lyon Malmo Nantes Oslo Porto".split()
ASKED = (
    "{0} lives in {1}. Where does {0} live?",
    "Last year {0} moved to {1}. Who moved, and to which city?",
    "I met {0} in {1}. What can you tell me about that?",
)


def turns(*contents, system=None):
    roles = itertools.cycle(["user", "assistant"])
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def questions(count, seed=0):
    """All different, each with its answer in a fixed format."""
    cases = random.Random(seed).sample(list(itertools.product(ASKED, NAMES, CITIES)), count)
    return [(asked.format(name, city), f"NAME={name}; CITY={city};") for asked, name, city in cases]


def dialogues(count):
    """Of one to three exchanges, some with a system message."""
    pairs = iter(questions(3 * count))
    exchanges = (itertools.chain(*itertools.islice(pairs, n % 3 + 1)) for n in range(count))
    return [turns(*each, system="Réponds vite." if n % 4 == 1 else None) for n, each in enumerate(exchanges)]


def jsonl(path, records):
    path.write_text("".join(json.dumps({"messages": r} if isinstance(r, list) else r) + "\n" for r in records))
    return path


def conversations_in(folder):
    """The marked ids of each that is prepared there, without padding."""
    shards, found = TokenShards(str(folder)), []
    for token in shards.read(0, shards.tokens).tolist():
        found += [[]] * marks.is_first(token)
        found[-1] += [token] * (token != marks.PADDING)
    return found


def chat_tokenizer(folder, style="qwen"):
    """A folder as transformers saves one. Its special tokens are also ordinary entries, and normalised, as GPT-2's."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [question + answer for question, answer in questions(200)]
    tokenizer.train_from_iterator(texts, vocab_size=320, special_tokens=SPECIALS, show_progress=False)
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"][3]["normalized"] = True
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    settings["eos_token"] |= {"__type": "AddedToken"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": TEMPLATES.get(style)}))
    return folder


def tool(name, *keys):
    properties = {key: {"type": "string", "description": f"The {key}"} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": list(keys)}
    return {"type": "function", "function": {"name": name, "description": f"Finds {name}.", "parameters": parameters}}


def call(name, number=0, **arguments):
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": name, "arguments": arguments}}


def random_record(seed):
    """Returns a conversation in transformers' form. The seed's bits give it a system message, tools and reasoning.

    No two of its texts are alike.
    """
    chance = random.Random(seed)
    numbers = itertools.count(100)
    has_system, has_tools, has_reasoning = (bool(seed & bit) for bit in (1, 2, 4))

    def text():
        return f"{chance.choice(NAMES)} {next(numbers)}{chance.choice([' ', ', ', chr(10)])}é{chance.choice(CITIES)}."

    def answer(content, **more):
        reasoning = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], text()) if has_reasoning else {}
        return {"role": "assistant", "content": content, **reasoning, **more}

    messages = [{"role": "system", "content": text()}] if has_system else []
    for _ in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(chance.randint(1, 2) * has_tools):
            calls = [call("tide", next(numbers), port=text()) for _ in range(chance.choice([1, 1, 1, 2]))]
            messages.append(answer("", tool_calls=calls))
            messages += [{"role": "tool", "name": "tide", "tool_call_id": c["id"], "content": text()} for c in calls]
        messages.append(answer(text()))
    return {"messages": messages} | ({"tools": [tool("tide", "port"), tool("wind", "at")]} if has_tools else {})


def special_tokenizer(folder, special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), first=None, **settings):
    """A folder with a tokenizer that has a token for each byte, and then the special ones. It may put one `first`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    if first:
        start = [(first, tokenizer.token_to_id(first))]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{first} $A", None, start)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    )
    return folder
