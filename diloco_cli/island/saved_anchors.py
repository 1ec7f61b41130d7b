"""A host's rows of the anchors, on its own disk, from which a restarted island takes them up again.

Each fragment has a file: an exact copy, and then each update as it was received. Once replaying those would cost more
than a copy, the file starts over. Nothing here is needed for training, so a write never holds up a step, and what is
read back is trusted only as far as the anchor's checksum agrees.
"""

import contextlib
import hashlib
import os
import shutil
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.errors import warn
from diloco_cli.protocol.messages import Revision, Version
from diloco_cli.store.files.formats import VERSIONS
from diloco_cli.transport.sizes import Sizes

_HEADER = struct.Struct("<QqI")  # an epoch, a round and a checksum


class SavedAnchors:
    """The files of one host's anchors. A *record* is a header and a payload, which is an exact copy or an update."""

    def __init__(self, folder: Path | None, payloads: Payloads, whole: Sizes) -> None:
        """`payloads` are those of this host's rows, and `whole` has the sizes for all hosts together.

        Without a folder, or with uncompressed updates, nothing is saved.
        """
        self._sizes = Sizes.of(payloads)
        self._most_updates = whole.bounds.updates_worth_replaying
        self._folder: Path | None = None
        if folder and self._most_updates:
            rows_digest = hashlib.sha256(repr(payloads.portion.spans).encode()).hexdigest()[:16]
            self._folder = folder / f"rows-{rows_digest}.v{VERSIONS['anchors']}"
        self._thread = ThreadPoolExecutor(1, "anchors")
        # These limit the writes that may wait. A waiting exact copy keeps an old anchor on the devices.
        self._room_for_copies = threading.Semaphore(whole.copies_in_transit)
        self._room_for_updates = threading.Semaphore(2 * whole.fragments)
        # The number of updates in each fragment's file. Only files that lead to the present anchor are listed.
        self._updates: dict[int, int] = {}
        # The folder is made only here, so that no later write can bring back a run's directory that was removed.
        self._guarded(lambda folder: folder.mkdir(0o700, parents=True, exist_ok=True))

    def revisions(self, fragment: int) -> list[Revision]:
        """Returns the revisions that the fragment's file leads through, the oldest first."""
        return [revision for revision, _ in self._records(fragment, with_payloads=False)]

    def read(self, fragment: int, count: int) -> Iterator[memoryview]:
        """Yields the payloads of a fragment's first `count` records.

        Those that cannot be read are zeros, which the checksum will refuse.
        """
        records = self._records(fragment, with_payloads=True)
        for number in range(count):
            record = next(records, None)
            if record:
                _, payload = record
                yield payload
            else:
                yield memoryview(bytes(self._size_of(number)))

    def continue_after(self, fragment: int, count: int) -> None:
        """Notes that the anchor is what the first `count` records lead to, and cuts any later ones off the file."""
        end = sum(_HEADER.size + self._size_of(number) for number in range(count))
        self._updates[fragment] = count - 1
        self._thread.submit(self._guarded, lambda folder: os.truncate(folder / str(fragment), end))

    def note(
        self, fragment: int, revision: Revision, update: memoryview | None, copy: Callable[[], Callable[[], memoryview]]
    ) -> None:
        """Queues a record of the anchor's new revision, or skips it if too many writes are waiting.

        `update` is what has moved the anchor, or None if it was replaced. `copy` works like `Anchors.copy`, and is
        called only if the file starts over.
        """
        if not self._folder:
            return
        saved_updates = self._updates.pop(fragment, self._most_updates)  # a file that has fallen behind counts as full
        # The round decides when a file starts over, so that all hosts do it together, and the fragments take turns.
        cycle = revision.version.round // self._sizes.fragments
        is_turn_to_start_over = (cycle + fragment) % (self._most_updates + 1) == 0
        is_exact = update is None or is_turn_to_start_over or saved_updates >= self._most_updates

        room = self._room_for_copies if is_exact else self._room_for_updates
        if not room.acquire(blocking=False):
            return
        self._updates[fragment] = 0 if is_exact else saved_updates + 1
        header = _HEADER.pack(revision.version.epoch, revision.version.round, revision.checksum)
        fetch_payload = copy() if is_exact else (lambda: update or memoryview(b""))

        def write(folder: Path) -> None:
            if is_exact:
                (folder / str(fragment)).unlink(missing_ok=True)  # ext4 would flush a file that is truncated
            with (folder / str(fragment)).open("ab") as file:
                file.writelines((header, fetch_payload()))

        self._thread.submit(self._guarded, write).add_done_callback(lambda _: room.release())

    def discard(self) -> None:
        """Stops saving, and removes the files. The two folders above theirs go too, if they are then empty."""
        folder = self._folder
        self._folder = None
        self._thread.shutdown()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
                folder.parent.parent.rmdir()

    def _size_of(self, record: int) -> int:
        """Returns the bytes of a record's payload. The first record is an exact copy, and the others are updates."""
        return self._sizes.update if record else self._sizes.exact

    def _records(self, fragment: int, with_payloads: bool) -> Iterator[tuple[Revision, memoryview]]:
        """Yields the revision and payload of each record in a fragment's file, up to one that was cut short.

        Without `with_payloads`, the payloads are empty.
        """
        if not self._folder:
            return
        with contextlib.suppress(OSError), (self._folder / str(fragment)).open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            size = self._sizes.exact
            while file.tell() + _HEADER.size + size <= length:
                epoch, round, checksum = _HEADER.unpack(file.read(_HEADER.size))
                end = file.tell() + size
                version = Version(epoch % 2**63, round)  # a damaged header must still give a signed 64-bit epoch
                yield Revision(version, checksum), memoryview(file.read(size if with_payloads else 0))
                size = self._sizes.update
                file.seek(end)

    def _guarded(self, change: Callable[[Path], None]) -> None:
        """Makes a change to the folder. If that fails, it warns, removes the folder and saves nothing from then on."""
        try:
            folder = self._folder
            if folder:
                change(folder)
        except OSError as error:
            self._folder = None
            shutil.rmtree(str(folder), ignore_errors=True)  # checkpoints may need the room
            warn(f"Anchors cannot be kept in {folder} ({error.strerror}), so a restart will need an exact copy.")
