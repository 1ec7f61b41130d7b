"""Which of a folder's tasks and groups lm-eval is asked to load."""

import pytest
import yaml

from diloco_cli.inference.tasks import import_harness
from support.tasks import write_task

pytestmark = pytest.mark.slow
pytest.importorskip("lm_eval")


@pytest.mark.parametrize(
    "member",
    ["choose", {"task": "choose", "num_fewshot": 1}, "choices", {"group": "inner", "task": ["choose"]}],
    ids=["by name", "with settings", "by tag", "in an inline group"],
)
def test_a_folder_gives_its_group_and_the_tasks_outside_it_however_the_group_lists_a_task(member, tmp_path):
    write_task(tmp_path, "choose", tag="choices")
    write_task(tmp_path, "read")
    (tmp_path / "all.yaml").write_text(yaml.safe_dump({"group": "all", "task": [member]}))
    assert import_harness().load_tasks([str(tmp_path)]).by_name.keys() == {"all", "read"}
