"""What a host installs: the code that is running here, however it was installed, and its libraries' versions."""

import base64
import hashlib
import io
import sys
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata, resources
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from diloco_cli.launch.preparation.preflight import check_plugins
from diloco_cli.spec.run import RunSpec

_PACKAGES = "diloco_cli", "diloco_cli.conf", "diloco_cli.models"
_SUFFIXES = ".py", ".yaml", ".html"


class Wheel(NamedTuple):
    """A wheel's file, and the constraints that pin its libraries to the versions on this machine."""

    name: str
    content: bytes  # the same bytes for the same code
    constraints: str


def build_wheel(spec: RunSpec) -> Wheel:
    """Packs diloco and the run's own modules into a wheel, in memory."""
    distribution = metadata.distribution("diloco")
    stem = f"diloco-{distribution.version}"
    info = f"{stem}.dist-info"
    files = dict(_own_files()) | dict(_users_modules(spec))
    files |= {f"{info}/{name}": _metadata(distribution, name) for name in ("METADATA", "entry_points.txt")}
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    pins = sorted(f"{name}=={version}" for name, version in _libraries().items() if name != "diloco")
    return Wheel(f"{stem}-py3-none-any.whl", content.getvalue(), constraints="\n".join(pins))


def _metadata(distribution: metadata.Distribution, name: str) -> bytes:
    """Returns one file of the installed metadata. An editable install may have an egg's PKG-INFO in its place."""
    return (distribution.read_text(name) or distribution.read_text("PKG-INFO") or "").encode()


def _own_files() -> Iterator[tuple[str, bytes]]:
    """Yields each file of diloco, under its name in a wheel. In a checkout, the packages are in separate folders."""
    for package in _PACKAGES:
        folder = Path(str(resources.files(package)))
        for path in folder.rglob("*"):
            if path.suffix in _SUFFIXES:
                name = Path(*package.split("."), path.relative_to(folder)).as_posix()
                yield name, path.read_bytes()


def _users_modules(spec: RunSpec) -> Iterator[tuple[str, bytes]]:
    """Yields the source of the run's own model and plug-ins, as far as no installed library has it.

    That is every imported module that comes from the same entry of `sys.path` as one of them.
    """
    check_plugins(spec)  # this imports them
    targets = spec.model.target, *(plugin.target for plugin in spec.plugins.values())
    installed = {*metadata.packages_distributions(), *sys.stdlib_module_names, "diloco_cli"}
    users_packages = {target.partition(".")[0] for target in targets} - installed
    homes = {_home_of(package) for package in users_packages}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        file = getattr(module, "__file__", None) or ""
        if package in installed or not file.endswith(".py"):
            continue
        home = _home_of(name)
        if home is not None and home in homes:
            yield Path(file).relative_to(home).as_posix(), Path(file).read_bytes()


def _home_of(name: str) -> Path | None:
    """Returns the entry of `sys.path` that an imported module came from, or None if it has no file or folder."""
    module = sys.modules.get(name)
    package_folder = next(iter(getattr(module, "__path__", ())), None)
    place = package_folder or getattr(module, "__file__", None)
    depth = name.count(".")
    return Path(place).parents[depth] if place else None


def _libraries() -> dict[str, str]:
    """Returns the installed version of each library that diloco or one of its extras needs, directly or not."""
    versions: dict[str, str] = {}
    waiting = ["diloco"]
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name in versions:
            continue
        try:
            library = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        versions[name] = library.version.partition("+")[0]  # without the label of a local build
        for requirement in map(Requirement, library.requires or ()):
            if name == "diloco" or not requirement.marker or requirement.marker.evaluate():
                waiting.append(requirement.name)
    return versions


def _record(files: Mapping[str, bytes], record_name: str) -> bytes:
    """Returns a wheel's RECORD, which lists every file with its hash and size, and then itself with neither."""
    lines = []
    for name in sorted(files):
        content = files[name]
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines.append(f"{name},sha256={digest},{len(content)}\n")
    lines.append(f"{record_name},,\n")
    return "".join(lines).encode()
