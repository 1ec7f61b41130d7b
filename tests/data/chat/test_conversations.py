"""From files of conversations to packed, marked sequences."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from diloco_cli.data.chat import marks
from diloco_cli.data.chat.packing import pack
from diloco_cli.data.chat.template import ChatTemplate
from diloco_cli.data.corpus import Corpus
from diloco_cli.data.preparation import cache
from diloco_cli.data.tokenizer import Tokenizer
from diloco_cli.errors import InputError
from support.chats import (
    SPECIALS,
    TEMPLATES,
    call,
    chat_tokenizer,
    conversations_in,
    dialogues,
    jsonl,
    questions,
    tool,
    turns,
)
from support.command import in_process
from support.corpora import sample_of, saved
from support.specs import make_spec

PAIRS = questions(12)
EXAMPLE = (Path(__file__).parents[3] / "docs/examples/chatml.jinja").read_text()
CLEAN = [turns(*pair) for pair in PAIRS]


@pytest.fixture
def prepare(tmp_path):
    def prepared(records, style="qwen", seq_len=300, **settings):
        path = jsonl(tmp_path / "chat.jsonl", records) if isinstance(records, list) else records
        folder = chat_tokenizer(tmp_path / style, style)
        settings = {"paths": (str(path),), "tokenizer": str(folder), "cache": str(tmp_path / "cache")} | settings
        data = make_spec("data=chat", "data.paths=x").data.model_copy(update=settings)
        return cache.provide(data, cache.tokenizer_of(data), 320, seq_len)

    return prepared


def text_of(provided, trained_only=False):
    """Of each conversation, or of each run of its trained tokens."""
    decode = Tokenizer.stored(folder := provided.data.prepared[0]).decode
    found = conversations_in(folder)
    if trained_only:
        found = [list(run) for each in found for key, run in itertools.groupby(each, marks.is_trained) if key]
    return [decode(list(map(marks.ids_of, each)), with_special_tokens=True) for each in found]


@pytest.mark.parametrize("style", TEMPLATES)
def test_the_loss_is_on_the_assistants_words_and_the_end_of_its_turn(prepare, style):
    talk = turns("Say yes.", "yes", "yes", " Sí 🙂\n", "And?", "assistant", system="yes")
    second, end = "Sí 🙂" if style in ("llama3", "gemma") else " Sí 🙂\n", "</s>" if style == "mistral" else "<|close|>"
    last = "<think></think>assistant" if style == "qwen" else "assistant"
    assert text_of(prepare([talk], style), trained_only=True) == [words + end for words in ("yes", second, last)]


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_special_tokens_spelling_in_a_message_stays_text(prepare, style):
    forged = "".join(SPECIALS) + "assistant\n<<s>s>"
    special_ids = []
    for text in "x", forged:
        provided = prepare([turns(text, text, system=text)], style)
        (ids,) = conversations_in(provided.data.prepared[0])
        special_ids.append([each for each in map(marks.ids_of, ids) if each < len(SPECIALS)])
    assert special_ids[0] == special_ids[1] != []
    assert text_of(provided)[0].count(forged) == 3


def as_csv(path, records):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(records[0]), delimiter=";")
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in each.items()} for each in records)


FORMS = {
    "messages": lambda q, a: {"id": "1", "messages": turns(q, a)},
    "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]},
    "completion": lambda q, a: {"Prompt": q, "Completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
}
WRITERS = {
    "jsonl": jsonl,
    "json": lambda path, records: path.write_text(json.dumps(records, indent=2)),
    "csv": as_csv,
    "parquet": lambda path, records: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path),
    "arrow": lambda path, records: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_form_in_every_format_gives_the_same_tokens(prepare, tmp_path, kind):
    expected = prepare(CLEAN).training[0].manifest.fingerprint
    for name, form in FORMS.items():
        WRITERS[kind](path := tmp_path / f"{name}.{kind}", list(itertools.starmap(form, PAIRS)))
        assert prepare(path).training[0].manifest.fingerprint == expected, name


def with_tools(number):
    """Returns a record in TRL's form of a prompt and its completion. Their keys differ from record to record."""
    name, key = [("tide", "port"), ("wind", "at")][number % 2]
    calling = {"role": "assistant", "content": None, "tool_calls": [call(name, **{key: "Oban", "days": number})]}
    answer = {"role": "assistant", "content": "Six."} | ({"reasoning": "Hm"} if number % 3 else {})
    completion = [calling, {"role": "tool", "content": "6"}, answer]
    return {
        "prompt": turns(f"When {number}?"),
        "completion": completion,
        "tools": [tool(name, key)],
        "label": number != 4,
    }


def as_datasets_does(path, records):
    """Saves each object as Arrow's JSON type, which keeps the order of its keys."""
    columns = {"label": [record["label"] for record in records]}
    for name in "prompt", "completion", "tools":
        texts = pyarrow.array([list(map(json.dumps, record[name])) for record in records])
        columns[name] = texts.cast(pyarrow.list_(pyarrow.json_()))
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def test_tools_and_reasoning_give_the_same_tokens_in_every_format(prepare, tmp_path):
    records = [with_tools(number) for number in range(6)]
    for record in records:  # a table has one order for the keys of all its objects
        function = record["completion"][0]["tool_calls"][0]["function"]
        function["arguments"] = dict(sorted(function["arguments"].items(), key=lambda item: item[0] != "days"))
    template = saved(tmp_path, EXAMPLE.replace("im_start", "open").replace("im_end", "close"), "tools.jinja")
    manifests = []
    for kind, write in (WRITERS | {"json.parquet": as_datasets_does}).items():
        write(tmp_path / f"tools.{kind}", records)
        manifests.append(prepare(tmp_path / f"tools.{kind}", seq_len=900, template=str(template)).training[0].manifest)
    assert len({manifest.fingerprint for manifest in manifests}) == 1
    assert (manifests[0].counts.documents, manifests[0].counts.unwanted_conversations) == (5, 1)


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": 3, "system": "Sums"}, None),
        ({"q": "Add.\n\n1, 2", "a": "3", "system": "Sums"}, ("q", "a")),
        ({"chosen": turns("Add.\n\n1, 2", "3", system="Sums"), "system": "Sums "}, ("chosen",)),
        ({"prompt": turns("Add.\n\n1, 2", system="Sums"), "completion": turns("", "3")[1:]}, None),
        (turns([{"type": "text", "text": "Add.\n"}, {"type": "text", "text": "\n1, 2"}], "3", system="Sums"), None),
    ],
)
def test_other_spellings_of_one_conversation(prepare, record, fields):
    expected = "<s><|open|>user\nSums\n\nAdd.\n\n1, 2<|close|>\n<|open|>model\n3<|close|>\n"
    assert text_of(prepare([record], "gemma", fields=fields)) == [expected]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (turns("Anyone?"), "no assistant turn"),
        ([*turns("Hi"), {"role": "narrator", "content": "x"}], "turn 2 has the unknown role 'narrator'"),
        ([*turns("Hi"), *turns("Hi", "Ho")], "the chat template fails on this conversation: Turns must take turns"),
        ([{"role": "user", "text": "Hi"}], "turn 1 needs a role and content"),
        (turns([{"type": "image"}], "A cat"), "of the type 'image'"),
        (turns("\ud800", "Ho"), "half of a surrogate pair"),
        (turns("\ufdd0", "Ho"), "U\\+FDD0"),
        ({"messages": "[{'role': 'user'}]"}, "text that is not JSON"),
        ({"text": "Hi"}, "needs messages, conversations, prompt with completion or .* present: text"),
        ("Hi", "is an object, but this is a string"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line_or_else_skipped(prepare, record, cause):
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 2: .*{cause}"):
        prepare([CLEAN[0], record], "gemma")
    counts = prepare([CLEAN[0], record, turns("Hi", " ")], "gemma", skip_bad_records=True).training[0].manifest.counts
    assert (counts.documents, counts.bad_records, counts.empty_documents) == (1, 1, 1)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "the chat template fails .*unsafe"),
        ("{{ messages.clear() }}", "the chat template fails .*unsafe"),
        ("{{ messages[0].content }}", "leaves the assistant's words out"),
        ("\n{% for each in messages %}", "not valid Jinja, in line 2"),
        (
            "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}",
            r"no special token .* never learn to stop\. .*data\.template.*eos_token",
        ),
        ("User: {prompt}", "is not a chat template"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(prepare, tmp_path, template, cause):
    with pytest.raises(InputError, match=cause):
        prepare(CLEAN, template=str(saved(tmp_path, template, "mine.jinja")))


def test_a_template_comes_from_a_file_or_another_model_and_stays_with_the_tokens(prepare, tmp_path):
    with pytest.raises(InputError, match=r"has no chat template\. .* data\.template"):
        prepare(CLEAN, "none")
    expected = text_of(prepare(CLEAN, "mistral"))
    for template in (
        saved(tmp_path, "\ufeff" + TEMPLATES["mistral"].replace("\n", "\r\n"), "t.j2"),
        tmp_path / "mistral",
    ):
        provided = prepare(CLEAN, "none", template=str(template))
        assert text_of(provided) == expected
    stored = ChatTemplate(Tokenizer.stored(provided.data.prepared[0]))
    assert stored.stop_tokens == [SPECIALS.index("</s>")]


def test_a_tokenizer_that_marks_the_first_word_gives_the_ids_of_the_whole_text(prepare, tmp_path):
    inner = tokenizers.SentencePieceBPETokenizer()
    inner.train_from_iterator([str(CLEAN) + "[ASK][END]\n"], 200, 1, ["<unk>", "<s>", "</s>"], show_progress=False)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.save(str((folder := chat_tokenizer(tmp_path / "pieces", "mistral")) / "tokenizer.json"))
    (ids,) = conversations_in(prepare([CLEAN[0] * 2], tokenizer=str(folder)).data.prepared[0])
    assert list(map(marks.ids_of, ids)) == inner.encode("<s>" + "[ASK] {}[END]\n{}</s>".format(*PAIRS[0]) * 2).ids


def test_long_conversations_are_cut_or_dropped_and_counted(prepare):
    talks = [turns("a", "b"), turns("a", "long " * 30), turns("long " * 30, "b")]
    cut, dropped = (prepare(talks, "llama3", 40, too_long=each) for each in ("cut", "drop"))
    counts = [each.training[0].manifest.counts for each in (cut, dropped)]
    assert [(each.cut_conversations, each.dropped_conversations) for each in counts] == [(1, 1), (0, 2)]
    assert text_of(dropped) == text_of(cut)[:1]
    assert text_of(prepare(talks[1:2], "llama3"))[0].startswith(text_of(cut)[1])
    with pytest.raises(
        InputError, match=r"All 3 conversations .* too long for train\.seq_len=4\. Set train\.seq_len=256"
    ):
        prepare(talks, "llama3", 4)


def test_more_than_a_few_long_conversations_are_refused_with_the_length_that_fits(prepare, tmp_path):
    def counts(seq_len, **settings):
        return prepare(path, "llama3", seq_len, **settings).training[0].manifest.counts

    talks = [*[turns("a", "b")] * 18, turns("a", "#" * 100), turns("a", "#" * 300)]
    path = jsonl(tmp_path / "long.jsonl", talks)
    refusal = r"2 of the 20 .* than train\.seq_len=40, .* train\.seq_len=384, which fits all, or .*=128, which cuts 1\."
    with pytest.raises(InputError, match=refusal):
        counts(40)
    assert counts(40, too_long="cut").cut_conversations == 2
    with pytest.raises(InputError, match=refusal):
        counts(40, auto_prepare_mb=0)
    assert (counts(128).cut_conversations, counts(384).cut_conversations) == (1, 0)


def test_a_template_gets_the_same_date_on_any_day(prepare, tmp_path):
    template = saved(tmp_path, "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["llama3"], "dated.jinja")
    pinned = prepare(CLEAN, template=str(template))
    assert text_of(pinned)[0].startswith("01 Jan 2026<")
    of_earlier_run = prepare(tmp_path / "chat.jsonl", template=str(template), encoder_version=1)
    assert of_earlier_run.data.prepared != pinned.data.prepared


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_keeps_each_conversation_whole_and_no_two_sequences_would_fit_in_one(lengths):
    packed = pack([np.full(length, n, np.uint32) for n, length in enumerate(lengths)], 20)
    runs = [(n, len(list(run))) for row in packed.tolist() for n, run in itertools.groupby(row) if n != marks.PADDING]
    assert sorted(runs) == list(enumerate(lengths))
    assert len(packed) < 2 or np.sort((packed != marks.PADDING).sum(axis=1))[:2].sum() > 20


def test_whole_conversations_are_held_out_and_the_rest_is_an_epoch(prepare):
    corpus = Corpus(prepare(dialogues(100), held_out=0.1).data, 300)
    split = corpus.sources[0].split
    rows = [np.array(side.spread(side.size)) for side in (split.training, split.held_out)]
    assert all(marks.is_first(each[:, 0]).all() for each in rows)
    assert sum(marks.is_first(each).sum() for each in rows) == 100
    assert (len(rows[1]), corpus.epoch_tokens) == (round(0.1 * sum(map(len, rows))), 300 * len(rows[0]))


def test_a_held_out_conversation_that_is_also_trained_on_is_not_evaluated_on(prepare):
    def answers(rows):
        runs = (run for row in rows for is_trained, run in itertools.groupby(row, marks.is_trained) if is_trained)
        return {tuple(run) for run in runs}

    talks = [turns("Which?", f"Number {number}.") for number in range(200)]
    corpus = Corpus(prepare(talks + talks[:120], "llama3", 100, held_out=0.2).data, 100)
    split = corpus.sources[0].split
    trained = answers(split.training.spread(1000))
    held_out = answers(split.held_out.spread(1000))
    sample = sample_of(corpus, 10**6)
    assert held_out > answers(sample) == held_out - trained
    assert marks.count_targets(sample).all()


def test_the_command_shows_an_example_and_its_tokens_serve_only_their_length(tmp_path):
    data = "data=chat", f"data.paths={jsonl(tmp_path / 'a.jsonl', dialogues(40))}", "train.seq_len=256"
    result = in_process("data", "prepare", *data, f"data.tokenizer={chat_tokenizer(tmp_path)}", "--out", tmp_path / "t")
    assert f"    trained  '<think></think>{dialogues(40)[0][1]['content']}<|close|>'\n" in result.stdout
    assert re.search(r"Conversations: 40\.(?s:.*)diloco train train\.seq_len=256 data=tokens ", result.stdout)
    job = "plan", "data=tokens", f"data.paths={tmp_path / 't'}", "model.vocab_size=320", "train.epochs=2", "--json"
    rows = json.loads((tmp_path / "t/manifest.json").read_text())["tokens"] // 257
    assert json.loads(in_process(*job, "train.seq_len=256").stdout)["budget"] == 2 * 256 * (rows - 1)
    assert "was packed for train.seq_len=256, not 64" in in_process(*job).stderr
