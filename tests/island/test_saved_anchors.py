"""The files in which a host keeps its rows of the anchors."""

import pytest

from diloco_cli.algorithm.fragments import Layout, Tensor
from diloco_cli.algorithm.payloads import Payloads
from diloco_cli.island.saved_anchors import SavedAnchors
from diloco_cli.protocol.messages import Revision, Version
from diloco_cli.transport.sizes import Sizes
from support.specs import make_spec

LAYOUT = Layout([Tensor("w", (8, 64), False)], 2)


def opened(folder, codec="int4", shard=0):
    whole = Payloads.of(make_spec(f"compression={codec}"), LAYOUT)
    return SavedAnchors(folder / "anchors/island-0", whole.by_shard(2)[shard], Sizes.of(whole))


def revision(cycle):
    return Revision(Version(1, 2 * cycle), cycle)


def note(saved, *cycles):
    for cycle in cycles:
        exact, update = (memoryview(bytes([cycle]) * size) for size in (512, 68))
        saved.note(0, revision(cycle), update, lambda exact=exact: lambda: exact)
        saved._thread.submit(int).result()


def test_a_file_is_a_copy_and_its_updates_until_those_would_cost_more(tmp_path):
    note(saved := opened(tmp_path), *range(3, 8))
    assert opened(tmp_path).revisions(0) == list(map(revision, range(3, 8)))
    assert [(len(each), each[0]) for each in opened(tmp_path).read(0, 2)] == [(512, 3), (68, 4)]
    note(saved, 8, 9)
    assert opened(tmp_path).revisions(0) == [revision(8), revision(9)]
    assert opened(tmp_path, shard=1).revisions(0) == opened(tmp_path).revisions(1) == []


@pytest.mark.parametrize(("cut", "left"), [(1, 2), (68 + 10, 2), (68 + 21, 1), (200, 0)])
def test_a_write_that_was_cut_short_leaves_the_records_before_it(cut, left, tmp_path):
    note(opened(tmp_path), 1, 2, 3)
    (file,) = tmp_path.glob("anchors/*/*/0")
    file.write_bytes(file.read_bytes()[:-cut])
    saved = opened(tmp_path)
    assert saved.revisions(0) == list(map(revision, range(1, 1 + left)))
    if left:
        saved.continue_after(0, left)
    note(saved, 4)
    assert opened(tmp_path).revisions(0) == [*map(revision, range(1, 1 + left)), revision(4)]


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, capsys):
    (tmp_path / "anchors").write_text("in the way")
    note(opened(tmp_path), 1, 2)
    assert capsys.readouterr().err.count("so a restart will need an exact copy") == 1


def test_nothing_is_left_after_the_run_or_saved_of_updates_that_are_not_compressed(tmp_path):
    note(saved := opened(tmp_path), 1)
    saved.discard()
    note(opened(tmp_path, codec="none"), 1)
    assert list(tmp_path.iterdir()) == []
