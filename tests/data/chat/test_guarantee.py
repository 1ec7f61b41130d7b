"""Every part of a record is trained on or is context, as its role says, or else the record is refused by name."""

import json
from pathlib import Path

import pytest

from diloco_cli.data.chat.conversations import Conversations
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.readers.records import BadRecord
from diloco_cli.data.tokenizer import Tokenizer
from support.chats import call, random_record, special_tokenizer, tool, turns

EXAMPLE = (Path(__file__).parents[3] / "docs/examples/chatml.jinja").read_text()
SPECIAL = "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<result>", "</result>", "<think>", "</think>"
END = "<|im_end|>"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"

ASK, ANSWER = turns("High water?", "At six.")
CALLING = {"role": "assistant", "content": None, "tool_calls": [call("tide", port="Oban")]}
RESULT = {"role": "tool", "content": "06:02"}
WRITTEN_CALL = 'tide{"port": "Oban"}'


def chatml(body="{{ m.content }}", before="", only="true", prompt=""):
    turn = "<|im_start|>{{ m.role }}:" + body + END
    asking = "{% if add_generation_prompt %}<|im_start|>assistant:" + prompt + "{% endif %}"
    return before + "{% for m in messages if " + only + " %}" + turn + "{% endfor %}" + asking


WITH_CALLS = chatml("{{ m.content }}" + CALLS, before="{% for t in tools or [] %}{{ t | tojson }}{% endfor %}")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives the texts of a record, with what is trained on in brackets and without ChatML's first token."""
    tokenizer = Tokenizer.load(str(special_tokenizer(tmp_path_factory.mktemp("tokenizer"), SPECIAL)))

    def texts(template, record):
        tokenizer.set_chat_template(template)
        record = {"messages": record} if isinstance(record, list) else record
        (piece,) = Conversations(None, ChatTemplate(tokenizer)).pieces(record)
        marked = []
        for text, spans in piece.examples:
            for start, end in reversed(spans):
                text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
            marked.append(text.replace("<|im_start|>", "").replace(END, "|"))
        return marked

    return texts


def thinking(reasoning, content="At six."):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}


def test_a_result_inside_the_turn_that_called_for_it_is_context(written):
    template = (
        "{% for m in messages %}{% set i = loop.index0 %}{% if m.role != 'tool' %}"
        "{% if not (i and messages[i - 1].role == 'tool') %}<|im_start|>{{ m.role }}:{% endif %}"
        "{% if m.tool_calls %}" + CALLS + "<result>{{ messages[i + 1].content }}</result>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endif %}{% endfor %}"
    )
    expected = f"user:High water?|assistant:«{WRITTEN_CALL}<result>»06:02</result>«At six.|»"
    assert written(template, [ASK, CALLING, RESULT, ANSWER]) == [expected]


def test_calls_and_results_need_not_alternate_with_questions(written):
    check = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Out of order') }}{% endif %}{% endfor %}"
    )
    expected = f"user:High water?|assistant:«{WRITTEN_CALL}|»tool:06:02|assistant:«At six.|»"
    assert written(check + WITH_CALLS, [ASK, CALLING, RESULT, ANSWER]) == [expected]


def test_a_system_message_that_only_a_prompt_has_is_kept(written):
    system = "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}"
    template = chatml(system + "{{ m.content }}", only="m.role != 'system'")
    assert written(template, turns("a", "b", "c", "d", system="Be brief.")) == [
        "user:Be brief. a|assistant:«b|»",
        "user:a|assistant:b|user:Be brief. c|assistant:«d|»",
    ]


def test_each_turn_has_the_context_that_dropping_earlier_reasoning_leaves(written):
    template = chatml("{% if loop.last and m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}")
    talk = [ASK, thinking("Tables"), *turns("Tables? Low?", "Noon."), ASK, thinking("Again")]
    assert written(template, talk) == [
        "user:High water?|assistant:«(Tables)At six.|»",
        "user:High water?|assistant:At six.|user:Tables? Low?|assistant:«Noon.|»"
        "user:High water?|assistant:«(Again)At six.|»",
    ]


@pytest.mark.parametrize(
    ("prompt", "content", "expected"),
    [
        ("", "<think>Hm</think>So.", "«<think>Hm</think>So.|»"),
        ("<think>", "<think>Hm</think>So.", "<think>«Hm</think>So.|»"),
        ("<think>", "<b>So.</b>", "«<b>So.</b>|»"),
    ],
)
def test_the_loss_begins_where_the_prompt_ends(written, prompt, content, expected):
    assert written(chatml(prompt=prompt), turns("a", content)) == [f"user:a|assistant:{expected}"]


@pytest.mark.parametrize(
    "answer",
    [
        thinking("Hm"),
        ANSWER | {"reasoning": "Hm"},
        ANSWER | {"thinking": "Hm", "reasoning": "Hm"},
        {"role": "assistant", "content": "<think>\nHm\n</think>\n\nAt six."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "At six."}]},
    ],
)
def test_reasoning_goes_where_the_template_looks_for_it(written, answer):
    apart = chatml("{% if m.reasoning %}({{ m.reasoning }}){% endif %}{{ m.content }}")
    assert written(apart, [ASK, answer]) == ["user:High water?|assistant:«(Hm)At six.|»"]
    tagged = "user:High water?|assistant:<think>«\nHm\n</think>\n\nAt six.|»"
    assert written(chatml(prompt="<think>"), [ASK, answer]) == [tagged]


def test_a_template_that_ends_no_turn_stops_at_the_next_one(written):
    template = "{% for m in messages %}{{ '<result>' if m.role == 'user' else '</result>' }}{{ m.content }}{% endfor %}"
    template += "{{ '</result>' * add_generation_prompt }}"
    assert written(template, turns(*"abcd")) == ["<result>a</result>«b<result>»c</result>«d<result>»"]


def test_a_greeting_is_trained_on(written):
    template = chatml(before="{{ messages[0].role[:0] }}")
    assert written(template, [ANSWER, ASK, ANSWER]) == ["assistant:«At six.|»user:High water?|assistant:«At six.|»"]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (chatml(), [ASK, CALLING, RESULT, ANSWER], "the tool_calls of turn 2"),
        (chatml(CALLS.replace("or []", "and m.tool_calls[:1]") + "{{ m.content }}"),
         [ASK, CALLING | {"tool_calls": [call("tide", day=1), call("tide", day=2)]}], "the tool_calls of turn 2"),
        (chatml("{{ m.content if not m.tool_calls }}" + CALLS), [ASK, CALLING | {"content": "Wait."}], "the content"),
        (chatml(), {"messages": [ASK, ANSWER], "tools": [tool("tide")]}, "the tools of the record"),
        (chatml(), {"messages": turns("Finds tide.", "b"), "tools": [tool("tide")]}, "the tools of the record"),
        (chatml(), [ASK, {"role": "assistant", "content": "A tide.", "tool_calls": [call("tide")]}], "the tool_calls"),
        (chatml(), {"messages": [ASK, ANSWER], "documents": [{"text": "Almanac"}]}, "the documents of the record"),
        (chatml(), [ASK, thinking("Hm")], "the reasoning of turn 2"),
        (chatml("{{ m.content.rpartition('</think>')[2] }}"), turns("a", "<think>Hm</think>b"), "the reasoning of"),
        (chatml(only="m.role != 'system'"), turns("a", "b", system="Be brief."), "the system message of turn 1"),
        (chatml("{{ m.content }}" + CALLS, only="m.role != 'tool'"), [ASK, CALLING, RESULT, ANSWER], "tool message"),
        (chatml(only="m.role != 'developer'"), [ASK | {"role": "developer"}, ANSWER], "give it the role system"),
    ],
)  # fmt: skip
def test_a_part_that_the_template_leaves_out_is_named(written, template, record, cause):
    with pytest.raises(BadRecord, match=rf"the chat template leaves out .*{cause}") as refusal:
        written(template, record)
    assert "data.template" in str(refusal.value)


AS_TEXT = {"name": "tide", "arguments": '{"port":"Oban"}'}
SHAREGPT = [
    ("human", "High water?"),
    ("function_call", json.dumps(AS_TEXT)),
    ("observation", "06:02"),
    ("gpt", "At six."),
]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, CALLING | {"tool_calls": [{"type": "function", "function": AS_TEXT}]}, RESULT, ANSWER]},
        {"messages": [ASK, {"role": "assistant", "tool_calls": json.dumps([AS_TEXT])}, RESULT, ANSWER]},
        {"messages": [ASK, {"role": "assistant", "function_call": AS_TEXT}, RESULT | {"role": "function"}, ANSWER]},
        {"messages": [ASK, CALLING | {"tool_calls": [{"name": "tide", "args": {"port": "Oban"}}]}, RESULT, ANSWER]},
        {"conversations": [{"from": role, "value": value} for role, value in SHAREGPT]},
    ],
)
@pytest.mark.parametrize("tools", [{"tools": [tool("tide")]}, {"functions": json.dumps([tool("tide")["function"]])}])
def test_calls_as_servers_and_other_trainers_write_them(written, record, tools):
    (text,) = written(WITH_CALLS, record | tools)
    expected = f"user:High water?|assistant:«{WRITTEN_CALL}|»tool:06:02|assistant:«At six.|»"
    assert text == json.dumps(tool("tide")) + expected


@pytest.mark.parametrize("arguments", ["'' + c.function.arguments", "c.function.arguments"])
def test_a_template_that_prints_the_arguments_gets_them_as_json(written, arguments):
    template = WITH_CALLS.replace("c.function.arguments | tojson", arguments)
    assert written(template, [ASK, CALLING]) == [f"user:High water?|assistant:«{WRITTEN_CALL}|»"]


def test_a_call_joins_the_words_before_it_and_a_result_may_be_data(written):
    talk = [ASK, ANSWER, {"role": "tool_call", "content": AS_TEXT}, RESULT | {"content": {"at": 6}}, ANSWER]
    expected = f'user:High water?|assistant:«At six.{WRITTEN_CALL}|»tool:{{"at": 6}}|assistant:«At six.|»'
    assert written(WITH_CALLS, talk) == [expected]


@pytest.mark.parametrize(
    "flag",
    [{"loss": False}, {"loss_mask": 0}, {"train": False}, {"training": "False"}, {"masked": True}, {"weight": "0"}],
)
def test_a_turn_that_is_marked_is_only_context(written, flag):
    talk = [ASK | flag, {"role": "assistant", "content": "Wrong."} | flag, ASK, ANSWER | {"weight": 1.0}]
    assert written(chatml(), talk) == ["user:High water?|assistant:Wrong.|user:High water?|assistant:«At six.|»"]
    assert written(chatml(), talk[:2]) == []


@pytest.mark.parametrize("flag", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"weight": 0}])
def test_a_record_that_is_marked_is_left_out(written, flag):
    assert written(chatml(), {"prompt": "a", "completion": "b"} | flag) == []
    assert written(chatml(), {"prompt": "a", "completion": "b", "label": "math"}) == ["user:a|assistant:«b|»"]


def test_fields_beside_the_turns_are_obeyed(written):
    record = {"instruction": "c", "context": "d", "output": "e", "history": [["a", "b"]], "system_prompt": "s"}
    assert written(chatml(), record) == ["system:s|user:a|assistant:«b|»user:c\n\nd|assistant:«e|»"]
    template = chatml(before="{{ enable_thinking is false }} ")
    for fields in {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": "false"}:
        assert written(template, {"messages": turns("a", "b")} | fields) == ["True user:a|assistant:«b|»"]
    (text,) = written(EXAMPLE, {"prompt": "a", "completion": "b", "reasoning": "Hm"})
    assert text.endswith("«<think>\nHm\n</think>\n\nb|»\n")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ([ASK, ANSWER | {"weight": 0.5}], "the weight of turn 2 is '0.5'"),
        ([ASK | {"train": True}, ANSWER], "the train of turn 1 asks to train on the role user"),
        ([ASK, ANSWER | {"train_detail": [{"train": False}]}], "turn 2 has train_detail"),
        ([ASK, CALLING | {"tool_responses": [{"response": 1}]}], "turn 2 has tool_responses"),
        (
            [ASK, CALLING | {"tool_calls": [AS_TEXT | {"arguments": "{"}]}],
            "the call in turn 2 holds text that is not JSON",
        ),
        ([ASK, CALLING | {"tool_calls": [{"arguments": {}}]}], "the call in turn 2 needs a name"),
        ([ASK, CALLING | {"tool_calls": [{"name": "tide", "with": {}}]}], "needs a name, and arguments .* name, with"),
        ([ASK | {"images": ["a.png"]}, ANSWER], "turn 1 has images"),
        ([ASK, ANSWER | {"channel": "analysis"}], "turn 2 has reasoning_details or a channel"),
        ([ASK | {"reasoning": "Hm"}, ANSWER], "its role is user"),
        ({"messages": [ASK, ANSWER], "images": ["a.png"]}, "the field images is not empty"),
        ({"messages": [ASK, ANSWER], "label": 0}, "its label is 0"),
        ({"messages": [ASK, ANSWER], "history": ["a", "b"]}, "an array of pairs"),
        ({"messages": turns("a", "b", system="One"), "system": "Two"}, "the field system and the turn"),
        ({"conversations": [ASK, ANSWER, ASK], "chosen": ANSWER, "rejected": ANSWER}, "data=preferences objective=dpo"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "data=preferences objective=dpo"),
    ],
)
def test_a_field_that_cannot_be_obeyed_is_refused(written, record, cause):
    with pytest.raises(BadRecord, match=cause):
        written(WITH_CALLS, record)


@pytest.mark.parametrize("seed", range(8))
def test_the_manuals_template_writes_every_part_in_one_text(written, seed):
    record = random_record(seed)
    (text,) = written(EXAMPLE, record)
    assert text.count("«") == sum(message["role"] == "assistant" for message in record["messages"])
