"""Which jobs and machines an island's departure frees. test_ssh.py withdraws one from a real host."""

from diloco_cli.launch.cluster.ssh.scheduler import SshScheduler
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.history.events import EventWriter
from support.specs import make_spec

POOL = "+topology.pools={cpus: {accelerator: cpu-1, hosts: [hub, shared, shared, alone]}}"


def test_a_machine_is_idle_once_nothing_of_the_run_is_left_on_it(tmp_path):
    spec = make_spec("platform=ssh", "topology=fleet", POOL, "platform.syncer_host=hub", "method.period=6")
    scheduler = SshScheduler(spec.with_values("run", dir=str(tmp_path)))
    assert scheduler.idle_machines() == ["alone", "hub", "shared"]
    assert [scheduler.idle_machines(f"island-{index}") for index in range(5)] == [[], [], [], ["alone"], []]

    with EventWriter(RunDirectory(tmp_path).events, "syncer") as events:
        events.record("island_left", island="island-1")
    assert scheduler.idle_machines("island-2") == ["shared"]
