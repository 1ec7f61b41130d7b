"""From records of preferences to packed pairs."""

import itertools
import json
import shutil

import pyarrow.parquet
import pytest

from diloco_cli.data.chat import marks
from diloco_cli.data.preparation import cache
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.chats import conversations_in, jsonl, special_tokenizer, turns
from support.command import in_process
from support.corpora import saved
from support.specs import make_spec

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|> {% endfor %}{{ 'a:' * add_generation_prompt }}"
)
ASK, YES, _, NO = turns("Is it?", "Yes.", "", "No.")
AS_TURNS = "u:Is it?| a:«Yes.| »/u:Is it?| a:«No.| »"


@pytest.fixture
def prepare(tmp_path):
    def prepared(records, seq_len=100, template=TEMPLATE, **settings):
        path = jsonl(tmp_path / "pairs.jsonl", records) if isinstance(records, list) else records
        folder = special_tokenizer(tmp_path / "tokenizer", chat_template=template, eos_token="<|im_end|>")
        settings = {"paths": (str(path),), "tokenizer": str(folder), "cache": str(tmp_path / "cache")} | settings
        data = make_spec("data=preferences", "data.paths=x").data.model_copy(update=settings)
        return cache.provide(data, cache.tokenizer_of(data), 320, seq_len).training[0]

    return prepared


def pairs_in(contents):
    """Gives each pair's text, with a slash before its rejected side and what is trained on in brackets."""
    decode = Tokenizer.stored(contents.folder).decode
    texts = []
    for pair in conversations_in(contents.folder):
        text = ""
        for is_trained, run in itertools.groupby(pair, marks.is_trained):
            words = "".join("/" * bool(t & marks.REJECTED) + decode([marks.ids_of(t)], True) for t in run)
            text += f"«{words}»" if is_trained else words
        texts.append(text.replace("<|im_end|>", "|"))
    return texts


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, {}),
        ({"chosen": [ASK, YES], "rejected": [ASK, NO]}, {}),
        ({"prompt": "Is it?", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]}, {}),
        ({"conversations": [{"from": "human", "value": "Is it?"}], "chosen": YES, "rejected": NO}, {}),
        ({"instruction": "Is it?", "input": "", "Chosen": "Yes.", "Rejected": "No."}, {}),
        ({"prompt": "Is it?", "chosen": "Yes.", "rejected": "No."}, {"strings": "turns"}),
        ({"system": "", "input": "Is it?", "chosen": "Yes.", "rejected": "No."}, {}),
        ({"messages": [ASK], "chosen": YES, "rejected": NO}, {}),
        ({"messages": [ASK, YES], "chosen": [ASK, YES], "rejected": [ASK, NO]}, {}),
        ({"q": "Is it?", "good": "Yes.", "bad": "No."}, {"fields": ("q", "good", "bad")}),
    ],
)
def test_every_form_of_a_conversation_gives_the_same_pair(prepare, record, settings):
    assert pairs_in(prepare([record], **settings)) == [AS_TURNS]


def test_every_format_gives_the_same_pair(prepare, tmp_path):
    record = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    cells = ",".join('"' + json.dumps(value).replace('"', '""') + '"' for value in record.values())
    for path in tmp_path / "a.parquet", saved(tmp_path, f"prompt,chosen,rejected\r\n{cells}\r\n", "a.csv"):
        assert pairs_in(prepare(path)) == [AS_TURNS]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "It is", "chosen": " blue.", "rejected": " red.<|im_end|>"},
        {"chosen": "It is blue.", "rejected": "It is red."},
    ],
)
def test_strings_are_joined_as_they_are_and_need_no_template(prepare, record):
    assert pairs_in(prepare([record], template=None)) == ["It is« blue.|»/It is« red.|»"]


def test_a_pair_that_is_marked_or_blank_is_left_out(prepare):
    record = {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}
    assert pairs_in(prepare([record, record | {"weight": 0}, dict.fromkeys(record, "")])) == [AS_TURNS]


def test_earlier_answers_are_only_context(prepare):
    record = {"system": "s", "chosen": [ASK, NO, ASK, YES], "rejected": [ASK, NO, ASK, NO]}
    context = "s:s| u:Is it?| a:No.| u:Is it?| a:"
    assert pairs_in(prepare([record])) == [f"{context}«Yes.| »/{context}«No.| »"]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (
            {"prompt": [ASK], "chosen": [YES]},
            "a pair needs the fields chosen and rejected. Those present: prompt, chosen",
        ),
        ({"prompt": [ASK], "chosen": [YES], "rejected": None}, "the field rejected is empty"),
        ({"prompt": "a", "chosen": " ", "rejected": "b"}, "the field chosen is empty"),
        ({"chosen": [ASK, YES], "rejected": [ASK]}, "the field rejected has no answer"),
        ({"prompt": [ASK], "chosen": [YES], "rejected": [YES]}, "chosen and rejected give the same text"),
        ({"chosen": [ASK, YES], "rejected": [ASK, YES]}, "chosen and rejected give the same text"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "chosen and rejected give the same text"),
        ({"chosen": [ASK, YES], "rejected": turns("Was it?", "No.")}, "the two sides answer different prompts"),
        (
            {"chosen": [ASK, YES, ASK, YES], "rejected": [ASK, YES, *turns("So?", "No.")]},
            "the two sides answer different",
        ),
        ({"prompt": "Other", "chosen": [ASK, YES], "rejected": [ASK, NO]}, "the field prompt and the two sides"),
        ({"query": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}, "it has no prompt. The fields present: query"),
        ({"system": "s", "prompt": "a", "chosen": "b", "rejected": "c"}, "the field system needs the chat template"),
        ({"chosen": "Yes.", "rejected": "No."}, "it has no prompt"),
    ],
)
def test_a_bad_pair_is_named_by_file_and_line(prepare, record, cause):
    with pytest.raises(InputError, match=rf"pairs\.jsonl, line 2: {cause}"):
        prepare([{"prompt": [ASK], "chosen": [YES], "rejected": [NO]}, record])


def test_a_long_pair_keeps_the_beginning_of_each_side_unless_they_are_then_alike(prepare):
    records = [
        {"prompt": "p", "chosen": "a" * 30, "rejected": "b"},
        {"prompt": "p", "chosen": "a" * 30, "rejected": "b" * 30},
        {"prompt": "p", "chosen": "a" * 30, "rejected": "a" * 29},
    ]
    contents = prepare(records, seq_len=9, too_long="cut")
    assert pairs_in(contents) == ["p«aaaaaa»/p«b|»", "p«aaaa»/p«bbbb»"]
    counts = contents.manifest.counts
    assert (counts.pairs, counts.cut_conversations, counts.dropped_conversations) == (3, 2, 1)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["data=preferences"], "would learn the rejected answers too. Use objective=dpo."),
        (["data=preferences", "objective=dpo"], "objective=dpo needs a model to compare with"),
        (["data=chat"], "line 1: it is a pair of a chosen and a rejected answer. Train on those with data=preferences"),
    ],
)
def test_pairs_go_only_with_an_objective_for_them(tmp_path, overrides, cause):
    path = jsonl(tmp_path / "pairs.jsonl", [{"prompt": [ASK], "chosen": [YES], "rejected": [NO]}])
    tokenizer = special_tokenizer(tmp_path / "tokenizer", chat_template=TEMPLATE)
    job = f"data.paths={path}", f"data.tokenizer={tokenizer}", "model.vocab_size=320", f"run.dir={tmp_path / 'run'}"
    assert cause in " ".join(in_process("train", *overrides, *job).stderr.split())


def test_a_plan_refuses_the_tokens_that_training_would_for_their_objective(tmp_path, prepare):
    prepared = prepare([{"prompt": [ASK], "chosen": [YES], "rejected": [NO]}])
    shutil.copytree(prepared.folder, tmp_path / "pairs-0")
    (tmp_path / "ids.bin").write_bytes(bytes(1000))

    def planned(paths, objective):
        return in_process("plan", "data=tokens", f"data.paths='{paths}'", f"objective={objective}", cwd=tmp_path)

    assert "needs pairs of answers" in planned("ids.bin", "dpo").stderr
    assert "would learn the rejected answers too" in planned("pairs-*", "next_token").stderr
    assert planned("pairs-*", "dpo").returncode == 0
    assert planned("not-yet-there", "dpo").returncode == 0
