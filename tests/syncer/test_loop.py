"""What the syncer checks for itself, since the protocol never looks inside a payload."""

import json
import math
import tarfile

import numpy as np
import pytest

from diloco_cli.algorithm.codecs import encode
from diloco_cli.errors import InputError
from diloco_cli.protocol import messages as m
from diloco_cli.protocol.actions import Received
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.store.directory import RunDirectory
from diloco_cli.syncer.fused_kernel import checksum_of
from diloco_cli.syncer.global_model import restore
from diloco_cli.syncer.loop import Syncer
from diloco_cli.transport.framing import FramingError
from diloco_cli.transport.security import Security
from support.stored import FIXTURES


@pytest.fixture
def syncer(tmp_path):
    with tarfile.open(min(FIXTURES.glob("*.tar.xz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunDirectory(tmp_path / "sweep/0")
    with Syncer(run, run.read_spec(), Security("secret"), started_at=0) as syncer:
        yield syncer


def delivered(syncer, message):
    syncer._deliver(Received(0, message))
    (event,) = syncer._inbox.take(0)
    return event.message


def test_a_contributions_peak_is_that_of_its_payload_whatever_its_header_says(syncer):
    form = syncer._merger.payloads.contribution
    payload = form.join(encode(form.codec, np.full(group.size, 1e6)) for group in syncer._layout.groups)
    contribution = m.Contribution(0, 1, False, steps=1, peak=0.001, payload=payload)
    assert delivered(syncer, contribution).peak >= 1e6
    form.view(payload)[1][-1] = 0x7FC0  # NaN in bf16
    assert math.isnan(delivered(syncer, contribution).peak)


def test_a_copy_must_be_finite_and_match_its_checksum(syncer):
    def copy(value, error=0):
        payload = np.full(syncer._layout.size, value, np.float32).data.cast("B")
        return m.Copy(0, m.Revision(m.INITIAL, checksum_of(payload) + error), payload=payload)

    assert delivered(syncer, copy(1)) == copy(1)
    with pytest.raises(FramingError, match="not finite"):
        delivered(syncer, copy(math.inf))
    with pytest.raises(FramingError, match="checksum"):
        delivered(syncer, copy(1, error=1))


def test_a_checkpoint_that_loads_but_has_other_bits_is_refused(syncer, tmp_path):
    recovery = Recovery(syncer._run)
    assert len(restore(syncer._checkpoints, recovery.starting_point(), syncer._merger).fragments) == 3
    (file,) = tmp_path.glob("sweep/0/checkpoints/*/manifest.json")
    manifest = json.loads(file.read_text())
    manifest["stamps"][1][1] ^= 1
    file.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="fragment 1 does not match its checksum"):
        recovery.starting_point()
