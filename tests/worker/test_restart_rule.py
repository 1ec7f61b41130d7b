from diloco_cli.worker.restart_rule import RestartRule


def test_the_wait_doubles_up_to_its_bound_until_the_process_gets_to_work():
    rule = RestartRule(max_restarts=None, backoff_seconds=10)
    were_working = False, False, False, False, True, False
    assert [rule.delay_after_exit(False, was_working) for was_working in were_working] == [10, 20, 40, 60, 10, 20]


def test_a_crash_loop_slows_down_without_a_backoff():
    rule = RestartRule(max_restarts=None, backoff_seconds=0)
    assert [rule.delay_after_exit(False, False) for _ in range(3)] == [0, 0.4, 0.8]


def test_only_crashes_use_up_restarts():
    rule = RestartRule(max_restarts=1, backoff_seconds=1)
    were_preempted = True, False, True, False
    assert [rule.delay_after_exit(was_preempted, True) for was_preempted in were_preempted] == [1, 1, 1, None]
