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
    def __init__(self, folder: Path | None, payloads: Payloads, whole: Sizes) -> None:
        """`payloads` are of this host's rows. Without a folder, or with uncompressed updates, nothing is saved."""
        self._sizes = Sizes.of(payloads)
        self._most_updates = whole.bounds.updates_worth_replaying
        rows = hashlib.sha256(repr(payloads.portion.spans).encode()).hexdigest()[:16]
        self._folder = folder / f"rows-{rows}.v{VERSIONS['anchors']}" if folder and self._most_updates else None
        self._thread = ThreadPoolExecutor(1, "anchors")
        # An exact copy that waits to be written keeps an old anchor on the devices.
        self._room = {
            True: threading.Semaphore(whole.copies_in_transit),
            False: threading.Semaphore(2 * whole.fragments),
        }
        self._updates: dict[int, int] = {}  # by fragment whose file ends with its anchor: how many the file has
        # Only now, so that no later write can bring back a run's directory that was removed.
        self._guarded(lambda folder: folder.mkdir(0o700, parents=True, exist_ok=True))

    def revisions(self, fragment: int) -> list[Revision]:
        """Those that its file leads through."""
        return [revision for revision, _ in self._records(fragment, with_payloads=False)]

    def read(self, fragment: int, count: int) -> Iterator[memoryview]:
        """The payloads of its first records. Those that cannot be read are zeros, which the checksum will refuse."""
        records = self._records(fragment, with_payloads=True)
        for number in range(count):
            yield record[1] if (record := next(records, None)) else memoryview(bytes(self._size_of(number)))

    def continue_after(self, fragment: int, count: int) -> None:
        """The anchor is now what those records lead to."""
        end = sum(_HEADER.size + self._size_of(number) for number in range(count))
        self._updates[fragment] = count - 1
        self._thread.submit(self._guarded, lambda folder: os.truncate(folder / str(fragment), end))

    def note(
        self, fragment: int, revision: Revision, update: memoryview | None, copy: Callable[[], Callable[[], memoryview]]
    ) -> None:
        """The anchor has changed, by that update or otherwise. `copy` is as `Anchors.copy`."""
        if not self._folder:
            return
        count = self._updates.pop(fragment, self._most_updates)
        # By the round, so that all hosts start over together, and the fragments take turns.
        is_turn = (revision.version.round // self._sizes.fragments + fragment) % (self._most_updates + 1) == 0
        is_exact = update is None or is_turn or count >= self._most_updates
        if not self._room[is_exact].acquire(blocking=False):
            return
        self._updates[fragment] = 0 if is_exact else count + 1
        header = _HEADER.pack(revision.version.epoch, revision.version.round, revision.checksum)
        payload = copy() if is_exact else lambda: update or memoryview(b"")

        def write(folder: Path) -> None:
            if is_exact:
                (folder / str(fragment)).unlink(missing_ok=True)  # ext4 would flush a file that is truncated
            with (folder / str(fragment)).open("ab") as file:
                file.writelines((header, payload()))

        self._thread.submit(self._guarded, write).add_done_callback(lambda _: self._room[is_exact].release())

    def discard(self) -> None:
        """With the folders above it, as far as they are then empty."""
        folder = self._folder
        self._folder = None
        self._thread.shutdown()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.parent.rmdir()
                folder.parent.parent.rmdir()

    def _size_of(self, record: int) -> int:
        return self._sizes.update if record else self._sizes.exact

    def _records(self, fragment: int, with_payloads: bool) -> Iterator[tuple[Revision, memoryview]]:
        """Up to one that was cut short."""
        if not self._folder:
            return
        with contextlib.suppress(OSError), (self._folder / str(fragment)).open("rb") as file:
            length = os.fstat(file.fileno()).st_size
            size = self._sizes.exact
            while file.tell() + _HEADER.size + size <= length:
                epoch, round, checksum = _HEADER.unpack(file.read(_HEADER.size))
                end = file.tell() + size
                yield Revision(Version(epoch % 2**63, round), checksum), memoryview(file.read(size * with_payloads))
                size = self._sizes.update
                file.seek(end)

    def _guarded(self, change: Callable[[Path], None]) -> None:
        try:
            folder = self._folder
            if folder:
                change(folder)
        except OSError as error:
            self._folder = None
            shutil.rmtree(str(folder), ignore_errors=True)  # checkpoints may need the room
            warn(f"Anchors cannot be kept in {folder} ({error.strerror}), so a restart will need an exact copy.")
