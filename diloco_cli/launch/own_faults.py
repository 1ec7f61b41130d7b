"""Chaos where there is no supervisor: each process follows the schedule, and strikes when it is the target."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from diloco_cli.errors import StorageError
from diloco_cli.launch.faults import Moment, Schedule
from diloco_cli.spec.platforms import Distant
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.events import EventReader, EventWriter
from diloco_cli.store.progress import Progress


@contextlib.contextmanager
def striking_itself(run: RunDirectory, spec: RunSpec, role: str, host: int) -> Iterator[None]:
    ended = threading.Event()

    def follow() -> None:
        reader, progress, schedule = EventReader(run.events), Progress(spec), None
        while not ended.wait(4 * run.path.poll_seconds):
            with contextlib.suppress(StorageError):
                progress.add_all(reader.read_new())
                schedule = schedule or Schedule(spec, progress.struck)
                for strike in schedule.due(Moment.of(progress)) if progress.tokens else ():
                    if (strike.target, strike.host) == (role, host):
                        with EventWriter(run.events, "chaos") as events:
                            events.record("chaos", **strike._asdict() | {"seconds": None})
                        os.kill(os.getpid(), signal.SIGKILL if strike.kind == "kill" else signal.SIGTERM)

    if spec.chaos.faults and isinstance(spec.platform, Distant):
        threading.Thread(target=follow, name="chaos", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
