import csv

import numpy as np

from diloco_cli.report import ranking
from diloco_cli.report.ranking import Result, TextDigests
from diloco_cli.store.directory import RunDirectory
from support.specs import make_spec

FIGURES = {"tokens": 1000, "goodput": 1.0, "bytes_up": 0, "bytes_down": 0, "training_seconds": 1.0}


def finished(number, loss, training="text", held_out="sample", rollbacks=0, overrides=()):
    summary = FIGURES | {"eval_loss": loss, "rollbacks": rollbacks}
    text = TextDigests(training, held_out)
    return Result(number, {"seed": str(number)}, make_spec(*overrides), "finished", summary=summary, text=text)


def rows(results, *columns):
    reader = csv.DictReader(ranking.as_csv(results).decode().splitlines())
    return [" ".join(row[column] for column in columns) for row in reader]


def shown(results):
    return {column.header: list(column.cells) for column in ranking.table(results).columns}


def test_losses_on_other_held_out_tokens_are_ranked_apart():
    results = [finished(0, 5.0), finished(1, 2.0, held_out="other"), finished(2, 4.0), Result(3, {}, make_spec())]
    assert rows(results, "point", "group", "rank") == ["2 1 1", "0 1 2", "1 2 1", "3  "]
    assert shown(results)["group"] == ["1", "1", "2", ""]
    assert "ranked only within their group" in "".join(ranking.notes(results))


def test_other_training_text_is_ranked_apart_unless_the_sweep_asked_for_it():
    assert rows([finished(0, 5.0), finished(1, 2.0, training="edited")], "rank") == ["1", "1"]
    asked = [finished(0, 5.0), finished(1, 2.0, training="more", overrides=["data=text", "data.paths=more"])]
    assert rows(asked, "point", "rank") == ["1 1", "0 2"]
    assert list(ranking.notes(asked)) == []


def test_rollbacks_are_shown():
    results = [finished(0, 2.0, rollbacks=2), finished(1, 3.0)]
    assert shown(results)["rollbacks"] == rows(results, "rollbacks") == ["2", "0"]


def test_a_report_warns_of_other_held_out_tokens_and_not_of_other_names_for_them(tmp_path):
    runs = [RunDirectory(tmp_path / name) for name in ("first", "tuned", "other", "simulated")]
    for run, token in zip(runs, (1, 1, 2), strict=False):
        run.write_held_out(np.full((2, 4), token, np.int32))
    specs = [make_spec(), make_spec().with_values("data", tokenizer=str(tmp_path / "first/tokenizer"))]
    assert list(ranking.caveats(specs, [*runs[:2], runs[3]])) == []
    assert list(ranking.caveats(specs, runs)) == ["Warning: the losses are measured on different held-out samples."]
