from diloco_cli.launch.roster import record_launch
from diloco_cli.report import display
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from support.specs import make_spec


def test_plain_output_says_what_a_slow_start_is_waiting_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(display, "_REMINDER_SECONDS", 0)
    with EventWriter((run := RunDirectory(tmp_path)).events, "supervisor") as events:
        record_launch(spec := make_spec(), events)
    display.Display(run, spec).refresh()
    assert "4 of 4 islands are still starting" in capsys.readouterr().out
