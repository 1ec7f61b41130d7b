"""Prints the commands, flags, config keys, JSON fields and Python names that there are, each as `KIND PLACE: NAME`."""

import contextlib
import importlib
import inspect
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import yaml

from diloco_cli import api, conf
from diloco_cli.cli.main import main

MODULES = "diloco_cli.api", "diloco_cli.spec.architecture", "diloco_cli.models.gemma3"
JOB = """
    run.dir=run model.width=32 model.mlp_width=64 model.head_size=16 model.scan=true train.batch_size=4
    train.seq_len=32 eval.tokens=1024 topology.count=2 method.period=6 method.fragments=3 train.steps=120
    train.min_step_seconds=0.06 wandb.mode=disabled
    chaos.faults=[{kind:kill,target:island-1,at_step:10}] failure.stragglers.action=none
""".split()
CERTAIN_EVENTS = """
    launched syncer_started island_started training_began island_joined step round traffic eval checkpoint chaos
    island_lost process_exited run_end
""".split()
PRINT_JSON = {
    "status": "status run",
    "eval": "eval run",
    "plan": "plan +experiment=gemma12b",
    "simulate": "simulate +experiment=paper_goodput simulate.hours=1",
    "doctor": "doctor --quick",
}


def printed(*arguments):
    """In this process, for the commands that only print."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["diloco", *arguments]),
        contextlib.redirect_stdout(output),
        contextlib.suppress(SystemExit),
    ):
        main()
    return output.getvalue()


def called(*arguments):
    command = [sys.executable, "-c", "from diloco_cli.cli.main import main; main()", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def paths(value, prefix):
    yield prefix
    if isinstance(value, dict):
        for key, each in value.items():
            yield from paths(each, f"{prefix}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from paths(each, prefix)


def commands():
    for command in re.findall(r"^  (\w+)  ", printed("--help"), re.M):
        yield f"command: {command}"
        for line in re.findall(r"^  (-.*?)(?:  |$)", printed(command, "--help"), re.M):
            yield from (f"flag {command}: {flag}" for flag in re.findall(r"(?<!\w)--?\w[\w-]*", line))


def keys():
    for file in Path(conf.__file__).parent.glob("*/*.yaml"):
        group = file.parent.name
        choice = f"{'+' * (group in ('experiment', 'rehearse'))}{group}={file.stem}"
        yield f"option {choice.replace('=', ': ')}"
        config = yaml.safe_load(printed("train", choice, "--cfg", "job"))
        yield from paths(config.get(group), f"key {group}") if group in config else ()
    for section, values in yaml.safe_load(printed("train", "--cfg", "job")).items():
        yield from paths(values, f"key {section}")


def json_fields():
    called("train", *JOB)
    yield from paths(json.loads(Path("run/summary.json").read_text()), "json summary")
    for event in api.events("run"):
        yield from paths(event, f"event {event['event']}") if event["event"] in CERTAIN_EVENTS else ()
    for name, command in PRINT_JSON.items():
        yield from paths(json.loads(called(*command.split(), "--json")), f"json {name}")


def attributes(value, prefix):
    names = {*dir(value), *getattr(value, "model_fields", ()), *getattr(value, "__annotations__", ())}
    return [f"{prefix}.{name}" for name in names]


def python_names():
    for module in map(importlib.import_module, MODULES):
        own = (name for name, each in vars(module).items() if getattr(each, "__module__", "") == module.__name__)
        for name in (name for name in getattr(module, "__all__", own) if not name.startswith("_")):
            yield (prefix := f"python {module.__name__}.{name}")
            if inspect.isfunction(value := getattr(module, name)):
                yield from (f"{prefix}.{each}" for each in inspect.signature(value).parameters)
            elif inspect.isclass(value) and value is not api.RunSpec:
                yield from attributes(value, prefix)


def placed(name):
    """Turns `key train.steps` into `key train: steps`."""
    return name if ": " in name else re.sub(r"[. ]([^. ]+)$", r": \1", name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(*commands(), *map(placed, {*keys(), *json_fields(), *python_names()}), sep="\n")
