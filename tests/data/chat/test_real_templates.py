"""Random conversations, with every chat template that the `trl` package ships, against transformers."""

import collections
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from diloco_cli.data.chat import marks
from diloco_cli.data.chat.conversations import Conversations
from diloco_cli.data.chat.packing import marked_ids
from diloco_cli.data.chat.template import ChatTemplate, check_stops
from diloco_cli.data.readers.records import BadRecord
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.chats import random_record

pytestmark = pytest.mark.transformers

RECORDS = [random_record(seed) for seed in range(16)]
NUMBER = re.compile(r"[a-z] (\d{3})\W+(?:n?é)")  # each text of a record has one of its own, also when it is escaped
MARKS_OF_REASONING = re.compile(r"</?think>|<\|channel>thought|<channel\|>|\s")
# What TRL's masks train on and we do not. The last comes after the stop, and the others are in the prompt.
ONLY_IN_THEIR_MASK = re.compile(rf"<assistant>|<\|(im_)?start\|>assistant|{MARKS_OF_REASONING.pattern}|</s>")
# What we train on and they do not, since the model has to write it: a header that the prompt lacks after a result, and
# reasoning where the prompt, without enable_thinking, would close it.
ONLY_IN_OUR_MASK = re.compile(r"\s*|<\|turn>model\n|.*</think>\s*", re.DOTALL)
FOR_IMAGES = "idefics", "llava", "smolvlm"  # they take no content that is a string


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    command = os.environ["TRANSFORMERS_PYTHON"], Path(__file__).with_name("trl_side.py"), folder
    subprocess.run(command, input=json.dumps(RECORDS).encode(), check=True)
    return Tokenizer.load(str(folder)), json.loads((folder / "answers.json").read_text())


def numbers_in(value):
    return set(NUMBER.findall(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))


def check_roles(record, examples):
    """Each text of the assistant is trained on once, and each other text is context and nothing else."""
    answers = numbers_in([message for message in record["messages"] if message["role"] == "assistant"])
    trained = [example.text[start:end] for example in examples for start, end in example.trained]
    assert sorted(number for text in trained for number in numbers_in(text)) == sorted(answers)
    assert numbers_in("".join(example.text for example in examples)) == numbers_in(record)


def check_prompts(examples, their_prompts):
    """An answer follows its real prompt, but for any marks of reasoning at its end that the answer does not have."""
    prompts = [example.text[:start] for example in examples for start, _ in example.trained]
    for ours, their_prompt in zip(prompts, their_prompts, strict=True):
        assert their_prompt.startswith(ours)
        assert not MARKS_OF_REASONING.sub("", their_prompt.removeprefix(ours))


def check_mask(tokenizer, marked, their_mask):
    pairs = zip(marked.tolist(), their_mask, strict=True)
    for difference, run in itertools.groupby(pairs, lambda pair: marks.is_trained(pair[0]) - pair[1]):
        text = tokenizer.decode([marks.ids_of(token) for token, _ in run], with_special_tokens=True)
        if difference > 0:
            assert ONLY_IN_OUR_MASK.fullmatch(text)
        elif difference < 0:
            assert not ONLY_IN_THEIR_MASK.sub("", text)


def compare(tokenizer, template, record, answer):
    """Checks one conversation, and returns how it compares with transformers."""
    their_text = answer and tokenizer.decode(answer["ids"], with_special_tokens=True)
    try:
        (piece,) = Conversations(None, template).pieces(record)
    except BadRecord as error:
        if not answer:
            return "refused by the template"
        assert re.match(r"the chat template leaves out the (reasoning|tool_calls|tools) of ", str(error))
        assert numbers_in(their_text) < numbers_in(record) or "Finds wind" not in their_text
        return "refused, since transformers loses a part"

    check_roles(record, piece.examples)
    if not answer:
        return "written only by us, with the arguments as the template wants them"
    has_lost_reasoning = numbers_in(their_text) < numbers_in(record)
    if has_lost_reasoning and "<think>" in piece.text and template.habits.reasoning_key is None:
        return "reasoning put between think tags"
    check_prompts(piece.examples, answer["prompts"])
    if len(piece.examples) > 1 or not (their_text + template.habits.answer_stop).startswith(piece.text):
        lacks_a_prompt = not all(map(their_text.startswith, answer["prompts"]))
        # gpt-oss and OLMo 3 end only the last answer with their stop.
        lacks_a_stop = 1 in (their_text.count("<|return|>"), their_text.count("</s>"))
        assert has_lost_reasoning or lacks_a_prompt or lacks_a_stop
        return "written for each prompt"

    marked = marked_ids(template.encode([piece.text])[0], piece.examples[0].trained)
    if marks.ids_of(marked).tolist() != answer["ids"]:
        assert piece.text == their_text + template.habits.answer_stop
        return "the same ids, and a stop"
    if answer["mask"] is None:
        return "the same ids"
    check_mask(tokenizer, marked, answer["mask"])
    return "the same ids and mask"


def test_each_template_gives_transformers_ids_or_differs_for_a_known_reason(theirs):
    tokenizer, by_template = theirs
    outcomes = collections.Counter()
    for name, given in by_template.items():
        tokenizer.set_chat_template(given["template"])
        template = ChatTemplate(tokenizer)
        try:
            assert template.stop_tokens, name
        except BadRecord:
            assert name.startswith(FOR_IMAGES)
            with pytest.raises(InputError, match="With one question and its answer, the chat template"):
                check_stops(tokenizer)
            continue
        for seed, (record, answer) in enumerate(zip(RECORDS, given["answers"], strict=True)):
            try:
                outcomes[compare(tokenizer, template, record, answer)] += 1
            except AssertionError as error:
                error.add_note(f"With the template {name} and the seed {seed}.")
                raise
    print(len(by_template), outcomes)
    assert len(by_template) > 200
    assert outcomes["the same ids"] + outcomes["the same ids and mask"] > outcomes.total() / 3
