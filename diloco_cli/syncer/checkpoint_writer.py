"""Writes the syncer's checkpoints on a thread of its own, a few fragments at a time."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from diloco_cli.algorithm.fragments import FragmentState, Layout
from diloco_cli.errors import DamageError, StorageError
from diloco_cli.protocol.actions import BeginCheckpoint, Checkpointed, FinishCheckpoint
from diloco_cli.protocol.messages import Copy, Revision
from diloco_cli.spec.sections import Checkpoint
from diloco_cli.store.checkpointing.checkpoints import CheckpointManifest, Checkpoints
from diloco_cli.store.leader_lease import Leadership
from diloco_cli.syncer.merger import Merger

PART_BYTES = 256 * 2**20  # each Orbax save has a fixed cost, so small fragments share one


class CheckpointWriter:
    """A merge replaces a fragment's arrays and never changes them, so saving needs references, not copies."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        settings: Checkpoint,
        layout: Layout,
        merger: Merger,
        current: Callable[[int], Copy],
        leadership: Leadership,
    ) -> None:
        self._checkpoints, self._settings, self._layout = checkpoints, settings, layout
        self._merger, self._current, self._leadership = merger, current, leadership
        self._per_part = max(1, PART_BYTES // (12 * layout.size))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[tuple[dict[str, tuple[int, ...]], dict[int, Revision]]] | None = None
        self._pinned: dict[int, tuple[Revision, FragmentState]] = {}
        self._released = threading.Condition()

    def begin(self, action: BeginCheckpoint) -> Future[Any]:
        with self._released:
            self._pinned = {copy.fragment: self._state_of(copy) for copy in action.pinned or ()}
        self._writing = self._thread.submit(self._write, action.name, action.next_round)
        return self._writing

    def finish(self, action: FinishCheckpoint, first: Callable[[], None] = lambda: None) -> Future[Checkpointed]:
        self._thread.submit(first)
        return self._thread.submit(self._publish, action)

    def wait_for_memory(self) -> None:
        """Called before a merge. Waits while a pinned checkpoint alone keeps a whole part's arrays alive."""

        def outdated() -> int:
            return sum(revision != self._current(index).revision for index, (revision, _) in self._pinned.items())

        with self._released:
            self._released.wait_for(lambda: outdated() < self._per_part)

    def _state_of(self, copy: Copy) -> tuple[Revision, FragmentState]:
        return copy.revision, self._merger.state_of(copy.fragment, copy.payload)

    def _take(self, index: int) -> tuple[Revision, FragmentState]:
        return self._pinned.pop(index) if index in self._pinned else self._state_of(self._current(index))

    def _write(self, name: str, next_round: int) -> tuple[dict[str, tuple[int, ...]], dict[int, Revision]]:
        """In the order in which fragments will be merged, to stay ahead of the merges."""
        count = self._layout.count
        order = [(next_round + offset) % count for offset in range(count)]
        groups = (tuple(order[start : start + self._per_part]) for start in range(0, count, self._per_part))
        parts = {f"syncer-{number}": group for number, group in enumerate(groups)}
        revisions: dict[int, Revision] = {}
        try:
            for part, indices in parts.items():
                with self._released:
                    taken = {index: self._take(index) for index in indices}
                    self._released.notify_all()
                revisions |= {index: revision for index, (revision, _) in taken.items()}
                self._checkpoints.save_fragments(name, part, {index: state for index, (_, state) in taken.items()})
        finally:
            with self._released:
                self._pinned.clear()
                self._released.notify_all()
        return parts, revisions

    def _publish(self, action: FinishCheckpoint) -> Checkpointed:
        assert self._writing is not None
        error = None
        self._leadership.confirm()
        try:
            parts, revisions = self._writing.result()
            if action.state:
                in_order = tuple(revision for _, revision in sorted(revisions.items()))
                manifest = CheckpointManifest(self._layout.tensors, in_order, parts, action.islands, action.state)
                self._checkpoints.publish(action.name, manifest)
        except (DamageError, StorageError) as failure:
            error = str(failure)
        try:
            self._checkpoints.prune(self._settings, up_to=action.name)
            return Checkpointed(error, self._checkpoints.optimizer_states())
        except StorageError as failure:
            return Checkpointed(error or str(failure), {})
