"""Damages one file of a real run, and checks what every command then does."""

import json
import random
import re
import shutil
from collections import defaultdict
from unittest import mock

from diloco_cli import errors
from diloco_cli.store.checkpointing.checkpoints import Checkpoints
from diloco_cli.store.checkpointing.recovery import Recovery
from diloco_cli.transport.security import Security
from support.command import QUICK, diloco, in_process, summary, train

JOB = *QUICK, "train.steps=48", "train.min_step_seconds=0.03"
JOB += "checkpoint.milestone_tokens=5000", "checkpoint.every_seconds=999"
LONGER = "train.tokens=14000"


def zero_a_block(content, rng):
    start = rng.randrange(len(content))
    return content[:start] + bytes(len(content[start : start + 4096])) + content[start + 4096 :]


def flip_a_byte(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


DAMAGES = {
    "zeroed": zero_a_block,
    "flipped": flip_a_byte,
    "truncated": lambda content, rng: content[: rng.randrange(len(content))],
    "emptied": lambda *_: b"",
    "deleted": None,
}


def command(*arguments):
    """A traceback would be an exception here."""
    errors.warn.cache_clear()
    return in_process(*arguments)


class Specimen:
    """A finished run with several checkpoints, and the model in each."""

    def __init__(self, folder, *overrides):
        self.folder, self.path = folder, folder / "run"
        self.summary = train(self.path, *JOB, *overrides)
        self._pristine = shutil.copytree(self.path, folder / "pristine")
        self.names = [each["id"] for each in self.listed()]
        self.exports = {name: self.export("--checkpoint", name)[1] for name in self.names}
        self.kinds = defaultdict(list)
        for file in sorted(each for each in self.path.rglob("*") if each.is_file()):
            name = str(file.relative_to(self.path))
            self.kinds[re.sub(r"/ocdbt.process_0|[0-9a-f]{32}|\d+", "", name)].append(name)

    def restore(self):
        shutil.rmtree(self.path)
        shutil.copytree(self._pristine, self.path)

    def damage(self, name, how, seed=0):
        """Returns whether that changed anything."""
        content = (file := self.path / name).read_bytes()
        if how == "deleted":
            file.unlink()
        elif content:
            file.write_bytes(DAMAGES[how](content, random.Random(seed)))
        return not file.exists() or file.read_bytes() != content

    def listed(self, *flags):
        return json.loads(command("checkpoints", self.path, "--json", *flags).stdout)

    def export(self, *flags):
        shutil.rmtree(out := self.folder / "out", ignore_errors=True)
        result = command("export", self.path, out, *flags)
        return result, {file.name: file.read_bytes() for file in out.glob("*")}

    def case(self, number):
        """Successive numbers go through every kind of file with every damage."""
        self.restore()
        rounds, place = divmod(number, len(self.kinds))
        name = random.Random(number).choice(list(self.kinds.values())[place])
        how = list(DAMAGES)[(rounds + place) % len(DAMAGES)]
        return name, how, self.damage(name, how, number)

    def check(self, name, is_changed, trains=False):
        """Unless it `trains`, a resume ends where the syncer and an island have read all that they start from."""
        hit = [each for each in self.names if is_changed and each in name and not name.endswith("published")]
        assert {each["id"]: each["intact"] for each in self.listed()} == {each: each not in hit for each in self.names}
        for reading in "status", "stop", "report":
            assert command(reading, self.path).returncode == 0

        result, files = self.export()
        if result.returncode:
            assert hit == self.names[-1:], result.stderr
            assert self.export(*result.stderr.split()[-2:])[1] == self.exports[self.names[-2]]
        else:
            assert files == self.exports[self.names[-1]]
        if trains or name.startswith("tape"):
            self._check_replay()
        if trains or name.startswith(("held_out", "spec", "tokenizer")):
            result = command(
                "eval", self.path, "--json", "--checkpoint", self.names[0 if hit == self.names[-1:] else -1]
            )
            assert hit or abs(json.loads(result.stdout)["loss"] - self.summary["eval_loss"]) < 1e-4

        resume = diloco if trains else _resume_without_processes
        if (result := resume("resume", self.path, LONGER)).returncode:
            assert hit == self.names[-1:], result.stderr
            assert result.stderr.split()[-1] == self.names[-2]
            result = resume("resume", self.path, LONGER, *result.stderr.split()[-2:])
        assert result.returncode == 0, result.stdout + result.stderr
        assert not trains or summary(self.path)["tokens"] >= 14000

    def _check_replay(self):
        result = diloco("replay", self.path)
        assert result.returncode in (0, 2) and "Traceback" not in result.stderr, result.stdout + result.stderr
        if not result.returncode and (replayed := summary(self.path / "replay"))["state"] == "finished":
            assert replayed["model_hash"] == self.summary["model_hash"]


def _resume_without_processes(*arguments):
    def start(run, spec, _introduction):
        name, manifest, *_ = Recovery(run).starting_point()
        for folder in (*manifest.parts, *manifest.islands):
            Checkpoints(run.checkpoints).load(name, folder)
        assert Security.of_syncer(run.secrets, spec.network).token and run.read_held_out().size
        return 0

    with mock.patch("diloco_cli.launch.starting._runner", return_value=start):
        return command(*arguments)
