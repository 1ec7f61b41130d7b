import signal
import subprocess
import sys

import pytest

from diloco_cli.worker import pod_backoff
from support.specs import make_spec


def test_the_restarts_of_a_pod_that_dies_in_start_up_outlast_an_outage():
    failure = make_spec().failure
    delays = [pod_backoff.delay_after(1, 5, count, failure.backoff_seconds) for count in range(failure.max_restarts)]
    assert delays[:3] + delays[-1:] == [0.2, 0.4, 0.8, 60]
    assert sum(delays) > 2 * failure.outage_seconds


@pytest.mark.parametrize(("code", "ran_seconds", "delay"), [(1, 3600, 0.2), (0, 5, 0), (2, 5, 0), (143, 5, 0)])
def test_no_other_exit_is_held_up(code, ran_seconds, delay):
    assert pod_backoff.delay_after(code, ran_seconds, restarts=15, backoff_seconds=0.2) == delay


def test_a_death_by_a_signal_is_passed_on_after_the_delay():
    command = [sys.executable, *pod_backoff.ARGUMENTS, "0.01", "0", "sh", "-c", "kill -9 $$"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Its pod ends in 0.01 s." in result.stderr) == (137, True)


def test_sigterm_reaches_the_command_and_is_not_followed_by_a_delay():
    script = "trap 'exit 7' TERM; echo ready; read line"
    command = [sys.executable, *pod_backoff.ARGUMENTS, "60", "0", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as pod:
        pod.stdout.readline()
        pod.send_signal(signal.SIGTERM)
        assert (pod.wait(), pod.stderr.read()) == (7, b"")


@pytest.mark.parametrize(("codes", "outcome"), [([2, 0], 0), ([2, 2], 2)])
def test_a_new_pod_believes_in_invalid_input_only_the_second_time(monkeypatch, codes, outcome):
    exits = [(code, False) for code in codes]
    monkeypatch.setattr(pod_backoff, "_run", lambda _command: exits.pop(0))
    monkeypatch.setattr(pod_backoff, "_CREDENTIALS_SECONDS", 0)
    assert (pod_backoff._main("0.2", "0", "diloco"), exits) == (outcome, [])
