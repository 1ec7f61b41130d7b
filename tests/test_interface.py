"""Programs that were written against a release keep working."""

import sys
from pathlib import Path

import pytest

from support.command import diloco

TESTS = Path(__file__).parent


@pytest.mark.slow
def test_every_name_that_a_manual_has_shown_is_still_there():
    listed = diloco("-P", TESTS / "support/interface.py", program=sys.executable)
    assert listed.returncode == 0, listed.stderr
    _comment, *lines = (TESTS / "documented_names.txt").read_text().splitlines()
    places = (line.partition(": ") for line in lines)
    documented = {f"{place}: {name}" for place, _, names in places for name in names.split()}
    assert "key train: steps" in documented
    assert sorted(documented - set(listed.stdout.splitlines())) == []
