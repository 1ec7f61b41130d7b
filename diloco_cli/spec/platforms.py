"""The `platform` group: each platform's keys, and the traits that the rest of the code asks about."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.keys import (
    Added,
    Count,
    Fact,
    NonNegative,
    Not,
    Positive,
    Section,
    Text,
    Variable,
    either,
    matching,
)
from diloco_cli.spec.recorded import WithheldEnvironment
from diloco_cli.spec.topology import Destination

UNSET = "FILL-IN"  # stands for what only a launch needs


Line = Annotated[Text, matching(r"[^\n\r]*", "must be on one line")]
ObjectName = Annotated[str, matching(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", "is no name of a Kubernetes object")]
Image = Annotated[
    str,
    matching(
        rf"{UNSET}|([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{{64}})?",
        "is no name of an image, such as REGISTRY/PROJECT/diloco:TAG",
    ),
]


class _Platform(Section):
    """The usual traits. A platform overrides those in which it differs."""

    compile_cache: Annotated[Text | None, Fact.NOT_TAPED, Fact.NOT_REPORTED, Fact.SAME_POINT]

    is_on_this_machine: ClassVar[bool] = False  # `diloco train` sees the run through to its end
    is_virtual: ClassVar[bool] = False  # one process plays every role, in simulated time
    starts_local_processes: ClassVar[bool] = False  # the islands share this machine's cores, memory and GPUs
    shares_machines: ClassVar[bool] = False  # another island may be started later on an island's machine
    lists_machines: ClassVar[bool] = False  # a pool's `hosts` names the machines to start its islands on
    hosts_share_files: ClassVar[bool] = True  # islands reach the run's directory and the compile cache themselves
    runs_in_containers: ClassVar[bool] = False  # its processes have none of this machine's disk, settings or secrets
    restarts_processes: ClassVar[bool] = True
    queues_islands: ClassVar[bool] = False  # an island has no machine, and costs nothing, until it is scheduled
    needs_fixed_port: ClassVar[bool] = False  # islands are told the syncer's port once, when they start
    has_site_config: ClassVar[bool] = False
    run_dir_schemes: ClassVar[tuple[str, ...]] = ()  # of the URLs that `run.dir` may be
    unused_keys: ClassVar[Mapping[str, str]] = {}  # the keys of other sections that it ignores, with the reason

    @property
    def single_device(self) -> str | None:
        """The accelerator on which all islands take turns, if they do not run on the ones that they declare."""
        return None

    @property
    def island_slowdowns(self) -> tuple[float, ...]:
        """The factors by which the first islands are simulated as slower than planned."""
        return ()

    @property
    def remote_syncer_host(self) -> str | None:
        """The machine that the user has named for the syncer."""
        return None

    @property
    def follows_run(self) -> bool:
        """Whether `diloco train` stays to show a run that it has submitted."""
        return False

    @property
    def implies_cloud_storage(self) -> bool:
        """Whether a run whose directory is not yet set will have to be kept in Google's Cloud Storage."""
        return False

    def reaches(self, path: str) -> bool:
        """Says whether the run's processes can read what this machine finds at a URL or an absolute path."""
        return True


class OnThisMachine(_Platform):
    is_on_this_machine = True
    shares_machines = True
    queue_seconds: ClassVar[float] = 0


class Local(OnThisMachine):
    name: Annotated[Literal["local"], Not(Fact.PER_ISLAND)]

    starts_local_processes = True
    run_dir_schemes = "gs", "s3"


def _one_device(name: str) -> str:
    if Slice.named(name).devices != 1:
        raise ValueError("must be one device, such as cpu-1 or h100-1")
    return name


class Virtual(OnThisMachine):
    name: Literal["virtual"]
    accelerator: Annotated[Text, AfterValidator(_one_device)]
    slowdowns: tuple[Positive, ...]
    restart_seconds: NonNegative

    is_virtual = True

    @property
    def single_device(self) -> str:
        return self.accelerator

    @property
    def island_slowdowns(self) -> tuple[float, ...]:
        return self.slowdowns


class Distant(_Platform):
    """A platform on which no `diloco train` process stays to look after the run."""

    queue_seconds: NonNegative

    needs_fixed_port = True
    run_dir_schemes: ClassVar[tuple[str, ...]] = "gs", "s3"


class Manual(Distant):
    name: Annotated[Literal["manual"], Not(Fact.PER_ISLAND)]

    hosts_share_files = False
    restarts_processes = False
    unused_keys = dict.fromkeys(
        ("failure.backoff_seconds", "failure.max_restarts"), "with platform=manual, you restart"
    )


class Scheduled(WithheldEnvironment, Distant):
    """A platform on which something other than the user starts the run's processes."""

    submit: Annotated[bool, Fact.SAME_POINT]
    confirm: Annotated[bool, Fact.SAME_POINT]
    env: dict[Variable, str]


class Cluster(Section):
    """One Kubernetes cluster. It is written like an entry of a list, so what is left out has its default here."""

    context: Line
    namespace: ObjectName = "default"
    reservation: Text | None = None
    placement_policy: Text | None = None


class Gke(Scheduled):
    name: Annotated[Literal["gke"], Not(Fact.PER_ISLAND)]
    image: Image
    clusters: Annotated[dict[Text, Cluster], Not(Fact.PER_ISLAND)]
    spot: bool
    queue: ObjectName | None
    service_account: ObjectName | None
    host_network: bool | None
    volume_claim: ObjectName | None
    volume_path: Annotated[str, matching(r"/.+", "must be an absolute path")] | None
    syncer_ip: Text | None
    syncer_wait_seconds: Annotated[NonNegative, Fact.SAME_POINT, Added(2, old_value=0)]

    runs_in_containers = True
    queues_islands = True
    has_site_config = True

    @property
    def implies_cloud_storage(self) -> bool:
        return not self.volume_claim

    def reaches(self, path: str) -> bool:
        return "://" in path or bool(self.volume_path and PurePosixPath(path).is_relative_to(self.volume_path))


class Slurm(Scheduled):
    name: Annotated[Literal["slurm"], Not(Fact.PER_ISLAND)]
    partition: Line | None
    syncer_partition: Line | None
    account: Line | None
    time: Line | None
    cpus: Annotated[Count | Literal["auto"], either("must be auto, or a whole number from 1 up")]
    memory_gb: Positive | None
    options: tuple[Annotated[Line, matching(r"--.+", "must be a long option of sbatch, such as --qos=high")], ...]
    setup: tuple[str, ...]
    python: Text | None

    queues_islands = True
    needs_fixed_port = False
    has_site_config = True
    run_dir_schemes = ()


class Ssh(Scheduled):
    name: Annotated[Literal["ssh"], Not(Fact.PER_ISLAND)]
    syncer_host: Annotated[Destination | None, Not(Fact.PER_ISLAND)]
    public_port: Annotated[
        Annotated[Count, Field(le=65535)] | None, Not(Fact.PER_ISLAND), Fact.SAME_POINT, Added(3, old_value=None)
    ]
    must_keep_run: Annotated[bool, Not(Fact.PER_ISLAND), Fact.SAME_POINT, Added(3, old_value=False)]
    follow: Annotated[bool, Fact.SAME_POINT]
    python: Line | None
    packages: tuple[Annotated[Line, matching(r"[^-].*", "must be a requirement, such as optax==0.2.9")], ...]

    shares_machines = True
    lists_machines = True
    hosts_share_files = False
    run_dir_schemes = "gs", "s3", "ssh"

    @property
    def remote_syncer_host(self) -> str | None:
        return self.syncer_host

    @property
    def follows_run(self) -> bool:
        return self.follow


def host_and_path(url: str) -> tuple[str, str]:
    """Splits `ssh://HOST/PATH`. The path is absolute, unless it starts in the home folder, `~`."""
    host, _, path = url.removeprefix("ssh://").partition("/")
    is_in_home = path.partition("/")[0] == "~"
    return host, (path if is_in_home else f"/{path}")


Platform = Local | Virtual | Gke | Slurm | Ssh | Manual
