import json
import math

import pytest

from diloco_cli.errors import InputError, StorageError
from diloco_cli.store.files.location import Disk
from diloco_cli.store.history import events
from diloco_cli.store.history.events import EventReader, EventWriter
from diloco_cli.store.history.progress import Progress
from support.specs import make_spec


def test_segments_roll_over_and_a_second_incarnation_takes_new_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "SEGMENT_BYTES", 200)
    for incarnation in range(2):
        with EventWriter(tmp_path, "island-0") as writer:
            for step in range(10):
                writer.record("step", step=10 * incarnation + step, loss=math.nan)
    assert [event["step"] for event in EventReader(tmp_path).read_new()] == list(range(20))
    assert len(list(tmp_path.iterdir())) > 4
    for path in tmp_path.iterdir():
        header, *lines = map(json.loads, path.read_text().splitlines())
        assert header["format"] == 1
        assert all(line["loss"] is None for line in lines)


def test_a_line_is_read_once_and_only_when_it_is_whole(tmp_path):
    with EventWriter(tmp_path, "syncer") as writer:
        writer.record("first")
    reader, (path,) = EventReader(tmp_path), tmp_path.iterdir()
    with path.open("a", buffering=1) as file:
        print('{"time": 1, "eve', end="", file=file, flush=True)
        assert [event["event"] for event in reader.read_new()] == ["first"]
        print('nt": "second"}', file=file)
    assert [event["event"] for event in reader.read_new()] == ["second"]
    assert list(reader.read_new()) == []


def test_a_long_run_is_read_a_little_at_a_time_and_an_error_on_the_way_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "SEGMENT_BYTES", 2**15)
    with EventWriter(tmp_path, "island-0") as even, EventWriter(tmp_path, "island-1") as odd:
        for step in range(5000):
            (odd if step % 2 else even).record("step", step=step, padding="x" * (9000 if step == 1 else 50))
    reader, read, sizes, steps = EventReader(tmp_path), Disk.read, [], []

    def read_and_fail_at_times(file, start, end):
        sizes.append(end - start)
        if len(sizes) % 25 == 0:
            raise StorageError(file, "a passing fault")
        return read(file, start, end)

    monkeypatch.setattr(Disk, "read", read_and_fail_at_times)
    with pytest.raises(StorageError):
        steps.extend(event["step"] for event in reader.read_new())
    assert 0 < len(steps) < 5000
    assert sum(sizes) < sum(path.stat().st_size for path in tmp_path.iterdir()) * (len(steps) / 5000 + 0.3)
    steps += (event["step"] for event in reader.read_new())
    assert sorted(steps) == list(range(5000))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "syncer.000000.jsonl").write_text('{"time": 1, "event": "segment", "format": 2}\n')
    with pytest.raises(InputError, match="events format 2"):
        list(EventReader(tmp_path).read_new())


def test_goodput_is_kept_step_time_over_the_time_of_every_island():
    progress = Progress.of(make_spec("topology.count=2"))
    progress.add({"event": "island_joined", "island": "island-0", "devices": 1, "extra": False, "time": 0})
    for step in range(1, 11):
        progress.add(
            {"event": "step", "time": 100 + step, "island": "island-0", "step": step, "tokens": 8, "seconds": 1}
        )
    progress.add({"event": "round", "round": 0, "fragment": 0, "islands": ["island-0"], "kept_seconds": [9]})
    assert progress.goodput == 9 / 20
    assert progress.tokens_per_second == 8
    progress.add({"event": "training_began", "epoch": 2, "source": "checkpoint", "round": 0, "tokens": 16, "time": 111})
    assert (progress.goodput, progress.tokens) == (0, 16), "what is rolled back does not count"


@pytest.mark.parametrize("arrival", ["island_joined", "island_standby"])
def test_a_long_start_up_does_not_count_as_silence_once_it_is_over(arrival):
    progress = Progress.of(make_spec())
    progress.add({"event": "island_started", "island": "island-0", "pids": [1], "time": 0})
    progress.add({"event": arrival, "island": "island-0", "devices": 1, "extra": False, "time": 60})
    assert progress.islands["island-0"].last_sign == 60


def test_a_start_that_is_stored_late_does_not_deactivate_an_island():
    progress = Progress.of(make_spec())
    progress.add({"event": "island_joined", "island": "island-0", "devices": 1, "extra": False, "time": 60})
    progress.add({"event": "island_started", "island": "island-0", "pids": [1], "time": 0})
    assert progress.islands["island-0"].state == "training"
