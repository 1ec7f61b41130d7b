"""Programs that were written against a release keep working."""

import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_every_released_name_is_still_there():
    listed = subprocess.check_output([sys.executable, "-P", TESTS / "support/interface.py"], text=True)
    released = {name for file in TESTS.glob("fixtures/interface-*.txt") for name in file.read_text().splitlines()}
    assert len(released) > 1000
    assert sorted(released - set(listed.splitlines())) == []
