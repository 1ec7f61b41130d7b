"""The life cycles of a syncer, which compiles, takes the leader lease and serves the run, and of a shard."""

import functools
import resource
import signal
import time
from collections.abc import Callable

from diloco_cli.data.fetched_order import GroupServer
from diloco_cli.errors import DilocoError, exit_code_of
from diloco_cli.protocol.actions import Stop
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.topology import SYNCER
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.polling import polling
from diloco_cli.store.history.events import EventWriter
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.syncer.loop import Syncer
from diloco_cli.syncer.shard_loop import ShardServer
from diloco_cli.transport.security import Security
from diloco_cli.worker.fault_injection import injecting_own_faults
from diloco_cli.worker.oversight import overseeing
from diloco_cli.worker.remote_bootstrap import with_tokens_at_hand
from diloco_cli.worker.signals import catching_stops
from diloco_cli.worker.syncer_failover import find_syncer
from diloco_cli.worker.watchdog import Watchdog

# A SIGTERM that was sent to the whole run is followed at once by a request to stop.
_PREEMPTION_DELAY_SECONDS = 0.5
# Each stream of each island takes an open file, and the usual limit is 1,024. macOS allows no more than this.
_OPEN_FILES = 10_240


class _Preempted(DilocoError):
    """The process was told to exit while the run goes on, and a successor will take its place."""

    exit_code = 128 + signal.SIGTERM


def serve(run: RunDirectory, spec: RunSpec, security: Security, watchdog: Watchdog, started_at: float) -> int:
    """Takes the leader lease, serves the run as its syncer until it ends, and returns the exit code."""
    failure = spec.failure
    _allow_many_files()
    syncer = Syncer(run, spec, security, started_at, GroupServer(with_tokens_at_hand(run, spec)))
    with syncer, Leadership.of(run, failure, syncer.address) as leadership:
        if run.read_summary():  # the predecessor has ended the run since
            return 0
        with (
            catching_stops() as signals,
            EventWriter(run.events, SYNCER) as events,
            overseeing(run, spec),
            polling(run.path, run.read_stop) as read_request,
            injecting_own_faults(run, spec, SYNCER, host=0),
        ):

            def check_in() -> Stop | None:
                watchdog.expect(
                    stuck_seconds=2 * failure.progress_seconds, frozen_seconds=2 * failure.heartbeat_seconds
                )
                return _stop_requested(read_request, signals)

            end = syncer.serve(leadership, events, check_in)
    return exit_code_of(end.state, signals)


def serve_shard(
    run: RunDirectory, spec: RunSpec, index: int, security: Security, watchdog: Watchdog, dial: str | None
) -> None:
    """Serves as one shard of the syncer.

    A signal ends it, unless the whole run is stopping and needs the shard for the last checkpoint.
    """
    failure = spec.failure
    name = spec.shards[index]
    _allow_many_files()
    with (
        EventWriter(run.events, name) as events,
        ShardServer(run, spec, index, security, events) as shard,
        catching_stops() as signals,
        injecting_own_faults(run, spec, name, host=0),
    ):

        def check_in() -> None:
            watchdog.expect(stuck_seconds=2 * failure.progress_seconds, frozen_seconds=2 * failure.heartbeat_seconds)
            if signals:
                _make_way_unless_stopping(run.read_stop, name, signals.pop())

        shard.serve(functools.partial(find_syncer, run, dial), check_in)


def _allow_many_files() -> None:
    """Raises this process's limit on open files, as far as its hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _stop_requested(read_request: Callable[[], Stop | None], signals: list[signal.Signals]) -> Stop | None:
    """Returns the reason to stop the run, if there is one. SIGTERM alone ends only this syncer, by raising."""
    stop = read_request()
    if stop or not signals:
        return stop
    interruptions = [received for received in signals if received != signal.SIGTERM]
    if interruptions:
        return Stop("stopped", f"the syncer got {interruptions[0].name}, or lost its parent")
    return _make_way_unless_stopping(read_request, "The syncer", signal.SIGTERM)


def _make_way_unless_stopping(read_request: Callable[[], Stop | None], who: str, received: signal.Signals) -> Stop:
    """Waits briefly for a request to stop the whole run, and returns it. If none comes, raises `_Preempted`."""
    time.sleep(_PREEMPTION_DELAY_SECONDS)
    stop = read_request()
    if stop:
        return stop
    raise _Preempted(f"{who} got {received.name}, and makes way for a successor.")
