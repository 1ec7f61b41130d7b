"""Whether a host's disks are large enough for its part of a run, and keep the run when the host is stopped."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from diloco_cli.data.manifest import read_manifest
from diloco_cli.launch.cluster.ssh.facts import FileSystem
from diloco_cli.launch.cluster.ssh.machine import Machine
from diloco_cli.plan import memory
from diloco_cli.spec.platforms import Ssh
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.weights import trained
from diloco_cli.store.files.location import is_url
from diloco_cli.wording import size

# These are low estimates, so that no disk is refused that would have been enough.
_LIBRARY_BYTES = 10**9
_CUDA_BYTES = 25 * 10**8

_INSTALL = "the install"  # the one purpose of a need that no setting makes smaller


class Sizes(NamedTuple):
    """The bytes that a run keeps on disks at one time."""

    of_island: int
    checkpoints: int
    initial_model: int
    tokens: int  # zero until they are prepared


class _Need(NamedTuple):
    disk: FileSystem | None  # None: the host's df does not describe it
    purpose: str
    bytes: int


def sizes_of(spec: RunSpec) -> Sizes:
    from diloco_cli.plan.planner import Planner  # slow to import

    planner = Planner(spec)
    checkpoints = planner.plan().checkpoints
    assert checkpoints
    spec = planner.spec
    weights = spec.weights()
    model_bytes = sum(weight.bytes for weight in weights)

    save_bytes = memory.island_checkpoint_bytes(spec, with_parameters=spec.method.is_synchronous)
    saves = min(checkpoints.count, spec.checkpoint.keep + 2)  # one more than the syncer keeps, and one being written
    island_bytes = saves * save_bytes
    if spec.checkpoint.anchors_dir == "auto":
        island_bytes += sum(weight.bytes for weight in trained(weights))
    if spec.keeps_initial_model:
        island_bytes += model_bytes

    manifests = [read_manifest(folder) for folder in spec.data.prepared if not is_url(folder)]
    token_bytes = sum(manifest.tokens * np.dtype(manifest.dtype).itemsize for manifest in manifests if manifest)
    return Sizes(island_bytes, checkpoints.stored_bytes, model_bytes if spec.init.source else 0, token_bytes)


def lack_of_space(machine: Machine, spec: RunSpec, sizes: Sizes, islands: int) -> Iterator[str]:
    """Yields a problem for each disk of the host that would fill up, if the host ran that many islands."""
    if not spec.plan.must_fit:
        return
    needs_by_mount = defaultdict[str, list[_Need]](list)
    for need in _needs(machine, sizes, islands):
        if need.disk and need.bytes > 0:
            needs_by_mount[need.disk.mount].append(need)

    for mount, needs in needs_by_mount.items():
        free_bytes = min(need.disk.free_bytes for need in needs if need.disk)
        needed_bytes = sum(need.bytes for need in needs)
        if needed_bytes > free_bytes:
            parts = ", ".join(f"{size(need.bytes)} for {need.purpose}" for need in needs)
            yield (
                f"{machine.name} has {size(free_bytes)} free on {mount}, and needs about {size(needed_bytes)} there: "
                f"{parts}. {_way_out(needs)} To go ahead all the same, set plan.must_fit=false."
            )


def loss_at_a_stop(machine: Machine, spec: RunSpec) -> Iterator[str]:
    """Yields a problem if the host would wipe a new run's directory. A run that is there already may be resumed."""
    facts = machine.facts
    disk = _disk_of_run(machine)
    is_checked = cast(Ssh, spec.platform).must_keep_run and facts.stored_bytes is None
    if not (is_checked and disk and facts.wipes(disk)):
        return
    if facts.volume:
        way_out = f"Use run.dir=ssh://{machine.name}{facts.volume}/FOLDER"
    else:
        way_out = "Give it a volume and put run.dir there, or use a bucket or a folder of this machine"
    yield (
        f"{machine.name} wipes {machine.run_folder or 'its home folder'} when it is stopped, and the run's only "
        f"checkpoints would be there. {way_out}. To take the risk, set platform.must_keep_run=false."
    )


def _needs(machine: Machine, sizes: Sizes, islands: int) -> Iterator[_Need]:
    facts = machine.facts
    home = facts.disks.get("home")
    if not facts.is_installed:  # a further version shares the files of its libraries, through uv's cache
        yield _Need(home, _INSTALL, _LIBRARY_BYTES + (_CUDA_BYTES if machine.needed_gpus else 0))
    place = facts.islands_volume or "home"
    unsaved_bytes = islands * sizes.of_island - facts.saved_bytes.get(place, 0)
    yield _Need(facts.disks.get(place), "its islands' state", unsaved_bytes)

    disk = _disk_of_run(machine)
    if facts.stored_bytes is None:
        yield _Need(disk, "checkpoints", sizes.checkpoints)
        yield _Need(disk, "the initial model", sizes.initial_model)
        yield _Need(disk, "tokens", sizes.tokens)
    else:
        whole_bytes = sizes.checkpoints + sizes.initial_model + sizes.tokens
        yield _Need(disk, "further checkpoints and tokens", whole_bytes - facts.stored_bytes)


def _disk_of_run(machine: Machine) -> FileSystem | None:
    """Returns the disk of the run's directory, or None if that is not on this host."""
    facts = machine.facts
    if not machine.holds_the_directory:
        return None
    return facts.disks.get("run" if machine.run_folder else facts.volume or "home")


def _way_out(needs: Iterable[_Need]) -> str:
    if all(need.purpose == _INSTALL for need in needs):
        return "Rent a larger disk, or free some space."
    return "Rent a larger disk, free some space, or lower checkpoint.keep."
