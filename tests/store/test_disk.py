import os
from unittest import mock

from diloco_cli.store.paths import location_of


def test_writers_with_the_same_process_id_do_not_share_a_partial_file(tmp_path):
    """As in two containers on one volume. The second one overtakes the first."""
    file, link, outcomes = location_of(tmp_path / "lease"), os.link, []

    def overtaken(*paths):
        with mock.patch("os.link", link):
            outcomes.append(file.create(b"second"))
        link(*paths)

    with mock.patch("os.link", overtaken):
        outcomes.append(file.create(b"first"))
    assert (outcomes, file.read(), [each.name for each in tmp_path.iterdir()]) == ([True, False], b"second", ["lease"])
