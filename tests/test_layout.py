"""What keeps the source easy to find one's way in, and what may never move. import-linter holds the layers."""

import pkgutil
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from support.specs import make_spec

ROOT = Path(__file__).parents[1]
SOURCES = [path for folder in ("diloco_cli", "models") for path in sorted((ROOT / folder).rglob("*.py"))]


def test_no_folder_has_more_than_fifteen_modules():
    modules = Counter(path.parent for path in SOURCES if not path.name.startswith("__"))
    assert {folder: count for folder, count in modules.items() if count > 15} == {}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in SOURCES:
        for name in re.findall(r"^class (\w+)", path.read_text(), re.M):
            homes[name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_each_folder_of_tests_is_named_after_the_package_that_it_tests():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert [each for each in folders if not ((ROOT / "diloco_cli" / each).is_dir() or (ROOT / each).is_dir())] == []


def test_the_files_that_the_guide_names_exist():
    names = re.findall(r"`([\w/]+/\w+\.(?:py|yaml))`", (ROOT / "docs/contributing.md").read_text())
    assert len(names) > 20
    assert [name for name in names if not ((ROOT / name).exists() or (ROOT / "diloco_cli" / name).exists())] == []


@pytest.mark.parametrize(
    "name",
    [
        "diloco_cli.api:train",
        "diloco_cli.cli.main:main",
        "diloco_cli.conf",
        "diloco_cli.launch.watchdog:main",  # stored Kubernetes manifests probe with it
        "diloco_cli.models.gemma3:Gemma3Config",
        "diloco_cli.spec.architecture:Backend",
    ],
)
def test_a_released_name_still_imports(name):
    assert pkgutil.resolve_name(name)


def test_the_specs_released_attributes_keep_their_meaning():
    spec = make_spec("method=streaming", "topology.count=3", "topology.devices=2")
    assert (spec.seats, spec.devices_in_seats, spec.method.blocking) == (3, 6, True)
