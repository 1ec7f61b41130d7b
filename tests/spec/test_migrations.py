"""Old configs under a schema that has grown. tests/store/test_stored.py does the same through the command."""

from typing import Annotated, Literal

import pytest
import yaml

from diloco_cli.cli.config.catalogue import PACKAGED
from diloco_cli.cli.config.compose import compose_spec
from diloco_cli.spec import migrations
from diloco_cli.spec.keys import Added, Section
from support.specs import compose_afresh


class Link(Section):
    gbps: int
    rtt_ms: Annotated[int, Added(2, old_value=0)] = 30
    loss: Annotated[int, Added(3, old_value=0)]


class Near(Section):
    name: Literal["near"]


class Far(Section):
    name: Literal["far"]
    hops: Annotated[int, Added(3, old_value=1)]
    by_region: dict[str, Link]
    spares: tuple[Link, ...]
    fallback: Link | None


class Grown(Section):
    network: Near | Far


@pytest.fixture
def migrated(monkeypatch):
    monkeypatch.setattr(migrations, "RunSpec", Grown)
    return lambda network, stored_format: migrations.migrated({"network": network}, stored_format)["network"]


def far(link, **more):
    return {"name": "far", "by_region": {"eu": dict(link)}, "spares": [dict(link)], "fallback": dict(link), **more}


def test_added_keys_get_their_old_values_at_any_depth_and_only_in_their_own_option(migrated):
    assert migrated(far({"gbps": 1}), 1) == far({"gbps": 1, "rtt_ms": 0, "loss": 0}, hops=1)
    assert migrated(far({"gbps": 1, "rtt_ms": 9}), 2) == far({"gbps": 1, "rtt_ms": 9, "loss": 0}, hops=1)
    assert migrated({"name": "near"}, 1) == {"name": "near"}


def test_migrations_run_in_order_from_the_stored_format_on(migrated, monkeypatch):
    def appending(word):
        return lambda config: config["network"]["seen"].append(word)

    monkeypatch.setattr(migrations, "MIGRATIONS", [(2, appending("two")), (3, appending("three"))])
    seen = [migrated({"name": "near", "seen": []}, stored_format)["seen"] for stored_format in (1, 2, 3)]
    assert seen == [["two", "three"], ["three"], []]


def test_an_option_file_that_a_user_wrote_before_a_key_existed_still_composes(tmp_path):
    mine = yaml.safe_load((PACKAGED / "method/decoupled.yaml").read_text())
    del mine["fused_merge"]
    (tmp_path / "method").mkdir()
    (tmp_path / "method/mine.yaml").write_text(yaml.safe_dump(mine))
    assert compose_spec(["method=mine"], tmp_path).method == compose_afresh().method
    assert not compose_spec(["method=mine", "method.fused_merge=false"], tmp_path).method.fused_merge
