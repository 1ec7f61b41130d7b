"""Two versions of the command meet."""

from diloco_cli.launch.preparation.opening import prepare
from diloco_cli.protocol.messages import PROTOCOL_VERSION
from support.command import QUICK, Background, diloco, edited_copy
from support.specs import make_spec


def test_an_island_of_another_protocol_version_is_refused_with_both_named(tmp_path):
    edit = f"PROTOCOL_VERSION = {PROTOCOL_VERSION}", "PROTOCOL_VERSION = 99"
    later = edited_copy(tmp_path / "later", ("diloco_cli/protocol/messages.py", *edit))
    prepare(make_spec(f"run.dir={(path := tmp_path / 'run')}", *QUICK))
    with Background(path, "syncer", path, DILOCO_TOKEN="secret") as syncer:
        island = diloco("island", path, "--name=island-0", DILOCO_TOKEN="secret", **later)
        reasons = island.stderr, syncer.until("island_refused")["reason"]
    assert island.returncode == 1
    for reason in reasons:
        assert f"island speaks protocol version 99, and the syncer version {PROTOCOL_VERSION}" in reason
