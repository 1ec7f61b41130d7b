"""The manual's commands, in its order and in one folder, as a reader would type them. Only the budgets are smaller."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pyarrow
import pytest

from diloco_cli.cli.config.sweep_space import composed_points
from diloco_cli.cli.main import COMMANDS, parse
from support.command import DILOCO, diloco, in_process
from support.corpora import DOCUMENTS, saved

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *(ROOT / name for name in re.findall(r"^\| \[.*?\]\((docs/.*?)\)", README.read_text(), re.M))]
OUT_OF_REACH = {
    "needs a cluster": r"train \+experiment=gemma12b( run\S*)?$|gs://|s3://|=slurm|=manual",
    "goes on until others join it": "diloco syncer |--syncer",
    "needs rented machines": r"\$HOSTS|ssh://",
    "needs a GPU or its compiler": "single_gpu|dry_run=gpu",
    "downloads": "gpt2|smollm2|SmolLM2|Qwen/|chat_lora|qlora_8b|runs/tuned|hellaswag",
}
SMALLER = {
    r"train\.tokens=2e6": "train.tokens=50000",
    r"train\.tokens=200_000": "train.tokens=20000",
    r"train\.steps=\d+": "train.steps=30",
    r"n_trials=\d+": "n_trials=2",
    r"\+experiment=paper_goodput": r"\g<0> simulate.hours=12",
    r"\+rehearse=cpu$": r"\g<0> rehearse.islands=2",
    r"diloco (train|simulate(?=.*tape))(?!.*(train\.(steps|tokens)|--cfg|dry_run)).*": r"\g<0> train.tokens=20000",
    r"diloco train(?!.*--cfg).*": r"\g<0> eval.tokens=1024 eval.count=1",
}


def blocks(language, pages=PAGES):
    return [each for page in pages for each in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def shown_commands(pages=PAGES):
    lines = (line for block in blocks("sh", pages) for line in block.replace("\\\n", "").splitlines())
    commands = (" ".join(line.partition("  #")[0].split()) for line in lines)
    return list(dict.fromkeys(each for each in commands if re.match(r"(\w+=\S+ )?diloco |eval ", each)))


def with_its_pages(command):
    """A test's name, by which `-k getting-started` chooses the commands of a page."""
    pages = [page.stem for page in PAGES if command in shown_commands([page])]
    return f"{' '.join(pages)}: {command}"


def smaller(command):
    for pattern, replacement in SMALLER.items():
        command = re.sub(pattern, replacement, command)
    return command


def is_within_reach(command):
    return not any(re.search(pattern, command) for pattern in OUT_OF_REACH.values())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the files that the manual takes for granted, and those that it shows."""
    root = tmp_path_factory.mktemp("reader")
    for number, name in enumerate(["corpus/a.txt", "more/a.txt", "books/a.txt"]):
        saved(root, "".join(DOCUMENTS) + str(number), name)
    records = "".join(json.dumps({"text": each}) + "\n" for each in DOCUMENTS)
    saved(root, records, "test.jsonl")
    (root / "web").mkdir()
    with pyarrow.CompressedOutputStream(root / "web/a.jsonl.zst", "zstd") as file:
        file.write(records.encode())
    for block in blocks("yaml"):
        saved(root, block, re.search(r"my_configs/\S+\.yaml", block)[0])
    for block in blocks("python"):
        if name := re.match(r"# (my_configs/\S+\.py)", block):
            saved(root, block, name[1])
    (root / "runs").mkdir()
    for link, target in {"docs": ROOT / "docs", "runs/a": "grid/0", "runs/b": "grid/1"}.items():
        (root / link).symlink_to(target)
    return root


def test_every_page_is_in_the_readmes_table_and_every_link_leads_somewhere():
    assert sorted(PAGES) == sorted([README, *ROOT.glob("docs/*.md")])
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            headings = re.findall(r"^#+ (.*)", prose(target), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], page.name


@pytest.mark.parametrize("command", COMMANDS)
def test_the_page_of_commands_lists_a_command_with_its_flags(command):
    page = (ROOT / "docs/commands.md").read_text()
    (row,) = re.findall(rf"^\| `diloco {command}\b.*", page, re.M)
    flags = set(re.findall(r"^  (?:-\S+(?: \S+)?, )?(--[\w-]+)", in_process(command, "--help").stdout, re.M))
    listed, elsewhere = (set(re.findall(r"`(--[\w-]+)", each)) for each in (row, re.sub(r"(?m)^\|.*", "", page)))
    assert listed <= flags
    assert flags - listed - elsewhere <= {"--help", "--parent-pipe", "--line", "--name"}


@pytest.mark.parametrize(
    "command",
    [each for each in shown_commands() if each.startswith("diloco train") and not is_within_reach(each)],
)
def test_a_launch_that_cannot_run_here_has_a_sound_config(command, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.delenv("XLA_FLAGS")
    overrides = [each for each in shlex.split(command)[2:] if not each.startswith(("init.source=", "$"))]
    assert composed_points(parse("plan", [*overrides, "init.source=null"]))


@pytest.mark.docs
@pytest.mark.parametrize("command", list(filter(is_within_reach, shown_commands())), ids=with_its_pages)
def test_a_command_runs(command, folder):
    path = f"{Path(DILOCO).parent}{os.pathsep}{os.environ['PATH']}"
    result = diloco("-c", smaller(command), program="bash", cwd=folder, PATH=path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.docs
def test_the_python_example_runs(folder):
    (program,) = (each for each in blocks("python") if "diloco_cli" in each)
    result = diloco("-c", smaller(program), program=sys.executable, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_files_that_the_contributors_guide_names_exist():
    names = re.findall(r"`([\w/]+/\w+\.(?:py|yaml))`", (ROOT / "docs/contributing.md").read_text())
    assert len(names) > 20
    assert [name for name in names if not ((ROOT / name).exists() or (ROOT / "diloco_cli" / name).exists())] == []
