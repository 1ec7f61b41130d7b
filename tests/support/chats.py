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
