"""The thread on which an island runs lm-eval."""

import threading
from unittest import mock

import numpy as np
import pytest

from diloco_cli.inference.tasks.during_run import RunBenchmarks
from diloco_cli.launch.preparation.opening import prepare
from support.command import eventually
from support.specs import make_spec
from support.tasks import write_task

pytestmark = pytest.mark.slow
pytest.importorskip("lm_eval")


def test_an_evaluation_that_is_abandoned_leaves_no_thread(tmp_path):
    task = write_task(tmp_path / "tasks", "complete")
    run, spec, _ = prepare(make_spec(f"run.dir={tmp_path / 'run'}", f"eval.tasks={task}"))
    model = mock.Mock(row_shards=1, rows_to_generate=lambda capacity: 1)
    model.advance.return_value = np.array([ord("a")])
    turns = RunBenchmarks(run, spec, model, record=lambda _, message: pytest.fail(message)).scores()
    while not model.advance.called:
        next(turns)
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "tasks")
    turns.close()
    eventually(lambda: not thread.is_alive(), "the thread to end")
    assert model.advance.call_count == 1
