"""How the hosts of an island find each other, and agree on which of them form its runtime.

Each process keeps a note in the run directory that it is there. A formation lists the processes of one runtime,
and is made by a conditional write. A runtime cannot change, so to shrink or grow its processes exit, and the
platform starts them again.

One host reads every note, and the others only one or two, so that the reads grow in step with the hosts.
"""

import contextlib
import math
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, NoReturn

import msgspec

from diloco_cli import clock
from diloco_cli.errors import REGROUP_EXIT_CODE, DilocoError, StorageError, log_cause
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import is_loopback
from diloco_cli.spec.topology import IslandSpec, Shape
from diloco_cli.store.directory import RunDirectory
from diloco_cli.store.files.formats import VERSIONS, check_version
from diloco_cli.store.files.location import Disk
from diloco_cli.transport.addresses import own_address

_READERS = 32
_FORMATION = "formation-"
_LOOKS_TO_SEE_RENEWALS = 3


class Presence(msgspec.Struct, frozen=True):
    """The note by which the process of one host says that it is there."""

    host: int
    incarnation: int = msgspec.field(name="life")
    pid: int
    address: str
    port: int  # free for JAX's coordinator, should this host come first
    renewed: float = 0.0  # only its changes count, since the hosts' clocks need not agree
    format: int = VERSIONS["muster"]

    @property
    def identity(self) -> tuple[int, int]:
        """The pair that tells this process from all others, including earlier ones of the same host."""
        return self.host, self.incarnation


class Formation(NamedTuple):
    """The processes of one runtime. An island's formations are numbered, and the highest is current."""

    number: int
    members: Sequence[Presence]


def largest_group(shape: Shape, present: Sequence[int]) -> list[int]:
    """Returns as many of the present hosts as a mesh fits, the lowest first. A slice counts only when it is whole."""
    slice_size = shape.hosts_that_stand_together
    present_by_slice = Counter(host // slice_size for host in present)
    usable = [host for host in sorted(present) if present_by_slice[host // slice_size] == slice_size]
    for count in range(len(usable), 0, -1):
        if shape.on(count):
            return usable[:count]
    return []


class Rendezvous(contextlib.AbstractContextManager["Rendezvous"]):
    """One host's part in forming its island. A thread renews its note, and watches the other hosts once they run."""

    def __init__(self, run: RunDirectory, spec: RunSpec, island: IslandSpec, host: int) -> None:
        self._run = run
        self._failure = spec.failure
        self._island = island
        self._all_hosts = range(island.shape.hosts)
        self._shrink_seconds = spec.failure.shrink_seconds if spec.method.has_syncer else None
        self._folder = run.rendezvous(island.name)
        self._is_remote = not isinstance(self._folder, Disk)
        self._map = ThreadPoolExecutor(_READERS, "rendezvous").map if self._is_remote else map
        incarnation = secrets.randbits(63)
        address, port = _free_address(spec.network.host)
        self.own = Presence(host, incarnation, os.getpid(), address, port)
        self._formation: Formation | None = None
        self._first_seen: dict[tuple[int, int], float] = {}  # by identity: `renewed` in the first note seen of it
        self._watches = [clock.Watch() for _ in self._all_hosts]
        self._ending = threading.Event()
        self.leads = False  # whether this host leads the runtime, which need not be the formation's first host
        self.could_grow = False  # whether enough hosts are there for a larger formation
        self._renew()
        threading.Thread(target=self._keep_watch, name="rendezvous", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._ending.set()

    def gather(self) -> Sequence[Presence] | None:
        """Waits to be in a formation, and returns its members. Returns None if the run ends first."""
        numbers = (int(key.removeprefix(_FORMATION)) for key in self._folder.entries() if key.startswith(_FORMATION))
        waiting_since = time.monotonic()
        newest = Formation(max(numbers, default=0), ())
        looks_at_all_hosts = 0
        while not self._run.read_summary():
            newest = self._newest(newest)
            enrolled = {member.identity for member in newest.members}
            if self.own.identity in enrolled:
                self._formation = newest
                return newest.members

            # The lowest host that is there proposes the formation. Once time is up, each looks for itself.
            waited = time.monotonic() - waiting_since
            defers = waited < self._failure.startup_seconds and self._has_lower_host()
            if defers:
                ages = self._ages([member.host for member in newest.members[:1]])
                looks_at_all_hosts = 0
            else:
                ages = self._ages(self._all_hosts)
                looks_at_all_hosts += 1
            present = self._alive(ages)

            knows_all = looks_at_all_hosts >= _LOOKS_TO_SEE_RENEWALS or len(present) == len(self._all_hosts)
            is_island_running = any(note.identity in enrolled for note in self._fresh(ages))
            if is_island_running:
                waiting_since = time.monotonic()  # this host is spare
            elif knows_all:
                self._propose(newest.number + 1, present, waited)
            time.sleep(2 * self._folder.poll_seconds)
        return None

    def _propose(self, number: int, present: dict[int, Presence], waited: float) -> None:
        """Writes the formation of that number, if the present hosts can form one and no other host has written it."""
        group = self._group(list(present), waited)
        if group:
            members = msgspec.json.encode([present[host] for host in group])
            (self._folder / _formation_key(number)).create(members)

    def _has_lower_host(self) -> bool:
        """Returns whether any host with a lower number has a fresh note."""
        return any(self._fresh(self._ages([host])) for host in reversed(range(self.own.host)))

    def _group(self, present: list[int], waited: float) -> list[int]:
        """Returns the hosts that should form the island, or none if it is better to wait for more.

        An island forms without some of its hosts only after `failure.shrink_seconds`. This raises once time is up.
        """
        shape = self._island.shape
        timeout = self._failure.startup_seconds
        may_shrink = self._shrink_seconds is not None and waited >= self._shrink_seconds
        group = largest_group(shape, present) if may_shrink or len(present) == shape.hosts else []
        if not group and waited >= timeout:
            missing = ", ".join(str(host) for host in range(shape.hosts) if host not in present)
            raise _Regroup(f"{self._island.name} has waited {timeout:g} s for its hosts {missing}.")
        return group

    def _newest(self, known: Formation) -> Formation:
        """Returns the newest formation, looking onwards from one that is known.

        It asks for each next one by name, since a listing would have an entry for every host.
        """
        while (self._folder / _formation_key(known.number + 1)).read() is not None:
            known = Formation(known.number + 1, ())
        if known.members:
            return known
        return Formation(known.number, self._decode(_formation_key(known.number)))

    def _ages(self, hosts: Iterable[int]) -> dict[Presence, float]:
        """Returns each host's note, with the seconds for which this host has seen it go unrenewed."""

        def read(host: int) -> dict[Presence, float]:
            asked = time.monotonic()
            notes = self._decode(f"host-{host}")
            self._watches[host].see(notes, asked)
            return dict.fromkeys(notes, self._watches[host].silence)

        return {note: age for ages in self._map(read, hosts) for note, age in ages.items()}

    def _fresh(self, ages: dict[Presence, float]) -> list[Presence]:
        """Returns the notes that have not yet gone unrenewed for `failure.claim_seconds`."""
        return [note for note, age in ages.items() if age < self._failure.claim_seconds]

    def _alive(self, ages: dict[Presence, float]) -> dict[int, Presence]:
        """Returns, by host, the fresh notes that this host has seen being renewed.

        A note outlasts its process by seconds, so being fresh does not show that the process lives.
        """
        alive = {}
        for note in self._fresh(ages):
            first_renewal = self._first_seen.setdefault(note.identity, note.renewed)
            if note.renewed > first_renewal:
                alive[note.host] = note
        return alive

    def _decode(self, key: str) -> list[Presence]:
        """Returns the notes in a file: one in a host's own file, and one for each member in a formation's."""
        try:
            notes = msgspec.json.decode((self._folder / key).read() or b"", type=list[Presence])
        except msgspec.DecodeError:  # the file is not there, or was cut short by a power cut
            return []
        for note in notes:
            check_version("muster", note.format, self._folder)
        return notes

    def _renew(self) -> None:
        note = msgspec.structs.replace(self.own, renewed=clock.now())
        (self._folder / f"host-{self.own.host}").write(msgspec.json.encode([note]), durable=False)

    def _keep_watch(self) -> None:
        """Renews this host's note, and checks its formation once it has one, until the context ends.

        It renews more often while it waits to be enrolled, since only a renewal shows the others that it is alive.
        """
        often = 2 * self._folder.poll_seconds
        seldom = self._failure.claim_seconds / 5
        while not self._ending.wait(seldom if self._formation else min(often, seldom)):
            with contextlib.suppress(StorageError):
                self._renew()
                if self._formation:
                    self._check(self._formation)

    def _check(self, formation: Formation) -> None:
        """Notes whether the island could grow, and ends the process if the formation no longer holds.

        The step thread may be stuck in a collective with a host that is gone, so the exit cannot be left to it.
        """
        first = formation.members[0]
        watches_all = self.leads or self.own.host == first.host
        watched_hosts = self._all_hosts if watches_all else [first.host]
        ages = self._ages(watched_hosts)
        possible_group = largest_group(self._island.shape, list(self._alive(ages)))
        if len(possible_group) > len(formation.members):
            self.could_grow = True
        # A bucket can hold a renewal up for a minute. There, silence is left for JAX's own heartbeat to judge.
        timeout = math.inf if self._is_remote else self._failure.heartbeat_seconds
        recent = {note.identity for note, age in ages.items() if age < timeout}
        for member in formation.members:
            if member.host in watched_hosts and member.identity not in recent:
                _abandon(f"Host {member.host} of {self._island.name} is gone, or has started again.")
        if self._newest(formation).number != formation.number:
            _abandon(f"{self._island.name} has formed again without this host.")


class _Regroup(DilocoError):
    """The island cannot form, and this host exits to be started again."""

    exit_code = REGROUP_EXIT_CODE


def _formation_key(number: int) -> str:
    return f"{_FORMATION}{number:06d}"


def _abandon(reason: str) -> NoReturn:
    """Ends the process at once, from any thread, with the code that has it started again."""
    log_cause(reason)
    os._exit(REGROUP_EXIT_CODE)


def _free_address(syncer_host: str) -> tuple[str, int]:
    """Returns this host's address and a free port. A run whose syncer stays on loopback is on one machine."""
    address = "127.0.0.1" if is_loopback(syncer_host) else own_address()
    with socket.create_server((address, 0)) as server:
        return address, server.getsockname()[1]
