"""Does a shard's jobs: merging, loading and saving its rows."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from diloco_cli.algorithm.fragments import FragmentState
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import DamageError, StorageError
from diloco_cli.machine import usable_cores
from diloco_cli.protocol.shard.jobs import HeldRows, Job, JobDone, JobResult, LoadJob, MergeJob, MergeResult, SaveJob
from diloco_cli.spec.run import RunSpec
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.fragment_rows import SavedRows, part_folder, save_rows
from diloco_cli.syncer.fused_kernel import portion_checksum
from diloco_cli.syncer.merger import Merger, as_values, blank_state


class ShardWork:
    def __init__(self, spec: RunSpec, checkpoints: Checkpoints, payloads: Payloads, shard: int | None = None) -> None:
        """Takes the formats of the shard's own rows. `shard` is its number, or None if it is the only shard."""
        self._spec = spec
        self._checkpoints = checkpoints
        self._portion = payloads.portion
        self._shard = shard
        self.merger = Merger(payloads, spec, usable_cores())
        self._merging = ThreadPoolExecutor(1, "merger")
        self._saving = ThreadPoolExecutor(1, "checkpoint")
        self._saved: SavedRows | None = None

    def start(self, job: Job, then: Callable[[Future[JobDone]], None]) -> None:
        """Does a job in the background, and then calls `then`.

        Saves have their own thread, so no merge waits for one.
        """
        thread = self._saving if isinstance(job, SaveJob) else self._merging
        thread.submit(lambda: JobDone(job, self.do(job))).add_done_callback(then)

    def do(self, job: Job) -> JobResult:
        """Does a job on this thread. A damaged checkpoint or a failed save gives a text as the result."""
        match job:
            case MergeJob(_, old, contributions, weights):
                new = self.merger.merge(_as_state(old), contributions, weights)
                return MergeResult(_as_rows(new.state, new.checksum), new.update, new.sums)
            case LoadJob():
                try:
                    return self._load(job)
                except DamageError as error:
                    return str(error)
            case SaveJob(checkpoint, part, fragments):
                states = {index: _as_state(rows) for index, rows in fragments.items()}
                try:
                    save_rows(self._checkpoints, checkpoint, part_folder(part, self._shard), states)
                except StorageError as error:
                    return str(error)
                return None

    def _load(self, job: LoadJob) -> HeldRows:
        """Returns a fragment's rows, with the job's values if it has any, and the rest from the checkpoint or blank."""
        state = blank_state(self._portion, self._spec)
        if job.saved:
            if self._saved is None or self._saved.name != job.saved.checkpoint:
                self._saved = SavedRows(self._checkpoints, job.saved.checkpoint, self._portion)
            self._saved.verify(job.fragment)
            kinds = FragmentState._fields if job.values is None else ("momentum", "error")
            state = state._replace(**{kind: self._saved.read(job.fragment, kind) for kind in kinds})
        if job.values is not None:
            state = state._replace(values=as_values(job.values))
        return _as_rows(state, portion_checksum(state.values, self._portion))


def _as_state(rows: HeldRows) -> FragmentState:
    momentum, error = rows.outer_state
    return FragmentState(as_values(rows.values), momentum, error)


def _as_rows(state: FragmentState, checksum: int) -> HeldRows:
    return HeldRows(state.values.data.cast("B"), checksum, outer_state=(state.momentum, state.error))
