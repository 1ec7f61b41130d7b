import pytest
from rich.console import Console

from diloco_cli.report import display, sentences
from diloco_cli.report.console import figures_table, plain_console
from diloco_cli.report.history import History
from diloco_cli.store.history.progress import Progress
from support.made_up import MadeUpRun


def test_an_outage_is_drawn_and_accounted_for(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2")
    run.train(50)
    run.kill("island-1", restart_in=4)
    run.train(10, ["island-0"])
    run.slot("island-1")
    run.train(40, busy=0.75)
    history = History(run.save("finished"))
    spans = history.spans(1000)["island-1"]
    assert spans[:4] == [("starting", 0, 10), ("training", 10, 60), ("down", 60, 64), ("recovering", 64, 70)]
    assert sum(end - start for state, start, end in spans if state == "waiting") == 10
    expected = {"goodput": 0.85, "not merged": 0, "waiting": 0.1, "evaluating": 0, "recovering": 0.03, "down": 0.02}
    assert history.timeline.shares() == pytest.approx(expected)


def test_a_slot_that_a_standby_fills_is_not_down(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=1")
    run.train(10)
    run.kill("island-0", restart_in=None)
    run.slot("island-1")
    run.train(10, ["island-1"], busy=0.5)
    shares = History(run.save()).timeline.shares()
    assert (shares["down"], shares["waiting"]) == pytest.approx((0, 0.25))


def test_an_island_that_steps_while_it_is_cut_off_is_not_counted_as_down(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=2")
    run.train(10)
    run.record("island_lost", island="island-1", reason="it was silent", training=1)
    run.train(10)
    run.slot("island-1")
    run.train(20, busy=0.5)
    shares = History(run.save()).timeline.shares()
    assert (shares["goodput"], shares["down"], shares["waiting"]) == pytest.approx((0.75, 0, 0.25))


def test_once_the_budget_is_trained_the_headway_says_what_is_left_to_do(tmp_path):
    run, said = MadeUpRun(tmp_path, "topology.count=1", "train.tokens=80"), []
    for _ in range(2):
        run.train(5)
        said.append(sentences.headway(History(run.save()).timeline.progress))
    assert said == ["50% of 80 tokens, 8 tokens/s, 0:05 left", "100% of 80 tokens, evaluating and saving"]


def test_the_time_before_a_resume_is_left_out(tmp_path):
    run = MadeUpRun(tmp_path)
    run.train(5)
    run.now += 86400
    run.record("launched", islands=run.names, seats=4, devices=4)
    run.train(5)
    assert History(run.save()).timeline.now == 20


def test_a_long_timeline_keeps_its_proportions_and_its_shortest_outage(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=1")
    run.train(2000, busy=0.7)
    run.kill("island-0", restart_in=None)
    run.now += 1
    run.slot("island-0")
    for _ in range(200):
        run.train(10, busy=0.7)
        run.record("evaluating", island="island-0")
    spans = History(run.save()).spans(100)["island-0"]
    assert len(spans) <= 110
    assert [state for state, *_ in spans].count("down") == 1
    assert sum(end - start for state, start, end in spans if state == "waiting") == pytest.approx(1200, rel=0.1)


def test_64_islands_fit_a_screen_of_80_by_24_with_the_troubled_ones_listed(tmp_path):
    run = MadeUpRun(tmp_path, "topology.count=64")
    run.train(3)
    run.kill("island-57", restart_in=1)
    progress = Progress.of(run.spec)
    for event in run.recorded:
        progress.add(event)
    with (console := Console(width=80)).capture() as capture:
        console.print(display.render(progress, rows=10))
    lines = capture.get().splitlines()
    assert len(lines) <= 16
    assert (lines[2].split()[-1], lines[3].split()) == (".x......", ["x", "1", "lost", ".", "63", "training"])
    assert lines[5].split()[:2] == ["island-57", "lost"]
    assert "…" not in capture.get()


def test_a_users_text_neither_styles_nor_steers_the_terminal():
    with (console := plain_console()).capture() as capture:
        (table := figures_table("[red]")).add_row("[bold]:smile:\x1b[2J")
        console.print(table)
    assert capture.get().split() == ["[red]", r"[bold]:smile:\x1b[2J"]
