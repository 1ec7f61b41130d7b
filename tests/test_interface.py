"""Programs that were written against a release keep working."""

import sys
from pathlib import Path

import pytest

from support.command import diloco

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_every_released_name_is_still_there():
    listed = diloco("-P", TESTS / "support/interface.py", program=sys.executable)
    assert listed.returncode == 0, listed.stderr
    released = {name for file in TESTS.glob("fixtures/interface-*.txt") for name in file.read_text().splitlines()}
    assert len(released) > 1000
    assert sorted(released - set(listed.stdout.splitlines())) == []
