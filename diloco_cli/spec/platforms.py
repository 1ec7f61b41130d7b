"""The `platform` group."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator

from diloco_cli.spec.hardware import Slice
from diloco_cli.spec.keys import Added, Count, Fact, NonNegative, Not, Positive, Section, Text, either, matching
from diloco_cli.spec.topology import Destination

UNSET = "FILL-IN"  # stands for what only a launch needs


Line = Annotated[Text, matching(r"[^\n\r]*", "must be on one line")]
Variable = Annotated[str, matching(r"[A-Za-z_]\w*", "is no name of an environment variable")]
ObjectName = Annotated[str, matching(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", "is no name of a Kubernetes object")]
Image = Annotated[
    str,
    matching(
        rf"{UNSET}|([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?(@sha256:[0-9a-f]{{64}})?",
        "is no name of an image, such as REGISTRY/PROJECT/diloco:TAG",
    ),
]


class _Platform(Section):
    compile_cache: Annotated[Text | None, Fact.NOT_TAPED, Fact.NOT_REPORTED, Fact.SAME_POINT]


class OnThisMachine(_Platform):
    """`diloco train` sees the run through to its end."""


class Local(OnThisMachine):
    name: Annotated[Literal["local"], Not(Fact.PER_ISLAND)]


def _one_device(name: str) -> str:
    if Slice.named(name).devices != 1:
        raise ValueError("must be one device, such as cpu-1 or h100-1")
    return name


class Virtual(OnThisMachine):
    name: Literal["virtual"]
    accelerator: Annotated[Text, AfterValidator(_one_device)]
    slowdowns: tuple[Positive, ...]
    restart_seconds: NonNegative


class Distant(_Platform):
    """No `diloco train` process stays to look after the run."""

    queue_seconds: NonNegative


class Manual(Distant):
    name: Annotated[Literal["manual"], Not(Fact.PER_ISLAND)]


class Scheduled(Distant):
    submit: Annotated[bool, Fact.SAME_POINT]
    confirm: Annotated[bool, Fact.SAME_POINT]
    env: dict[Variable, str]
    # Not a setting: a stored spec has only the names of those variables, since their values may be secrets.
    withheld_env: Annotated[tuple[Variable, ...], Fact.SAME_POINT, Added(3, old_value=())] = ()


class Cluster(Section):
    """Written like an entry of a list, so what is left out has its default here."""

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

    def reaches(self, path: str) -> bool:
        """Whether a pod can, given a URL or an absolute path."""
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


class Ssh(Scheduled):
    name: Annotated[Literal["ssh"], Not(Fact.PER_ISLAND)]
    syncer_host: Annotated[Destination | None, Not(Fact.PER_ISLAND)]
    follow: Annotated[bool, Fact.SAME_POINT]
    python: Line | None
    packages: tuple[Annotated[Line, matching(r"[^-].*", "must be a requirement, such as optax==0.2.9")], ...]


def host_and_path(url: str) -> tuple[str, str]:
    """Of `ssh://HOST/PATH`."""
    host, _, path = url.removeprefix("ssh://").partition("/")
    return host, path if path.partition("/")[0] == "~" else f"/{path}"


Platform = Local | Virtual | Gke | Slurm | Ssh | Manual
