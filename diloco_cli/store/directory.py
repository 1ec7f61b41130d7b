"""Where each part of a run is kept."""

import dataclasses
import io
import itertools
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec
import numpy as np
import yaml
from numpy.typing import NDArray

from diloco_cli.errors import DirectoryGone, InputError, as_bad_input, warn
from diloco_cli.protocol.actions import Stop
from diloco_cli.spec.checks.validation import validate
from diloco_cli.spec.migrations import migrated
from diloco_cli.spec.platforms import Scheduled
from diloco_cli.spec.run import RunSpec
from diloco_cli.spec.sections import is_built_in_model
from diloco_cli.store.buckets.location import Bucket
from diloco_cli.store.files.backups import BackedUpFiles
from diloco_cli.store.files.formats import VERSIONS, check_version, read_if_intact, write_document
from diloco_cli.store.files.location import Location, temporary_name
from diloco_cli.store.paths import location_of
from diloco_cli.store.personal import environment, folder_for_run, trust

SWEEP_INDEX = "sweep.json"
TOKEN_COPIES = "tokens-"  # the prefix of the folders into which a host copies the run's tokens

_SIGNS_OF_A_RUN = {"spec.yaml", "summary.json"}
# The other names that a run may overwrite, delete or take for its own. It only adds to data/ and compiled/, under names
# that are digests, so those two are not listed.
_OWN_NAMES = re.compile(
    r"anchors|backup|checkpoints|claims|digests|events|hosts|id|init|joins|leaves|logs|manifests|profile|secrets"
    r"|source|tape|tokenizer|wandb|held_out\.npy|interventions\.json|evaluated\.json|stop\.json"
    r"|unposted\.json|report\.html|spec\.\d+\.yaml"
)
_DRAFT_MANIFEST = re.compile(r"(syncer|shard-\d+|island-\d+)\.(yaml|sbatch|txt)")


class RunDirectory:
    """The files of one run, on a disk, in a bucket or on an SSH host."""

    def __init__(self, path: Location | Path | str, scratch: Location | None = None) -> None:
        """An island that sees the directory only through the syncer saves its optimizer under `scratch`."""
        path = location_of(path)
        self.path = path
        self.scratch = scratch
        self.events = path / "events"
        self.checkpoints = path / "checkpoints"
        self.tape = path / "tape"
        self.leases = path / "claims"
        self.secrets = _secrets_of(path)
        self.initial_model = path / "init"
        self.manifests = path / "manifests"
        self.data = path / "data"
        self.leaves = path / "leaves"
        self.digests = path / "digests"
        self.anchors = path / "anchors"
        self.interventions = path / "interventions.json"
        self.evaluated = path / "evaluated.json"
        self.unposted_alerts = path / "unposted.json"
        self._essentials = BackedUpFiles(path, path / "backup")

    def pinned(self) -> "RunDirectory":
        """Returns the directory for a process of the live run, which may change it only while it is still this run's.

        Once it has been removed, moved or replaced, `path.guard` and every change raise DirectoryGone.
        """
        file = self.path / "id"
        if file.read() is None:
            file.create(secrets.token_hex(16).encode())
        identity = file.read()

        def guard() -> None:
            if file.read() != identity:
                raise DirectoryGone(self.path)

        return RunDirectory(dataclasses.replace(self.path, guard=guard), self.scratch)

    def rendezvous(self, island: str) -> Location:
        """Returns the folder in which the hosts of an island find each other."""
        return self.path / "hosts" / island

    def log(self, process: str) -> Path:
        """Returns the path of the log of a process on this machine."""
        return self._local_logs / f"{process}.log"

    def blame(self, island: str) -> Location:
        """Returns the file that names the node on which the island last straggled, for a scheduler to avoid."""
        return self.path / "logs" / f".{island}.blamed"

    def blamed_nodes(self) -> list[str]:
        """Returns the nodes that the islands' `blame` files name."""
        logs = self.path / "logs"
        contents = [(logs / name).read() for name in logs.entries() if name.endswith(".blamed")]
        return sorted({content.decode(errors="replace") for content in contents if content})

    def lock(self, purpose: str) -> Path:
        """Returns the path of a lock file, which holds between the processes of this machine."""
        return self._local_logs / f".{purpose}.lock"

    @property
    def _local_logs(self) -> Path:
        """The folder of the logs and locks. An object can be neither appended to nor locked, so a bucket has none."""
        if not isinstance(self.path, Bucket):
            return Path(str(self.path), "logs")
        folder = Path(str(folder_for_run("logs", self.path)))
        folder.parent.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def exists(self) -> bool:
        """Whether the directory holds a run, which it does if its spec or the spec's backup can be read."""
        may_have_spec = bool(self.path.entries().keys() & {"spec.yaml", "backup"})
        return may_have_spec and self._read("spec.yaml") is not None

    @property
    def is_sweep(self) -> bool:
        return SWEEP_INDEX in self.path.entries()

    def check_unused(self) -> None:
        """Refuses a folder that holds a run, or anything under a name that a run uses. Other files may stay."""
        with as_bad_input("run.dir="):
            present = self.path.entries().keys()
            if present & _SIGNS_OF_A_RUN:
                raise self._already_used()
            taken = set(filter(_OWN_NAMES.fullmatch, present))
            if "manifests" in taken and all(map(_DRAFT_MANIFEST.fullmatch, self.manifests.entries())):
                taken.remove("manifests")  # it holds only drafts, which a launch may replace
        if taken:
            raise InputError(
                f"run.dir={self.path} is in use: it holds {', '.join(sorted(taken))}, which a run would overwrite or "
                "delete. Name a new or empty folder."
            )

    def create(self, spec: RunSpec) -> None:
        """Stores the spec of a new run. Of two launches into one directory, only one goes ahead."""
        with as_bad_input("run.dir="):
            content = _as_yaml(spec)
            if not (self.path / "spec.yaml").create(content):
                raise self._already_used()
            self._essentials.back_up("spec.yaml", content)
            if isinstance(self.path, Bucket):
                self.secrets.remove()  # those of an earlier run at this URL
            self._note_personal_parts(spec, "spec")

    def reopen(self, spec: RunSpec) -> None:
        """Makes an ended run live again. A spec that is replaced is kept beside the new one."""
        earlier = self.read_settings()
        if environment.withheld(spec) != environment.withheld(earlier):
            numbered_files = (self.path / f"spec.{number}.yaml" for number in itertools.count(1))
            _create_first_free(numbered_files, earlier)
        self._note_personal_parts(spec, "spec")
        self._essentials.write("spec.yaml", _as_yaml(spec))
        if isinstance(self.path, Bucket):
            (self.path / "secrets").remove()  # earlier versions left them there for every reader
        (self.path / "summary.json").remove()

    def write_files(self, folder: Literal["source", "tokenizer"], files: Mapping[str, bytes]) -> None:
        """Stores files, each with a backup. Names are quoted, so that one with a slash stays one file."""
        for name, content in files.items():
            self._backed_up(folder).write(quote(name, safe=""), content)

    def read_files(self, folder: Literal["source", "tokenizer"]) -> dict[str, bytes]:
        """Returns the tokenizer's files, or those of `init.source` that are not weights, by name."""
        with as_bad_input():
            files = self._backed_up(folder)
            return {unquote(name): files.read(name) or b"" for name in sorted(files.names())}

    def check_writable(self) -> None:
        probe = self.path / temporary_name("probe")
        probe.write(bytes(4096))
        probe.remove()

    def read_spec(self) -> RunSpec:
        """Returns the spec, to be run. It refuses one that names code which this user does not trust."""
        return self._to_run(self._read_config(), "spec")

    def read_settings(self) -> RunSpec:
        """Returns the spec, to be looked at. It imports nothing, so do not ask its model for the architecture."""
        return self._to_look_at(self._read_config(), "spec")

    def read_earlier_settings(self) -> list[RunSpec]:
        """Returns the specs that resumes have replaced, oldest first, as `read_settings` does."""
        specs = []
        for number in itertools.count(1):
            file = self.path / f"spec.{number}.yaml"
            content = file.read()
            if content is None:
                break
            try:
                specs.append(self._to_look_at(_as_config(content, file), "spec"))
            except InputError:
                warn(f"{file} is damaged, and is passed over.")
        return specs

    def _read_config(self) -> dict[str, Any]:
        content = self._read("spec.yaml")
        if content is not None:
            return _as_config(content, self.path / "spec.yaml")
        if self.is_sweep:
            raise InputError(f"{self.path} is a sweep. Name one of its runs, which {self.path}/{SWEEP_INDEX} lists.")
        raise InputError(f"{self.path} is not a run directory: there is no spec.yaml.")

    def add_joiner(self, spec: RunSpec, first_index: int) -> str:
        """Stores the settings of an island that joins the live run, and returns the name that it gets."""
        files = (self.path / "joins" / f"island-{index}.yaml" for index in itertools.count(first_index))
        name = _create_first_free(files, spec).name.removesuffix(".yaml")
        self._note_personal_parts(spec, name)
        return name

    def joiners(self) -> list[str]:
        """Returns the names of the islands that have been added to any launch of the run."""
        return [name.removesuffix(".yaml") for name in (self.path / "joins").entries() if name.endswith(".yaml")]

    def read_joiner(self, name: str) -> RunSpec:
        """Returns the spec of an island that has joined, to be run, as `read_spec` does."""
        return self._to_run(self._read_joiners_config(name), name)

    def read_joiners_settings(self, name: str) -> RunSpec:
        """Returns the spec of an island that has joined, to be looked at, as `read_settings` does."""
        return self._to_look_at(self._read_joiners_config(name), name)

    def _read_joiners_config(self, name: str) -> dict[str, Any]:
        with as_bad_input():
            file = self.path / "joins" / f"{name}.yaml"
            content = file.read()
            if content is not None:
                return _as_config(content, file)
        raise InputError(f"{name} is not an island of this run: there is no {name}.yaml.")

    def write_held_out(self, sample: NDArray[np.int32], private: bool = False) -> None:
        content = io.BytesIO()
        np.save(content, sample)
        self._essentials.write("held_out.npy", content.getvalue(), private)

    def read_held_out(self) -> NDArray[np.int32]:
        try:
            return np.load(io.BytesIO(self._read("held_out.npy") or b""))
        except (ValueError, EOFError) as error:
            raise InputError(f"{self.path}/held_out.npy is missing or damaged: {error}") from None

    def request_stop(self, stop: Stop) -> None:
        write_document(self.path / "stop.json", "stop", {"state": stop.state, "reason": stop.reason})

    def withdraw_stop(self) -> None:
        (self.path / "stop.json").remove()

    def read_stop(self) -> Stop | None:
        request = read_if_intact(self.path / "stop.json", "stop")
        return msgspec.convert(request, Stop) if request else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_document(self.path / "summary.json", "summary", summary)

    def read_summary(self) -> dict[str, Any] | None:
        return read_if_intact(self.path / "summary.json", "summary")

    def _note_personal_parts(self, spec: RunSpec, name: str) -> None:
        """Records that this user trusts the spec's code, and saves platform.env and alerts.url as secrets."""
        trust.remember(spec)
        environment.save_values(spec, self.secrets / f"{name}.env.json")

    def _with_personal_parts(self, spec: RunSpec, name: str) -> RunSpec:
        """Returns the spec with the saved values of platform.env and alerts.url, if those can be read."""
        return environment.with_saved_values(spec, self.secrets / f"{name}.env.json")

    def _to_run(self, config: dict[str, Any], name: str) -> RunSpec:
        """Turns a stored config into a spec that may be run, or refuses it if it names untrusted code."""
        trust.require(trust.imported_code(config), self.path)
        spec = trust.with_trusted_cache(validate(config, needed=("data",)))
        return self._with_personal_parts(spec, name)

    def _to_look_at(self, config: dict[str, Any], name: str) -> RunSpec:
        """Turns a stored config into a spec without importing any code that it names."""
        model = config.get("model")
        is_users_model = isinstance(model, dict) and not is_built_in_model(str(model.get("_target_")))
        spec = validate(config, needed=("data",), imports_model=not is_users_model)
        spec = self._with_personal_parts(spec, name)
        if isinstance(spec.platform, Scheduled) and "platform.env" in trust.untrusted(trust.launched_code(spec)):
            # Asking an SSH host for its jobs would otherwise export the untrusted variables there.
            return environment.withheld(spec)
        return spec

    def _read(self, name: str) -> bytes | None:
        with as_bad_input():
            return self._essentials.read(name)

    def _backed_up(self, folder: str) -> BackedUpFiles:
        return BackedUpFiles(self.path / folder, self.path / "backup" / folder)

    def _already_used(self) -> InputError:
        return InputError(
            f"run.dir={self.path} already holds a run, which is never overwritten. "
            "Use `diloco status` or `diloco resume`, or another directory."
        )


def remove_token_copies(folder: Location) -> None:
    """Takes a user's data off a host once the run has ended. A resume copies it there again."""
    for name in folder.entries():
        if re.fullmatch(rf"{TOKEN_COPIES}[0-9a-f]+-\d+", name):
            (folder / name).remove()


def _secrets_of(path: Location) -> Location:
    """Returns the folder of a run's secrets.

    An object in a bucket cannot be kept from those who read the rest, so there the secrets stay on this machine.
    """
    return folder_for_run("secrets", path) if isinstance(path, Bucket) else path / "secrets"


def _create_first_free(files: Iterator[Location], spec: RunSpec) -> Location:
    """Writes the spec to the first of the files that does not exist yet, and returns that file."""
    # `create` needs contents that differ, so a random comment lets equal specs race for a name.
    content = _as_yaml(spec) + f"# {secrets.token_hex(4)}\n".encode()
    return next(file for file in files if file.create(content))


def _as_yaml(spec: RunSpec) -> bytes:
    document = {"format": VERSIONS["spec"], **environment.withheld(spec).model_dump(mode="json")}
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode()


def _as_config(content: bytes, file: Location) -> dict[str, Any]:
    """Parses a stored spec, and brings it up to the current format."""
    try:
        document = yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {error}") from None
    declared_format = document.pop("format", None) if isinstance(document, dict) else None
    stored_format = check_version("spec", declared_format, file)
    return migrated(document, stored_format)


def unused_path() -> Path:
    """Returns a directory for a new run, named by the current time."""
    stem = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(path for path in map(Path, candidates) if not path.exists())
