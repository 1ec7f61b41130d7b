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
_KINDS = ".py", ".yaml", ".html"


class Wheel(NamedTuple):
    name: str
    content: bytes  # the same bytes for the same code
    constraints: str


def build_wheel(spec: RunSpec) -> Wheel:
    own = metadata.distribution("diloco")
    stem = f"diloco-{own.version}"
    files = dict(_own_files()) | dict(_users_modules(spec))
    files |= {f"{stem}.dist-info/{name}": _metadata(own, name) for name in ("METADATA", "entry_points.txt")}
    files[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{stem}.dist-info/RECORD"] = _record(files, f"{stem}.dist-info/RECORD")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    pins = sorted(f"{name}=={version}" for name, version in _libraries().items() if name != "diloco")
    return Wheel(f"{stem}-py3-none-any.whl", content.getvalue(), "\n".join(pins))


def _metadata(own: metadata.Distribution, name: str) -> bytes:
    """An editable install may have an egg's names."""
    return (own.read_text(name) or own.read_text("PKG-INFO") or "").encode()


def _own_files() -> Iterator[tuple[str, bytes]]:
    """In a checkout, the packages are in separate folders."""
    for package in _PACKAGES:
        folder = Path(str(resources.files(package)))
        for path in (path for path in folder.rglob("*") if path.suffix in _KINDS):
            yield Path(*package.split("."), path.relative_to(folder)).as_posix(), path.read_bytes()


def _users_modules(spec: RunSpec) -> Iterator[tuple[str, bytes]]:
    """The modules of the run's own model and plug-ins that no installed library has."""
    check_plugins(spec)  # which imports them
    targets = spec.model.target, *(plugin.target for plugin in spec.plugins.values())
    installed = {*metadata.packages_distributions(), *sys.stdlib_module_names, "diloco_cli"}
    homes = {_home_of(name) for name in {target.partition(".")[0] for target in targets} - installed}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = getattr(module, "__file__", None) or ""
        if top not in installed and file.endswith(".py") and (home := _home_of(name)) in homes - {None}:
            yield Path(file).relative_to(str(home)).as_posix(), Path(file).read_bytes()


def _home_of(name: str) -> Path | None:
    """The entry of `sys.path` that an imported module came from."""
    module = sys.modules.get(name)
    place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
    return Path(place).parents[name.count(".")] if place else None


def _libraries() -> dict[str, str]:
    """Those that diloco or one of its extras needs, and that are installed here."""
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
        versions[name] = library.version.partition("+")[0]
        needs = map(Requirement, library.requires or ())
        waiting += [each.name for each in needs if name == "diloco" or not each.marker or each.marker.evaluate()]
    return versions


def _record(files: Mapping[str, bytes], own_name: str) -> bytes:
    def line(name: str, content: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        return f"{name},sha256={digest},{len(content)}\n"

    return "".join([*(line(name, files[name]) for name in sorted(files)), f"{own_name},,\n"]).encode()
