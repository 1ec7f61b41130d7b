"""`just bench compound` has the same faults at their full length, with the default timeouts."""

import pytest

from support.command import NIMBLE, QUICK
from support.compound_faults import survive

pytestmark = pytest.mark.slow


def test_kills_a_sleep_and_a_full_disk(tmp_path):
    job = *QUICK, *NIMBLE, "train.min_step_seconds=0.06", "failure.heartbeat_seconds=5"
    result, after_sleep = survive(tmp_path, job, sleep_seconds=8, full_seconds=8)
    assert (result["state"], [each for each in after_sleep if each["event"] == "process_exited"]) == ("finished", [])
