"""Each command and each function of the API, on a usual input and on one ten times its size.

The floor is a process that only imports the command. Commands on a live run are timed by `operating`.
"""

import json
import subprocess
import sys
import time

from benchmarks.data import stdlib_text
from benchmarks.peers import LOOPBACK_ONLY
from support.command import DILOCO

RUN = "topology.count=2 train.seq_len=64 wandb.mode=disabled eval.count=1 eval.tokens=2048"
# By what grows: its usual size, and the commands. N stands for the size, and HERE for a folder of that size's own.
GROUPS = {
    "steps": (
        150,
        f"train run.dir=HERE/run train.steps=N {RUN}",
        "status HERE/run",
        "metrics HERE/run --once",
        "report HERE/run",
        "replay HERE/run",
        "stop HERE/run",
        "api list(api.events('HERE/run'))",
        f"api api.train(api.compose('run.dir=HERE/api','train.steps=N',*{json.dumps(RUN.split()).replace(' ', '')}))",
    ),
    "layers of a million parameters": (
        4,
        f"train run.dir=HERE/run model=small model.layers=N model.scan=true train.steps=2 {RUN}",
        "train model=small model.layers=N model.scan=true train.seq_len=64 dry_run=true",
        "checkpoints HERE/run",
        "eval HERE/run",
        "sample HERE/run --max-tokens=50",
        "export HERE/run HERE/export",
        "branch HERE/run HERE/branch train.steps=3",
        "resume HERE/run train.steps=3",
        "api api.parameters('HERE/run')",
    ),
    "islands": (
        8,
        "plan topology.count=N",
        "simulate topology.count=N train.steps=300 simulate.detail=protocol",
        "api api.compose('topology.count=N')",
        "api api.plan(api.compose('topology.count=N'))",
    ),
    "days": (30, "simulate +experiment=paper_goodput simulate.hours=DAYS"),
    "MB of text": (20, "data prepare data=text data.paths=HERE/text.txt --out HERE/tokens"),
}
OF_NO_SIZE = "--help", "list", "completion bash", "cache", "doctor --quick"


# A child's peak starts from its parent's, so a small process stands between the benchmark and the command.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def cost(command):
    """The seconds of a command, and the peak MB of its largest process."""
    name, *arguments = command.split()
    program = [DILOCO, name, *arguments]
    if name == "api":
        program = [sys.executable, "-c", "\n".join(["from diloco_cli import api", *arguments])]
    began = time.monotonic()
    metered = subprocess.run([*LOOPBACK_ONLY, sys.executable, "-Sc", METER, *program], capture_output=True, text=True)
    assert metered.returncode == 0, f"{command}:\n{metered.stderr}"
    return time.monotonic() - began, int(metered.stdout) / 1e3


def floor_of(command):
    name = command.split()[0]
    seconds, _ = cost("api" if name == "api" else f"{name} --help")
    return seconds


def at_size(command, size, folder):
    return command.replace("=N", f"={size}").replace("DAYS", str(24 * size)).replace("HERE", str(folder))


def measure(scratch):
    for command in OF_NO_SIZE:
        yield f"{command}: {cost(command)[0]:.1f} s"
    megabyte = stdlib_text()[: 10**6]
    for number, (unit, (usual, *commands)) in enumerate(GROUPS.items()):
        folders = {size: scratch / f"{number}-{size}" for size in (usual, 10 * usual)}
        for size, folder in folders.items():
            folder.mkdir()
            if unit == "MB of text":
                with (folder / "text.txt").open("w") as file:
                    file.writelines([megabyte] * size)
        yield f"{usual} and {10 * usual} {unit}:"
        for command in commands:
            (seconds, megabytes), (more_seconds, more_megabytes) = (
                cost(at_size(command, size, folder)) for size, folder in folders.items()
            )
            yield (
                f"  {command[:44]:44} floor {floor_of(command):.1f} s; {seconds:5.1f} and {more_seconds:5.1f} s "
                f"({more_seconds / seconds:.1f}x); {megabytes:4.0f} and {more_megabytes:4.0f} MB"
            )
